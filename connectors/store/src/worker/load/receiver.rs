//! Checks each answer of a batch on the thread that has read it, and copies it into the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::vec;

use kvrelay_core::job::{LoadJob, PendingCopy};
use kvrelay_core::memory::DeviceKind;
use kvrelay_core::{Error, Result, error};
use parking_lot::Mutex;

use super::batches::{Extent, Fetch, ObjectToLoad};
use crate::ObjectName;
use crate::delivery::INLINE_BYTES;
use crate::format::{Header, Object, ParsedHeader};
use crate::worker::rows_of_group;
use crate::worker::running::WeakJob;

/// Bytes of an answer that several groups' copies read.
type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Why an object could not be loaded.
pub(super) enum ObjectFault {
    Gone,
    /// Another writer has put a sound object under the same name since the lookup.
    Replaced,
    /// The object is in a later version of the format.
    Newer,
    Damaged,
}

impl ObjectFault {
    /// The fault of an object that has failed its check, and whose bytes start with `front`.
    fn of(object: &Object, front: &[u8]) -> Self {
        match Header::parse(object.name, front) {
            ParsedHeader::Header(_) if !object.matches_header(front) => Self::Replaced,
            // A writer with more ranks has a longer header. If this is damage, the next lookup sees it.
            ParsedHeader::Incomplete if object.is_head() => Self::Replaced,
            ParsedHeader::Newer => Self::Newer,
            _ => Self::Damaged,
        }
    }
}

/// What has gone wrong with a load, in any of its batches.
#[derive(Default)]
pub(super) struct LoadFailures {
    pub(super) faults: BTreeMap<ObjectName, ObjectFault>,
    pub(super) error: Option<Error>,
    /// The heads of presumed entries that are not as presumed. These do not stop the load.
    pub(super) mistaken: BTreeSet<ObjectName>,
}

impl LoadFailures {
    pub(super) fn is_empty(&self) -> bool {
        self.faults.is_empty() && self.error.is_none()
    }
}

/// Receives the answers to the reads of one batch, in order.
pub(super) struct BatchReceiver {
    job: WeakJob<LoadJob>,
    batch: vec::IntoIter<Fetch>,
    /// The header and checksums of the object that is being read, or `None` after its fault.
    front: Option<Vec<u8>>,
    failures: Arc<Mutex<LoadFailures>>,
    /// Takes the copies that are still running to the load's task, which awaits them.
    submitted: Sender<PendingCopy<SharedBytes>>,
}

impl BatchReceiver {
    pub(super) fn new(
        job: WeakJob<LoadJob>,
        batch: Vec<Fetch>,
        failures: Arc<Mutex<LoadFailures>>,
        submitted: Sender<PendingCopy<SharedBytes>>,
    ) -> Self {
        Self { job, batch: batch.into_iter(), front: None, failures, submitted }
    }

    /// Goes on past a fault, so that one load finds all the damage in its batch.
    pub(super) fn receive(&mut self, answer: Option<&[u8]>) -> ControlFlow<()> {
        // A device may panic while it pins a buffer, and the store must not be blamed for that.
        let taken = catch_unwind(AssertUnwindSafe(|| self.take(answer)));
        match taken.unwrap_or_else(|_| Err(error!(Panicked, "a copy panicked"))) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => {
                self.failures.lock().error.get_or_insert(error);
                ControlFlow::Break(())
            }
        }
    }

    fn take(&mut self, answer: Option<&[u8]>) -> Result<()> {
        match (self.batch.next(), answer, &self.front) {
            (Some(Fetch::Front(_)), Some(front), _) => self.front = Some(front.to_vec()),
            (Some(Fetch::Front(source) | Fetch::Extent(Extent { source, .. })), None, _) => {
                self.record_fault(&source, ObjectFault::Gone)
            }
            (Some(Fetch::Extent(extent)), Some(bytes), Some(front)) => {
                let object = &extent.source.object;
                if object.verifies(front, &extent.bytes, bytes) {
                    return self.job.with(|job| self.write(job, &extent, bytes));
                }
                self.record_fault(&extent.source, ObjectFault::of(object, front));
            }
            (Some(Fetch::Extent(_)), Some(_), None) | (None, ..) => {}
        }
        Ok(())
    }

    fn record_fault(&mut self, source: &ObjectToLoad, fault: ObjectFault) {
        self.front = None;
        let failures = &mut *self.failures.lock();
        if let Some(head) = source.presumed {
            failures.mistaken.insert(head);
        } else {
            failures.faults.entry(source.object.name).or_insert(fault);
        }
    }

    /// `bytes` are the backend's, and are gone when this returns. For a cache in host memory, one
    /// copy takes them to their place. An accelerator gets them through a buffer of our own, so that
    /// this thread does not wait for the device.
    fn write(&self, job: &LoadJob, extent: &Extent, bytes: &[u8]) -> Result<()> {
        let ObjectToLoad { stored, wanted, .. } = &*extent.source;
        let pools = job.pools();
        let owned: Option<SharedBytes> = if pools.device() == DeviceKind::Host {
            None
        } else if bytes.len() as u64 <= INLINE_BYTES {
            // Small answers arrive on an I/O thread, and allocating pinned memory can wait for a GPU.
            Some(Arc::new(bytes.to_vec()))
        } else {
            let mut buffer = pools.copy_buffer(bytes.len() as u64)?;
            buffer.copy_from_slice(bytes);
            Some(Arc::new(buffer))
        };
        for (group, tokens) in wanted.iter().cloned() {
            let rows = rows_of_group(&extent.rows, group);
            match owned.clone() {
                None => job.write_rows(group, tokens, &rows, bytes, stored.clone())?,
                Some(buffer) => {
                    let copy =
                        job.submit_write_rows(group, tokens, &rows, buffer, stored.clone())?;
                    // If the task has stopped listening, the job still waits for the copy.
                    let _ = self.submitted.send(copy);
                }
            }
        }
        Ok(())
    }
}
