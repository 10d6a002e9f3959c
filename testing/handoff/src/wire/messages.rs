//! The requests and replies. `connectors/handoff/src/wire/messages.rs` explains their fields.

#![allow(missing_docs)]

use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{ErrorKind, Key};
use serde::{Deserialize, Serialize};

/// The random id of a lease, a claim or an incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nonce(#[serde(with = "serde_bytes")] pub [u8; 16]);

/// A request to an engine's scheduler.
#[derive(Debug, Serialize, Deserialize)]
pub enum EngineRequest {
    Ping,
    Describe,
    Claim { lease: Nonce, claim: Nonce, prefix: Key },
    Release { lease: Nonce, claim: Option<Nonce> },
    Find { transfer: TransferId, prompt: Option<Key> },
}

/// The hash of the id that a router has given to both requests in push mode.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TransferId(#[serde(with = "serde_bytes")] pub [u8; 32]);

/// The reply to [`EngineRequest::Find`].
#[derive(Debug, Serialize, Deserialize)]
pub enum PrefillState {
    Absent,
    OtherPrompt,
    Queued,
    Started(String),
}

/// A request to a prefill rank. A run is a region, an offset and a length.
#[derive(Debug, Serialize, Deserialize)]
pub enum RankRequest {
    Ping,
    Open { lease: Nonce, prefix: Key },
    Read { lease: Nonce, runs: Vec<(u32, u64, u64)> },
    Confirm { lease: Nonce },
    Follow { lease: Nonce, prefix: Key, from: u32 },
    ConfirmPart { lease: Nonce, part: Nonce },
}

/// The reply to [`RankRequest::Follow`].
#[derive(Debug, Serialize, Deserialize)]
pub enum StreamState {
    Waiting,
    Part { part: Nonce, tokens: std::ops::Range<u32>, blocks: Vec<RemoteBlocks> },
    Finished,
}

/// The error in a reply.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub kind: ErrorKind,
    pub message: String,
    pub connector: Option<String>,
}

/// The reply to [`EngineRequest::Describe`].
#[derive(Debug, Serialize, Deserialize)]
pub struct EngineDescription {
    pub incarnation: Nonce,
    pub transport: String,
    pub layout: CacheLayout,
    pub ranks: Vec<RankDescription>,
}

/// Where a prefill rank listens, and what its transport tells peers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankDescription {
    pub address: String,
    #[serde(with = "serde_bytes")]
    pub transport: Vec<u8>,
}
