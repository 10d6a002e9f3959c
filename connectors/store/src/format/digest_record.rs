//! Small objects that say whose the objects are that were stored without digests.

use kvrelay_core::{Key, Result};

use super::{Digest, Header, Object};
use crate::Write;

/// The record that, for the cache `identity` without its digests, the digest `name` is `digest`.
/// It is an object whose body is the digest's text, so that tools can check it like any other.
pub(crate) fn digest_record(identity: Key, name: &str, digest: &str) -> Result<Write> {
    let name =
        Digest::new("kvrelay store digest record").bytes(identity.as_bytes()).bytes(name).name();
    let header = Header { body_bytes: digest.len() as u64, ..Header::default() };
    let bytes = Object::new(name, &header).build(|body| {
        body.copy_from_slice(digest.as_bytes());
        Ok(())
    })?;
    Ok(Write::new(name, bytes))
}
