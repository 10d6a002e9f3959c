//! A single-group connector that keeps the first 64 tokens of each prompt, and can have a flaw.

#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};

use kvrelay::connector::{
    Capabilities, JobResult, Outcome, Prefix, RequestView, SchedulerContext, SingleGroupConnector,
    SingleGroupScheduler, Task, WorkerConnector, WorkerContext,
};
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::memory::Pools;
use kvrelay::plan::Packing;
use kvrelay::registry::{FromConfig, Registration, Role};
use kvrelay::{CacheIdentity, GroupId, Key, Payload, Result, SourceId, error};
use serde::Deserialize;

pub(crate) const REGISTRATION: Registration = Registration::single_group::<MapTier>("MapTier");
pub(crate) const KEPT: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Flaw {
    MovesNothing,
    FlipsAByte,
    KeepsAHold,
    FailsLoads,
    WritesOneHalfTwice,
    WritesToTheLastBlock,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct MapTier {
    flaw: Option<Flaw>,
}

impl FromConfig for MapTier {
    type Config = Self;

    fn from_config(config: Self, _: Role) -> Result<Self> {
        Ok(config)
    }
}

impl SingleGroupConnector for MapTier {
    fn name(&self) -> &str {
        "MapTier"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn scheduler(&self, _: &SchedulerContext) -> Result<Box<dyn SingleGroupScheduler>> {
        Ok(Box::new(Index::default()))
    }

    fn worker(&self, _: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(Pages {
            flaw: self.flaw,
            packing: None,
            last_byte: 0,
            pages: HashMap::new(),
            kept_jobs: Vec::new(),
        }))
    }
}

#[derive(Default)]
struct Index {
    asked: HashSet<Key>,
    saved: HashSet<Key>,
}

impl SingleGroupScheduler for Index {
    fn lookup(&mut self, request: &RequestView) -> Prefix {
        Prefix::Tokens(if request.key(KEPT).is_some_and(|key| self.saved.contains(&key)) {
            KEPT
        } else {
            0
        })
    }

    fn start_load(&mut self, request: &RequestView) -> Result<Task> {
        Ok(Task::new(&request.key(KEPT)))
    }

    fn computed(
        &mut self,
        request: &RequestView,
        tokens: u32,
    ) -> Vec<(std::ops::Range<u32>, Task)> {
        let new = request.key(KEPT).filter(|key| tokens >= KEPT && self.asked.insert(*key));
        new.into_iter().map(|key| (0..KEPT, Task::new(&key).with_memo(key))).collect()
    }

    fn request_finished(&mut self, _: &RequestView) {}

    fn job_ended(&mut self, mut outcome: Outcome) {
        self.saved
            .extend(outcome.take_memo::<Key>().filter(|_| *outcome.result() == JobResult::Done));
    }

    fn reset(&mut self, _: &CacheIdentity) {
        *self = Self::default();
    }
}

struct Pages {
    flaw: Option<Flaw>,
    packing: Option<Packing>,
    last_byte: usize,
    pages: HashMap<Key, Vec<u8>>,
    kept_jobs: Vec<SaveJob>,
}

impl WorkerConnector for Pages {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.packing = Some(Packing::new(pools.layout(), GroupId::new(0), KEPT)?);
        self.last_byte = pools.regions().map(|(address, bytes)| address + bytes as usize - 1).sum();
        Ok(Payload::default())
    }

    fn load(&mut self, mut job: LoadJob) {
        let (page, tokens) =
            (&self.pages[&job.payload().decode().unwrap()], job.pieces()[0].tokens());
        if self.flaw == Some(Flaw::WritesToTheLastBlock) {
            // SAFETY: the address is in the pool, and this runs on the engine's own thread.
            unsafe { *(self.last_byte as *mut u8) = 1 };
        }
        let result = match self.flaw {
            Some(Flaw::WritesOneHalfTwice) => (0..2).try_for_each(|_| {
                job.write(self.packing.as_ref().unwrap(), 0..KEPT / 2, page, 0..KEPT)
            }),
            Some(Flaw::MovesNothing) => Ok(()),
            Some(Flaw::FailsLoads) => Err(error!(Unavailable, "the load is made to fail")),
            _ => job.write(self.packing.as_ref().unwrap(), tokens, page, 0..KEPT),
        };
        job.finish(result);
    }

    fn save(&mut self, job: SaveJob) {
        if self.flaw == Some(Flaw::KeepsAHold) {
            return self.kept_jobs.push(job);
        }
        let packing = self.packing.as_ref().unwrap();
        let mut page = vec![0; packing.buffer_bytes(&(0..KEPT)) as usize];
        let result = job.read(packing, 0..KEPT, &mut page);
        if self.flaw == Some(Flaw::FlipsAByte) {
            page[100] ^= 1;
        }
        self.pages.insert(job.payload().decode().unwrap(), page);
        job.finish(result);
    }

    fn message(&mut self, _: SourceId, _: &Payload) {}
}
