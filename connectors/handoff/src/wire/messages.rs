//! Every request is idempotent, and is answered with a `Result` of the type that it names.

use kvrelay_core::geometry::{CacheLayout, RankLayout};
use kvrelay_core::{CacheIdentity, CacheSpec, Key, RegionId, Result, ensure};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Address;
use super::limits::by_rank;
use crate::secret::Nonce;

/// To an engine's scheduler.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum EngineRequest {
    /// Gives its incarnation.
    Ping,
    /// Gives a [`Description`].
    Describe,
    /// Makes or renews a claim, and gives the `Duration` for which it stands.
    Claim { lease: Nonce, claim: Nonce, prefix: Key },
    /// Ends a claim. With none named, it ends the lease if nobody has claimed it.
    Release { lease: Nonce, claim: Option<Nonce> },
}

/// To one rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RankRequest {
    /// Gives `()`.
    Ping,
    /// Waits until the lease's KV is final on this rank, and gives its `RemoteBlocks`.
    /// `prefix` is the reader's own key for the prompt.
    Open { lease: Nonce, prefix: Key },
    /// Gives `()`, followed by the raw bytes of the runs.
    Read { lease: Nonce, runs: Vec<(RegionId, u64, u64)> },
    /// Gives `()` if the lease has stood since it was opened.
    Confirm { lease: Nonce },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankDescription {
    pub(crate) address: Address,
    #[serde(with = "serde_bytes")]
    pub(crate) transport: Vec<u8>,
}

/// All that a peer needs to plan and to connect. It does not grow with the pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) incarnation: Nonce,
    pub(crate) transport: String,
    #[serde(deserialize_with = "layout", serialize_with = "with_named_identity")]
    pub(crate) layout: CacheLayout,
    /// Empty for an engine that only decodes.
    #[serde(deserialize_with = "by_rank")]
    pub(crate) ranks: Vec<RankDescription>,
}

/// Structs go as lists of their fields, and a reader refuses a list that is longer than it knows.
/// The identity has grown, so it goes as a map, whose unknown keys an earlier release skips.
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

/// Reads what a [`CacheLayout`] writes, but counts its ranks before it checks them.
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

impl Description {
    /// Checks that every rank that it describes can be read from.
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

    use super::*;
    use crate::lab::engine::MODEL;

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
        let ours = Description { incarnation, transport, layout, ranks: Vec::new() };
        let bytes = rmp_serde::to_vec(&ours).unwrap();
        assert_eq!(rmp_serde::from_slice::<Description>(&bytes).unwrap().layout, ours.layout);

        let theirs: FirstDescription = rmp_serde::from_slice(&bytes).unwrap();
        let theirs: Description =
            rmp_serde::from_slice(&rmp_serde::to_vec(&theirs).unwrap()).unwrap();
        assert_eq!(theirs.layout.spec().identity(), cache.identity());
    }
}
