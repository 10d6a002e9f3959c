//! Decodes two cache layouts, plans a handoff between them, and binds the plan to blocks.
//!
//! The first three bytes of an input choose the tokens and the fabric. The prefiller's layout and
//! the decoder's follow, and if there is only one, the engine is paired with itself. With the flag
//! [`GENERATED`], the rest of the input instead steers a generator of valid layouts.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use kvrelay_core::driver::{self, JobOrder, StopSwitch};
use kvrelay_core::geometry::{CacheLayout, RankLayout};
use kvrelay_core::job::LoadJob;
use kvrelay_core::memory::{Host, HostBuffer, RankMemory};
use kvrelay_core::plan::{Fabric, PeerPlan, RemoteBlocks, Route, Run};
use kvrelay_core::{BlockId, Group, GroupId, Payload, RemoteBlockId, Result, SourceId};

use super::{generated_layouts, join, sample_layouts, split, widen};
use crate::wire::{decode, encode};

/// Larger pools and buffers are planned and costed, but no byte of them is moved.
const MAX_BYTES: u64 = 256 << 10;

const DESCRIPTORS: u8 = 1;
/// The flag in the third byte that has the layouts generated instead of decoded.
pub const GENERATED: u8 = 2;

/// Pairs of layouts of every kind, each prefiller alone, and a few inputs for the generator.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (pair, choice) in sample_layouts::pairs().iter().zip([0, DESCRIPTORS].into_iter().cycle()) {
        let pair = pair.each_ref().map(encode);
        for messages in [pair.clone(), pair.map(|layout| widen(&layout))] {
            seeds.extend([&messages[..], &messages[..1]].map(|each| join(&[4, 35, choice], each)));
        }
    }
    seeds.extend([0, 1, 3].map(|choice| join(&[2, 5, GENERATED], &[vec![choice; 200]])));
    seeds
}

/// Every run must lie in its region and its target, and a read through a staging buffer must leave
/// the same cache as a direct one.
pub fn run(input: &[u8]) -> bool {
    let [start, len, choice, descriptions @ ..] = input else { return false };
    let engines = match choice & GENERATED {
        0 => split(descriptions).iter().take(2).map(|bytes| decode(bytes).ok()).collect(),
        _ => generated_layouts::pair(descriptions).ok(),
    };
    let Some(engines) = engines else { return false };
    let (prefiller, decoder) = (&engines[0], &engines[engines.len() - 1]);
    assert_eq!(&decode::<CacheLayout>(&encode(prefiller)).unwrap(), prefiller);

    let fabric = if choice & DESCRIPTORS == 0 { Fabric::Stream } else { Fabric::Descriptors };
    let Ok(plans) = PeerPlan::for_engine(prefiller, decoder, fabric) else { return false };
    let mut moved = false;
    for (plan, local) in plans.iter().zip(decoder.ranks()) {
        for route in plan.routes() {
            let group = &local.groups()[route.group().index()];
            let len = if group.is_recurrent() { 1 } else { u32::from(*len) + 1 };
            let tokens = u32::from(*start)..u32::from(*start) + len;
            let remote = &prefiller.ranks()[route.source_rank().index()];
            moved |= Binding { route, tokens, local, remote }.check();
        }
    }
    moved
}

struct Binding<'a> {
    route: &'a Route,
    tokens: Range<u32>,
    local: &'a RankLayout,
    remote: &'a RankLayout,
}

/// Blocks for `tokens`, counting down from the pool's last block, where an overflow is most likely.
fn blocks(group: &Group, tokens: &Range<u32>) -> impl Iterator<Item = u32> + use<> {
    (0..group.num_blocks()).rev().take(group.table_span(tokens).len())
}

impl Binding<'_> {
    /// Returns whether bytes were loaded both directly and through staging, and compared.
    fn check(&self) -> bool {
        let Self { route, tokens, .. } = self;
        let cost = route.cost(tokens);
        assert!(cost.wire_bytes >= cost.bytes, "{cost:?}");
        let stages: Vec<_> = route.stages(tokens.clone(), 512).collect();
        assert!(stages.iter().cloned().flatten().eq(tokens.clone()), "{stages:?}");
        let pool_bytes = self.local.regions().iter().fold(0, |sum, size| size.saturating_add(sum));
        if pool_bytes.max(route.buffer_bytes(tokens)) > MAX_BYTES {
            return false;
        }

        let held = (0..).map(GroupId::new).zip(self.remote.groups()).map(|(id, group)| {
            let ids = blocks(group, tokens).map(RemoteBlockId::new).collect();
            RemoteBlocks::new(id, tokens.clone(), ids)
        });
        let held: Vec<_> = held.collect();
        let direct = self.load(|job, pool| {
            let transfer = job.start_transfer(route, tokens.clone(), &held)?;
            let runs = transfer.runs().to_vec();
            // SAFETY: no device was given the addresses.
            unsafe { transfer.stopped(Ok(())) };
            assert_eq!(runs.iter().map(|run| run.len).sum::<u64>(), cost.bytes);
            // SAFETY: the pool is this load's alone, and nothing else refers to its bytes now.
            let cache =
                unsafe { std::slice::from_raw_parts_mut(pool.as_ptr(), pool.size() as usize) };
            self.read(&runs, pool.as_ptr() as u64, cache);
            Ok(())
        });
        let staged = self.load(|job, _| {
            stages.iter().try_for_each(|stage| {
                let mut buffer = vec![0; route.buffer_bytes(stage) as usize];
                self.read(&route.staging_runs(stage, &held)?, 0, &mut buffer);
                job.write_staged(route, stage.clone(), &buffer)
            })
        });
        let (Ok(direct), Ok(staged)) = (direct, staged) else { return false };
        assert!(direct == staged, "staging changes what is loaded");
        direct.iter().any(|byte| *byte != 0)
    }

    /// Plays the transport. Each byte that it writes is a hash of its position on the peer, and is
    /// never 0, so a byte that is written twice is noticed. `target` starts at the local address
    /// `base`.
    fn read(&self, runs: &[Run], base: u64, target: &mut [u8]) {
        for run in runs {
            assert!(run.offset + run.len <= self.remote.regions()[run.region.index()], "{run:?}");
            let bytes = &mut target[(run.local - base) as usize..][..run.len as usize];
            for (byte, offset) in bytes.iter_mut().zip(run.offset..) {
                assert_eq!(*byte, 0, "{run:?} overlaps another run");
                let place = offset + (u64::from(run.region.get()) << 48);
                *byte = (place.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8 | 1;
            }
        }
    }

    /// Runs `fill` on a load job over a zeroed pool, and returns the pool.
    fn load(&self, fill: impl FnOnce(&mut LoadJob, &HostBuffer) -> Result<()>) -> Result<Vec<u8>> {
        let (id, sizes) = (self.route.group(), self.local.regions());
        let group = &self.local.groups()[id.index()];
        let ids = blocks(group, &self.tokens).map(BlockId::new).collect();
        let piece = driver::piece(id, group, self.tokens.clone(), ids)?;
        let pool = Arc::new(HostBuffer::new(sizes.iter().sum())?);
        let bases = sizes.iter().scan(pool.as_ptr(), |next, size| {
            Some(std::mem::replace(next, next.wrapping_add(*size as usize)))
        });
        let bases: Vec<_> = bases.collect();
        // SAFETY: the regions lie end to end in `pool`, which no engine uses.
        let memory = unsafe { RankMemory::new(self.local.clone(), Host, &bases, pool.clone()) }?;
        let order = JobOrder {
            source: SourceId::new(0),
            pieces: vec![piece],
            payload: Payload::default(),
            memory,
            stop: StopSwitch::default(),
            span: tracing::Span::none(),
            report: Box::new(drop),
        };
        fill(&mut driver::load_job(order).expect("its piece was checked"), &pool)?;
        Ok(Arc::into_inner(pool).expect("the job has gone").bytes_mut().to_vec())
    }
}
