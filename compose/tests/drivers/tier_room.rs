//! What `TierScheduler` tells an eviction order that gives a prompt less room than it wants.

use std::sync::{Arc, Mutex};

use kvrelay::connector::{
    Capabilities, Connector, SchedulerConnector, SchedulerContext, WorkerConnector, WorkerContext,
};
use kvrelay::events::Medium;
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::memory::Pools;
use kvrelay::tier::{EvictionOrder, TierScheduler};
use kvrelay::{
    BlockId, GroupId, Payload, Result, Retention, Snapshot, SourceId, Stack, TransferParams,
};
use pretty_assertions::assert_eq;

use crate::rig::*;

#[derive(Debug, Default)]
struct Calls {
    /// The number of entries in each prompt that wanted room.
    asked: Vec<usize>,
    inserted: Vec<u64>,
    removed: Vec<u64>,
}

/// A tier with room for two entries, whose order never evicts. Its saves never start.
#[derive(Clone, Debug, Default)]
struct Tier(Arc<Mutex<Calls>>);

impl EvictionOrder for Tier {
    fn insert(&mut self, id: u64, _: u64) {
        self.0.lock().unwrap().inserted.push(id);
    }

    fn used(&mut self, _: &[u64], _: usize) {}

    fn victim(&mut self, _: &dyn Fn(u64) -> bool) -> Option<u64> {
        None
    }

    fn room_for(&mut self, prompt: &[(u64, u64)], _: u64, _: &dyn Fn(u64) -> bool) -> u64 {
        self.0.lock().unwrap().asked.push(prompt.len());
        0
    }

    fn remove(&mut self, id: u64) {
        self.0.lock().unwrap().removed.push(id);
    }

    fn clear(&mut self) {}
}

impl Connector for Tier {
    fn name(&self) -> &str {
        "Tier"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        let budget = 2 * TierScheduler::entry_overhead(RANKS) + 100;
        let tier = TierScheduler::new(context, Medium::Cpu, 4, budget);
        Ok(Box::new(tier.with_eviction(self.clone())))
    }

    fn worker(&self, _: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(self.clone()))
    }
}

impl WorkerConnector for Tier {
    fn attach(&mut self, _: &Pools) -> Result<Payload> {
        Ok(Payload::default())
    }

    fn load(&mut self, _: LoadJob) {}

    fn save(&mut self, _: SaveJob) {}

    fn message(&mut self, _: SourceId, _: &Payload) {}
}

fn start(groups: &[Retention]) -> (Tier, Rig) {
    let tier = Tier::default();
    let rig = Rig::around(&Stack::new(tier.clone()), &cache(groups, POOL)).unwrap();
    (tier, rig)
}

#[test]
fn a_prompt_wants_no_room_past_its_max_offload_tokens() {
    let (tier, mut rig) = start(DENSE);
    let request = rig.add_with(33, TransferParams::default().with_number("max_offload_tokens", 12));
    assert_eq!(rig.admit(&request, 0).load, None);
    assert_eq!(rig.compute(&request, 33), [0, 1]);
    assert_eq!(tier.0.lock().unwrap().asked, [3]);
}

#[test]
fn a_chunk_that_is_left_out_is_reported_once_though_its_snapshot_comes_late() {
    let (tier, mut rig) = start(RECURRENT);
    let request = rig.running(17);
    rig.compute(&request, 12);
    let late = [Snapshot::new(GroupId::new(1), BlockId::new(12), 12)];
    let _ = rig.scheduler.computed(&request, 17, &tables(0), &late).unwrap();

    // Two chunks are saved. The other two and the snapshot are left out.
    let calls = tier.0.lock().unwrap();
    assert_eq!(calls.inserted.len(), 5, "{calls:?}");
    assert!(calls.removed.iter().rev().eq(&calls.inserted[2..]), "{calls:?}");
}
