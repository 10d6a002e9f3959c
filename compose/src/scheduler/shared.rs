//! The parts of the scheduler that lookups, loads and saves all use.

use std::time::{Duration, Instant};

use kvrelay_core::{CacheSpec, Clock};

use super::connectors::Connectors;
use super::holds::Holds;
use super::jobs::Jobs;
use super::metrics::Metrics;
use crate::FailurePolicy;
use crate::settings::Settings;

pub(super) struct Shared {
    pub(super) connectors: Connectors,
    pub(super) jobs: Jobs,
    pub(super) holds: Holds,
    pub(super) metrics: Metrics,
    pub(super) cache: CacheSpec,
    pub(super) settings: Settings,
    pub(super) clock: Clock,
    /// See [`SchedulerBuilder::accept_hits_up_to_stop`](crate::SchedulerBuilder::accept_hits_up_to_stop).
    pub(super) accepts_hits_up_to_stop: bool,
    /// Set from `drain` until `resume`.
    pub(super) draining: bool,
}

impl Shared {
    pub(super) fn accepts_jobs(&self) -> bool {
        !self.draining && self.jobs.outage().is_none()
    }

    /// Brings the gauges up to date after a rank or its device has failed, or has come back.
    pub(super) fn export_outage(&self) {
        self.metrics.ranks_gone.set(self.jobs.ranks_gone());
        self.connectors.links.set_outage(self.connectors.root.source, self.jobs.outage());
    }

    pub(super) fn failure_policy(&self) -> FailurePolicy {
        self.settings.failure_policy.unwrap_or_default()
    }

    /// The time `after` from now. A config may give a duration that would overflow an `Instant`.
    pub(super) fn deadline(&self, after: Duration) -> Instant {
        const FOR_EVER: Duration = Duration::from_secs(1 << 30);
        self.clock.now() + after.min(FOR_EVER)
    }
}
