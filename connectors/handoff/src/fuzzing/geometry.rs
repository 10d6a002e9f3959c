//! Two descriptions are decoded, checked, planned, and bound to blocks.
//!
//! An input is three bytes that choose the tokens and the fabric, the prefiller's description, and
//! the decoder's. With only one, the engine is paired with itself. If the third byte says so, the
//! rest are instead the dice from which both are drawn.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use kvrelay_core::geometry::{CacheLayout, RankLayout};
use kvrelay_core::job::{JobOrder, LoadJob, Piece, StopSwitch};
use kvrelay_core::memory::{Host, HostBuffer, RankMemory};
use kvrelay_core::plan::{Fabric, PeerPlan, RemoteBlocks, Route, Run};
use kvrelay_core::{BlockId, Group, GroupId, Payload, RemoteBlockId, Result, SourceId};

use super::{drawn, encode, join, layouts, split, widen};
use crate::wire::limits::decode;

/// Larger pools and buffers are planned and costed, but no byte of them is moved.
const MOST_BYTES: u64 = 256 << 10;

const DESCRIPTORS: u8 = 1;
pub(super) const DRAWN: u8 = 2;

/// Pairs of all kinds of cache, each prefiller alone, and some dice.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (pair, choice) in layouts::pairs().iter().zip([0, DESCRIPTORS].into_iter().cycle()) {
        let pair = pair.each_ref().map(encode);
        for messages in [pair.clone(), pair.map(|layout| widen(&layout))] {
            seeds.extend([&messages[..], &messages[..1]].map(|each| join(&[4, 35, choice], each)));
        }
    }
    seeds.extend([0, 1, 3].map(|dice| join(&[2, 5, DRAWN], &[vec![dice; 200]])));
    seeds
}

/// Every run must lie in its region and its target, and a read through a staging buffer must leave
/// the same cache as a direct one.
pub fn run(input: &[u8]) -> bool {
    let [start, len, choice, descriptions @ ..] = input else { return false };
    let engines = match choice & DRAWN {
        0 => split(descriptions).iter().take(2).map(|bytes| decode(bytes).ok()).collect(),
        _ => drawn::pair(descriptions).ok(),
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

/// The blocks under `tokens`, from the pool's last downwards, where an overflow is likeliest.
fn blocks(group: &Group, tokens: &Range<u32>) -> impl Iterator<Item = u32> + use<> {
    (0..group.num_blocks()).rev().take(group.table_span(tokens).len())
}

impl Binding<'_> {
    /// Says whether bytes were moved both ways and compared.
    fn check(&self) -> bool {
        let Self { route, tokens, .. } = self;
        let cost = route.cost(tokens);
        assert!(cost.wire_bytes >= cost.bytes, "{cost:?}");
        let stages: Vec<_> = route.stages(tokens.clone(), 512).collect();
        assert!(stages.iter().cloned().flatten().eq(tokens.clone()), "{stages:?}");
        let pool_bytes = self.local.regions().iter().fold(0, |sum, size| size.saturating_add(sum));
        if pool_bytes.max(route.buffer_bytes(tokens)) > MOST_BYTES {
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

    /// Fills the runs, whose local addresses count from `base`, with a function of where each byte
    /// lies on the peer. It is never 0, so a byte that is written twice shows.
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

    /// What `fill` leaves in an empty pool.
    fn load(&self, fill: impl FnOnce(&mut LoadJob, &HostBuffer) -> Result<()>) -> Result<Vec<u8>> {
        let (id, sizes) = (self.route.group(), self.local.regions());
        let group = &self.local.groups()[id.index()];
        let ids = blocks(group, &self.tokens).map(BlockId::new).collect();
        let piece = Piece::new(id, group, self.tokens.clone(), ids)?;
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
        fill(&mut LoadJob::new(order).expect("its piece was checked"), &pool)?;
        Ok(Arc::into_inner(pool).expect("the job has gone").bytes_mut().to_vec())
    }
}
