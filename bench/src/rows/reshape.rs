//! The decoder's side of a staged handoff, with no network: the peer's pages are in host memory, and
//! the copy executor rearranges them into the cache. The baseline copies the same bytes as they
//! are, on as many threads.

#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::Arc;

use kvrelay::connector::{
    Capabilities, Connector, FinishActions, FinishInfo, Intent, Load, Lookup, Offer,
    Outcome as JobOutcome, Progress, RequestView, Save, SchedulerConnector, SchedulerContext, Task,
    WorkerConnector, WorkerContext,
};
use kvrelay::geometry::{CacheLayout, PageOrder};
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::memory::{HostBuffer, Pools};
use kvrelay::plan::{Fabric, PeerPlan, RemoteBlocks};
use kvrelay::{
    CacheIdentity, GroupId, Payload, RemoteBlockId, Result, SourceId, Stack, TransferParams,
};

use super::PROMPT_BYTES;
use crate::Outcome;
use crate::engine::Engine;
use crate::measure::Times;
use crate::pool::{Pool, Shape, TOKENS, dense, time_memcpy};

/// The size of the handoff's own staging buffers.
const STAGE_BYTES: u64 = 4 << 20;
const LOADED: Range<u32> = 0..TOKENS as u32 - 1;

pub(super) fn across_ranks() -> Outcome<Times> {
    compare(Shape { tp: 4, block: 32, order: PageOrder::TokenMajor }, Shape::PLAIN)
}

pub(super) fn transposed() -> Outcome<Times> {
    let from = Shape { block: 32, ..Shape::PLAIN };
    compare(from, Shape { order: PageOrder::KTransposed, ..from })
}

fn compare(from: Shape, to: Shape) -> Outcome<Times> {
    let pool = Pool::filled(to, 2)?;
    let staged = Staged::of(&Pool::filled(from, 1)?, &pool)?;
    let mut engine = Engine::of(&pool, &Stack::new(Reshaper(Arc::new(staged))))?;
    let (pages, page_bytes) = (pool.pages(0, TOKENS), to.page_bytes());
    let (_buffer, runs) = dense(pages.len(), page_bytes)?;
    Times::compare(
        || engine.load(0, TransferParams::default(), LOADED.len()),
        // SAFETY: both are lists of whole pages, and no job runs.
        || Ok(unsafe { time_memcpy(&runs, &pages, page_bytes) }),
    )
}

#[derive(Debug)]
struct Staged {
    plan: PeerPlan,
    /// Each stage's route, its tokens and its bytes in the buffer.
    stages: Vec<(usize, Range<u32>, Range<usize>)>,
    buffer: HostBuffer,
}

impl Staged {
    fn of(source: &Pool, target: &Pool) -> Outcome<Self> {
        let ranks = (0..source.shape.tp).map(|rank| Ok(source.memory(rank)?.layout().clone()));
        let layout = CacheLayout::new(&source.cache, ranks.collect::<Outcome<_>>()?)?;
        let plan = PeerPlan::for_rank(&layout, target.memory(0)?.layout(), 0, Fabric::Descriptors)?;
        let blocks = source.table.iter().map(|block| RemoteBlockId::new(block.get())).collect();
        let remote = [RemoteBlocks::new(GroupId::new(0), 0..TOKENS as u32, blocks)];

        let (mut buffer, mut stages, mut end) = (HostBuffer::new(PROMPT_BYTES)?, Vec::new(), 0);
        for (index, route) in plan.routes().iter().enumerate() {
            let base = source.ranks[route.source_rank().index()].as_ptr() as usize;
            for tokens in route.stages(LOADED, STAGE_BYTES) {
                let bytes = end..end + route.buffer_bytes(&tokens) as usize;
                for run in route.staging_runs(&tokens, &remote)? {
                    let from = (base + run.offset as usize) as *const u8;
                    // SAFETY: a plan's runs lie in the source's pool, on which no job runs.
                    let from = unsafe { std::slice::from_raw_parts(from, run.len as usize) };
                    buffer.bytes_mut()[end + run.local as usize..][..from.len()]
                        .copy_from_slice(from);
                }
                end = bytes.end;
                stages.push((index, tokens, bytes));
            }
        }
        Ok(Self { plan, stages, buffer })
    }

    fn submit(self: &Arc<Self>, job: &LoadJob) -> Result<()> {
        for (route, tokens, bytes) in &self.stages {
            let buffer = StageBuffer { staged: self.clone(), bytes: bytes.clone() };
            job.submit_write_staged(&self.plan.routes()[*route], tokens.clone(), buffer)?;
        }
        Ok(())
    }
}

/// One stage's part of the buffer.
struct StageBuffer {
    staged: Arc<Staged>,
    bytes: Range<usize>,
}

impl Deref for StageBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.staged.buffer.as_ref()[self.bytes.clone()]
    }
}

/// A connector that offers every prompt, and loads it from the staged pages.
#[derive(Clone, Debug)]
struct Reshaper(Arc<Staged>);

impl Connector for Reshaper {
    fn name(&self) -> &str {
        "Reshaper"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn scheduler(&self, _: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        Ok(Box::new(self.clone()))
    }

    fn worker(&self, _: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(self.clone()))
    }
}

impl SchedulerConnector for Reshaper {
    fn attach(&mut self, _: &CacheLayout, _: &[Payload]) -> Result<()> {
        Ok(())
    }

    fn add_request(&mut self, _: &RequestView) -> Intent {
        Intent::default()
    }

    fn lookup(&mut self, _: &RequestView) -> Lookup {
        Offer::new([(GroupId::new(0), LOADED)].into_iter().collect()).into()
    }

    fn start_load(&mut self, _: &RequestView, _: &Load<'_>) -> Result<Task> {
        Ok(Task::new(&()))
    }

    fn computed(&mut self, _: &RequestView, _: &Progress<'_>) -> Vec<Save> {
        Vec::new()
    }

    fn request_finished(&mut self, _: &RequestView, _: &FinishInfo<'_>) -> FinishActions {
        FinishActions::default()
    }

    fn job_ended(&mut self, _: JobOutcome) {}

    fn reset(&mut self, _: &CacheIdentity) {}
}

impl WorkerConnector for Reshaper {
    fn attach(&mut self, _: &Pools) -> Result<Payload> {
        Ok(Payload::default())
    }

    fn load(&mut self, job: LoadJob) {
        let result = self.0.submit(&job);
        job.finish(result);
    }

    fn save(&mut self, job: SaveJob) {
        job.finish(Ok(()));
    }

    fn message(&mut self, _: SourceId, _: &Payload) {}
}
