//! Decides whether to offer loads after a rank has failed to read the store.
//!
//! A rank has its own connection or mount, so it can fail while the scheduler's lookups succeed.
//! Every offer would then be a failed load. So offers pause, and meanwhile requests carry probes:
//! jobs that hold no block and make one read on every rank.

use kvrelay_core::{Error, ErrorKind};

/// What a job does on the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Work {
    Load,
    Save,
    Probe,
}

#[derive(Default)]
pub(super) struct Ranks {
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

impl Ranks {
    pub(super) fn can_read(&self) -> bool {
        self.error().is_none() && !self.failure.as_ref().is_some_and(|failure| failure.repeated)
    }

    /// Why the connector is unhealthy. A probe needs a request, so with none running the error
    /// ends with the pause, although offers may still wait for a probe.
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

    pub(super) fn job_ended(&mut self, work: Work) {
        self.probe_is_running &= work != Work::Probe;
    }

    pub(super) fn failed(&mut self, work: Work, error: Error) {
        self.failure = Some(Failure {
            paused: true,
            needs_full_pause: work == Work::Load && error.kind() == ErrorKind::TimedOut,
            repeated: self.failure.as_ref().is_some_and(|last| !last.recovered),
            recovered: false,
            error,
        });
    }

    /// Every rank has read the store.
    pub(super) fn succeeded(&mut self) {
        self.failure.take_if(|failure| {
            (failure.recovered, failure.repeated) = (true, false);
            !(failure.paused && failure.needs_full_pause)
        });
    }

    pub(super) fn end_pause(&mut self) {
        self.failure.take_if(|failure| {
            failure.paused = false;
            failure.recovered
        });
    }

    pub(super) fn forget_failure(&mut self) {
        self.failure = None;
    }
}
