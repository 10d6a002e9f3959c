//! A connector sees the same calls, in the same order, wherever it stands in a stack.

use std::sync::Arc;

use kvrelay::connector::*;
use kvrelay::geometry::CacheLayout;
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::memory::Pools;
use kvrelay::{CacheIdentity, MultiConnector, Payload, Result, SourceId, Stack, error};
use mockall::{Sequence, mock};
use parking_lot::Mutex;
use pretty_assertions::assert_eq;

use crate::rig::*;

mock! {
    SchedulerSide {}
    impl SchedulerConnector for SchedulerSide {
        fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()>;
        fn add_request(&mut self, request: &RequestView) -> Intent;
        fn lookup(&mut self, request: &RequestView) -> Lookup;
        fn start_load<'a>(&mut self, request: &RequestView, load: &Load<'a>) -> Result<Task>;
        fn computed<'a>(&mut self, request: &RequestView, progress: &Progress<'a>) -> Vec<Save>;
        fn request_finished<'a>(&mut self, request: &RequestView, finish: &FinishInfo<'a>) -> FinishActions;
        fn job_ended(&mut self, outcome: Outcome);
        fn reset(&mut self, identity: &CacheIdentity);
    }
}

mock! {
    WorkerSide {}
    impl WorkerConnector for WorkerSide {
        fn attach(&mut self, pools: &Pools) -> Result<Payload>;
        fn load(&mut self, job: LoadJob);
        fn save(&mut self, job: SaveJob);
        fn message(&mut self, source: SourceId, message: &Payload);
    }
}

/// Expects each hook once. The drivers would contain a mock's complaint like any other panic, so
/// each mock counts itself as done in its last call, which it reaches only if all the calls before
/// came in order.
#[derive(Clone, Debug, Default)]
struct Strict {
    done: Arc<Mutex<usize>>,
}

impl Connector for Strict {
    fn name(&self) -> &str {
        "Strict"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        let (mut side, order) = (MockSchedulerSide::new(), &mut Sequence::new());
        let (link, source, done) = (context.link(), context.source(), self.done.clone());
        let own = vec![Payload::encode(&source); RANKS];
        side.expect_attach()
            .once()
            .in_sequence(order)
            .withf(move |_, ranks| ranks == own)
            .returning(|_, _| Ok(()));
        side.expect_add_request().once().in_sequence(order).returning(move |_| {
            link.tell_workers(Payload::encode(&source));
            Intent::default()
        });
        side.expect_lookup()
            .once()
            .in_sequence(order)
            .returning(|_| Offer::new(cover([(0, 0..4), (1, 0..4)])).into());
        side.expect_start_load().once().in_sequence(order).returning(|_, _| Ok(Task::default()));
        side.expect_job_ended().once().in_sequence(order).return_const(());
        side.expect_lookup().once().in_sequence(order).returning(|_| Lookup::miss());
        side.expect_computed().once().in_sequence(order).returning(|_, _| Vec::new());
        side.expect_request_finished()
            .once()
            .in_sequence(order)
            .withf(|_, finish| *finish.available() == cover([(0, 0..9), (1, 5..9)]))
            .returning(|_, finish| {
                FinishActions::default()
                    .with_save(Save::new(finish.available().clone(), Task::default()))
            });
        side.expect_job_ended()
            .once()
            .in_sequence(order)
            .withf(|outcome| *outcome.result() == JobResult::Done)
            .return_const(());
        side.expect_reset().once().in_sequence(order).returning(move |_| *done.lock() += 1);
        Ok(Box::new(side))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        let (mut side, order) = (MockWorkerSide::new(), &mut Sequence::new());
        let (own, done) = (Payload::encode(&context.source()), self.done.clone());
        side.expect_attach().once().in_sequence(order).return_const(Ok(own.clone()));
        side.expect_message()
            .once()
            .in_sequence(order)
            .withf(move |_, message| *message == own)
            .return_const(());
        side.expect_load()
            .once()
            .in_sequence(order)
            .returning(|job| job.finish(Err(error!(Unavailable, "next, please"))));
        side.expect_save().once().in_sequence(order).returning(move |job| {
            job.finish(Ok(()));
            *done.lock() += 1;
        });
        Ok(Box::new(side))
    }
}

#[test]
fn every_child_sees_every_hook_bare_and_nested() {
    let strict = Strict::default();
    let (child, multi) = (|| strict.clone(), MultiConnector::default);
    let nested = multi().with(multi().with(child()).with(multi().with(child()))).with(child());
    let flat = multi().with(child()).with(child());
    for (stack, children) in
        [(Stack::new(child()), 1), (Stack::new(flat), 2), (Stack::new(nested), 3)]
    {
        let mut rig = Rig::around(&stack, &cache(WINDOWED, POOL)).unwrap();
        let request = rig.loading(9);
        for _ in 0..children {
            let _takeover_or_verdict = rig.collect();
            rig.step();
        }
        assert_eq!(rig.admit(&request, 0).load, None);
        rig.complete(request);
        rig.step();
        assert_eq!(rig.collect().unpins.len(), 5 * children);
        rig.scheduler.reset(identity());
        assert_eq!(rig.unhealthy(), [""; 0]);
        assert_eq!(std::mem::take(&mut *strict.done.lock()), children * (1 + RANKS));
    }
}
