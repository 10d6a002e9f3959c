//! What the driver has counted, and whether its connectors can serve.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use kvrelay_core::connector::{SourceStatus, Status};
use kvrelay_core::{CacheSpec, Coverage, Error, SourceId};
use serde::{Deserialize, Serialize};

/// Prompt tokens by where their KV came from. The three sources add up to `prompt_tokens`. A
/// request counts once, as it first ran, however often it is preempted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The tokens of the prompt. On a prefiller with recurrent state, only those up to
    /// [`Request::stop_at`](crate::Request::stop_at) count.
    pub prompt_tokens: u64,
    /// Those that the engine computed.
    pub local_compute: u64,
    /// Those that the engine's own prefix cache had.
    pub local_cache_hit: u64,
    /// Those that connectors loaded.
    pub external_kv_transfer: u64,
    /// `external_kv_transfer`, split by the connector's name.
    pub by_connector: BTreeMap<String, u64>,
}

impl Usage {
    /// The usage of a hit whose tokens `external` come from connectors, which load `shares`.
    ///
    /// A token is credited to the connector that loads it in the group that needs the most tokens.
    /// With only windows and states, nobody loads the early tokens. Those are credited to the
    /// connector whose share reaches furthest, since that share made the hit.
    pub(super) fn of_hit<'a>(
        cache: &CacheSpec,
        external: Range<u32>,
        shares: &[(SourceId, &Coverage)],
        name: impl Fn(SourceId) -> &'a str,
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
            .map(|(source, share)| (source, loaded(share)))
            .chain(furthest.map(|(source, _)| (source, unloaded)));
        for (source, tokens) in credits.filter(|(_, tokens)| *tokens > 0) {
            *usage.by_connector.entry(name(*source).to_owned()).or_default() += tokens;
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
    /// Loads that ended failed or short, other than by being cancelled.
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
    /// The error of the last refused call.
    pub last_refusal: Option<Error>,
    /// Pins that are on now.
    pub pins: u64,
    /// Those of them that keep finished requests for their conversations' next turns.
    #[serde(default)]
    pub decoder_lease_pins: u64,
    /// Jobs that keep blocks pinned now after their loads have failed, because a device may still
    /// be writing.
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
    /// Whether every connector can serve.
    pub fn is_healthy(&self) -> bool {
        self.connectors.iter().all(|connector| connector.status == Status::Healthy)
    }

    /// A counter, summed over the connectors.
    pub fn total(&self, counter: &str) -> u64 {
        self.connectors.iter().filter_map(|connector| connector.counters.get(counter)).sum()
    }
}
