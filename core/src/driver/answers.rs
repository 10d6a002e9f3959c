//! A connector's answers, opened up for the scheduler.
//!
//! A composite marks each offer and save with the child that made it. One that is unmarked comes
//! from the `root` of the stack.

use std::time::Duration;

use super::{ConnectorData, Memo};
use crate::connector::{FinishActions, Intent, Load, Lookup, Save, Task};
use crate::{Coverage, Error, Payload, SourceId, TransferParams};

/// Whether a connector will lease the request's KV to a decoder.
pub fn wants_handoff(intent: &Intent) -> bool {
    intent.hand_off
}

/// All that a lookup's offers cover.
pub fn offered(lookup: &Lookup) -> Coverage {
    lookup.offers.iter().flat_map(|offer| offer.coverage.iter()).collect()
}

/// The contents of a [`Lookup`].
#[derive(Debug, Default)]
pub struct LookupAnswer {
    /// The offers, in order of preference.
    pub offers: Vec<SourcedOffer>,
    /// Whether some connector has yet to answer.
    pub pending: bool,
    /// The connectors that have yet to answer, to check an offer, or to save what they expect.
    pub unanswered: Vec<SourceId>,
    /// Whether some connector waits for the remote prefill to start.
    pub awaits_prefill: bool,
    /// What connectors will soon be able to offer.
    pub expected: Coverage,
    /// Why connectors cannot serve the remote prefill that the request asked for.
    pub reasons: Vec<Error>,
}

impl LookupAnswer {
    /// Opens `lookup`.
    pub fn new(root: SourceId, mut lookup: Lookup) -> Self {
        let unanswered = lookup.take_unanswered(root);
        let offers = lookup.offers.into_iter().map(|offer| SourcedOffer {
            source: offer.source.unwrap_or(root),
            coverage: offer.coverage,
            from_prefiller: offer.from_prefiller,
            provisional: offer.provisional,
            least_gain: offer.least_gain,
            guard: offer.guard,
        });
        let Lookup { pending, awaits_prefill, expected, reasons, .. } = lookup;
        Self { offers: offers.collect(), pending, unanswered, awaits_prefill, expected, reasons }
    }
}

/// An [`Offer`](crate::connector::Offer) with the connector that made it.
#[derive(Debug)]
pub struct SourcedOffer {
    /// The connector.
    pub source: SourceId,
    /// What the connector can load.
    pub coverage: Coverage,
    /// Whether this is the remote prefill that the request asked for.
    pub from_prefiller: bool,
    /// Whether the connector is still checking the offer.
    pub provisional: bool,
    /// Set for an offer [of the previous turn](crate::connector::Offer::of_previous_turn).
    pub least_gain: Option<u32>,
    guard: ConnectorData,
}

impl SourcedOffer {
    /// The argument of the connector's `start_load`, for `coverage` out of this offer.
    pub fn load<'a>(&'a self, coverage: &'a Coverage) -> Load<'a> {
        Load { source: self.source, coverage, guard: &self.guard }
    }
}

/// A task's payload for the ranks, and the memo that stays on the scheduler.
pub fn split_task(task: Task) -> (Payload, Memo) {
    (task.payload, Memo { data: task.memo, notes: Vec::new() })
}

/// A [`Save`] with the connector that asked for it.
#[derive(Debug)]
pub struct SourcedSave {
    /// The connector.
    pub source: SourceId,
    /// What the job will read.
    pub coverage: Coverage,
    /// What the job carries.
    pub task: Task,
    /// Set if the job serves a decoder, and so runs until it is stopped.
    pub lease: Option<LeaseTerms>,
}

impl SourcedSave {
    /// Opens each of `saves`.
    pub fn all(root: SourceId, saves: Vec<Save>) -> Vec<Self> {
        let open = |Save { coverage, task, source, lease }| Self {
            source: source.unwrap_or(root),
            coverage,
            task,
            lease,
        };
        saves.into_iter().map(open).collect()
    }
}

/// What ends the job of a lease.
#[derive(Clone, Copy, Debug)]
pub struct LeaseTerms {
    /// Appears in [`LinkMessages::ended_leases`](super::LinkMessages::ended_leases) when the
    /// connector ends the lease.
    pub id: u64,
    /// The scheduler ends the lease itself after this long.
    pub longest_life: Duration,
    /// Set for a [decoder lease](crate::connector::Link::decoder_lease).
    pub on_decoder: bool,
}

/// The contents of a [`FinishActions`].
#[derive(Debug)]
pub struct FinishAnswer {
    /// The last saves and leases.
    pub saves: Vec<SourcedSave>,
    /// The `kv_transfer_params` for the router.
    pub params: TransferParams,
}

impl FinishAnswer {
    /// Opens `actions`.
    pub fn new(root: SourceId, actions: FinishActions) -> Self {
        Self { saves: SourcedSave::all(root, actions.saves), params: actions.params }
    }
}
