//! The driver's metrics. All are registered at start-up, so a step only updates what it changes.

use std::time::Duration;

use kvrelay_core::connector::Metric;
use kvrelay_core::driver::{LinkReceiver, LogMeter};
use kvrelay_core::{Error, SourceId};
use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};

use super::stats::{Stats, Usage};
use crate::messages::Hello;

/// What the driver counts for each connector.
const COUNTERS: [(&str, Metric); 5] = [
    (
        "bytes_loaded",
        Metric::new(
            "kvrelay_loaded_bytes_total",
            "Bytes of cache that successful load jobs wrote, on all ranks.",
        ),
    ),
    (
        "bytes_saved",
        Metric::new(
            "kvrelay_saved_bytes_total",
            "Bytes of cache that successful save jobs read, on all ranks.",
        ),
    ),
    (
        "jobs_failed",
        Metric::new(
            "kvrelay_job_failures_total",
            "Loads, saves and leases that failed in the connector.",
        ),
    ),
    ("saves_dropped", Metric::new("kvrelay_saves_dropped_total", "Saves that never ran.")),
    (
        "events_dropped",
        Metric::new("kvrelay_events_dropped_total", "Cache events that found the queue full."),
    ),
];

/// A count that both [`Stats`] and the host's metrics show.
pub(super) struct Count {
    total: u64,
    metric: Counter,
}

impl Count {
    pub(super) fn increment(&mut self) {
        self.total += 1;
        self.metric.increment(1);
    }
}

/// The label `kind` of the gauges of held blocks.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    Load,
    Save,
    Lease,
}

impl Transfer {
    const ALL: [Self; 3] = [Self::Load, Self::Save, Self::Lease];

    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Load => "load",
            Self::Save => "save",
            Self::Lease => "lease",
        }
    }
}

/// The label `cause` of `kvrelay_hits_lost_total`.
#[derive(Clone, Copy)]
pub(super) enum LossCause {
    LookupTimeout,
    OfferIgnored,
    LoadFailure,
    LoadTimeout,
    NoRemotePrefill,
}

/// In the order of [`LossCause`].
const LOSS_CAUSES: [&str; 5] =
    ["lookup_timeout", "offer_ignored", "load_failure", "load_timeout", "no_remote_prefill"];

pub(super) struct Metrics {
    usage: Usage,
    /// Computed, found locally, and loaded.
    prompt_tokens: [Counter; 3],
    pub(super) failed_loads: Count,
    pub(super) loads_timed_out: Count,
    pub(super) loads_taken_over: Count,
    pub(super) lookups_timed_out: Count,
    pub(super) remote_prefills_missed: Count,
    pub(super) handoffs_missed: Count,
    calls_refused: Count,
    last_refusal: Option<Error>,
    pub(super) lookup_wait: Histogram,
    pub(super) ranks_gone: Gauge,
    connectors: Vec<ConnectorMetrics>,
    _suppressed_messages: LogMeter,
}

struct ConnectorMetrics {
    name: String,
    loaded_tokens: Counter,
    /// For each [`LossCause`].
    hits_lost: [Counter; 5],
    load_duration: Histogram,
    save_duration: Histogram,
    /// Jobs and their blocks: for each [`Transfer`].
    holds: [(Gauge, Gauge); 3],
    quarantined: Gauge,
}

/// An amount that is added to a gauge until this guard is dropped.
pub(super) struct GaugeGuard(Gauge, f64);

impl GaugeGuard {
    fn add(gauge: &Gauge, amount: usize) -> Self {
        gauge.increment(amount as f64);
        Self(gauge.clone(), amount as f64)
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.decrement(self.1);
    }
}

impl Metrics {
    pub(super) fn register(links: &LinkReceiver, hellos: &[Hello]) -> Self {
        let counter = |name: &'static str, help: &'static str| {
            describe_counter!(name, Unit::Count, help);
            Count { total: 0, metric: counter!(name) }
        };
        describe_counter!(
            "kvrelay_prompt_tokens_total",
            Unit::Count,
            "Prompt tokens by source. A request counts once, as it first ran."
        );
        describe_histogram!(
            "kvrelay_lookup_wait_seconds",
            Unit::Seconds,
            "How long a request waited for a lookup that was not answered at once."
        );
        describe_gauge!(
            "kvrelay_ranks_gone",
            Unit::Count,
            "Ranks that the engine has declared gone. With any, no job starts."
        );
        let paths_off = counter(
            "kvrelay_fast_paths_off_total",
            "Fast paths of the ranks' GPUs that a check at start-up turned off for loads, saves or both.",
        );
        paths_off
            .metric
            .increment(hellos.iter().map(|hello| u64::from(hello.fast_paths_off)).sum());
        let sources = (0..).map(SourceId::new).zip(links.sources());
        Self {
            usage: Usage::default(),
            last_refusal: None,
            prompt_tokens: ["local_compute", "local_cache_hit", "external_kv_transfer"]
                .map(|source| counter!("kvrelay_prompt_tokens_total", "source" => source)),
            failed_loads: counter(
                "kvrelay_load_failures_total",
                "Loads of a request that ended failed or short, other than by being cancelled.",
            ),
            loads_timed_out: counter(
                "kvrelay_load_timeouts_total",
                "Loads that passed load_timeout_s.",
            ),
            loads_taken_over: counter(
                "kvrelay_load_takeovers_total",
                "Failed load jobs that another connector took over in place.",
            ),
            lookups_timed_out: counter(
                "kvrelay_lookup_timeouts_total",
                "Lookups that went ahead after lookup_timeout_s.",
            ),
            remote_prefills_missed: counter(
                "kvrelay_remote_prefills_missed_total",
                "Requests that asked for a remote prefill and ran without one.",
            ),
            handoffs_missed: counter(
                "kvrelay_handoffs_missed_total",
                "Requests that asked to be handed off and were not.",
            ),
            calls_refused: counter(
                "kvrelay_calls_refused_total",
                "Calls of the engine that were refused as misuse.",
            ),
            lookup_wait: histogram!("kvrelay_lookup_wait_seconds"),
            ranks_gone: gauge!("kvrelay_ranks_gone"),
            connectors: sources
                .map(|(id, source)| ConnectorMetrics::register(links, id, source.name))
                .collect(),
            _suppressed_messages: LogMeter::register(),
        }
    }

    /// The counts that are kept here. The other parts of the scheduler fill in the rest.
    pub(super) fn stats(&self) -> Stats {
        Stats {
            usage: self.usage.clone(),
            failed_loads: self.failed_loads.total,
            loads_timed_out: self.loads_timed_out.total,
            loads_taken_over: self.loads_taken_over.total,
            lookups_timed_out: self.lookups_timed_out.total,
            remote_prefills_missed: self.remote_prefills_missed.total,
            handoffs_missed: self.handoffs_missed.total,
            calls_refused: self.calls_refused.total,
            last_refusal: self.last_refusal.clone(),
            ..Stats::default()
        }
    }

    pub(super) fn count_refused_call(&mut self, error: &Error) {
        self.calls_refused.increment();
        self.last_refusal = Some(error.clone());
    }

    pub(super) fn count_prompt(&mut self, usage: &Usage) {
        self.usage += usage;
        let tokens = [usage.local_compute, usage.local_cache_hit, usage.external_kv_transfer];
        for (total, tokens) in self.prompt_tokens.iter().zip(tokens) {
            total.increment(tokens);
        }
        for connector in &self.connectors {
            if let Some(tokens) = usage.by_connector.get(&connector.name) {
                connector.loaded_tokens.increment(*tokens);
            }
        }
    }

    pub(super) fn count_lost_hit(&self, source: SourceId, cause: LossCause) {
        if let Some(connector) = self.connectors.get(source.index()) {
            connector.hits_lost[cause as usize].increment(1);
        }
    }

    /// Counts a job and its `blocks` as held, until the guards are dropped.
    pub(super) fn track_job(
        &self,
        source: SourceId,
        kind: Transfer,
        blocks: usize,
    ) -> Vec<GaugeGuard> {
        let Some(connector) = self.connectors.get(source.index()) else { return Vec::new() };
        let (jobs, held_blocks) = &connector.holds[kind as usize];
        vec![GaugeGuard::add(jobs, 1), GaugeGuard::add(held_blocks, blocks)]
    }

    /// Counts a job as quarantined, until the guard is dropped.
    pub(super) fn quarantine(&self, source: SourceId) -> Option<GaugeGuard> {
        Some(GaugeGuard::add(&self.connectors.get(source.index())?.quarantined, 1))
    }

    pub(super) fn record_duration(&self, source: SourceId, kind: Transfer, elapsed: Duration) {
        match (self.connectors.get(source.index()), kind) {
            (Some(connector), Transfer::Load) => connector.load_duration.record(elapsed),
            (Some(connector), Transfer::Save) => connector.save_duration.record(elapsed),
            _ => {}
        }
    }
}

impl ConnectorMetrics {
    fn register(links: &LinkReceiver, source: SourceId, name: String) -> Self {
        links.export_status(source);
        for (counter, metric) in COUNTERS {
            links.link(source).export(counter, metric);
        }
        describe_counter!(
            "kvrelay_loaded_tokens_total",
            Unit::Count,
            "Prompt tokens that the connector loaded."
        );
        describe_counter!(
            "kvrelay_hits_lost_total",
            Unit::Count,
            "Requests that did not get a hit from the connector, because of a fault."
        );
        describe_histogram!(
            "kvrelay_load_duration_seconds",
            Unit::Seconds,
            "How long a successful load job ran, on its slowest rank."
        );
        describe_histogram!(
            "kvrelay_save_duration_seconds",
            Unit::Seconds,
            "How long a successful save job ran, on its slowest rank."
        );
        describe_gauge!("kvrelay_holds", Unit::Count, "Jobs that hold blocks now.");
        describe_gauge!(
            "kvrelay_held_blocks",
            Unit::Count,
            "The blocks of those jobs. One that two jobs hold counts twice."
        );
        describe_gauge!(
            "kvrelay_quarantined_jobs",
            Unit::Count,
            "Jobs that keep blocks pinned now although their loads were given up."
        );
        let labels = [("connector", name.clone())];
        Self {
            loaded_tokens: counter!("kvrelay_loaded_tokens_total", &labels),
            hits_lost: LOSS_CAUSES.map(|cause| {
                counter!("kvrelay_hits_lost_total", "connector" => name.clone(), "cause" => cause)
            }),
            load_duration: histogram!("kvrelay_load_duration_seconds", &labels),
            save_duration: histogram!("kvrelay_save_duration_seconds", &labels),
            holds: Transfer::ALL.map(|kind| {
                let labels = [("connector", name.clone()), ("kind", kind.label().to_owned())];
                (gauge!("kvrelay_holds", &labels), gauge!("kvrelay_held_blocks", &labels))
            }),
            quarantined: gauge!("kvrelay_quarantined_jobs", &labels),
            name,
        }
    }
}
