//! What a connector tells its driver between calls, from any thread.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Gauge, Metric, Save, Task};
use crate::events::EventQueue;
use crate::{Coverage, Error, Payload, SourceId};

const HEALTHY: Metric = Metric::new("kvrelay_healthy", "1 while the connector can serve, else 0.");

/// Whether a connector can serve.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Status {
    /// It can.
    Healthy,
    /// It waits for something that may yet come, such as a peer.
    NotReady(Error),
    /// It cannot.
    Unhealthy(Error),
}

/// What is known of one connector of a stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SourceStatus {
    /// Its name. A repeated name gets `#2`, `#3` and so on.
    pub name: String,
    /// The composite that holds it.
    pub parent: Option<SourceId>,
    /// Whether it can serve.
    pub status: Status,
    /// The address at which peers reach it.
    pub endpoint: Option<String>,
    /// What it and the driver have counted for it.
    pub counters: BTreeMap<String, u64>,
    /// What an operator should know of how it serves, such as a slower path that it has taken.
    #[serde(default)]
    pub remarks: Vec<String>,
}

/// What waits for the driver's next step.
#[derive(Debug, Default)]
pub struct Mail {
    /// For the worker halves.
    pub messages: Vec<(SourceId, Payload)>,
    /// Leases that have ended.
    pub ended_leases: Vec<u64>,
}

/// The metrics and remarks that follow one connector's counters and status.
#[derive(Default)]
struct Exported {
    counters: BTreeMap<&'static str, metrics::Counter>,
    healthy: Option<Gauge>,
    remarks: BTreeMap<&'static str, &'static str>,
}

#[derive(Default)]
struct HubState {
    sources: Vec<SourceStatus>,
    exported: BTreeMap<SourceId, Exported>,
    mail: Mail,
    leases_made: u64,
    waker: Option<Arc<dyn Fn() + Send + Sync>>,
}

/// The driver's end of all its connectors' [`Link`]s.
#[derive(Clone, Default)]
pub struct Hub(Arc<Mutex<HubState>>, Option<Arc<EventQueue>>);

impl Hub {
    /// A hub whose connectors announce to `events`.
    pub fn with_events(events: EventQueue) -> Self {
        Self(Arc::default(), Some(Arc::new(events)))
    }

    /// The cache events, if they are on.
    pub fn events(&self) -> Option<&Arc<EventQueue>> {
        self.1.as_ref()
    }

    /// Has a gauge follow the status of `source`.
    pub fn export_status(&self, source: SourceId) {
        let link = self.link(source);
        let healthy = link.gauge(HEALTHY);
        link.update(|source, exported| {
            healthy.set((source.status == Status::Healthy).into());
            exported.healthy = Some(healthy);
        });
    }

    /// Calls `waker` whenever there is news.
    pub fn set_waker(&self, waker: impl Fn() + Send + Sync + 'static) {
        self.0.lock().waker = Some(Arc::new(waker));
    }

    /// Takes the mail.
    pub fn take_mail(&self) -> Mail {
        std::mem::take(&mut self.0.lock().mail)
    }

    /// Whether there is any.
    pub fn has_mail(&self) -> bool {
        let mail = &self.0.lock().mail;
        !mail.messages.is_empty() || !mail.ended_leases.is_empty()
    }

    /// Every connector, in order of their ids.
    pub fn sources(&self) -> Vec<SourceStatus> {
        self.0.lock().sources.clone()
    }

    /// The link of one connector.
    pub fn link(&self, source: SourceId) -> Link {
        Link { hub: self.clone(), source }
    }

    /// Wakes the engine.
    pub fn wake(&self) {
        let waker = self.0.lock().waker.clone();
        if let Some(wake) = waker {
            wake();
        }
    }

    pub(super) fn add(&self, name: &str, parent: Option<SourceId>) -> (String, Link) {
        let sources = &mut self.0.lock().sources;
        let (mut unique, mut number) = (name.to_owned(), 1);
        while sources.iter().any(|source| source.name == unique) {
            number += 1;
            unique = format!("{name}#{number}");
        }
        sources.push(SourceStatus {
            name: unique.clone(),
            parent,
            status: Status::Healthy,
            endpoint: None,
            counters: BTreeMap::new(),
            remarks: Vec::new(),
        });
        (unique, self.link(SourceId::new(sources.len() as u32 - 1)))
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").finish_non_exhaustive()
    }
}

/// A scheduler half's line to the driver. It works from any thread and bypasses every wrapper.
#[derive(Clone, Debug)]
pub struct Link {
    pub(super) hub: Hub,
    pub(super) source: SourceId,
}

impl Link {
    /// Sends a message to this connector's half on every rank, with the next step.
    pub fn tell_workers(&self, message: Payload) {
        self.hub.0.lock().mail.messages.push((self.source, message));
        self.wake();
    }

    /// Adds to one of this connector's counters.
    pub fn count(&self, counter: &str, amount: u64) {
        self.update(|source, exported| {
            match source.counters.get_mut(counter) {
                Some(total) => *total = total.saturating_add(amount),
                None => drop(source.counters.insert(counter.to_owned(), amount)),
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

    /// Adds `remark` to this connector's [`SourceStatus::remarks`] if it `holds`, or else removes it.
    pub fn set_remark(&self, remark: &str, holds: bool) {
        self.update(|source, _| {
            source.remarks.retain(|made| made != remark);
            source.remarks.extend(holds.then(|| remark.to_owned()));
        });
    }

    /// Adds `remark` to this connector's [`SourceStatus::remarks`] when it or one of its jobs next
    /// counts in `counter`. That is how the health shows what only the ranks know.
    pub fn remark_once_counted(&self, counter: &'static str, remark: &'static str) {
        self.update(|_, exported| {
            exported.remarks.insert(counter, remark);
        });
    }

    /// Has `metric` follow one of this connector's counters, whether it or its jobs count there.
    /// Call it while the scheduler half is built, which is when the host's recorder is in place.
    pub fn export(&self, counter: &'static str, metric: Metric) {
        let metric = metric.counter(self.name());
        self.update(|source, exported| {
            exported.counters.entry(counter).or_insert_with(|| {
                metric.increment(source.counters.get(counter).copied().unwrap_or(0));
                metric
            });
        });
    }

    /// A gauge of this connector's. Make it while the scheduler half is built.
    pub fn gauge(&self, metric: Metric) -> Gauge {
        metric.gauge(self.name())
    }

    /// Says whether this connector can serve. A panic is never forgiven.
    pub fn set_status(&self, status: Status) {
        self.update(|source, exported| match &source.status {
            Status::Unhealthy(error) if error.kind() == crate::ErrorKind::Panicked => {}
            _ => {
                exported.healthy.iter().for_each(|up| up.set((status == Status::Healthy).into()));
                source.status = status;
            }
        });
        self.wake();
    }

    /// Says where peers reach this connector.
    pub fn set_endpoint(&self, address: impl Into<String>) {
        self.update(|source, _| source.endpoint = Some(address.into()));
    }

    /// Wakes an idle engine, as when a pending lookup has its answer.
    pub fn wake(&self) {
        self.hub.wake();
    }

    /// A save that keeps `coverage` readable for a peer. No budget holds it back. Its jobs are
    /// asked to stop when the [`Lease`] is dropped, or after `longest_life`.
    pub fn lease(&self, coverage: Coverage, task: Task, longest_life: Duration) -> (Save, Lease) {
        let mut state = self.hub.0.lock();
        state.leases_made += 1;
        let mut save = Save::new(coverage, task);
        save.lease = Some((state.leases_made, longest_life));
        (save, Lease { hub: self.hub.clone(), id: state.leases_made })
    }

    fn name(&self) -> String {
        let sources = &self.hub.0.lock().sources;
        sources.get(self.source.index()).map(|source| source.name.clone()).unwrap_or_default()
    }

    fn update(&self, change: impl FnOnce(&mut SourceStatus, &mut Exported)) {
        let HubState { sources, exported, .. } = &mut *self.hub.0.lock();
        if let Some(source) = sources.get_mut(self.source.index()) {
            change(source, exported.entry(self.source).or_default());
        }
    }
}

/// Keeps the jobs of a [`Link::lease`] running.
#[derive(Debug)]
#[must_use = "dropping it ends the lease"]
pub struct Lease {
    hub: Hub,
    id: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.hub.0.lock().mail.ended_leases.push(self.id);
        self.hub.wake();
    }
}
