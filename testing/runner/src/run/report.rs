//! What a run found.

use std::collections::BTreeMap;
use std::time::Duration;

use kvrelay::connector::Status;
use kvrelay::{Error, Usage};
use kvrelay_testing_engine::{EngineCounts, RequestOutcome, Side};
use serde::{Deserialize, Serialize};

use crate::scenario::Fault;

/// What one replica did, from one start until it ended or was killed.
pub(super) struct ReplicaRun {
    pub(super) side: Side,
    number: usize,
    pub(super) counts: EngineCounts,
    /// The counts were taken with nothing left to do, so any block in use has leaked.
    pub(super) settled: bool,
    pub(super) failure: Option<Error>,
}

impl ReplicaRun {
    pub(super) fn new(side: Side, number: usize) -> Self {
        Self { side, number, counts: EngineCounts::default(), settled: false, failure: None }
    }

    fn faults(&self) -> impl Iterator<Item = String> {
        let (ours, drivers) = (&self.counts.usage, &self.counts.stats.usage);
        let mut expected = ours.clone();
        expected.by_connector.clone_from(&drivers.by_connector);
        let counts_agree = expected == *drivers
            && drivers.by_connector.values().sum::<u64>() == ours.external_kv_transfer;
        let miscount = (!counts_agree)
            .then(|| format!("the engine counted {ours:?}, and the driver {drivers:?}"));
        let failure = self.failure.as_ref().map(Error::to_string);
        [failure, miscount, self.counts.verification.first_wrong.clone()]
            .into_iter()
            .flatten()
            .map(|fault| self.locate(&fault))
    }

    fn warnings(&self) -> impl Iterator<Item = String> {
        self.counts.health.connectors.iter().flat_map(|connector| {
            let outage = match &connector.status {
                Status::NotReady(error) | Status::Unhealthy(error) => {
                    Some(error.clone().in_connector(&connector.name).to_string())
                }
                _ => None,
            };
            let remarks =
                connector.remarks.iter().map(|text| format!("{}: {text}", connector.name));
            outage.into_iter().chain(remarks).map(|text| self.locate(&text))
        })
    }

    fn locate(&self, text: &str) -> String {
        format!("{} replica {}: {text}", self.side, self.number)
    }
}

/// What the router has seen.
#[derive(Default)]
pub(super) struct RouterStats {
    pub(super) requests: RequestCounts,
    first_failure: Option<String>,
    first_tokens: Vec<Duration>,
    pub(super) injected: Vec<InjectedFault>,
    /// A fault that was to come during a read, when no read came.
    pub(super) not_injected: Option<Fault>,
}

impl RouterStats {
    pub(super) fn record(&mut self, outcome: &RequestOutcome, first_token: Option<Duration>) {
        self.first_tokens.extend(first_token);
        match outcome {
            RequestOutcome::Completed(_) => self.requests.completed += 1,
            RequestOutcome::Aborted => self.requests.aborted += 1,
            RequestOutcome::Failed(why) => {
                self.requests.failed += 1;
                self.first_failure.get_or_insert_with(|| format!("a request failed: {why}"));
            }
        }
    }
}

/// How far a read had come when a fault struck.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct HeldRead {
    pub(super) bytes_landed: u64,
    pub(super) bytes: u64,
}

/// A fault that has struck.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct InjectedFault {
    #[serde(flatten)]
    fault: Fault,
    read: Option<HeldRead>,
    /// The decoders' token counts at that moment, to tell what came before the fault from what came
    /// after.
    decode: Usage,
}

impl InjectedFault {
    pub(super) fn new(fault: Fault, read: Option<HeldRead>, runs: &[ReplicaRun]) -> Self {
        let mut so_far = RunReport::default();
        for run in runs {
            so_far.add(run);
        }
        Self { fault, read, decode: so_far.engines.decode }
    }
}

/// How the requests ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RequestCounts {
    /// They ran to their end.
    pub completed: u64,
    /// The workload aborted them.
    pub aborted: u64,
    /// They ended in an error.
    pub failed: u64,
}

impl RequestCounts {
    pub(super) fn total(&self) -> u64 {
        self.completed + self.aborted + self.failed
    }
}

/// Prompt tokens by source, summed over each engine's replicas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Engines {
    /// The prefiller's, if the scenario has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill: Option<Usage>,
    /// The decoder's.
    pub decode: Usage,
}

/// A latency, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50: f64,
    /// The 99th percentile.
    pub p99: f64,
}

/// What a run found. Figures are summed over all replicas and ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RunReport {
    /// How the requests ended.
    pub requests: RequestCounts,
    /// Where their prompts' KV came from.
    pub engines: Engines,
    /// Bytes that loads delivered, and that the engines compared with what they must be.
    pub bytes_verified: u64,
    /// Bytes that were wrong: loaded ones, those that a load must zero, and those that it must not
    /// touch.
    pub bytes_wrong: u64,
    /// Bytes that reached a decoder before the prefiller had computed the whole prompt.
    pub bytes_streamed: u64,
    /// Blocks still in use when nothing was left to do.
    pub blocks_leaked: u64,
    /// Leases that no decoder released in time.
    pub leases_expired: u64,
    /// Loads that ended in failure.
    pub failed_loads: u64,
    /// Saves that never ran.
    pub saves_dropped: u64,
    /// Lookups that went ahead without a connector's answer.
    pub lookups_timed_out: u64,
    /// Failed jobs that another connector took over in place.
    pub loads_taken_over: u64,
    /// Requests that asked for a remote prefill and ran without one.
    pub remote_prefills_missed: u64,
    /// Requests that asked to be handed off and were not.
    pub handoffs_missed: u64,
    /// Requests that lost their blocks to others and started over.
    pub preemptions: u64,
    /// Draft tokens that were accepted.
    pub drafts_accepted: u64,
    /// Draft tokens that were rejected, after their KV had been written.
    pub drafts_rejected: u64,
    /// The connectors' own counters, by name.
    pub counters: BTreeMap<String, u64>,
    /// The time from the first request to the end of the last transfer.
    pub seconds: f64,
    /// The bytes of successful load jobs over the time that they took, in GB/s.
    pub load_gb_per_second: Option<f64>,
    /// The time from a request's start to its decoder's first token.
    pub ttft_ms: Option<Latency>,
    /// What went wrong, in words: the first wrong byte, a failed request, a replica that died.
    pub errors: Vec<String>,
    /// Connectors that were out of service at the end, the remarks in their health, and any
    /// `during_read` fault for which no read came.
    pub warnings: Vec<String>,
    faults: Vec<InjectedFault>,
}

impl RunReport {
    /// Whether no request failed, no byte was wrong, no block leaked and no replica broke.
    pub fn is_ok(&self) -> bool {
        self.requests.failed == 0
            && self.bytes_wrong == 0
            && self.blocks_leaked == 0
            && self.errors.is_empty()
    }

    /// One of the [`counters`](Self::counters), or 0.
    pub fn counter(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    pub(super) fn new(
        mut router_stats: RouterStats,
        runs: &[ReplicaRun],
        elapsed: Duration,
    ) -> Self {
        let mut report = Self {
            requests: router_stats.requests,
            seconds: elapsed.as_secs_f64(),
            ..Self::default()
        };
        for run in runs {
            report.add(run);
        }
        report.errors.extend(router_stats.first_failure);
        report.faults = router_stats.injected;
        report.warnings.extend(router_stats.not_injected.map(|Fault { engine, replica, .. }| {
            format!("{engine} replica {replica}: no read came for its fault, so neither that nor any later one struck")
        }));
        report.leases_expired = report.counter("leases_expired");
        report.bytes_streamed = report.counter("bytes_streamed");
        let microseconds = report.counter("load_microseconds");
        report.load_gb_per_second = (microseconds > 0)
            .then(|| report.counter("bytes_loaded") as f64 / microseconds as f64 / 1e3);

        let times = &mut router_stats.first_tokens;
        times.sort_unstable();
        let percentile =
            |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
        report.ttft_ms =
            (!times.is_empty()).then(|| Latency { p50: percentile(50), p99: percentile(99) });
        report
    }

    fn add(&mut self, run: &ReplicaRun) {
        let EngineCounts { usage, verification, preemptions, blocks_in_use, stats, health, .. } =
            &run.counts;
        let mut usage = usage.clone();
        usage.by_connector.clone_from(&stats.usage.by_connector);
        *match run.side {
            Side::Prefill => self.engines.prefill.get_or_insert_default(),
            Side::Decode => &mut self.engines.decode,
        } += &usage;
        self.bytes_verified += verification.bytes_verified;
        self.bytes_wrong += verification.bytes_wrong;
        self.blocks_leaked += if run.settled { *blocks_in_use } else { 0 };
        self.failed_loads += stats.failed_loads;
        self.saves_dropped += stats.saves_dropped;
        self.lookups_timed_out += stats.lookups_timed_out;
        self.loads_taken_over += stats.loads_taken_over;
        self.remote_prefills_missed += stats.remote_prefills_missed;
        self.handoffs_missed += stats.handoffs_missed;
        self.preemptions += preemptions;
        self.drafts_accepted += run.counts.drafts_accepted;
        self.drafts_rejected += run.counts.drafts_rejected;
        for (name, amount) in health.connectors.iter().flat_map(|connector| &connector.counters) {
            *self.counters.entry(name.clone()).or_default() += amount;
        }
        self.errors.extend(run.faults());
        for warning in run.warnings() {
            // A replica that is restarted would repeat its remarks.
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}
