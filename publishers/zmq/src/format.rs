//! Encodes events as vLLM's `KVEventBatch`: a MessagePack array of the time, the events and the
//! data-parallel rank.
//!
//! No event has `ownership`, because Dynamo drops an event with an owner that it does not know.

use std::time::SystemTime;

use kvrelay_core::Retention;
use kvrelay_core::events::{BlockHash, CacheEvent, Change, Stored};
use serde::Serialize;

#[derive(Serialize)]
#[serde(untagged)]
enum Hash<'a> {
    Int(u64),
    Bytes(#[serde(with = "serde_bytes")] &'a [u8]),
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Event<'a> {
    BlockStored {
        block_hashes: Vec<Hash<'a>>,
        parent_block_hash: Option<Hash<'a>>,
        token_ids: &'a [u32],
        block_size: u32,
        lora_id: Option<u32>,
        medium: &'static str,
        lora_name: Option<&'a str>,
        group_idx: u32,
        kv_cache_spec_kind: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        kv_cache_spec_sliding_window: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        lookahead_token_ids: Option<Vec<Vec<u32>>>,
    },
    BlockRemoved {
        block_hashes: Vec<Hash<'a>>,
        medium: &'static str,
        group_idx: u32,
    },
    AllBlocksCleared,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Format {
    pub(crate) int_hashes: bool,
    pub(crate) rank: u16,
}

impl Format {
    pub(crate) fn batch(self, events: &[CacheEvent]) -> Result<Vec<u8>, rmp_serde::encode::Error> {
        let mut events: Vec<_> = events.iter().filter_map(|event| self.event(event)).collect();
        // Each tier reports a reset, but vLLM's `AllBlocksCleared` names no tier, so one is enough.
        events
            .dedup_by(|a, b| matches!((a, b), (Event::AllBlocksCleared, Event::AllBlocksCleared)));
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        rmp_serde::to_vec_named(&(now, events, self.rank))
    }

    fn event(self, event: &CacheEvent) -> Option<Event<'_>> {
        let medium = event.medium.as_str();
        Some(match &event.change {
            Change::Stored(blocks) => {
                let (kind, window) = match blocks.retention {
                    Retention::Full => ("full_attention", None),
                    Retention::Window(tokens) => ("sliding_window", Some(tokens)),
                    Retention::Recurrent => ("mamba", None),
                    Retention::ChunkedLocal(_) => ("chunked_local_attention", None),
                    _ => ("unknown", None),
                };
                Event::BlockStored {
                    block_hashes: blocks.hashes.iter().map(|hash| self.hash(hash)).collect(),
                    parent_block_hash: blocks.parent.as_ref().map(|hash| self.hash(hash)),
                    token_ids: &blocks.tokens,
                    block_size: blocks.block_size,
                    lora_id: None,
                    medium,
                    lora_name: blocks.adapter.as_deref(),
                    group_idx: blocks.group.get(),
                    kv_cache_spec_kind: kind,
                    kv_cache_spec_sliding_window: window,
                    lookahead_token_ids: lookaheads(blocks),
                }
            }
            Change::Removed(blocks) => Event::BlockRemoved {
                block_hashes: blocks.hashes.iter().map(|hash| self.hash(hash)).collect(),
                medium,
                group_idx: blocks.group.get(),
            },
            Change::Cleared => Event::AllBlocksCleared,
            _ => return None,
        })
    }

    /// As an integer, a hash is its last eight bytes, the most significant first.
    fn hash(self, hash: &BlockHash) -> Hash<'_> {
        match hash.as_bytes() {
            bytes if self.int_hashes => {
                Hash::Int(bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
            }
            bytes => Hash::Bytes(bytes),
        }
    }
}

/// For each block, the tokens after it that a drafter's KV depends on. `None` without a drafter.
fn lookaheads(blocks: &Stored) -> Option<Vec<Vec<u32>>> {
    let after = |block: usize| {
        let rest = blocks.tokens.iter().skip((block + 1) * blocks.block_size as usize);
        rest.chain(&blocks.lookahead).take(blocks.lookahead.len()).copied().collect()
    };
    (!blocks.lookahead.is_empty()).then(|| (0..blocks.hashes.len()).map(after).collect())
}
