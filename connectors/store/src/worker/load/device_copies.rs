//! Collects a load's checked reads until they make a batch for an accelerator, which copies them while
//! the load goes on reading.

use std::collections::VecDeque;
use std::sync::Arc;

use kvrelay_core::Result;
use kvrelay_core::job::{Job, LoadJob, PendingCopy};
use parking_lot::Mutex;

use super::batches::{Extent, ObjectToLoad};
use crate::delivery::{Answer, INLINE_BYTES, SharedBytes};
use crate::pinned::PinnedBuffers;
use crate::worker::rows_of_group;

/// A read takes a whole pinned buffer even if it is shorter, so a batch has at most this many.
const MAX_READS_PER_BATCH: usize = 128;

pub(super) struct DeviceCopies {
    pinned: Arc<PinnedBuffers>,
    /// The reads that have not been submitted.
    collected: Mutex<Vec<(Extent, SharedBytes)>>,
    /// The last copy of each submitted batch that nobody has awaited, oldest first.
    submitted: Mutex<VecDeque<PendingCopy<SharedBytes>>>,
    /// Makes all of the load's readers wait while one of them awaits a batch.
    waiting: tokio::sync::Mutex<()>,
}

impl DeviceCopies {
    pub(super) fn new(pinned: Arc<PinnedBuffers>) -> Self {
        let (collected, submitted, waiting) = Default::default();
        Self { pinned, collected, submitted, waiting }
    }

    pub(super) fn add(&self, job: &LoadJob, extent: Extent, answer: Answer<'_>) -> Result<()> {
        let bytes = match answer {
            Answer::Shared(bytes) => bytes,
            Answer::Borrowed(bytes) => self.own(bytes),
        };
        let mut collected = self.collected.lock();
        collected.push((extent, bytes));
        let size: u64 = collected.iter().map(|(extent, _)| extent.len()).sum();
        let is_full = size >= Job::BATCH_BYTES || collected.len() >= MAX_READS_PER_BATCH;
        drop(collected);
        if is_full { self.submit(job) } else { Ok(()) }
    }

    /// Submits all that has been collected.
    pub(super) fn submit(&self, job: &LoadJob) -> Result<()> {
        let (collected, mut last) = (std::mem::take(&mut *self.collected.lock()), None);
        job.submit_together(|| {
            for (extent, bytes) in collected {
                let ObjectToLoad { stored, wanted, .. } = &*extent.source;
                for (group, tokens) in wanted.iter().cloned() {
                    let rows = rows_of_group(&extent.rows, group);
                    // The job waits for every copy, and fails if one does.
                    last = Some(job.submit_write_rows(
                        group,
                        tokens,
                        &rows,
                        bytes.clone(),
                        stored.clone(),
                    )?);
                }
            }
            Result::<()>::Ok(())
        })?;
        self.submitted.lock().extend(last);
        Ok(())
    }

    /// Waits until the device has at most `batches` left to copy.
    pub(super) async fn wait_for_all_but(&self, batches: usize) -> Result<()> {
        let _waiting = self.waiting.lock().await;
        let oldest = || {
            let mut submitted = self.submitted.lock();
            if submitted.len() > batches { submitted.pop_front() } else { None }
        };
        while let Some(copy) = oldest() {
            copy.await?;
        }
        Ok(())
    }

    /// A copy of a backend's own `bytes`, in pinned memory if possible.
    fn own(&self, bytes: &[u8]) -> SharedBytes {
        // Small answers may arrive on an I/O thread, which must not wait for a GPU to pin memory.
        let buffer = match bytes.len() as u64 <= INLINE_BYTES {
            true => self.pinned.take_idle(bytes.len()),
            false => self.pinned.take(bytes.len()),
        };
        let Some(mut buffer) = buffer else { return Arc::new(bytes.to_vec()) };
        buffer.room()[..bytes.len()].copy_from_slice(bytes);
        buffer.keep(0..bytes.len())
    }
}
