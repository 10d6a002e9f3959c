//! Decides whether to offer loads after a rank has failed to read the store.
//!
//! A rank has its own connection or mount, so it can fail while the scheduler's lookups succeed.
//! Every offer would then be a failed load. So offers pause, and meanwhile requests carry probes:
//! jobs that hold no block and make one read on every rank.

use kvrelay_core::{Error, ErrorKind};

/// What a job does on the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobKind {
    Load,
    Save,
    Probe,
}

/// Whether the ranks can read the store, judging by their recent jobs.
#[derive(Default)]
pub(super) struct RankHealth {
    /// The last failure, until a load or a probe succeeds and the pause is over.
    failure: Option<Failure>,
    probe_is_running: bool,
}

struct Failure {
    error: Error,
    /// Less than `retry_after_s` has passed.
    paused: bool,
    /// A load timed out. A store that is too slow for loads may still answer a probe, so no
    /// success ends the pause early.
    needs_full_pause: bool,
    /// The ranks failed again with no success in between, so time alone does not resume offers.
    repeated: bool,
    /// A load or a probe has succeeded since.
    recovered: bool,
}

impl RankHealth {
    pub(super) fn can_read(&self) -> bool {
        self.error().is_none() && !self.failure.as_ref().is_some_and(|failure| failure.repeated)
    }

    /// The error to report: during the pause, or while a probe runs and nothing has succeeded since.
    /// A probe needs a request, so an idle engine looks healthy after the pause, even though the
    /// store offers nothing until a probe has succeeded.
    pub(super) fn error(&self) -> Option<&Error> {
        let failure = self.failure.as_ref()?;
        (failure.paused || (self.probe_is_running && !failure.recovered)).then_some(&failure.error)
    }

    /// Says whether a probe is needed, and if so counts it as running. One runs at a time.
    pub(super) fn start_probe(&mut self) -> bool {
        let recovered = self.failure.as_ref().is_some_and(|failure| failure.recovered);
        let needed = !self.probe_is_running && !self.can_read() && !recovered;
        self.probe_is_running |= needed;
        needed
    }

    pub(super) fn job_ended(&mut self, kind: JobKind) {
        self.probe_is_running &= kind != JobKind::Probe;
    }

    pub(super) fn failed(&mut self, kind: JobKind, error: Error) {
        self.failure = Some(Failure {
            paused: true,
            needs_full_pause: kind == JobKind::Load && error.kind() == ErrorKind::TimedOut,
            repeated: self.failure.as_ref().is_some_and(|last| !last.recovered),
            recovered: false,
            error,
        });
    }

    /// Every rank has read the store.
    pub(super) fn succeeded(&mut self) {
        let Some(failure) = &mut self.failure else { return };
        (failure.recovered, failure.repeated) = (true, false);
        if !(failure.paused && failure.needs_full_pause) {
            self.failure = None;
        }
    }

    pub(super) fn end_pause(&mut self) {
        let Some(failure) = &mut self.failure else { return };
        failure.paused = false;
        if failure.recovered {
            self.failure = None;
        }
    }

    pub(super) fn forget_failure(&mut self) {
        self.failure = None;
    }
}
