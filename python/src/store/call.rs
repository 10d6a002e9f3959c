//! The calls to a store, as the Python threads that run them see them.

use std::sync::mpsc;

use kvrelay::{Error, ErrorKind, Result};
use kvrelay_store::{Delivery, ObjectInfo, ObjectName, Write};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Buffer;

pub(super) enum Work {
    Read(Delivery),
    Put(Vec<Write>),
    Delete(Vec<ObjectName>),
    List,
}

/// One call. It ends with a listing, which is empty unless that was the work.
#[pyclass(frozen, module = "kvrelay._native")]
pub(crate) struct Call {
    /// `read`, `put`, `delete` or `list`.
    #[pyo3(get)]
    kind: &'static str,
    work: Mutex<Option<Work>>,
    reply: Mutex<Option<(Reply, OwnedSemaphorePermit)>>,
}

type Reply = oneshot::Sender<Result<Vec<ObjectInfo>>>;

#[derive(FromPyObject)]
enum Bytes {
    Ours(Py<Buffer>),
    Backends(PyBackedBytes),
}

impl Call {
    pub(super) fn new(work: Work, reply: Reply, permit: OwnedSemaphorePermit) -> Self {
        let kind = match work {
            Work::Read(_) => "read",
            Work::Put(_) => "put",
            Work::Delete(_) => "delete",
            Work::List => "list",
        };
        Self { kind, work: Mutex::new(Some(work)), reply: Mutex::new(Some((reply, permit))) }
    }

    fn is_awaited(&self) -> bool {
        self.reply.lock().as_ref().is_some_and(|(reply, _)| !reply.is_closed())
    }

    fn reply(&self, result: Result<Vec<ObjectInfo>>) {
        if let Some((reply, _permit)) = self.reply.lock().take() {
            let _past_its_deadline = reply.send(result);
        }
    }
}

#[pymethods]
impl Call {
    /// The name, the first byte and the end of each read.
    fn reads(&self) -> Vec<(String, u64, u64)> {
        let Some(Work::Read(delivery)) = &*self.work.lock() else { return Vec::new() };
        delivery
            .reads()
            .iter()
            .map(|read| (read.name.to_string(), read.range.start, read.range.end))
            .collect()
    }

    fn take_objects(&self) -> Vec<(String, Buffer)> {
        let Some(Work::Put(writes)) = self.work.lock().take() else { return Vec::new() };
        writes.into_iter().map(|write| (write.name.to_string(), write.bytes.into())).collect()
    }

    fn take_names(&self) -> Vec<String> {
        let Some(Work::Delete(names)) = self.work.lock().take() else { return Vec::new() };
        names.iter().map(ToString::to_string).collect()
    }

    /// Checks each read's bytes and copies them into the cache, without the GIL. An answer is a range of some
    /// bytes.
    fn answer(&self, py: Python<'_>, answers: Vec<Option<(Bytes, usize, usize)>>) {
        let Some(Work::Read(mut delivery)) = self.work.lock().take() else { return };
        py.detach(|| {
            for answer in &answers {
                delivery.answer(answer.as_ref().and_then(|(bytes, start, end)| match bytes {
                    Bytes::Ours(buffer) => buffer.get().bytes().get(*start..*end),
                    Bytes::Backends(bytes) => bytes.get(*start..*end),
                }));
            }
            drop(delivery);
        });
    }

    /// `listed` has names and sizes. A name that is no object's is left out.
    fn succeed(&self, listed: Vec<(String, u64)>) {
        let object = |(name, size): (String, u64)| Some(ObjectInfo::new(name.parse().ok()?, size));
        self.reply(Ok(listed.into_iter().filter_map(object).collect()));
    }

    fn fail(&self, cause: &str) {
        self.reply(Err(Error::new(ErrorKind::Unavailable, cause)));
    }
}

/// The queue of one open store's calls.
#[pyclass(frozen, module = "kvrelay._native")]
pub(crate) struct Calls(pub(super) Mutex<mpsc::Receiver<Call>>);

#[pymethods]
impl Calls {
    /// Waits for a call. Returns `None` once the store is closed.
    fn take(&self, py: Python<'_>) -> Option<Call> {
        py.detach(|| self.0.lock().iter().find(Call::is_awaited))
    }
}
