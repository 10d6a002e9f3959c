//! Small objects that record which weights may read a store's legacy objects.

use kvrelay_core::{Key, Result};

use super::{Digest, Object};
use crate::Write;

/// The object which records that the legacy objects of the cache `identity` belong to weights whose
/// digest `name` has the value `digest`. It has the usual header, so that tools can check it like
/// any other object.
pub(crate) fn digest_record(identity: Key, name: &str, digest: &str) -> Result<Write> {
    let name =
        Digest::new("kvrelay store digest record").bytes(identity.as_bytes()).bytes(name).name();
    Ok(Write::new(name, Object::small(name, digest.as_bytes())?))
}
