//! Limits on what a peer can make this engine decode. `docs/handoff.md` lists them all.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{DeserializeOwned, Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// The largest request is a read of 32,768 runs, which takes up to 768 KiB.
pub(crate) const MAX_REQUEST_BYTES: usize = 1 << 20;
/// The largest reply is an engine's description.
pub(crate) const MAX_REPLY_BYTES: usize = 64 << 20;
pub(crate) const MAX_NESTING: usize = 32;
/// The most ranks that a `CacheLayout` can have.
pub(crate) const MAX_RANKS: usize = 1024;
pub(crate) const MAX_CONNECTIONS: usize = 16_384;

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, rmp_serde::decode::Error> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    // rmp-serde allows one level less than the depth that it is given.
    decoder.set_max_depth(MAX_NESTING + 1);
    T::deserialize(&mut decoder)
}

/// Deserializes a list with one item for each rank. A list that is too long is refused by its
/// length alone, because validating even one rank's layout takes time and memory.
pub(super) fn by_rank<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(ByRank(PhantomData))
}

struct ByRank<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ByRank<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of ranks")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        // MessagePack always gives the length.
        let ranks = items.size_hint().unwrap_or(usize::MAX);
        if ranks > MAX_RANKS {
            let refusal = format!("it has {ranks} ranks, and the most is {MAX_RANKS}");
            return Err(A::Error::custom(refusal));
        }
        std::iter::from_fn(|| items.next_element().transpose()).collect()
    }
}
