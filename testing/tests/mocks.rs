//! The exported mocks with the real drivers, as an engine's tests would use them.

#![cfg(feature = "mocks")]
#![allow(unsafe_code)]

use std::sync::mpsc;
use std::time::Duration;

use kvrelay::connector::{FinishActions, Intent, JobResult, Lookup, Offer, Status, Task};
use kvrelay::geometry::{Attention, Layer, Placement, RankLayout};
use kvrelay::memory::{Device, DeviceKind, Direction, Host, HostBuffer, RankMemory};
use kvrelay::plan::{Fabric, Packing};
use kvrelay::registry::Role;
use kvrelay::*;
use kvrelay_handoff::{HandoffConfig, HandoffConnector};
use kvrelay_testing::mocks::mockall::Sequence;
use kvrelay_testing::mocks::*;
use pretty_assertions::assert_eq;

const GROUP: GroupId = GroupId::new(0);
const TOKENS: u32 = 33;

fn cache() -> CacheSpec {
    let identity = CacheIdentity::new("tiny", Dtype::Bf16);
    CacheSpec::new(identity, [Group::new(Retention::Full, 16, 3)]).unwrap()
}

fn layout() -> RankLayout {
    let (cache, attention) = (cache(), Attention::new(2, 8, Dtype::Bf16));
    let (group, mut layout) = (cache.group(GROUP).unwrap(), RankLayout::builder(&cache));
    let place = Placement::new(layout.region(3 * attention.page_bytes(group)));
    layout.layer(Layer::new("layers.0", GROUP, attention.parts(group, place).unwrap()));
    layout.build().unwrap()
}

/// An engine of one rank that serves one request.
struct Engine {
    scheduler: Scheduler,
    worker: Worker,
    wakes: mpsc::Receiver<()>,
    verdicts: Vec<LoadResult>,
}

impl Engine {
    fn new(stack: &Stack, device: impl Device + 'static) -> Self {
        let pool = HostBuffer::new(layout().regions()[0]).unwrap();
        // SAFETY: `pool` is the one region, and the engine never touches it.
        let memory = unsafe { RankMemory::new(layout(), device, &[pool.as_ptr()], pool) }.unwrap();
        let mut worker = Worker::new(stack, &cache(), RankId::new(0), memory).unwrap();
        let mut scheduler =
            Scheduler::builder(stack, &cache()).build(vec![worker.hello()]).unwrap();
        let (wake, wakes) = mpsc::channel();
        let waker = move || wake.send(()).unwrap_or_default();
        scheduler.set_waker(waker.clone());
        worker.set_waker(waker);
        Self { scheduler, worker, wakes, verdicts: Vec::new() }
    }

    fn step(&mut self) -> Vec<Verdict> {
        let fence = self.worker.begin_step(self.scheduler.build_step());
        self.worker.end_step(fence);
        self.worker.take_report().into_iter().for_each(|it| self.scheduler.handle_report(it));
        self.scheduler.get_finished().loads
    }

    fn until<T>(&mut self, mut poll: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            match poll(self) {
                Some(value) => return value,
                None => self.wakes.recv_timeout(Duration::from_secs(60)).expect("it hangs"),
            }
        }
    }

    fn serve(&mut self, params: TransferParams) -> FinishedRequest {
        let tables = vec![Vec::from_iter((0..3).map(BlockId::new))];
        let prompt = Prompt::new([7; TOKENS as usize]);
        let request = self.scheduler.add_request("chat", prompt, params).unwrap();
        loop {
            let hit = self.until(|it| it.scheduler.lookup(&request, &Coverage::new()).unwrap());
            if self.scheduler.start_load(&request, hit, &tables).unwrap().load.is_none() {
                break;
            }
            let verdict = self.until(|it| it.step().pop());
            self.verdicts.push(verdict.result);
            if let Some(LoadResult::Complete(_)) = self.verdicts.last() {
                break;
            }
        }
        let _pins = self.scheduler.computed(&request, TOKENS, &tables, &[]).unwrap();
        self.step();
        let finished =
            self.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
        self.step();
        finished
    }

    #[track_caller]
    fn assert_one_load_failed(&self, cause: &str) {
        let [LoadResult::Failed(error, FailurePolicy::Recompute)] = &self.verdicts[..] else {
            panic!("{:?}", self.verdicts)
        };
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_load_that_fails_on_the_device_is_recomputed_with_the_calls_in_order() {
    let (mut decider, order) = (MockSchedulerConnector::new(), &mut Sequence::new());
    let last_word = TransferParams::default().with_flag("in_order", true);
    let actions = FinishActions::default().with_params(last_word.clone());
    decider.expect_attach().once().in_sequence(order).returning(|_, _| Ok(()));
    decider.expect_add_request().once().in_sequence(order).returning(|_| Intent::default());
    let offer = Lookup::from(Offer::new(cache().needs(32)));
    decider.expect_lookup().once().in_sequence(order).return_once(|_| offer);
    decider.expect_start_load().once().in_sequence(order).returning(|_, _| Ok(Task::default()));
    decider
        .expect_job_ended()
        .once()
        .in_sequence(order)
        .withf(|outcome| matches!(outcome.result(), JobResult::Failed(_)))
        .return_const(());
    decider.expect_lookup().once().in_sequence(order).returning(|_| Lookup::miss());
    decider
        .expect_computed()
        .once()
        .in_sequence(order)
        .withf(|request, progress| (request.attempt(), progress.tokens()) == (1, 0..TOKENS))
        .returning(|_, _| Vec::new());
    decider.expect_request_finished().once().in_sequence(order).return_once(|_, _| actions);

    let (mut mover, (keep, kept)) = (MockWorkerConnector::new(), mpsc::channel());
    mover.expect_attach().once().returning(move |pools| {
        keep.send(Packing::new(pools.layout(), GROUP, 16)?).unwrap();
        Ok(Payload::default())
    });
    mover.expect_load().once().returning(move |mut job| {
        let packing = kept.try_recv().unwrap();
        let buffer = vec![0; packing.buffer_bytes(&(0..32)) as usize];
        let result = job.write(&packing, 0..32, &buffer, 0..32);
        job.finish(result);
    });
    let mut device = MockDevice::new();
    device.expect_kind().return_const(DeviceKind::Other);
    device
        .expect_copy()
        .once()
        .withf(|direction, _| *direction == Direction::ToCache)
        .returning(|_, _| Err(error!(Unavailable, "it fell off the bus")));

    let stack = Stack::new(MockConnector::of("mock", decider, [mover]));
    let mut engine = Engine::new(&stack.clone(), device);
    assert_eq!(engine.serve(TransferParams::default()).kv_transfer_params, Some(last_word));
    engine.assert_one_load_failed("it fell off the bus");
    assert!(engine.scheduler.health().is_healthy());
    assert!(Scheduler::builder(&stack, &cache()).build(vec![engine.worker.hello()]).is_err());
}

#[test]
fn a_call_that_was_not_expected_shows_in_health() {
    let (mut decider, mut mover) = (MockSchedulerConnector::new(), MockWorkerConnector::new());
    decider.expect_attach().returning(|_, _| Ok(()));
    mover.expect_attach().returning(|_| Ok(Payload::default()));
    let mut engine = Engine::new(&Stack::new(MockConnector::of("mock", decider, [mover])), Host);
    let _farewell = engine.serve(TransferParams::default());
    let status = engine.scheduler.health().connectors.remove(0).status;
    assert!(
        matches!(status, Status::Unhealthy(error) if error.to_string().contains("add_request"))
    );
}

#[test]
fn a_handoff_over_a_network_that_fails_is_recomputed() {
    let handoff = HandoffConnector::new("Mocked", HandoffConfig::default(), Role::Both, |_| {
        let mut transport = MockTransport::new();
        transport.expect_fabric().return_const(Fabric::Descriptors);
        transport.expect_description().return_const(b"a mock".to_vec());
        transport.expect_register_buffer().returning(|_| Ok(Box::new(())));
        transport.expect_connect().withf(|peer| peer.description() == b"a mock").returning(|_| {
            let mut channel = MockChannel::new();
            channel.expect_read().returning(|read| {
                // SAFETY: nothing was started, so nothing writes.
                unsafe { read.stopped(Err(error!(Unavailable, "the cable is out"))) }
            });
            Ok(Box::new(channel))
        });
        Ok(Box::new(transport))
    });
    let stack = Stack::new(handoff.unwrap());
    let (mut prefiller, mut decoder) = (Engine::new(&stack, Host), Engine::new(&stack, Host));
    let handle = prefiller.serve(TransferParams::for_prefill()).kv_transfer_params.unwrap();
    let usage = decoder.serve(handle).usage.unwrap();
    decoder.assert_one_load_failed("the cable is out");
    assert_eq!(usage.local_compute, u64::from(TOKENS));
}
