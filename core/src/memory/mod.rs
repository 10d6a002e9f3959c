//! The memory of a KV cache, and the host buffers that connectors copy it to and from.
//!
//! An engine registers each rank's cache as a [`RankMemory`], on a [`Device`] such as [`Host`] or a
//! GPU. Connectors see it as [`Pools`], and touch it only through a [job](crate::job).

mod buffer;
mod copy_buffer;
mod device;
pub(crate) mod executor;
mod host;
mod machine;
mod pinning;
mod pool;
mod rank;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use buffer::{DeviceBuffer, HostBuffer};
pub use copy_buffer::CopyBuffer;
pub use device::{Device, DeviceKind, Direction, StridedCopy};
pub(crate) use executor::{Completion, CopyKind, CopyTask, Executor, WriteArea};
pub use host::Host;
pub use machine::Machine;
pub use pinning::Pinning;
pub use pool::{BufferPool, PooledBuffer};
pub(crate) use rank::End;
pub use rank::{Pools, RankMemory};
