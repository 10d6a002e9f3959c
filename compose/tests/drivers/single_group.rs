//! A connector for one full-attention group serves a dense model, and stops a hybrid one.

use std::ops::Range;

use kvrelay::LoadResult::Complete;
use kvrelay::connector::*;
use kvrelay::registry::{FromConfig, Registration, Role};
use kvrelay::{
    CacheIdentity, CacheSpec, ErrorKind, Group, MultiConnector, Result, Retention, Scheduler, Stack,
};
use pretty_assertions::assert_eq;

use crate::rig::*;
use crate::script::Script;

/// It has every prompt's first block, and saves the second. A script runs its jobs.
#[derive(Clone, Debug)]
struct DenseOnly(Script);

kvrelay::register!(Registration::single_group::<DenseOnly>("DenseOnly"));

const STACKED: &str = r#"{"kv_connector": "MultiConnector",
    "kv_connector_extra_config": {"connectors": [
        {"kv_connector": "DenseOnly", "name": "a", "kv_connector_extra_config": {"mark": 100}}
    ]}}"#;

impl FromConfig for DenseOnly {
    type Config = <Script as FromConfig>::Config;

    fn from_config(config: Self::Config, role: Role) -> Result<Self> {
        Script::from_config(config, role).map(Self)
    }
}

impl SingleGroupConnector for DenseOnly {
    fn name(&self) -> &str {
        "DenseOnly"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn scheduler(&self, _: &SchedulerContext) -> Result<Box<dyn SingleGroupScheduler>> {
        Ok(Box::new(self.clone()))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        self.0.worker(context)
    }
}

impl SingleGroupScheduler for DenseOnly {
    fn lookup(&mut self, _: &RequestView) -> Prefix {
        Prefix::Tokens(4)
    }

    fn start_load(&mut self, _: &RequestView) -> Result<Task> {
        Ok(Task::default())
    }

    fn computed(&mut self, _: &RequestView, _: u32) -> Vec<(Range<u32>, Task)> {
        vec![(4..8, Task::default())]
    }

    fn request_finished(&mut self, request: &RequestView) {
        self.0.state().finished.push(request.name().to_owned());
    }

    fn job_ended(&mut self, outcome: Outcome) {
        self.0.job_ended(outcome);
    }

    fn reset(&mut self, _: &CacheIdentity) {}
}

#[test]
fn it_loads_and_saves_in_a_stack_on_a_dense_model() {
    let (script, dense) = (Script::new(100), cache(DENSE, POOL));
    let mut rig = Rig::around(&Stack::from_json(STACKED, &dense).unwrap(), &dense).unwrap();
    let request = rig.loading(9);
    script.deliver();
    assert_eq!(
        (verdict(&rig.collect()), rig.bytes(0, 0..1)),
        (Complete(4), vec![100, 101, 102, 103])
    );
    assert_eq!(rig.complete(request), [5, 0, 4, 0]);
    rig.step();
    script.save();
    assert_eq!(blocks(&rig.collect().unpins), [1]);
    assert_eq!(script.state().outcomes, [JobResult::Done, JobResult::Done]);
    assert_eq!(script.state().finished, ["chat-1"]);
}

#[test]
fn context_parallelism_stops_start_up_with_the_name_of_a_child_that_has_not_declared_it() {
    let group = Group::new(Retention::Full, 4, POOL).with_context_parallel(2, 1);
    let split = CacheSpec::new(identity(), [group]).unwrap();
    let _configured = Script::new(100);
    let stack = Stack::from_json(STACKED, &split).unwrap();
    for error in [
        Rig::around(&stack, &split).err().unwrap(),
        Scheduler::builder(&stack, &split).build(Vec::new()).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Incompatible);
        assert_eq!(
            error.to_string(),
            "a: it does not support context parallelism, and this engine's dcp is 2"
        );
    }
}

#[test]
fn on_a_hybrid_model_it_stops_start_up_by_name() {
    let proof_of_another_cache = cache(DENSE, POOL).single_group().unwrap();
    let adapted = SingleGroup::new(DenseOnly(Script::new(0)), proof_of_another_cache);
    let stack = Stack::new(MultiConnector::default().with(Script::new(1)).with(adapted));
    for groups in [WINDOWED, RECURRENT, &WINDOWED[1..]] {
        let hybrid = cache(groups, POOL);
        for error in [
            Stack::from_json(STACKED, &hybrid).unwrap_err(),
            Rig::around(&stack, &hybrid).err().unwrap(),
            Scheduler::builder(&stack, &hybrid).build(Vec::new()).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Incompatible);
            assert!(
                error.to_string().starts_with("DenseOnly: it handles one full-attention"),
                "{error}"
            );
        }
    }
}
