//! The drivers' messages as bytes, which the engine carries between its processes.

use kvrelay::{Hello, Result, error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::description::Cache;

/// Only a worker sees the attention backends, so the scheduler learns the cache from it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handshake {
    pub(crate) cache: Cache,
    pub(crate) hello: Hello,
}

pub(crate) fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    rmp_serde::to_vec_named(message)
        .map_err(|cause| error!(Protocol, "a message cannot be encoded: {cause}"))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|cause| {
        error!(Protocol, "a message is malformed; do all ranks run one kvrelay version? {cause}")
    })
}

pub(crate) fn decode_all<T: DeserializeOwned>(messages: &[impl AsRef<[u8]>]) -> Result<Vec<T>> {
    messages.iter().map(|message| decode(message.as_ref())).collect()
}
