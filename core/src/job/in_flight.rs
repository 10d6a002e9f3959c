#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::state::JobState;
use crate::plan::{Route, RowSet, Run};
use crate::{GroupId, Result, error};

/// A guard for addresses in the cache that a network transfer may be writing to.
///
/// A DMA cannot always be cancelled, so only [`stopped`](Self::stopped) gives the blocks back.
/// Dropping the guard, as a panic does, fails the load and quarantines its blocks: they stay
/// pinned until the engine says that this rank is gone. [`LoadJob::start_transfer`] makes one.
///
/// [`LoadJob::start_transfer`]: super::LoadJob::start_transfer
#[must_use = "dropping the guard quarantines its blocks"]
pub struct InFlight {
    job: Arc<JobState>,
    runs: Vec<Run>,
    group: GroupId,
    rows: RowSet,
    tokens: Range<u32>,
    stopped: bool,
}

impl InFlight {
    pub(super) fn new(
        job: Arc<JobState>,
        route: &Route,
        tokens: Range<u32>,
        runs: Vec<Run>,
    ) -> Self {
        Self { job, runs, group: route.group, rows: route.rows.clone(), tokens, stopped: false }
    }

    /// What to read from the peer. [`Run::local`] is an address in this rank's cache.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// Ends the transfer. `result` says whether every run has landed; an error fails the job.
    ///
    /// # Safety
    /// Nothing will write to the runs' addresses any more, on behalf of this transfer.
    pub unsafe fn stopped(mut self, result: Result<()>) {
        self.stopped = true;
        match result {
            Ok(()) => {
                self.job.record_write(self.group, Some(self.rows.clone()), self.tokens.clone())
            }
            Err(error) => self.job.fail(error),
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        if self.stopped {
            return;
        }
        // Bytes may land at any time from now on, so the memory must never be freed.
        std::mem::forget(self.job.memory.clone());
        self.job.progress.lock().end.quarantined = true;
        self.job.fail(match std::thread::panicking() {
            true => error!(Panicked, "the connector panicked with a transfer in flight"),
            false => error!(Unavailable, "the connector lost track of a transfer in flight"),
        });
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight").field("runs", &self.runs.len()).finish_non_exhaustive()
    }
}
