//! What the driver has counted, and whether its connectors can serve.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use kvrelay_core::connector::{SourceStatus, Status};
use kvrelay_core::{CacheSpec, Coverage, Error};
use serde::{Deserialize, Serialize};

use super::Scheduler;
use super::request::Tracked;

/// Prompt tokens by source. The three sources add up to the prompt, and the connectors to the
/// third. A request counts once, as it first ran.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// All of them.
    pub prompt_tokens: u64,
    /// Those that the engine computed.
    pub local_compute: u64,
    /// Those that its own cache had.
    pub local_cache_hit: u64,
    /// Those that connectors loaded.
    pub external_kv_transfer: u64,
    /// The same, by the connector's name.
    pub by_connector: BTreeMap<String, u64>,
}

impl Usage {
    /// A token is credited to whoever loaded it in the group that needs the most. Tokens that
    /// nobody had to load go to the connector whose share reaches furthest: it made the hit.
    pub(super) fn of_hit(
        cache: &CacheSpec,
        external: Range<u32>,
        shares: &[(&str, &Coverage)],
    ) -> Self {
        let mut usage = Self {
            local_cache_hit: external.start.into(),
            external_kv_transfer: external.len() as u64,
            ..Self::default()
        };
        let Some((widest, _)) =
            cache.groups().min_by_key(|(_, group)| group.needs(external.end).start)
        else {
            return usage;
        };
        let furthest =
            shares.iter().max_by_key(|(_, share)| share.iter().map(|(_, tokens)| tokens.end).max());
        let loaded = |share: &Coverage| {
            share
                .group(widest)
                .within(external.clone())
                .map(|tokens| tokens.len() as u64)
                .sum::<u64>()
        };
        let unloaded =
            usage.external_kv_transfer - shares.iter().map(|(_, share)| loaded(share)).sum::<u64>();
        let credits = shares
            .iter()
            .map(|(name, share)| (name, loaded(share)))
            .chain(furthest.map(|(name, _)| (name, unloaded)));
        for (name, tokens) in credits.filter(|(_, tokens)| *tokens > 0) {
            *usage.by_connector.entry((*name).to_owned()).or_default() += tokens;
        }
        usage
    }
}

impl AddAssign<&Self> for Usage {
    fn add_assign(&mut self, other: &Self) {
        self.prompt_tokens += other.prompt_tokens;
        self.local_compute += other.local_compute;
        self.local_cache_hit += other.local_cache_hit;
        self.external_kv_transfer += other.external_kv_transfer;
        for (name, tokens) in &other.by_connector {
            *self.by_connector.entry(name.clone()).or_default() += tokens;
        }
    }
}

/// The driver's counts since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// Prompt tokens by source.
    pub usage: Usage,
    /// Loads that ended failed or short, other than by being called off.
    pub failed_loads: u64,
    /// Loads that passed `load_timeout_s`.
    pub loads_timed_out: u64,
    /// Failed jobs that another connector took over in place.
    pub loads_taken_over: u64,
    /// Attempts that went ahead after `lookup_timeout_s`.
    pub lookups_timed_out: u64,
    /// Saves that never ran.
    pub saves_dropped: u64,
    /// Requests that asked for a remote prefill, and ran or were refused without one.
    pub remote_prefills_missed: u64,
    /// Requests that asked to be handed off and were not.
    pub handoffs_missed: u64,
    /// Calls for a request that were refused as misuse.
    pub calls_refused: u64,
    /// Why the last of them was.
    pub last_refusal: Option<Error>,
    /// Pins that are on now.
    pub pins: u64,
    /// Jobs that keep blocks pinned now although their loads were given up.
    pub jobs_in_quarantine: u64,
}

/// The state of every connector in a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Health {
    /// The connectors, depth first.
    pub connectors: Vec<SourceStatus>,
}

impl Health {
    /// Whether all can serve.
    pub fn is_healthy(&self) -> bool {
        self.connectors.iter().all(|connector| connector.status == Status::Healthy)
    }

    /// A counter, summed over the connectors.
    pub fn total(&self, counter: &str) -> u64 {
        self.connectors.iter().filter_map(|connector| connector.counters.get(counter)).sum()
    }
}

impl Scheduler {
    /// The counts so far.
    pub fn stats(&self) -> Stats {
        Stats {
            pins: self.holds.pinned(),
            jobs_in_quarantine: self.ledger.stranded_jobs(),
            ..self.stats.clone()
        }
    }

    /// Each connector's status, endpoint and counters.
    pub fn health(&self) -> Health {
        let mut connectors = self.hub.sources();
        if let (Some(error), Some(root)) = (self.ledger.outage(), connectors.first_mut()) {
            root.status = Status::Unhealthy(error);
        }
        Health { connectors }
    }

    /// Counts a call that fails with `error`, since the engine may swallow it.
    pub(super) fn refuse(&mut self, error: Error) -> Error {
        self.stats.calls_refused += 1;
        self.meters.calls_refused.increment(1);
        self.stats.last_refusal = Some(error.clone());
        error
    }

    pub(super) fn count_first_run(&mut self, tracked: &mut Tracked) {
        if tracked.usage.is_some() {
            return;
        }
        let mut usage = std::mem::take(&mut tracked.attempt.hit);
        let skipped = usage.local_cache_hit + usage.external_kv_transfer;
        let len = tracked.attempt.len_at_start;
        usage.prompt_tokens = tracked.handoff.map_or(len, |point| point.stop).into();
        usage.local_compute = usage.prompt_tokens.saturating_sub(skipped);
        self.stats.usage += &usage;
        self.meters.count_prompt(&usage);

        let served = skipped >= self.cache.longest_hit(len).into();
        if let Some(reason) = tracked.remote_prefill.miss().filter(|_| !served) {
            self.stats.remote_prefills_missed += 1;
            self.meters.remote_prefills_missed.increment(1);
            kvrelay_core::warn_limited!(request = tracked.view.name(), %reason, "a request asked for a remote prefill and got none");
        }
        tracked.usage = Some(usage);
    }
}
