//! The requests and replies. Every request is idempotent, and its reply is a `Result<T, Refusal>`.
//!
//! MessagePack encodes an enum variant by its name and a struct by the order of its fields. So
//! renaming a variant or reordering fields here changes the protocol.

use std::ops::Range;

use kvrelay_core::geometry::{CacheLayout, RankLayout};
use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{CacheIdentity, CacheSpec, Error, ErrorKind, Key, RegionId, Result, ensure};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Address;
use super::limits::by_rank;
use crate::push::TransferId;
use crate::secret::Nonce;

/// A request to an engine's scheduler.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineRequest {
    /// Replies with the engine's incarnation.
    Ping,
    /// Replies with an [`EngineDescription`].
    Describe,
    /// Makes or renews a claim. Replies with the `Duration` for which the claim is valid.
    Claim { lease: Nonce, claim: Nonce, prefix: Key },
    /// Ends a claim. If `claim` is `None`, ends the lease unless somebody has claimed it.
    Release { lease: Nonce, claim: Option<Nonce> },
    /// Replies with the [`PrefillState`] of the request that has this id and this prompt. Without a
    /// prompt, says that the decoder has turned its request away, so the id's unclaimed leases can end.
    Find { transfer: TransferId, prompt: Option<Key> },
}

/// How far a prefill request has come. One that has ended without a lease gives an error.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PrefillState {
    /// No request with that id has arrived.
    Absent,
    /// Only requests with other prompts have that id.
    OtherPrompt,
    Queued,
    /// Has the signed handle of the lease that the request will end with.
    Started(String),
}

/// A request to one prefill rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RankRequest {
    /// Replies with `()`.
    Ping,
    /// Waits until the lease's KV is final on this rank, and replies with a list of `RemoteBlocks`.
    /// `prefix` is the key of the prompt, as the decoder computed it.
    Open { lease: Nonce, prefix: Key },
    /// Replies with `()`, followed by the raw bytes of the runs. A run is a region, an offset and a
    /// length.
    Read { lease: Nonce, runs: Vec<(RegionId, u64, u64)> },
    /// Replies with `()` if the lease is still valid, which means that no block has changed since
    /// `Open`.
    Confirm { lease: Nonce },
    /// Waits for the part of a streamed lease that has the token `from`, or for the lease itself.
    /// Replies with a [`StreamState`].
    Follow { lease: Nonce, prefix: Key, from: u32 },
    /// Like `Confirm`, for a part of `lease`. Replies whether the rank is still computing the prompt.
    ConfirmPart { lease: Nonce, part: Nonce },
}

/// What can be read next of a streamed lease.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum StreamState {
    /// Nothing yet. Ask again.
    Waiting,
    /// The lease `part` has `tokens` of each full-attention group, and is open.
    Part { part: Nonce, tokens: Range<u32>, blocks: Vec<RemoteBlocks> },
    /// The prefill has finished, so the lease itself can be opened.
    Finished,
}

/// The error in a reply. It is a type of its own so that [`Error`] can gain fields without changing
/// the protocol.
#[derive(Serialize, Deserialize)]
pub(crate) struct Refusal {
    kind: ErrorKind,
    pub(super) message: String,
    connector: Option<String>,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let connector = error.connector().map(str::to_owned);
        Self { kind: error.kind(), message: error.to_string(), connector }
    }
}

/// Where a prefill rank listens, and what its [transport](crate::Transport::description) tells peers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankDescription {
    pub(crate) address: Address,
    #[serde(with = "serde_bytes")]
    pub(crate) transport: Vec<u8>,
}

/// Everything that a peer needs to plan its copies and to connect to the engine's ranks. Its size
/// does not grow with the pools.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EngineDescription {
    pub(crate) incarnation: Nonce,
    pub(crate) transport: String,
    #[serde(deserialize_with = "layout", serialize_with = "with_named_identity")]
    pub(crate) layout: CacheLayout,
    /// Empty for an engine that only decodes.
    #[serde(deserialize_with = "by_rank")]
    pub(crate) ranks: Vec<RankDescription>,
}

/// Serializes the layout with its identity as a map. A struct is normally encoded as a list of
/// fields, and a reader refuses a list that is longer than it expects. The identity has gained
/// fields, and an earlier release skips the unknown keys of a map.
fn with_named_identity<S: Serializer>(
    layout: &CacheLayout,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let cache = layout.spec();
    let identity = serde_json::to_value(cache.identity()).map_err(serde::ser::Error::custom)?;
    let mut fields = serializer.serialize_struct("CacheLayout", 3)?;
    fields.serialize_field("identity", &identity)?;
    fields.serialize_field("resume_step", &cache.resume_step())?;
    fields.serialize_field("ranks", layout.ranks())?;
    fields.end()
}

/// Deserializes a [`CacheLayout`], but limits the number of ranks before validating any of them.
fn layout<'de, D: Deserializer<'de>>(deserializer: D) -> Result<CacheLayout, D::Error> {
    #[derive(Deserialize)]
    struct Fields {
        identity: CacheIdentity,
        resume_step: u32,
        #[serde(deserialize_with = "by_rank")]
        ranks: Vec<RankLayout>,
    }
    let Fields { identity, resume_step, ranks } = Fields::deserialize(deserializer)?;
    let check = || {
        ensure!(!ranks.is_empty(), Protocol, "it has 0 ranks, and needs at least 1");
        let cache = CacheSpec::new(identity, ranks[0].groups())?;
        CacheLayout::new(&cache.resuming_at_multiples_of(resume_step)?, ranks)
    };
    check().map_err(serde::de::Error::custom)
}

impl EngineDescription {
    /// Checks that the engine is a prefiller, and gives an address for each of its ranks.
    pub(crate) fn check_prefiller(&self) -> Result<()> {
        let (served, described) = (self.ranks.len(), self.layout.ranks().len());
        ensure!(
            served > 0,
            Incompatible,
            "kv_role is kv_consumer on the peer, and a prefiller is needed"
        );
        ensure!(
            served == described,
            Protocol,
            "it serves {served} ranks and describes {described}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kvrelay_core::Dtype;
    use kvrelay_testing_handoff::engine::MODEL;

    use super::*;

    /// The identity as the first release has it.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct FirstIdentity {
        model: String,
        weights_version: String,
        dtype: Dtype,
        drafter: String,
        lookahead: u32,
        holdback: u32,
    }

    type FirstDescription =
        (Nonce, String, (FirstIdentity, u32, Vec<RankLayout>), Vec<RankDescription>);

    #[test]
    fn the_first_release_reads_a_description_with_digests_and_we_read_its_own() {
        let (cache, rank) = MODEL.describe();
        let identity = cache.identity().clone().digest("weights", "a");
        let layout = CacheLayout::new(&cache.with_identity(identity), vec![rank]).unwrap();
        let (incarnation, transport) = (Nonce([1; 16]), "TcpConnector".to_owned());
        let ours = EngineDescription { incarnation, transport, layout, ranks: Vec::new() };
        let bytes = rmp_serde::to_vec(&ours).unwrap();
        assert_eq!(rmp_serde::from_slice::<EngineDescription>(&bytes).unwrap().layout, ours.layout);

        let theirs: FirstDescription = rmp_serde::from_slice(&bytes).unwrap();
        let theirs: EngineDescription =
            rmp_serde::from_slice(&rmp_serde::to_vec(&theirs).unwrap()).unwrap();
        assert_eq!(theirs.layout.spec().identity(), cache.identity());
    }
}
