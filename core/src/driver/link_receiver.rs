//! The driver's end of the connectors' [`Link`]s.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::EventQueue;
use crate::connector::{Gauge, Link, Metric, SourceStatus, Status};
use crate::{Error, Payload, SourceId};

const HEALTHY: Metric = Metric::new("kvrelay_healthy", "1 while the connector can serve, else 0.");

/// What connectors have sent since the scheduler's last step.
#[derive(Debug, Default)]
pub struct LinkMessages {
    /// Messages for the worker connectors, each with its sender.
    pub for_workers: Vec<(SourceId, Payload)>,
    /// The ids of the leases that connectors have ended.
    pub ended_leases: Vec<u64>,
}

/// The metrics and remarks that follow one connector's counters and status.
#[derive(Default)]
pub(crate) struct Exported {
    pub(crate) counters: BTreeMap<&'static str, metrics::Counter>,
    healthy: Option<Gauge>,
    /// See [`LinkReceiver::set_outage`].
    has_outage: bool,
    pub(crate) remarks: BTreeMap<&'static str, &'static str>,
    pub(crate) summary: String,
}

impl Exported {
    pub(crate) fn update_healthy(&self, status: &Status) {
        if let Some(healthy) = &self.healthy {
            healthy.set((*status == Status::Healthy && !self.has_outage).into());
        }
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) sources: Vec<SourceStatus>,
    pub(crate) exported: BTreeMap<SourceId, Exported>,
    pub(crate) messages: LinkMessages,
    pub(crate) leases_made: u64,
    waker: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl State {
    fn describe(&self, id: SourceId) -> String {
        let mut text = self.sources.get(id.index()).map(|it| it.name.clone()).unwrap_or_default();
        if let Some(exported) = self.exported.get(&id).filter(|it| !it.summary.is_empty()) {
            text += &format!(" ({})", exported.summary);
        }
        let all = (0..).map(SourceId::new).zip(&self.sources);
        let children = all.filter(|(_, source)| source.parent == Some(id));
        let children = Vec::from_iter(children.map(|(child, _)| self.describe(child)));
        if !children.is_empty() {
            text += &format!(" [{}]", children.join(", "));
        }
        text
    }
}

/// The driver's end of all its connectors' [`Link`]s.
#[derive(Clone, Default)]
pub struct LinkReceiver {
    pub(crate) state: Arc<Mutex<State>>,
    events: Option<Arc<EventQueue>>,
}

impl LinkReceiver {
    /// A receiver whose connectors send their cache events to `events`.
    pub fn with_events(events: EventQueue) -> Self {
        Self { state: Arc::default(), events: Some(Arc::new(events)) }
    }

    /// The cache events, if they are on.
    pub fn events(&self) -> Option<&Arc<EventQueue>> {
        self.events.as_ref()
    }

    /// Exports the status of `source` as the gauge `kvrelay_healthy`.
    pub fn export_status(&self, source: SourceId) {
        let link = self.link(source);
        let healthy = link.gauge(HEALTHY);
        link.update(|source, exported| {
            exported.healthy = Some(healthy);
            exported.update_healthy(&source.status);
        });
    }

    /// While some rank can run no job, `kvrelay_healthy` of `source` is 0, whatever its own status.
    pub fn set_outage(&self, source: SourceId, outage: Option<Error>) {
        let mut changed_for = None;
        self.link(source).update(|source, exported| {
            if std::mem::replace(&mut exported.has_outage, outage.is_some()) != outage.is_some() {
                changed_for = Some(source.name.clone());
            }
            exported.update_healthy(&source.status);
        });
        match (changed_for, outage) {
            (Some(connector), Some(error)) => {
                tracing::warn!(connector, %error, "a connector is unhealthy")
            }
            (Some(connector), None) => tracing::info!(connector, "the ranks can run jobs again"),
            (None, _) => {}
        }
    }

    /// The name of `source`, its [summary](Link::set_summary) in parentheses, and its children in brackets.
    pub fn describe(&self, source: SourceId) -> String {
        self.state.lock().describe(source)
    }

    /// Calls `waker` whenever a connector has something for the engine.
    pub fn set_waker(&self, waker: impl Fn() + Send + Sync + 'static) {
        self.state.lock().waker = Some(Arc::new(waker));
    }

    /// Takes what connectors have sent.
    pub fn take_messages(&self) -> LinkMessages {
        std::mem::take(&mut self.state.lock().messages)
    }

    /// Whether connectors have sent something that has not been taken.
    pub fn has_messages(&self) -> bool {
        let messages = &self.state.lock().messages;
        !messages.for_workers.is_empty() || !messages.ended_leases.is_empty()
    }

    /// Every connector, in order of their ids.
    pub fn sources(&self) -> Vec<SourceStatus> {
        self.state.lock().sources.clone()
    }

    /// The link of one connector.
    pub fn link(&self, source: SourceId) -> Link {
        Link { receiver: self.clone(), source }
    }

    /// Wakes the engine.
    pub fn wake(&self) {
        let waker = self.state.lock().waker.clone();
        if let Some(wake) = waker {
            wake();
        }
    }

    /// Adds a connector, and returns its unique name with its link.
    pub(crate) fn add(&self, name: &str, parent: Option<SourceId>) -> (String, Link) {
        let sources = &mut self.state.lock().sources;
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

impl fmt::Debug for LinkReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LinkReceiver").finish_non_exhaustive()
    }
}
