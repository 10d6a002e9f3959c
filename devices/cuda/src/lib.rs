//! KV cache in the memory of an NVIDIA GPU. **It has not yet run on one.**
//!
//! The driver is loaded at run time, and building needs no CUDA toolkit. An engine registers its
//! pools with a [`Cuda`] as their device, and ends each step at a [`Marker`] in its stream:
//!
//! ```no_run
//! # fn step(worker: &mut kvrelay::Worker, step: kvrelay::Step, stream: usize) -> kvrelay::Result<()> {
//! let cuda = kvrelay_cuda::Cuda::new(0)?;
//! let fence = worker.begin_step(step);
//! // The engine queues its forward pass on `stream`.
//! // SAFETY: `stream` is a live stream of this GPU's primary context.
//! let marker = unsafe { cuda.mark_stream(stream) };
//! worker.end_step_after(fence, move || marker?.wait());
//! # Ok(())
//! # }
//! ```

mod copy_stream;
mod device;
mod driver;
mod fast_path;
mod kernel;
mod lower;
mod numa;
mod pinned;
mod self_check;
mod trial;

pub use device::{Cuda, Marker};
pub use fast_path::{FastPath, Verdict};
