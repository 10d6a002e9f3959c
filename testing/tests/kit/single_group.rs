//! A sound tier for one full-attention group, whose configuration takes any key.

use std::collections::HashMap;
use std::ops::Range;

use kvrelay::connector::{
    Capabilities, JobResult, Outcome, Prefix, RequestView, SchedulerContext, SingleGroupConnector,
    SingleGroupScheduler, Task, WorkerConnector, WorkerContext,
};
use kvrelay::registry::{FromConfig, Role};
use kvrelay::{CacheIdentity, GroupId, Key, Result};
use serde::Deserialize;

use crate::host_tier::{Buffers, CHUNK, Place};

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct DenseTier {}

impl FromConfig for DenseTier {
    type Config = Self;

    fn from_config(config: Self, _: Role) -> Result<Self> {
        Ok(config)
    }
}

impl SingleGroupConnector for DenseTier {
    fn name(&self) -> &str {
        "DenseTier"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default().keeps_chunks_of(CHUNK)
    }

    fn scheduler(&self, _: &SchedulerContext) -> Result<Box<dyn SingleGroupScheduler>> {
        Ok(Box::new(Chunks::default()))
    }

    fn worker(&self, _: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(Buffers::default()))
    }
}

#[derive(Default)]
struct Chunks {
    saved: HashMap<Key, Place>,
    slots: u64,
    slots_at_reset: u64,
}

fn keys(request: &RequestView) -> impl Iterator<Item = (Key, Range<u32>)> {
    (0..).map_while(|chunk| {
        Some((request.key((chunk + 1) * CHUNK)?, chunk * CHUNK..(chunk + 1) * CHUNK))
    })
}

impl Chunks {
    fn prefix(&self, request: &RequestView) -> Vec<&Place> {
        keys(request).map_while(|(key, _)| self.saved.get(&key)).collect()
    }
}

impl SingleGroupScheduler for Chunks {
    fn lookup(&mut self, request: &RequestView) -> Prefix {
        Prefix::Tokens(self.prefix(request).len() as u32 * CHUNK)
    }

    fn start_load(&mut self, request: &RequestView) -> Result<Task> {
        Ok(Task::new(&self.prefix(request)))
    }

    fn computed(&mut self, request: &RequestView, tokens: u32) -> Vec<(Range<u32>, Task)> {
        let new = keys(request)
            .filter(|(key, chunk)| chunk.end <= tokens && !self.saved.contains_key(key));
        let save = |(key, chunk): (Key, Range<u32>)| {
            self.slots += 1;
            let place: Place = (self.slots, GroupId::new(0), chunk.clone());
            (chunk, Task::new(&place).with_memo((key, place)))
        };
        new.map(save).collect()
    }

    fn request_finished(&mut self, _: &RequestView) {}

    fn job_ended(&mut self, mut outcome: Outcome) {
        let saved =
            outcome.take_memo::<(Key, Place)>().filter(|_| *outcome.result() == JobResult::Done);
        self.saved.extend(saved.filter(|(_, (slot, ..))| *slot > self.slots_at_reset));
    }

    fn reset(&mut self, _: &CacheIdentity) {
        self.saved.clear();
        self.slots_at_reset = self.slots;
    }
}
