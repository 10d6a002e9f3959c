//! A distinct type for each kind of id, so that passing the wrong kind does not compile.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($repr:ty);)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name($repr);

        impl $name {
            /// The id with this number.
            pub const fn new(number: $repr) -> Self {
                Self(number)
            }

            /// The id's number.
            pub const fn get(self) -> $repr {
                self.0
            }

            /// The id's number, as an index into a list.
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )+};
}

ids! {
    /// The id of a logical block of this engine, as its block tables list it.
    BlockId(u32);
    /// The id of a kernel block, which is the unit that the attention kernel indexes.
    /// [`Group::logical_block`](crate::Group::logical_block) converts it to a [`BlockId`].
    KernelBlockId(u32);
    /// The id of a logical block of another engine, such as the prefiller of a handoff.
    RemoteBlockId(u32);
    /// The index of a cache group in the [`CacheSpec`](crate::CacheSpec).
    GroupId(u32);
    /// The index of a worker among all of an engine's tensor- and pipeline-parallel ranks.
    RankId(u32);
    /// The index of a region, which is one allocation of a rank's cache memory.
    RegionId(u32);
    /// The index of a connector in its stack, counted depth first. It says which connector an
    /// offer, a job or a message comes from.
    SourceId(u32);
    /// The driver's id for a request. It is never reused, even if the engine reuses its own names
    /// for requests.
    RequestId(u64);
}
