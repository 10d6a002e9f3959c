//! Every kind of plan between engines whose ranks divide the tokens, on real memory. Where each
//! byte belongs is worked out token by token, without the planner.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, mpsc};

use kvrelay_core::driver::{self, JobOrder};
use kvrelay_core::geometry::{Axis, CacheLayout, Layer, Part, RankLayout, TokenShare};
use kvrelay_core::job::{LoadJob, SaveJob};
use kvrelay_core::memory::{Host, HostBuffer, RankMemory};
use kvrelay_core::plan::{Fabric, Packing, PeerPlan, RemoteBlocks, Route, Row, Run};
use kvrelay_core::{
    BlockId, CacheIdentity, CacheSpec, Dtype, Group, RemoteBlockId, Result, Retention, SourceId,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::GROUP;

const HEADS: u32 = 2;
const CHANNELS: u32 = 3;
const BLOCKS: u32 = 151;
const UNWRITTEN: u8 = 0;

/// An engine with one part. Each state has `per_state` tokens, and is one opaque page if `opaque`.
#[derive(Clone, Copy, Debug)]
struct Shape {
    tp: u32,
    dcp: u32,
    /// How many ranks have the same heads and tokens, as under prefill context parallelism.
    copies: u32,
    interleave: u32,
    kernel: u32,
    block: u32,
    head_major: bool,
    per_state: u32,
    opaque: bool,
}

const PLAIN: Shape = Shape {
    tp: 1,
    dcp: 1,
    copies: 1,
    interleave: 1,
    kernel: 16,
    block: 16,
    head_major: false,
    per_state: 1,
    opaque: false,
};

impl Shape {
    fn group(self) -> Group {
        let group = Group::new(Retention::Full, self.block, BLOCKS).with_kernel_blocks(self.kernel);
        group.with_context_parallel(self.dcp, self.interleave)
    }

    fn cache(self) -> Result<CacheSpec> {
        CacheSpec::new(CacheIdentity::new("m", Dtype::U8), [self.group()])
    }

    fn heads(self, rank: u32) -> Range<u32> {
        let first = rank / self.dcp % self.tp * (HEADS / self.tp);
        first..first + HEADS / self.tp
    }

    /// The strides of a logical block, a kernel block, a state and a head.
    fn strides(self) -> [u32; 4] {
        let (states, heads) = (self.kernel / self.per_state, HEADS / self.tp);
        let (page, kernels) = (states * heads * CHANNELS, self.block / self.kernel);
        let (state, head) = if self.head_major { (1, states) } else { (heads, 1) };
        [page * kernels, page, state * CHANNELS, head * CHANNELS]
    }

    fn rank(self, rank: u32) -> Result<RankLayout> {
        let [block, page, state, head] = self.strides().map(u64::from);
        let mut layout = RankLayout::builder(&self.cache()?);
        let part = Part::new("kv", Dtype::U8, layout.region(block * u64::from(BLOCKS)), 0, block)
            .shards(self.heads(rank), HEADS)
            .axis(Axis::Token, block / page, page);
        let part = if self.opaque {
            part.axis(Axis::Channel, page, 1).opaque("packed")
        } else {
            part.tokens_per_state(self.per_state)
                .axis(Axis::Token, (self.kernel / self.per_state).into(), state)
                .axis(Axis::Shard, (HEADS / self.tp).into(), head)
                .axis(Axis::Channel, CHANNELS.into(), 1)
        };
        layout.context_rank(rank % self.dcp).layer(Layer::new("layer", GROUP, [part]));
        layout.build()
    }

    fn layout(self) -> Result<CacheLayout> {
        let ranks = (0..self.tp * self.dcp * self.copies).map(|rank| self.rank(rank));
        CacheLayout::new(&self.cache()?, ranks.collect::<Result<_>>()?)
    }

    /// The block table's entries for `tokens`. Some blocks are adjacent, and some are not.
    fn blocks(self, tokens: &Range<u32>) -> impl Iterator<Item = u32> + use<> {
        self.group().table_span(tokens).map(|place| place ^ (place >> 2 & 1) << 1)
    }

    /// The memory of a rank that has exactly `tokens`.
    fn expected(self, rank: u32, tokens: &Range<u32>) -> Vec<u8> {
        let [block, page, state, head] = self.strides();
        let mut bytes = vec![UNWRITTEN; (block * BLOCKS) as usize];
        let own = (0..200).filter(|token| token / self.interleave % self.dcp == rank % self.dcp);
        for (local, token) in (0u32..).zip(own) {
            let is_last_of_state = (token + 1) % self.per_state == 0;
            if !tokens.contains(&token) || !(is_last_of_state || self.opaque) {
                continue;
            }
            let start = self.blocks(&(token..token + 1)).next().unwrap() * block
                + local % self.block / self.kernel * page
                + local % self.kernel / self.per_state * state;
            for (nth, global) in (0..).zip(self.heads(rank)) {
                for channel in 0..CHANNELS {
                    let value = token / self.per_state * 7 + global * CHANNELS + channel;
                    bytes[(start + nth * head + channel) as usize] = (value % 251 + 1) as u8;
                }
            }
        }
        bytes
    }
}

struct Rank {
    shape: Shape,
    pool: Arc<HostBuffer>,
    memory: RankMemory,
}

impl Rank {
    /// The ranks of an engine that has `tokens`.
    fn all(shape: Shape, tokens: &Range<u32>) -> Vec<Self> {
        let rank = |(index, layout): (u32, &RankLayout)| {
            let mut pool = HostBuffer::new(layout.regions()[0]).unwrap();
            pool.bytes_mut().copy_from_slice(&shape.expected(index, tokens));
            let pool = Arc::new(pool);
            // SAFETY: `pool` is the one region, and is read only when no job runs.
            let memory =
                unsafe { RankMemory::new(layout.clone(), Host, &[pool.as_ptr()], pool.clone()) };
            Self { shape, pool, memory: memory.unwrap() }
        };
        (0..).zip(shape.layout().unwrap().ranks()).map(rank).collect()
    }

    fn order(&self, tokens: &Range<u32>) -> JobOrder {
        let blocks = self.shape.blocks(tokens).map(BlockId::new).collect();
        JobOrder {
            source: SourceId::new(0),
            pieces: vec![
                driver::piece(GROUP, &self.shape.group(), tokens.clone(), blocks).unwrap(),
            ],
            payload: Default::default(),
            memory: self.memory.clone(),
            stop: Default::default(),
            span: tracing::Span::none(),
            report: Box::new(drop),
        }
    }

    fn save(&self, tokens: &Range<u32>) -> SaveJob {
        driver::save_job(self.order(tokens), true).unwrap()
    }

    /// Runs a load that `fill` serves. Returns its bytes, or why it has failed.
    fn load(&self, tokens: &Range<u32>, fill: impl FnOnce(&mut LoadJob)) -> Result<u64> {
        let (report, ended) = mpsc::channel();
        let report = Box::new(move |end| report.send(end).unwrap());
        let mut job = driver::load_job(JobOrder { report, ..self.order(tokens) }).unwrap();
        fill(&mut job);
        job.finish(Ok(()));
        let end = ended.recv().unwrap();
        end.error.map_or(Ok(end.bytes), Err)
    }

    /// Checks that `fill` gives this rank, number `index`, exactly its own bytes of `tokens`.
    #[track_caller]
    fn check_load(&self, index: u32, tokens: &Range<u32>, fill: impl FnOnce(&mut LoadJob)) {
        let (loaded, expected) = (self.load(tokens, fill), self.shape.expected(index, tokens));
        assert_eq!(loaded, Ok(expected.iter().filter(|byte| **byte != UNWRITTEN).count() as u64));
        assert!((*self.pool).as_ref() == expected, "rank {index} has wrong bytes");
    }
}

/// Reads `tokens` by `route` as a transport would, from a prefiller whose lease has `held`.
fn pull(job: &mut LoadJob, route: &Route, prefiller: &[Rank], held: &Range<u32>, staged: bool) {
    let source = &prefiller[route.source_rank().index()];
    let blocks = source.shape.blocks(held).map(RemoteBlockId::new).collect();
    let (remote, lease) = ([RemoteBlocks::new(GROUP, held.clone(), blocks)], source.save(held));
    let read = |run: &Run, into: &mut [u8]| {
        lease.read_runs([(run.region, run.offset, run.len)], into).unwrap()
    };
    let legs = route.legs(job.pieces()[0].tokens());
    for stage in legs.flat_map(|leg| route.stages(leg, 100)) {
        if staged {
            let mut buffer = vec![255; route.buffer_bytes(&stage) as usize];
            let runs = route.staging_runs(&stage, &remote).unwrap();
            let wire_bytes = route.staged_cost(&stage).unwrap().wire_bytes;
            assert_eq!(runs.iter().map(|run| run.len).sum::<u64>(), wire_bytes);
            runs.iter().for_each(|run| read(run, &mut buffer[run.local as usize..]));
            job.write_staged(route, stage, &buffer).unwrap();
        } else {
            let bytes = route.cost(&stage).bytes;
            let transfer = job.start_transfer(route, stage, &remote).unwrap();
            assert_eq!(transfer.runs().iter().map(|run| run.len).sum::<u64>(), bytes);
            for run in transfer.runs() {
                // SAFETY: the guard grants these bytes of the cache, and nothing else touches them.
                read(run, unsafe {
                    std::slice::from_raw_parts_mut(run.local as *mut u8, run.len as usize)
                });
            }
            // SAFETY: every read has returned.
            unsafe { transfer.stopped(Ok(())) };
        }
    }
}

/// Two engines that can pair, the tokens that the first has, and some of those to load.
fn any_case() -> impl Strategy<Value = (Shape, Shape, Range<u32>, Range<u32>)> {
    let shape = || (1..3u32, 1..5u32, 1..3u32, [0..4usize, 0..4], 1..3u32, any::<bool>());
    let ends = [0..140u32, 0..140, 0..140, 0..140];
    (shape(), shape(), 0..4u32, ends).prop_map(|(first, second, kind, mut ends)| {
        let (per_state, opaque) = (if kind < 2 { 1 } else { 2 }, kind == 3);
        let [first, second] =
            [first, second].map(|(tp, dcp, copies, sizes, blocks, head_major)| {
                let [interleave, kernel] = sizes.map(|size: usize| [1, 2, 3, 8][size] * per_state);
                let (tp, kernel) = if opaque { (1, per_state) } else { (tp, kernel) };
                let block = num_integer::lcm(interleave, kernel) * blocks;
                Shape { tp, dcp, copies, interleave, kernel, block, head_major, per_state, opaque }
            });
        ends.sort_unstable();
        (first, second, ends[0]..ends[3] + 1, ends[1]..ends[2] + 1)
    })
}

proptest! {
    #![proptest_config(Config { cases: 150, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..Config::default() })]
    #[test]
    fn any_two_divisions_pair((from, to, held, wanted) in any_case(), staged: bool) {
        let prefiller = Rank::all(from, &held);
        let plans = PeerPlan::for_engine(&from.layout()?, &to.layout()?, Fabric::Descriptors)?;
        for ((index, rank), plan) in (0..).zip(Rank::all(to, &(0..0))).zip(plans) {
            let pull_by = |job: &mut LoadJob, routes: &[Route]| {
                routes.iter().for_each(|route| pull(job, route, &prefiller, &held, staged))
            };
            rank.check_load(index, &wanted, |job| pull_by(job, plan.routes()));
            // Reading the other sources twice does not make up for leaving one out.
            let (first, others) = plan.routes().split_first().unwrap();
            let partial = rank.load(&wanted, |job| (0..2).for_each(|_| pull_by(job, others)));
            prop_assert_eq!(partial.is_ok(), first.cost(&wanted).bytes == 0);
        }
    }

    #[test]
    fn any_division_reads_the_rows_of_any_other((from, to, held, wanted) in any_case(), all_tokens: bool) {
        let mut rows = Vec::new();
        for writer in Rank::all(Shape { copies: 1, ..from }, &held) {
            let holding = writer.memory.layout().holdings().remove(0);
            let share = if all_tokens { TokenShare::ALL } else { holding.tokens };
            for (nth, head) in (0..).zip(holding.shards).take(if from.opaque { 1 } else { 2 }) {
                let empty = vec![255; holding.content.row_bytes_of(&held, share) as usize];
                let at = rows.iter().position(|(of, tokens, _)| (*of, *tokens) == (head, share));
                let (_, _, mut buffer) = at.map_or((head, share, empty), |at| rows.remove(at));
                let row = Row::new(0, nth, 0).with_tokens(share);
                writer.save(&held).read_rows(GROUP, held.clone(), &[row], &mut buffer)?;
                rows.push((head, share, buffer));
            }
        }
        prop_assert!(rows.iter().all(|(_, _, buffer)| !buffer.contains(&255)));
        for (index, rank) in (0..).zip(Rank::all(to, &(0..0))) {
            let heads = to.heads(index);
            rank.check_load(index, &wanted, |job| {
                for (head, share, buffer) in rows.iter().filter(|(head, ..)| heads.contains(head)) {
                    let row = Row::new(0, head - heads.start, 0).with_tokens(*share);
                    job.write_rows(GROUP, wanted.clone(), &[row], buffer, held.clone()).unwrap();
                }
            });
        }
    }

    #[test]
    fn a_rank_reads_back_its_own_buffers((shape, _, held, wanted) in any_case(), chunks in 1..13u32) {
        let (chunk, empty) = (chunks * shape.per_state, Rank::all(shape, &(0..0)));
        for ((index, full), empty) in (0..).zip(Rank::all(shape, &held)).zip(empty) {
            let packing = Packing::new(full.memory.layout(), GROUP, chunk)?;
            let whole = chunk * 5..chunk * 6;
            prop_assert_eq!(packing.buffer_bytes(&whole), full.memory.layout().bytes(GROUP, &whole));
            let mut buffer = vec![255; packing.buffer_bytes(&held) as usize];
            full.save(&held).read(&packing, held.clone(), &mut buffer)?;
            empty.check_load(index, &wanted, |job| {
                job.write(&packing, wanted.clone(), &buffer, held.clone()).unwrap()
            });
        }
    }
}

#[test]
fn a_rank_reads_only_the_ranks_and_pages_that_have_its_tokens() {
    let plan = |from: Shape, to: Shape| {
        PeerPlan::for_rank(&from.layout().unwrap(), &to.rank(1).unwrap(), 0, Fabric::Descriptors)
            .unwrap()
    };
    let split = |dcp, interleave| Shape { dcp, interleave, ..PLAIN };
    let sources =
        |plan: PeerPlan| Vec::from_iter(plan.routes().iter().map(|it| it.source_rank().get()));
    assert_eq!(sources(plan(split(4, 1), split(2, 1))), [1, 3]);

    // Between equal divisions, a block is one run although its tokens are not consecutive.
    let equal = plan(split(4, 1), split(4, 1));
    let cost = equal.routes()[0].cost(&(0..256));
    assert_eq!((equal.routes().len(), cost.bytes, cost.runs, cost.staged), (1, 64 * 6, 4, false));

    let staged = plan(PLAIN, split(4, 16)).routes()[0].staged_cost(&(0..256)).unwrap();
    assert_eq!((staged.bytes, staged.wire_bytes), (64 * 6, 64 * 6));
}

#[test]
fn a_division_that_cannot_be_served_is_refused() {
    let split = Shape { dcp: 2, ..PLAIN };
    for (shape, message) in [
        (Shape { interleave: 3, ..split }, "the interleave 3 does not divide block_size 16"),
        (Shape { interleave: 0, ..split }, "the interleave is 0, outside 1 to 536870912"),
        (Shape { dcp: 2000, ..split }, "dcp is 2000, outside 1 to 1024"),
        (
            Shape { per_state: 4, interleave: 2, ..split },
            "the interleave is 2, and would divide a state of 4 tokens between ranks",
        ),
        (
            Shape { opaque: true, ..split },
            "the interleave is 1, and would divide an opaque page of 16 tokens between ranks",
        ),
    ] {
        let error = shape.rank(0).unwrap_err().to_string();
        assert!(error.ends_with(message), "{error}");
    }
    let without_rank_1 = CacheLayout::new(&split.cache().unwrap(), vec![split.rank(0).unwrap(); 2]);
    assert_eq!(
        without_rank_1.unwrap_err().to_string(),
        "layer `layer`, part `kv`: the ranks with context rank 1 hold shards [], and the model has 2"
    );
    let state = Group::new(Retention::Recurrent, 16, 4).with_context_parallel(2, 1);
    assert_eq!(
        CacheSpec::new(CacheIdentity::new("m", Dtype::U8), [state]).unwrap_err().to_string(),
        "group 0: dcp is 2, and recurrent state has no tokens to divide"
    );
}
