//! Every request is idempotent, and is answered with a `Result` of the type that it names.

use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::{Key, RegionId, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Address;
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
    pub(crate) layout: CacheLayout,
    /// Empty for an engine that only decodes.
    pub(crate) ranks: Vec<RankDescription>,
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
