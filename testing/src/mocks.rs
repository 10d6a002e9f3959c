//! [`mockall`] mocks of the plugin traits, for an engine's own tests. They need the feature `mocks`.
//!
//! The drivers contain a connector's panic, and an unmet expectation is one. So a call that was
//! not expected shows in [`Scheduler::health`](kvrelay::Scheduler::health) instead of failing the
//! test, and one that never comes is only logged. Assert that the stack is healthy, and assert
//! some effect of the last call that you expect.
//!
//! ```
//! use kvrelay::connector::{Intent, Lookup, Offer};
//! use kvrelay::geometry::{Attention, Layer, Placement, RankLayout};
//! use kvrelay::memory::{Host, HostBuffer, RankMemory};
//! use kvrelay::*;
//! use kvrelay_testing::mocks::{MockConnector, MockSchedulerConnector, MockWorkerConnector};
//!
//! let group = Group::new(Retention::Full, 16, 10);
//! let cache = CacheSpec::new(CacheIdentity::new("tiny", Dtype::Bf16), [group])?;
//! # let (attention, mut layout) = (Attention::new(2, 8, Dtype::Bf16), RankLayout::builder(&cache));
//! # let pool = HostBuffer::new(10 * attention.page_bytes(&group))?;
//! # let parts = attention.parts(&group, Placement::new(layout.region(pool.size())))?;
//! # layout.layer(Layer::new("layers.0", GroupId::new(0), parts));
//! # let memory = unsafe { RankMemory::new(layout.build()?, Host, &[pool.as_ptr()], pool) }?;
//!
//! let (mut scheduler_mock, mut worker_mock) = (MockSchedulerConnector::new(), MockWorkerConnector::new());
//! let offered = cache.needs(32);
//! scheduler_mock.expect_attach().returning(|_, _| Ok(()));
//! scheduler_mock.expect_add_request().returning(|_| Intent::default());
//! scheduler_mock.expect_lookup().returning(move |_| Lookup::from(Offer::new(offered.clone())));
//! worker_mock.expect_attach().returning(|_| Ok(Payload::default()));
//!
//! let stack = Stack::new(MockConnector::of("mock", scheduler_mock, [worker_mock]));
//! let worker = Worker::new(&stack, &cache, RankId::new(0), memory)?;
//! let mut scheduler = Scheduler::builder(&stack, &cache).build(vec![worker.hello()])?;
//! let request = scheduler.add_request("chat", Prompt::new([7; 40]), Default::default())?;
//! assert_eq!(scheduler.lookup(&request, &Coverage::new())?.unwrap().tokens(), 32);
//! assert!(scheduler.health().is_healthy());
//! # Ok::<(), Error>(())
//! ```

// `Device`'s methods are unsafe to call. Its mock only hands their arguments to an expectation.
#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use kvrelay::connector::{
    Capabilities, Connector, FinishActions, FinishInfo, Intent, Load, Lookup, Outcome, Progress,
    RequestView, Save, SchedulerConnector, SchedulerContext, Task, WorkerConnector, WorkerContext,
};
use kvrelay::geometry::CacheLayout;
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::memory::{
    Device, DeviceBuffer, DeviceKind, Direction, HostBuffer, Pools, StridedCopy,
};
use kvrelay::plan::Fabric;
use kvrelay::{CacheIdentity, Payload, Result, SourceId, error};
use kvrelay_handoff::{Channel, Read, RemoteRank, StoppedRead, Transport};
use kvrelay_store::{BlockStore, Listing, ObjectName, Write};
pub use mockall;
use mockall::mock;
use parking_lot::Mutex;

mock! {
    /// A mock of [`Connector`]. A stack may clone it, so [`of`](Self::of) is the easy way to one.
    #[derive(Debug)]
    pub Connector {}

    impl Clone for Connector {
        fn clone(&self) -> Self;
    }

    impl Connector for Connector {
        fn name(&self) -> &str;
        fn capabilities(&self) -> Capabilities;
        fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>>;
        fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>>;
    }
}

mock! {
    /// A mock of [`SchedulerConnector`].
    pub SchedulerConnector {}

    impl SchedulerConnector for SchedulerConnector {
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
    /// A mock of [`WorkerConnector`].
    pub WorkerConnector {}

    impl WorkerConnector for WorkerConnector {
        fn attach(&mut self, pools: &Pools) -> Result<Payload>;
        fn load(&mut self, job: LoadJob);
        fn save(&mut self, job: SaveJob);
        fn message(&mut self, source: SourceId, message: &Payload);
    }
}

mock! {
    /// A mock of [`Device`]. Its script must keep that trait's safety contract.
    #[derive(Debug)]
    pub Device {}

    // SAFETY: the test that scripts it answers for it, as its documentation says.
    unsafe impl Device for Device {
        fn kind(&self) -> DeviceKind;
        fn allocate(&self, bytes: u64) -> Result<DeviceBuffer>;
        unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()>;
        unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()>;
    }
}

mock! {
    /// A mock of [`Transport`].
    pub Transport {}

    #[async_trait]
    impl Transport for Transport {
        fn fabric(&self) -> Fabric;
        fn description(&self) -> Vec<u8>;
        fn register_buffer(&self, buffer: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>>;
        async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>>;
    }
}

mock! {
    /// A mock of [`Channel`].
    pub Channel {}

    #[async_trait]
    impl Channel for Channel {
        async fn read(&self, read: Read) -> StoppedRead;
    }
}

mock! {
    /// A mock of [`BlockStore`].
    #[derive(Debug)]
    pub BlockStore {}

    #[async_trait]
    impl BlockStore for BlockStore {
        async fn get(&self, reads: &[kvrelay_store::Read]) -> Result<Vec<Option<Vec<u8>>>>;
        async fn put(&self, writes: Vec<Write>) -> Result<()>;
        async fn delete(&self, names: &[ObjectName]) -> Result<()>;
        async fn list<'a, 'b>(&'a self, page: Option<&'b str>) -> Result<Listing>;
    }
}

/// The scheduler and worker connectors that have not been built yet.
struct Unbuilt {
    scheduler: Option<MockSchedulerConnector>,
    workers: Vec<Option<MockWorkerConnector>>,
}

impl MockConnector {
    /// A connector that promises nothing, and hands out `scheduler` and the `workers` of ranks 0,
    /// 1 and so on. It and its clones hand each out once; asking again is an error.
    pub fn of(
        name: &str,
        scheduler: MockSchedulerConnector,
        workers: impl IntoIterator<Item = MockWorkerConnector>,
    ) -> Self {
        let workers = workers.into_iter().map(Some).collect();
        Self::sharing(name, &Arc::new(Mutex::new(Unbuilt { scheduler: Some(scheduler), workers })))
    }

    fn sharing(name: &str, unbuilt: &Arc<Mutex<Unbuilt>>) -> Self {
        let mut mock = Self::new();
        mock.expect_name().return_const(name.to_owned());
        mock.expect_capabilities().return_const(Capabilities::default());
        let (name, shared) = (name.to_owned(), unbuilt.clone());
        mock.expect_clone().returning(move || Self::sharing(&name, &shared));
        let shared = unbuilt.clone();
        mock.expect_scheduler().returning(move |_| match shared.lock().scheduler.take() {
            Some(connector) => Ok(Box::new(connector)),
            None => Err(error!(Misuse, "the mock has no scheduler connector left")),
        });
        let shared = unbuilt.clone();
        mock.expect_worker().returning(move |context| {
            match shared.lock().workers.get_mut(context.rank().index()).and_then(Option::take) {
                Some(connector) => Ok(Box::new(connector)),
                None => Err(error!(
                    Misuse,
                    "the mock has no worker connector left for rank {}",
                    context.rank()
                )),
            }
        });
        mock
    }
}
