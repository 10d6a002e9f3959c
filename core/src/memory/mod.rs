//! Cache memory as pointers and strides behind a [`Device`].

mod buffer;
mod device;
mod host;
mod rank;

pub use buffer::{HostBuffer, physical_memory};
pub use device::{Device, DeviceKind, Direction, StridedCopy};
pub use host::Host;
pub(crate) use rank::End;
pub use rank::{Pools, RankMemory};
