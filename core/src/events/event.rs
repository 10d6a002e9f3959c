use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, GroupId, Key, Result, Retention, ensure};

const MAX_HASH_BYTES: usize = 64;

/// Identifies a block in cache events, together with all the tokens before it. It is the engine's
/// own block hash if the engine gives those, and otherwise the [`Key`] at the block's end.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub struct BlockHash(Arc<[u8]>);

impl BlockHash {
    /// An engine's hash, of 1 to 64 bytes.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        ensure!(
            (1..=MAX_HASH_BYTES).contains(&bytes.len()),
            Misuse,
            "a block hash has {} bytes, outside 1 to {MAX_HASH_BYTES}",
            bytes.len()
        );
        Ok(Self(bytes.into()))
    }

    /// The hash's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl TryFrom<Vec<u8>> for BlockHash {
    type Error = Error;

    fn try_from(bytes: Vec<u8>) -> Result<Self> {
        Self::new(&bytes)
    }
}

impl From<Key> for BlockHash {
    fn from(key: Key) -> Self {
        Self(key.as_bytes()[..].into())
    }
}

impl fmt::Debug for BlockHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// The kind of storage in which a tier keeps its blocks. Routers use it to weigh a hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Medium {
    /// An accelerator's memory.
    Gpu,
    /// Host memory.
    Cpu,
    /// A disk or a server.
    Storage,
}

impl Medium {
    /// The medium's name in vLLM's events: `GPU`, `CPU` or `STORAGE`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Gpu => "GPU",
            Self::Cpu => "CPU",
            Self::Storage => "STORAGE",
        }
    }
}

/// Tells a router that one connector has gained or lost blocks. It corresponds to vLLM's
/// `KVCacheEvent`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheEvent {
    /// The connector's name, which is unique in its stack.
    pub connector: Arc<str>,
    /// Where the connector keeps its blocks.
    pub medium: Medium,
    /// What has changed.
    pub change: Change,
}

/// The change that a [`CacheEvent`] reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Change {
    /// The connector can now load these blocks.
    Stored(Stored),
    /// The connector can no longer load these blocks.
    Removed(Removed),
    /// The connector has no blocks any more. Only a reset causes this, and every tier of the stack
    /// then reports it.
    Cleared,
}

/// Consecutive blocks of one prompt that a connector has stored. It corresponds to vLLM's
/// `BlockStored`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stored {
    /// The cache group that they are of.
    pub group: GroupId,
    /// The group's retention rule. A recurrent group has one hash, which stands for the state at
    /// the end of that block.
    pub retention: Retention,
    /// The hash of each block, in order.
    pub hashes: Vec<BlockHash>,
    /// The hash of the block before the first, or `None` at the start of the prompt.
    pub parent: Option<BlockHash>,
    /// The position in the prompt of the first block's first token.
    pub first_token: u32,
    /// Tokens in a block.
    pub block_size: u32,
    /// The blocks' token ids. It is empty for a recurrent group.
    pub tokens: Vec<u32>,
    /// The tokens after the last block that a drafter's KV depends on.
    pub lookahead: Vec<u32>,
    /// The request's [adapter](crate::Prompt::adapter).
    pub adapter: Option<String>,
}

/// Blocks that were reported as [`Stored`], and that the connector no longer has. It corresponds to
/// vLLM's `BlockRemoved`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Removed {
    /// The cache group that they are of.
    pub group: GroupId,
    /// The hash of each block, with a prompt's later blocks first.
    pub hashes: Vec<BlockHash>,
}
