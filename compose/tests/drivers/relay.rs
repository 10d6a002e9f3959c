//! `Relay` does an engine's bookkeeping: pins, verdicts, frees and how long to sleep.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

use kvrelay::config::Json;
use kvrelay::events::{Change, EventOptions};
use kvrelay::registry::Registry;
use kvrelay::*;
use kvrelay_handoff as _;
use kvrelay_offload as _;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::rig::{self, DENSE, Memory, by_source};
use crate::script::{LEASE_LIFE, Script};

const BLOCKS: u32 = 8;

/// Gives out the lowest free blocks, and panics at a pin on a free block or a second free.
#[derive(Debug, Default)]
struct Pool {
    references: [u32; BLOCKS as usize],
    tables: BTreeMap<RequestId, Vec<BlockId>>,
    gives_too_few: bool,
}

impl BlockManager for Pool {
    fn allocate(&mut self, request: RequestId, tokens: &[u32], _: &Hit) -> bool {
        let wanted = if self.gives_too_few { 1 } else { tokens.len().div_ceil(4) };
        let free =
            (0..BLOCKS).map(BlockId::new).filter(|block| self.references[block.index()] == 0);
        let table: Vec<_> = free.take(wanted).collect();
        if table.len() < wanted {
            return false;
        }
        table.iter().for_each(|block| self.references[block.index()] = 1);
        assert_eq!(self.tables.insert(request, table), None);
        true
    }

    fn block(&self, request: RequestId, _: GroupId, place: u32) -> Option<BlockId> {
        self.tables.get(&request)?.get(place as usize).copied()
    }

    fn free(&mut self, request: RequestId) {
        let table = self.tables.remove(&request).unwrap();
        table.iter().for_each(|block| self.references[block.index()] -= 1);
    }

    fn pin(&mut self, pin: Pin) {
        assert_ne!(self.references[pin.block.index()], 0, "a free block is pinned");
        self.references[pin.block.index()] += 1;
    }

    fn unpin(&mut self, pin: Pin) {
        self.references[pin.block.index()] -= 1;
    }
}

struct Engine {
    relay: Relay<Pool>,
    memory: Memory,
    clock: ManualClock,
    a: Script,
    b: Script,
}

impl Engine {
    fn new() -> Self {
        Self::with_policy(Value::Null)
    }

    fn with_policy(policy: Value) -> Self {
        let (a, b, clock) = (Script::new(100), Script::new(200), ManualClock::default());
        let child = |name, mark| json!({"kv_connector": "Scripted", "name": name, "kv_connector_extra_config": {"mark": mark}});
        let config = json!({
            "kv_connector": "MultiConnector",
            "kv_load_failure_policy": policy,
            "kv_connector_extra_config": {"connectors": [child("a", 100), child("b", 200)]},
        });
        let registry = Registry::linked().unwrap();
        let (cache, config) =
            (rig::cache(DENSE, BLOCKS), Json::parse(&config.to_string()).unwrap());
        let stack =
            Stack::from_config(&config, &registry, &cache).unwrap().with_clock(clock.clone());
        let (memory, registered) = Memory::register(&cache);
        let relay = Relay::new(&stack, &cache, registered, Pool::default()).unwrap();
        Self { relay, memory, clock, a, b }
    }

    fn add(&mut self, tokens: usize) -> Request {
        self.relay.add_request("r", Prompt::new(vec![7; tokens]), Default::default()).unwrap()
    }

    /// One turn of an engine's loop.
    fn turn(&mut self, request: &Request) -> Admission {
        let admission = self.relay.admit(request).unwrap();
        self.relay.poll();
        admission
    }

    /// A request of 12 tokens, with `a` loading its first 8.
    fn loading(&mut self) -> Request {
        self.a.offer(0..8);
        let request = self.add(12);
        assert_eq!(self.turn(&request), Admission::Pending);
        request
    }

    fn taken(&self) -> Vec<u32> {
        (0..BLOCKS).filter(|block| self.relay.blocks().references[*block as usize] > 0).collect()
    }

    fn complete(&mut self, request: Request, tokens: u32) -> [u64; 4] {
        self.relay.computed(&request, tokens, &[]).unwrap();
        let finished = self.relay.finish(request, FinishReason::Completed, &[]).unwrap();
        assert!(finished.pins.is_empty());
        by_source(&finished.usage.unwrap())
    }
}

#[test]
fn a_request_is_ready_when_its_bytes_are_there() {
    let mut engine = Engine::new();
    let request = engine.loading();
    assert_eq!(engine.turn(&request), Admission::Pending);
    engine.a.deliver_on(0);
    engine.relay.poll();
    assert_eq!(engine.turn(&request), Admission::Ready(8));
    assert_eq!(engine.memory.read(0, 0..2), Vec::from_iter(100..108));
    assert_eq!(engine.complete(request, 12), [4, 0, 8, 0]);
    assert!(engine.taken().is_empty());
}

#[test]
fn a_save_keeps_its_blocks_past_the_finish() {
    let mut engine = Engine::new();
    let request = engine.add(28);
    assert_eq!(engine.turn(&request), Admission::Ready(0));
    engine.memory.write(0, 1, [1, 2, 3, 4]);
    engine.a.want_save(0..4);
    engine.relay.computed(&request, 28, &[]).unwrap();
    engine.b.want_save(4..8);
    let _ = engine.relay.finish(request, FinishReason::Completed, &[]).unwrap();

    let next = engine.add(32);
    assert_eq!((engine.turn(&next), engine.taken()), (Admission::NoRoom, vec![0, 1]));
    engine.a.save_on(0);
    assert_eq!(engine.b.save_on(0), [1, 2, 3, 4]);
    assert_eq!(engine.turn(&next), Admission::NoRoom);
    assert_eq!(engine.relay.max_sleep(), Duration::ZERO);
    assert_eq!(engine.turn(&next), Admission::Ready(0));
}

#[test]
fn a_failed_load_starts_over_or_fails_the_request_by_the_policy() {
    for policy in ["recompute", "fail"] {
        let mut engine = Engine::with_policy(policy.into());
        let request = engine.loading();
        engine.a.fail_on(0);
        engine.relay.poll();
        assert!(engine.taken().is_empty());
        match (policy, engine.turn(&request)) {
            ("recompute", Admission::Ready(0)) => {
                assert_eq!(engine.complete(request, 12), [12, 0, 0, 0]);
            }
            ("fail", Admission::Failed(error)) => {
                assert_eq!(error.to_string(), "a: rank 0: the disk is gone");
                let _ = engine.relay.finish(request, FinishReason::Aborted, &[]).unwrap();
            }
            other => panic!("{other:?}"),
        }
        assert!(engine.taken().is_empty());
    }
}

#[test]
fn a_short_load_resumes_at_what_arrived() {
    let mut engine = Engine::new();
    engine.b.offer(8..11);
    let request = engine.loading();
    engine.b.fail_on(0);
    engine.a.deliver_on(0);
    engine.relay.poll();
    assert_eq!(engine.turn(&request), Admission::Ready(8));
    assert_eq!(engine.complete(request, 12), [4, 0, 8, 0]);
}

#[test]
fn the_verdict_of_an_earlier_attempt_changes_nothing() {
    let mut engine = Engine::new();
    let request = engine.loading();
    engine.relay.preempt(&request).unwrap();
    assert_eq!(engine.turn(&request), Admission::Pending);
    assert_eq!(engine.taken(), [0, 1, 2, 3, 4]);

    engine.a.deliver_on(0);
    engine.relay.poll();
    assert_eq!((engine.turn(&request), engine.taken()), (Admission::Pending, vec![2, 3, 4]));
    engine.a.deliver_on(0);
    engine.relay.poll();
    assert_eq!(engine.turn(&request), Admission::Ready(8));
    assert_eq!(engine.memory.read(0, 2..4), Vec::from_iter(100..108));
}

#[test]
fn a_dropped_handle_frees_all_but_what_its_load_still_writes() {
    let mut engine = Engine::new();
    drop(engine.loading());
    assert_eq!(engine.relay.max_sleep(), Duration::ZERO);
    engine.relay.poll();
    assert_eq!(engine.taken(), [0, 1]);
    engine.a.deliver_on(0);
    engine.relay.poll();
    assert!(engine.taken().is_empty());
}

#[test]
fn misuse_is_an_error_that_leaves_the_blocks_right() {
    let (mut engine, mut other) = (Engine::new(), Engine::new());
    let (ours, theirs) = (engine.add(4), other.add(4));
    assert_eq!((ours.id(), engine.turn(&ours)), (theirs.id(), Admission::Ready(0)));
    assert_eq!(engine.relay.admit(&theirs).unwrap_err().kind(), ErrorKind::Misuse);
    let error = engine.relay.finish(theirs, FinishReason::Aborted, &[]).unwrap_err();
    assert_eq!((error.kind(), engine.taken()), (ErrorKind::Misuse, vec![0]));

    engine.relay.blocks_mut().gives_too_few = true;
    engine.a.offer(0..8);
    let request = engine.add(12);
    let error = engine.relay.admit(&request).unwrap_err().to_string();
    assert_eq!(error, "the table of group 0 has no block at place 1");
    assert_eq!(engine.taken(), [0]);
}

#[test]
fn an_idle_engine_sleeps_until_a_slow_lookup_times_out() {
    let mut engine = Engine::new();
    assert_eq!(engine.relay.max_sleep(), Duration::MAX);
    engine.a.state().pending = true;
    let request = engine.add(12);
    assert_eq!(engine.turn(&request), Admission::Pending);
    engine.clock.advance(Duration::from_millis(400));
    assert_eq!(engine.turn(&request), Admission::Pending);
    assert_eq!(engine.relay.max_sleep(), Duration::from_millis(600));

    // The deadline passes between the engine's question and its poll.
    engine.clock.advance(Duration::from_millis(600));
    engine.relay.poll();
    assert_eq!(engine.relay.max_sleep(), Duration::ZERO);
    assert_eq!(engine.turn(&request), Admission::Ready(0));
    assert_eq!(engine.relay.max_sleep(), Duration::MAX);
}

#[test]
fn blocks_that_an_abort_frees_keep_the_engine_awake() {
    let mut engine = Engine::new();
    let request = engine.add(9);
    assert_eq!(engine.turn(&request), Admission::Ready(0));
    assert_eq!(engine.relay.max_sleep(), Duration::MAX);
    let _farewell = engine.relay.finish(request, kvrelay::FinishReason::Aborted, &[]).unwrap();
    assert_eq!(engine.relay.max_sleep(), Duration::ZERO);
}

#[test]
fn an_engine_sleeps_through_a_lease_and_is_woken_by_its_end() {
    let mut engine = Engine::new();
    let (wake, woken) = mpsc::channel();
    engine.relay.set_waker(move || wake.send(()).unwrap_or_default());
    engine.a.state().hands_off = true;
    let request = engine.add(9);
    assert_eq!(engine.turn(&request), Admission::Ready(0));
    engine.complete(request, 9);
    assert_eq!(engine.relay.max_sleep(), Duration::ZERO);
    engine.relay.poll();
    assert!(engine.relay.scheduler().has_pending_work());
    assert_eq!((engine.relay.max_sleep(), woken.try_iter().count()), (LEASE_LIFE, 0));

    let lease = engine.a.state().lease.take();
    drop(lease);
    assert_eq!(woken.try_iter().count(), 1);
    engine.relay.poll();
    engine.a.save_on(0);
    assert_eq!(woken.try_iter().count(), 1);
    engine.relay.poll();
    assert!(engine.taken().is_empty());
}

#[test]
fn memory_moves_only_when_no_job_is_left() {
    let mut engine = Engine::new();
    let request = engine.loading();
    engine.a.deliver_on(0);
    let (moved, registered) = Memory::register(&rig::cache(DENSE, 2 * BLOCKS));
    assert_eq!(engine.relay.attach(registered.clone()).unwrap_err().kind(), ErrorKind::Misuse);
    engine.relay.poll();
    engine.relay.attach(registered).unwrap();

    engine.relay.preempt(&request).unwrap();
    assert_eq!(engine.turn(&request), Admission::Pending);
    engine.a.deliver_on(0);
    assert_eq!(moved.read(0, 0..2), Vec::from_iter(100..108));
}

#[test]
fn a_tier_announces_its_blocks_to_an_engine_that_asks() {
    let cache = rig::cache(DENSE, BLOCKS);
    let config = r#"{"kv_connector": "OffloadingConnector",
                     "kv_connector_extra_config": {"cpu_bytes_to_use": 1e6, "block_size": 8}}"#;
    let (stack, memory) = (Stack::from_json(config, &cache).unwrap(), Memory::register(&cache).1);
    let builder = kvrelay::Scheduler::builder(&stack, &cache).events(EventOptions::default());
    let mut relay = Relay::from_builder(builder, memory, Pool::default()).unwrap();
    let request = relay.add_request("r", Prompt::new([7; 9]), Default::default()).unwrap();
    assert_eq!(relay.admit(&request).unwrap(), Admission::Ready(0));
    relay.computed(&request, 9, &[]).unwrap();
    while relay.scheduler().has_pending_work() {
        relay.poll();
    }
    let events = relay.scheduler_mut().take_events();
    assert!(
        matches!(&events[..], [event] if matches!(event.change, Change::Stored(_))),
        "{events:?}"
    );
}

#[test]
fn a_missed_remote_prefill_obeys_the_policy() {
    let admit = |policy: &str| {
        let config = json!({"kv_connector": "TcpConnector", "kv_load_failure_policy": policy});
        let cache = rig::cache(DENSE, BLOCKS);
        let stack = Stack::from_json(&config.to_string(), &cache).unwrap();
        let (_memory, registered) = Memory::register(&cache);
        let mut relay = Relay::new(&stack, &cache, registered, Pool::default()).unwrap();
        let params = TransferParams::from_json(r#"{"do_remote_prefill": true}"#);
        let request = relay.add_request("r", Prompt::new([7; 12]), params).unwrap();
        relay.admit(&request).unwrap()
    };
    assert_eq!(admit("recompute"), Admission::Ready(0));
    let Admission::Failed(error) = admit("fail") else { panic!("the request may run") };
    assert!(error.to_string().contains("got no remote prefill"), "{error}");
}
