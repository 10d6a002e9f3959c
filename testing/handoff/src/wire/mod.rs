//! A second implementation of version 1 of the handoff's protocol, for tests that play a peer.
//!
//! It shares no protocol code with `kvrelay-handoff`, so a change there that would break a released
//! peer fails those tests. Do not change it to follow such a change.

mod connection;
mod handle;
mod messages;

pub use connection::{
    Answer, Connection, GREETING_BYTES, decode_from_engine, frame, greeting, serve,
};
pub use handle::{Handle, LeaseRef, params, sign_body};
pub use messages::{
    EngineDescription, EngineRequest, Nonce, PrefillState, RankDescription, RankRequest, Refusal,
    StreamState, TransferId,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The size of an authentication tag.
pub const TAG_BYTES: usize = 32;
/// The `secret` of engines that have none.
pub const NO_SECRET: &str = "";
/// The name under which the TCP transport is known to peers.
pub const TCP_CONNECTOR: &str = "TcpConnector";
const MAX_NESTING: usize = 32;

#[derive(Clone, Copy)]
enum TagPurpose {
    Handle = 0,
    Client = 1,
    Server = 2,
}

/// The key that is derived from a shared secret.
pub fn key_of(secret: &str) -> [u8; 32] {
    blake3::derive_key("kvrelay handoff v1 shared secret", secret.as_bytes())
}

fn tag(secret: &str, purpose: TagPurpose, message: &[u8]) -> [u8; TAG_BYTES] {
    blake3::keyed_hash(&key_of(secret), &[&[purpose as u8], message].concat()).into()
}

/// Encodes a message as MessagePack.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(message).unwrap()
}

/// Encodes a reply that grants its request.
pub fn encode_ok(reply: impl Serialize) -> Vec<u8> {
    encode(&Ok::<_, Refusal>(reply))
}

/// Decodes a message, with the protocol's limit on nesting.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, rmp_serde::decode::Error> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(MAX_NESTING + 1);
    T::deserialize(&mut decoder)
}
