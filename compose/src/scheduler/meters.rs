//! The driver's metrics. All are registered at start-up, so a step only updates what it changes.

use std::time::Duration;

use kvrelay_core::connector::{Hub, Metric};
use kvrelay_core::{LogMeter, SourceId};
use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};

use super::Usage;
use super::ledger::Purpose;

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

pub(super) struct Meters {
    /// Computed, found locally, and loaded.
    prompt_tokens: [Counter; 3],
    pub(super) failed_loads: Counter,
    pub(super) loads_timed_out: Counter,
    pub(super) loads_taken_over: Counter,
    pub(super) lookups_timed_out: Counter,
    pub(super) remote_prefills_missed: Counter,
    pub(super) handoffs_missed: Counter,
    pub(super) calls_refused: Counter,
    pub(super) lookup_wait: Histogram,
    pub(super) ranks_gone: Gauge,
    connectors: Vec<ConnectorMeters>,
    _suppressed_messages: LogMeter,
}

struct ConnectorMeters {
    name: String,
    loaded_tokens: Counter,
    load_duration: Histogram,
    save_duration: Histogram,
    /// Jobs and their blocks: for loads, saves and leases.
    holds: [(Gauge, Gauge); 3],
    quarantined: Gauge,
}

/// A part of a gauge, for as long as it lives.
pub(super) struct Level(Gauge, f64);

impl Level {
    fn of(gauge: &Gauge, amount: usize) -> Self {
        gauge.increment(amount as f64);
        Self(gauge.clone(), amount as f64)
    }
}

impl Drop for Level {
    fn drop(&mut self) {
        self.0.decrement(self.1);
    }
}

impl Meters {
    pub(super) fn register(hub: &Hub) -> Self {
        let counter = |name: &'static str, help: &'static str| {
            describe_counter!(name, Unit::Count, help);
            counter!(name)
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
        let sources = (0..).map(SourceId::new).zip(hub.sources());
        Self {
            prompt_tokens: ["local_compute", "local_cache_hit", "external_kv_transfer"]
                .map(|source| counter!("kvrelay_prompt_tokens_total", "source" => source)),
            failed_loads: counter(
                "kvrelay_load_failures_total",
                "Loads of a request that ended failed or short, other than by being called off.",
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
                .map(|(id, source)| ConnectorMeters::register(hub, id, source.name))
                .collect(),
            _suppressed_messages: LogMeter::register(),
        }
    }

    pub(super) fn count_prompt(&self, usage: &Usage) {
        let tokens = [usage.local_compute, usage.local_cache_hit, usage.external_kv_transfer];
        self.prompt_tokens.iter().zip(tokens).for_each(|(total, tokens)| total.increment(tokens));
        for connector in &self.connectors {
            if let Some(tokens) = usage.by_connector.get(&connector.name) {
                connector.loaded_tokens.increment(*tokens);
            }
        }
    }

    /// Counts a job and its `blocks` until the result is dropped.
    pub(super) fn hold(
        &self,
        source: SourceId,
        purpose: &Purpose,
        blocks: usize,
    ) -> Option<[Level; 2]> {
        let [load, save, lease] = &self.connectors.get(source.index())?.holds;
        let (jobs, held) = match purpose {
            Purpose::Load { .. } => load,
            Purpose::Save { .. } => save,
            Purpose::Lease { .. } => lease,
            Purpose::Zero { .. } => return None,
        };
        Some([Level::of(jobs, 1), Level::of(held, blocks)])
    }

    pub(super) fn quarantine(&self, source: SourceId) -> Option<Level> {
        Some(Level::of(&self.connectors.get(source.index())?.quarantined, 1))
    }

    pub(super) fn time(&self, source: SourceId, purpose: &Purpose, elapsed: Duration) {
        match (self.connectors.get(source.index()), purpose) {
            (Some(meters), Purpose::Load { .. }) => meters.load_duration.record(elapsed),
            (Some(meters), Purpose::Save { .. }) => meters.save_duration.record(elapsed),
            _ => {}
        }
    }
}

impl ConnectorMeters {
    fn register(hub: &Hub, source: SourceId, name: String) -> Self {
        hub.export_status(source);
        COUNTERS.into_iter().for_each(|(counter, metric)| hub.link(source).export(counter, metric));
        describe_counter!(
            "kvrelay_loaded_tokens_total",
            Unit::Count,
            "Prompt tokens that the connector loaded."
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
            load_duration: histogram!("kvrelay_load_duration_seconds", &labels),
            save_duration: histogram!("kvrelay_save_duration_seconds", &labels),
            holds: ["load", "save", "lease"].map(|kind| {
                let labels = [("connector", name.clone()), ("kind", kind.to_owned())];
                (gauge!("kvrelay_holds", &labels), gauge!("kvrelay_held_blocks", &labels))
            }),
            quarantined: gauge!("kvrelay_quarantined_jobs", &labels),
            name,
        }
    }
}
