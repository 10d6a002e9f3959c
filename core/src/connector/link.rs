//! What a connector tells its driver between calls, from any thread.

use std::collections::BTreeMap;
use std::mem::discriminant;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Gauge, Metric, Save, Task};
use crate::driver::{Exported, LeaseTerms, LinkReceiver, State};
use crate::{Coverage, Error, Payload, SourceId};

/// Whether a connector can serve.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Status {
    /// The connector can serve.
    Healthy,
    /// The connector waits for something that may yet come, such as a peer.
    NotReady(Error),
    /// The connector cannot serve.
    Unhealthy(Error),
}

/// The health and the counters of one connector of a stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SourceStatus {
    /// The connector's name. A repeated name gets `#2`, `#3` and so on.
    pub name: String,
    /// The composite, such as a `MultiConnector`, that has this connector as a child.
    pub parent: Option<SourceId>,
    /// Whether the connector can serve.
    pub status: Status,
    /// The address at which peers reach the connector.
    pub endpoint: Option<String>,
    /// The connector's counters by name: its own, and those that the driver keeps for it.
    pub counters: BTreeMap<String, u64>,
    /// What an operator should know, for example that the connector has fallen back to a slower path.
    #[serde(default)]
    pub remarks: Vec<String>,
}

/// How a scheduler connector reaches its driver between calls: to report health, count, wake the
/// engine or message its workers. A link works from any thread, and wrappers need not forward it.
#[derive(Clone, Debug)]
pub struct Link {
    pub(crate) receiver: LinkReceiver,
    pub(crate) source: SourceId,
}

impl Link {
    /// Sends a message to this connector's worker on every rank, with the next step.
    pub fn tell_workers(&self, message: Payload) {
        self.receiver.state.lock().messages.for_workers.push((self.source, message));
        self.wake();
    }

    /// Adds to one of this connector's counters.
    pub fn count(&self, counter: &str, amount: u64) {
        self.update(|source, exported| {
            if let Some(total) = source.counters.get_mut(counter) {
                *total = total.saturating_add(amount);
            } else {
                source.counters.insert(counter.to_owned(), amount);
            }
            if let Some(metric) = exported.counters.get(counter) {
                metric.increment(amount);
            }
            if let Some(remark) = exported.remarks.get(counter)
                && !source.remarks.iter().any(|made| made == remark)
            {
                source.remarks.push((*remark).to_owned());
            }
        });
    }

    /// Adds `remark` to this connector's [`SourceStatus::remarks`] if `holds` is true, and
    /// removes the remark otherwise.
    pub fn set_remark(&self, remark: &str, holds: bool) {
        self.update(|source, _| {
            source.remarks.retain(|made| made != remark);
            source.remarks.extend(holds.then(|| remark.to_owned()));
        });
    }

    /// Adds `remark` to this connector's [`SourceStatus::remarks`] the next time that
    /// `counter` grows. Jobs can count, so this lets the health show what only the ranks know.
    pub fn remark_once_counted(&self, counter: &'static str, remark: &'static str) {
        self.update(|_, exported| {
            exported.remarks.insert(counter, remark);
        });
    }

    /// Exports one of this connector's counters as `metric`, including what its jobs count.
    /// Call this in [`Connector::scheduler`](super::Connector::scheduler), because the host's
    /// metrics recorder may be in place only then.
    pub fn export(&self, counter: &'static str, metric: Metric) {
        let metric = metric.counter(self.name());
        self.update(|source, exported| {
            exported.counters.entry(counter).or_insert_with(|| {
                metric.increment(source.counters.get(counter).copied().unwrap_or(0));
                metric
            });
        });
    }

    /// A gauge labelled with this connector's name. As with [`export`](Self::export), call this
    /// in [`Connector::scheduler`](super::Connector::scheduler).
    pub fn gauge(&self, metric: Metric) -> Gauge {
        metric.gauge(self.name())
    }

    /// Says whether this connector can serve. A connector that has panicked stays unhealthy.
    /// Becoming unhealthy is logged, and so is the recovery.
    pub fn set_status(&self, status: Status) {
        let mut change = None;
        self.update(|source, exported| match &source.status {
            Status::Unhealthy(error) if error.kind() == crate::ErrorKind::Panicked => {}
            _ => {
                let before = std::mem::replace(&mut source.status, status);
                exported.update_healthy(&source.status);
                if discriminant(&before) != discriminant(&source.status) {
                    change = Some((source.name.clone(), before, source.status.clone()));
                }
            }
        });
        match change {
            Some((connector, _, Status::Unhealthy(error))) => {
                crate::warn_limited!(connector, %error, "a connector is unhealthy");
            }
            Some((connector, Status::Unhealthy(after), Status::Healthy)) => {
                crate::__log_limited!(INFO, connector, %after, "a connector has recovered");
            }
            _ => {}
        }
        self.wake();
    }

    /// Gives this connector's main settings for the start-up line of the log, as in
    /// `8000000000 bytes, chunks of 256 tokens`. Leave out passwords.
    pub fn set_summary(&self, summary: impl Into<String>) {
        self.update(|_, exported| exported.summary = summary.into());
    }

    /// Says where peers reach this connector.
    pub fn set_endpoint(&self, address: impl Into<String>) {
        self.update(|source, _| source.endpoint = Some(address.into()));
    }

    /// Wakes an idle engine, as when a pending lookup has its answer.
    pub fn wake(&self) {
        self.receiver.wake();
    }

    /// Makes a save that keeps `coverage` pinned for a decoder to read. Return the save from
    /// `request_finished`. `save_hold_fraction` does not apply to it, and its jobs run until they
    /// are asked to stop: when the [`Lease`] is dropped, or after `longest_life`.
    ///
    /// To stream a prefill, return leases from `computed` too. Those also end if the request is preempted.
    pub fn lease(&self, coverage: Coverage, task: Task, longest_life: Duration) -> (Save, Lease) {
        self.make_lease(Save::new(coverage, task), longest_life, false)
    }

    /// Makes a [`lease`](Self::lease) with which a decoder keeps a finished request's KV for the
    /// conversation's next turn. That turn may never come. So such a lease keeps no idle engine
    /// stepping, and the driver ends it when the engine is short of blocks, or drains. The driver
    /// counts those ends as `decoder_leases_given_up`.
    pub fn decoder_lease(
        &self,
        coverage: Coverage,
        task: Task,
        longest_life: Duration,
    ) -> (Save, Lease) {
        self.make_lease(Save::new(coverage, task), longest_life, true)
    }

    fn make_lease(
        &self,
        mut save: Save,
        longest_life: Duration,
        on_decoder: bool,
    ) -> (Save, Lease) {
        let mut state = self.receiver.state.lock();
        state.leases_made += 1;
        save.lease = Some(LeaseTerms { id: state.leases_made, longest_life, on_decoder });
        (save, Lease { receiver: self.receiver.clone(), id: state.leases_made })
    }

    fn name(&self) -> String {
        let sources = &self.receiver.state.lock().sources;
        sources.get(self.source.index()).map(|source| source.name.clone()).unwrap_or_default()
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut SourceStatus, &mut Exported)) {
        let State { sources, exported, .. } = &mut *self.receiver.state.lock();
        if let Some(source) = sources.get_mut(self.source.index()) {
            change(source, exported.entry(self.source).or_default());
        }
    }
}

/// Keeps the blocks of a [`Link::lease`] pinned for a decoder, until this guard is dropped.
#[derive(Debug)]
#[must_use = "dropping it ends the lease"]
pub struct Lease {
    receiver: LinkReceiver,
    id: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.receiver.state.lock().messages.ended_leases.push(self.id);
        self.receiver.wake();
    }
}
