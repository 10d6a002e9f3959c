//! A `BlockStore` whose backend is a Python class.
//!
//! No thread of the connector takes the GIL. Each call goes into a queue, from which the daemon threads of
//! `kvrelay/_store_calls.py` take it. A call that hangs therefore keeps one of those threads, and nothing else.

mod buffer;
mod call;

use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};

pub(crate) use buffer::Buffer;
use call::Work;
pub(crate) use call::{Call, Calls};
use kvrelay::{Result, error};
use kvrelay_store::{
    Abilities, Backend, BlockStore, Delivery, Listing, Location, ObjectInfo, ObjectName, Read,
    Write, async_trait,
};
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::{Semaphore, oneshot};

/// The most calls that one open store has in Python, and so the most threads that hung calls can keep.
const MAX_CALLS: usize = 16;

/// What a backend's class has and says of itself.
#[derive(Debug, FromPyObject)]
struct Declared {
    reads_ranges: bool,
    lists: bool,
    overwrites: bool,
    reads_are_requests: bool,
}

#[derive(Debug)]
struct PythonStore {
    declared: Declared,
    calls: mpsc::Sender<Call>,
    permits: Arc<Semaphore>,
}

/// Claims `scheme`. `open(url, calls)` starts to serve a store's calls, and returns what the class declares.
#[pyfunction]
pub(crate) fn register_store(scheme: &str, open: Py<PyAny>) -> PyResult<()> {
    let open = move |location: &Location| -> Result<Arc<dyn BlockStore>> {
        let (calls, queue) = mpsc::channel();
        let declared = Python::attach(|py| {
            let opened = open.call1(py, (location.url(), Calls(Mutex::new(queue))));
            opened
                .and_then(|declared| declared.extract(py))
                .map_err(|cause| error!(Config, "{}", cause.value(py)))
        })?;
        Ok(Arc::new(PythonStore { declared, calls, permits: Arc::new(Semaphore::new(MAX_CALLS)) }))
    };
    Backend::from_fn(scheme, open).register().map_err(crate::raise)
}

impl PythonStore {
    async fn run(&self, work: Work) -> Result<Vec<ObjectInfo>> {
        let ended = || error!(Unavailable, "the backend's threads have ended");
        let permit = self.permits.clone().acquire_owned().await.map_err(|_| ended())?;
        let (reply, result) = oneshot::channel();
        self.calls.send(Call::new(work, reply, permit)).map_err(|_| ended())?;
        result.await.map_err(|_| ended())?
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl BlockStore for PythonStore {
    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let (answered, answers) = mpsc::channel();
        let keep = move |answer: Option<&[u8]>| match answered.send(answer.map(Vec::from)) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        };
        self.deliver(Delivery::new(reads.to_vec(), keep)).await?;
        Ok(answers.try_iter().collect())
    }

    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        self.run(Work::Read(delivery)).await.map(drop)
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        self.run(Work::Put(writes)).await.map(drop)
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        self.run(Work::Delete(names.to_vec())).await.map(drop)
    }

    async fn list(&self, _: Option<&str>) -> Result<Listing> {
        Ok(Listing::new(self.run(Work::List).await?, None))
    }

    fn reads_are_requests(&self) -> bool {
        self.declared.reads_are_requests
    }

    fn abilities(&self) -> Abilities {
        let mut abilities = Abilities::default();
        let Declared { reads_ranges, lists, overwrites, .. } = self.declared;
        (abilities.reads_ranges, abilities.lists, abilities.overwrites) =
            (reads_ranges, lists, overwrites);
        abilities
    }
}
