//! The stored format, without I/O. `docs/store-format.md` gives it byte by byte.
//!
//! Layers with the same retention rule form a [`Class`]. One class's KV for a chunk or a snapshot
//! is an [`Entry`], which consists of one object from each rank that wrote part of it. The entry's
//! first object is its *head*. Every engine can derive the head's name from the prompt, and the
//! head's header gives the names of the other objects.

mod class;
mod digest_record;
mod entry;
mod label;
pub(crate) mod marks;
mod object;

pub(crate) use class::{Class, Classes, PartLocation};
pub(crate) use digest_record::digest_record;
pub(crate) use entry::{Entry, StoredRow};
pub(crate) use label::MAX_LABEL_BYTES;
pub use label::{Label, Tenant};
pub(crate) use object::{
    Header, MAX_HEADER_BYTES, Object, PREAMBLE_BYTES, ParsedHeader, RowRun, is_ours,
};

use crate::ObjectName;

/// Hashes fields so that no two lists of them give the same bytes.
struct Digest(blake3::Hasher);

impl Digest {
    fn new(context: &str) -> Self {
        Self(blake3::Hasher::new_derive_key(context))
    }

    fn number(&mut self, number: impl Into<u64>) -> &mut Self {
        self.0.update(&number.into().to_le_bytes());
        self
    }

    fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.number(bytes.as_ref().len() as u64).0.update(bytes.as_ref());
        self
    }

    fn finish(&self) -> [u8; 32] {
        self.0.finalize().into()
    }

    fn name(&self) -> ObjectName {
        ObjectName::from_bytes(self.finish())
    }
}
