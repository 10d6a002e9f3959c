//! Checks each answer of a batch on the thread that has read it, and copies it into the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::vec;

use kvrelay_core::job::LoadJob;
use kvrelay_core::{Error, Result, error};
use parking_lot::Mutex;

use super::batches::{Extent, Fetch, ObjectToLoad};
use super::device_copies::DeviceCopies;
use crate::ObjectName;
use crate::delivery::Answer;
use crate::format::{Header, Object, ParsedHeader};
use crate::worker::rows_of_group;
use crate::worker::running::WeakJob;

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
    /// `None` if the cache is in host memory.
    device: Option<Arc<DeviceCopies>>,
}

impl BatchReceiver {
    pub(super) fn new(
        job: WeakJob<LoadJob>,
        batch: Vec<Fetch>,
        failures: Arc<Mutex<LoadFailures>>,
        device: Option<Arc<DeviceCopies>>,
    ) -> Self {
        Self { job, batch: batch.into_iter(), front: None, failures, device }
    }

    /// Goes on past a fault, so that one load finds all the damage in its batch.
    pub(super) fn receive(&mut self, answer: Option<Answer<'_>>) -> ControlFlow<()> {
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

    fn take(&mut self, answer: Option<Answer<'_>>) -> Result<()> {
        match (self.batch.next(), answer, &self.front) {
            (Some(Fetch::Front(_)), Some(front), _) => self.front = Some(front.to_vec()),
            (Some(Fetch::Front(source) | Fetch::Extent(Extent { source, .. })), None, _) => {
                self.record_fault(&source, ObjectFault::Gone)
            }
            (Some(Fetch::Extent(extent)), Some(bytes), Some(front)) => {
                let object = &extent.source.object;
                if object.verifies(front, &extent.bytes, &bytes) {
                    return self.job.with(|job| self.write(job, extent, bytes));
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

    /// For a cache in host memory, one copy on this thread takes `bytes` to their place. This thread
    /// never waits for an accelerator.
    fn write(&self, job: &LoadJob, extent: Extent, bytes: Answer<'_>) -> Result<()> {
        if let Some(device) = &self.device {
            return device.add(job, extent, bytes);
        }
        let ObjectToLoad { stored, wanted, .. } = &*extent.source;
        wanted.iter().cloned().try_for_each(|(group, tokens)| {
            job.write_rows(
                group,
                tokens,
                &rows_of_group(&extent.rows, group),
                &bytes,
                stored.clone(),
            )
        })
    }
}
