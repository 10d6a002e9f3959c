//! The names of stored objects.

use std::fmt;
use std::str::FromStr;

use kvrelay_core::{Error, Result, ensure};

/// The name of an object in a store. It is a hash, so no text of a request reaches the store.
///
/// It prints as 64 lowercase hex digits, which are safe as a file name and as a key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName([u8; 32]);

impl ObjectName {
    /// The name that is read to see whether a store answers. No object is written under it.
    pub(crate) const PROBE: Self = Self([0; 32]);

    /// The name with these bytes.
    pub const fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// The name's bytes. They are uniformly distributed, so any of them can choose a shard.
    pub const fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ObjectName({self})")
    }
}

impl FromStr for ObjectName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() == 64
                && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')),
            Protocol,
            "an object's name is 64 lowercase hex digits"
        );
        let byte = |at: usize| u8::from_str_radix(&text[2 * at..2 * at + 2], 16).unwrap_or(0);
        Ok(Self(std::array::from_fn(byte)))
    }
}
