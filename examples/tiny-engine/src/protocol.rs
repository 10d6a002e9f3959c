//! The engine's requests and events. The `serve` command reads and writes them as JSON, one on each
//! line.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A prompt to continue, greedily.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    /// The caller's id for the request, which its events repeat.
    pub id: u64,
    /// Token ids.
    pub prompt: Vec<u32>,
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// The params that a router adds for a handoff, as in vLLM.
    #[serde(default)]
    pub kv_transfer_params: Value,
}

/// Something that has happened to the request `id`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The request has generated a token.
    Token {
        /// The request.
        id: u64,
        /// The likeliest token.
        token: u32,
        /// The natural logarithm of its probability.
        logprob: f32,
    },
    /// The request has ended. Every request gets this event once.
    End {
        /// The request.
        id: u64,
        /// The request's result.
        #[serde(flatten)]
        ended: Ended,
    },
}

/// The result of a request that has ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ended {
    /// Why the request was rejected or aborted, if it was.
    pub error: Option<String>,
    /// Where the KV of its prompt came from.
    pub usage: Usage,
    /// After a prefill that is handed off, the params to put in the decoder's request.
    pub kv_transfer_params: Value,
}

/// Prompt tokens by source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The length of the prompt, which is the sum of the next three fields.
    pub prompt_tokens: u64,
    /// Tokens that the engine computed.
    pub local_compute: u64,
    /// Tokens that the engine's prefix cache had.
    pub local_cache_hit: u64,
    /// Tokens that connectors loaded.
    pub external_kv_transfer: u64,
    /// The loaded tokens, by the connector's name.
    pub by_connector: BTreeMap<String, u64>,
}
