//! Small objects that record which weights may read a store's legacy objects.

use kvrelay_core::{Key, Result};

use super::{Digest, Header, Object};
use crate::Write;

/// The object which records that the legacy objects of the cache `identity` belong to weights whose
/// digest `name` has the value `digest`. It has the usual header, so that tools can check it like
/// any other object.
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
