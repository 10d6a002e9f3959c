use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Result, error};

/// A serialised message between a scheduler connector and its worker connectors, which may be in
/// different processes. The drivers carry it without reading it, so the connector chooses its type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Payload(#[serde(with = "serde_bytes")] Vec<u8>);

impl Payload {
    /// Serialises `value`. If that fails, the payload is empty, and decoding it gives an error.
    pub fn encode<T: Serialize + ?Sized>(value: &T) -> Self {
        Self(rmp_serde::to_vec(value).unwrap_or_default())
    }

    /// Deserialises the value that was given to [`encode`](Self::encode).
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        rmp_serde::from_slice(&self.0).map_err(|cause| {
            error!(Protocol, "a connector's message is malformed").with_source(cause)
        })
    }
}
