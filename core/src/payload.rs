use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Result, error};

/// A connector's own message between its two halves, which may be in different processes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Payload(#[serde(with = "serde_bytes")] Vec<u8>);

impl Payload {
    /// Encodes `value`. One that cannot be encoded gives a payload that fails to decode.
    pub fn encode<T: Serialize + ?Sized>(value: &T) -> Self {
        Self(rmp_serde::to_vec(value).unwrap_or_default())
    }

    /// Decodes what [`encode`](Self::encode) was given.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        rmp_serde::from_slice(&self.0)
            .map_err(|cause| error!(Protocol, "a connector's message is malformed: {cause}"))
    }
}
