//! One type for each kind of number, so that none can stand in for another.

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

            /// Its number.
            pub const fn get(self) -> $repr {
                self.0
            }

            /// Its number, as an index into a list.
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
    /// A logical block of this engine: the unit of its block tables.
    BlockId(u32);
    /// A block as the attention kernel numbers them. See [`Group::logical_block`](crate::Group::logical_block).
    KernelBlockId(u32);
    /// A logical block of another engine.
    RemoteBlockId(u32);
    /// A cache group, by its place in the [`CacheSpec`](crate::CacheSpec).
    GroupId(u32);
    /// A worker, by its place among all tensor- and pipeline-parallel ranks.
    RankId(u32);
    /// One allocation of a rank's cache memory.
    RegionId(u32);
    /// A connector, by its place in the stack, counted depth first.
    SourceId(u32);
    /// A request. The driver never uses one twice, whatever the engine calls its requests.
    RequestId(u64);
}
