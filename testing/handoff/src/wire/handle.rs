//! The handle in `kv_transfer_params`. `connectors/handoff/src/handle.rs` explains its fields.

#![allow(missing_docs)]

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kvrelay_core::{Key, TransferParams};
use serde::{Deserialize, Serialize};

use super::{Nonce, TAG_BYTES, TagPurpose, decode, encode, tag};

const PREFIX: &str = "v1.";

/// Names a lease, and the prefiller that granted it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaseRef {
    pub address: String,
    pub incarnation: Nonce,
    pub id: Nonce,
}

/// A handle without media and digests.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handle {
    pub transport: String,
    pub connector: String,
    pub lease: LeaseRef,
    pub tokens: u32,
    pub prefix: Key,
    pub identity: Key,
}

impl Handle {
    /// Reads the one handle in a prefiller's `params`, without checking its tag.
    pub fn of(params: &TransferParams) -> Self {
        let text = params.text(TransferParams::HANDLES).unwrap().unwrap();
        let bytes = URL_SAFE_NO_PAD.decode(text.strip_prefix(PREFIX).unwrap()).unwrap();
        decode(&bytes[..bytes.len() - TAG_BYTES]).unwrap()
    }

    /// The text that a prefiller with `secret` would give for this handle.
    pub fn sign(&self, secret: &str) -> String {
        sign_body(encode(self), secret)
    }
}

/// Signs any bytes as the body of a handle.
pub fn sign_body(mut body: Vec<u8>, secret: &str) -> String {
    body.extend(tag(secret, TagPurpose::Handle, &body));
    format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(body))
}

/// The params that ask a decoder to load from `handles`.
pub fn params(handles: impl Into<String>) -> TransferParams {
    TransferParams::default()
        .with_flag(TransferParams::DO_REMOTE_PREFILL, true)
        .with_text(TransferParams::HANDLES, handles)
}
