//! The label that follows an object's body, and says whose KV the object has. Tools need it to erase
//! a model or a tenant, since an object's name is only a hash. Releases without labels ignore the
//! bytes after the body, so they read a labelled object like any other.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Digest;
use crate::ObjectName;

/// No label is longer, in any release.
pub(crate) const MAX_LABEL_BYTES: u64 = 1280;
/// A longer name of a model is cut.
const MAX_MODEL_BYTES: usize = 1000;
const SUM_BYTES: usize = 8;
const NO_TENANT: [u8; 16] = [0; 16];

/// A hash of a cache salt. It prints as 32 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tenant([u8; 16]);

impl Tenant {
    /// The tenant whose requests have the cache salt `salt`.
    pub fn of_salt(salt: &str) -> Self {
        let digest = Digest::new("kvrelay store tenant").bytes(salt).finish();
        Self(std::array::from_fn(|at| digest[at]))
    }
}

impl fmt::Display for Tenant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// The model and the tenant that an object was saved for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    model: String,
    tenant: Option<Tenant>,
}

impl Label {
    pub(crate) fn new(model: &str, salt: Option<&str>) -> Self {
        Self { model: cut(model).to_owned(), tenant: salt.map(Tenant::of_salt) }
    }

    /// The model's name, up to its first 1,000 bytes.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Whether the object was saved for the model `name`.
    pub fn is_of_model(&self, name: &str) -> bool {
        self.model == cut(name)
    }

    /// `None` if the request had no cache salt.
    pub fn tenant(&self) -> Option<Tenant> {
        self.tenant
    }

    /// The label's bytes for the object `name`. Its length is near its end, so that a tool needs only
    /// an object's last bytes.
    pub(crate) fn encode(&self, name: ObjectName) -> Vec<u8> {
        let tenant = self.tenant.map_or(NO_TENANT, |tenant| tenant.0);
        let model_len = (self.model.len() as u16).to_le_bytes();
        let mut bytes = [&tenant[..], &model_len, self.model.as_bytes()].concat();
        bytes.extend(((bytes.len() + 2 + SUM_BYTES) as u16).to_le_bytes());
        bytes.extend(sum(name, &bytes));
        bytes
    }

    /// The label with which `bytes` of the object `name` end, and the label's length.
    pub(crate) fn at_end_of(name: ObjectName, bytes: &[u8]) -> Option<(Self, usize)> {
        let (rest, stored_sum) = bytes.split_last_chunk::<SUM_BYTES>()?;
        let len = usize::from(u16::from_le_bytes(*rest.last_chunk()?));
        let fields = rest.get(bytes.len().checked_sub(len)?..)?;
        if sum(name, fields) != *stored_sum {
            return None;
        }
        let (tenant, fields) = fields.split_first_chunk()?;
        let (model_len, fields) = fields.split_first_chunk()?;
        let model = str::from_utf8(fields.get(..u16::from_le_bytes(*model_len).into())?).ok()?;
        let tenant = (*tenant != NO_TENANT).then_some(Tenant(*tenant));
        Some((Self { model: model.to_owned(), tenant }, len))
    }

    /// Whether the bytes after the body of the object `name` are none, or one whole label. Anything
    /// else counts as damage, because erasing would miss that object.
    pub(crate) fn is_sound(name: ObjectName, after_body: &[u8]) -> bool {
        after_body.is_empty()
            || Self::at_end_of(name, after_body).is_some_and(|(_, len)| len == after_body.len())
    }
}

fn cut(model: &str) -> &str {
    &model[..model.floor_char_boundary(MAX_MODEL_BYTES)]
}

fn sum(name: ObjectName, fields: &[u8]) -> [u8; SUM_BYTES] {
    let hash = blake3::keyed_hash(name.as_bytes(), fields);
    std::array::from_fn(|at| hash.as_bytes()[at])
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: ObjectName = ObjectName::from_bytes([7; 32]);

    #[test]
    fn a_label_is_read_from_the_end_and_every_flip_or_cut_is_damage() {
        let long_name = "€".repeat(400);
        for label in [Label::new("org/model", Some("acme")), Label::new(&long_name, None)] {
            let bytes = label.encode(NAME);
            let object = [b"a body", &bytes[..]].concat();
            assert_eq!(Label::at_end_of(NAME, &object), Some((label, bytes.len())));
            assert!(Label::is_sound(NAME, &bytes) && !Label::is_sound(NAME, &object));
            assert!(!Label::is_sound(ObjectName::PROBE, &bytes));
            for at in 0..bytes.len() {
                let mut flipped = bytes.clone();
                flipped[at] ^= 1;
                assert!(!Label::is_sound(NAME, &flipped), "byte {at}");
                assert_eq!(Label::is_sound(NAME, &bytes[..at]), at == 0, "{at} bytes");
            }
        }
        assert!(Label::new(&long_name, None).is_of_model(&long_name));
    }
}
