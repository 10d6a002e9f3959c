//! The public API: a GPU as a [`Device`], and markers in the engine's streams.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kvrelay_core::memory::{Device, DeviceBuffer, DeviceKind, Direction, HostBuffer, StridedCopy};
use kvrelay_core::{Result, ensure, error};
use parking_lot::{Condvar, Mutex};

use crate::copy_stream::{CopyStream, Paths};
use crate::driver::{Context, Event, Stream, Vram};
use crate::fast_path::{FastPath, Verdict, Wanted};
use crate::kernel::Kernel;
use crate::pinned::Arena;
use crate::trial::{TRIAL_BYTES, Trial};

const BATCHES: &str = "KVRELAY_CUDA_BATCHES";
const KERNEL: &str = "KVRELAY_CUDA_KERNEL";
/// The copy executor makes two calls at once in each direction.
const STREAMS: usize = 4;
const MAX_WAIT_FOR_A_STREAM: Duration = Duration::from_secs(10);

/// One GPU, through its primary context, which PyTorch and CUDA's runtime also use.
///
/// Its copies run on streams of its own, which never wait for the engine's. Clones share those
/// streams and the pinned memory. No call leaves a thread's current context changed.
#[derive(Clone)]
pub struct Cuda {
    shared: Arc<Shared>,
    batches: Wanted,
    kernel: Wanted,
}

struct Shared {
    context: Arc<Context>,
    pinned: Arc<Arena>,
    /// A call takes one, or makes a new one if all are in use.
    idle_streams: Mutex<Vec<CopyStream>>,
    stream_returned: Condvar,
    /// Waits for the engine's events, and copies nothing.
    event_stream: Stream,
    /// Each path is checked only once it is wanted, because a driver may hang on one that is not.
    batches: OnceLock<Verdict>,
    kernel: OnceLock<(Verdict, Option<Kernel>)>,
}

impl Cuda {
    /// Opens the GPU that has `ordinal` in this process, which is PyTorch's `device.index`.
    /// A missing driver or GPU is an error.
    pub fn new(ordinal: u32) -> Result<Self> {
        let context = Context::open(ordinal)?;
        let pinned = Arena::new(context.clone());
        let idle_streams = Mutex::new(vec![CopyStream::new(&context, &pinned)?]);
        let (event_stream, stream_returned) = (Stream::new(&context)?, Condvar::new());
        let batches =
            if context.has_batches() { Wanted::by_variable(BATCHES) } else { Wanted::Never };
        Ok(Self {
            shared: Arc::new(Shared {
                context,
                pinned,
                idle_streams,
                stream_returned,
                event_stream,
                batches: OnceLock::new(),
                kernel: OnceLock::new(),
            }),
            batches,
            kernel: Wanted::by_variable(KERNEL),
        })
    }

    /// Avoids `cuMemcpyBatchAsync`, and calls CUDA once for each run of bytes, as it does with a
    /// driver older than 12.8. `KVRELAY_CUDA_BATCHES=0` in the environment has the same effect.
    #[must_use]
    pub fn without_batches(self) -> Self {
        Self { batches: Wanted::Never, ..self }
    }

    /// Leaves all copies to the GPU's copy engines, and launches no kernel. `KVRELAY_CUDA_KERNEL=0` in
    /// the environment has the same effect.
    #[must_use]
    pub fn without_kernel(self) -> Self {
        Self { kernel: Wanted::Never, ..self }
    }

    /// Keeps a fast path on that is right but was slower in its check, as for a benchmark. Setting a
    /// path's variable to 1 has the same effect on that path.
    #[must_use]
    pub fn keeping_slower_paths(self) -> Self {
        Self {
            batches: self.batches.even_if_slower(),
            kernel: self.kernel.even_if_slower(),
            ..self
        }
    }

    /// The fast paths that the driver has and that were not turned off beforehand. Each is checked once,
    /// by the first of this call, the registration of a pool, and a copy.
    pub fn fast_paths(&self) -> Vec<FastPath> {
        let batches =
            self.checked_batches().map(|verdict| FastPath::new("batches", self.batches, verdict));
        let kernel =
            self.checked_kernel().map(|(verdict, _)| FastPath::new("kernel", self.kernel, verdict));
        batches.into_iter().chain(kernel).collect()
    }

    /// Marks the end of the work that is queued on `stream` now, and does not wait. The handle is
    /// a `CUstream` or a `cudaStream_t`, such as PyTorch's `current_stream().cuda_stream`, and 0
    /// is the default stream. One that is being captured into a graph is refused.
    ///
    /// # Safety
    /// `stream` is 0 or a live stream of this GPU's primary context.
    pub unsafe fn mark_stream(&self, stream: usize) -> Result<Marker> {
        let event = Event::new(&self.shared.context)?;
        // SAFETY: our caller vouches for the stream.
        unsafe { event.record_on_foreign(stream) }?;
        Ok(Marker(event))
    }

    /// Marks the work that `event` has recorded, and does not wait. The handle is a `CUevent` or a
    /// `cudaEvent_t`, such as PyTorch's `Event.cuda_event`. The engine may then record it again or
    /// destroy it.
    ///
    /// # Safety
    /// `event` is 0, which is refused, or a live event that was not last recorded in a graph capture.
    pub unsafe fn mark_event(&self, event: usize) -> Result<Marker> {
        ensure!(event != 0, Misuse, "the event's handle is null; record the event first");
        let own = Event::new(&self.shared.context)?;
        // SAFETY: our caller vouches for the event.
        unsafe { self.shared.event_stream.follow(event) }?;
        own.record(&self.shared.event_stream)?;
        Ok(Marker(own))
    }

    /// A self-test for this GPU and its driver. It queues a copy of `bytes`, marks it with
    /// [`mark_stream`](Self::mark_stream) and then with [`mark_event`](Self::mark_event), and
    /// fails if either marker is reached before the copy has ended.
    pub fn check_markers(&self, bytes: u64) -> Result<()> {
        crate::self_check::markers(self, &self.shared.context, bytes)
    }

    fn paths(&self, direction: Direction) -> Paths<'_> {
        let kernel = self.checked_kernel().filter(|(it, _)| self.kernel.allows(it, direction));
        Paths {
            kernel: kernel.and_then(|(_, kernel)| kernel.as_ref()),
            any_shape: self.kernel == Wanted::EvenIfSlower,
            ..self.paths_without_kernel(direction)
        }
    }

    /// The kernel, if its check has found it right. Within the GPU nothing else reshapes, so its speed
    /// does not matter there.
    fn right_kernel(&self) -> Option<&Kernel> {
        let checked = self.checked_kernel().filter(|(it, _)| matches!(it, Verdict::Right { .. }));
        checked.and_then(|(_, kernel)| kernel.as_ref())
    }

    fn paths_without_kernel(&self, direction: Direction) -> Paths<'static> {
        let batches = self.checked_batches().is_some_and(|it| self.batches.allows(it, direction));
        Paths { batches, ..Paths::default() }
    }

    fn checked_batches(&self) -> Option<&Verdict> {
        let check = || {
            let verdict =
                self.check(|plain| Paths { batches: true, ..plain }, [Paths::default(); 2]);
            FastPath::new("batches", self.batches, &verdict).log();
            verdict
        };
        (self.batches != Wanted::Never).then(|| self.shared.batches.get_or_init(check))
    }

    fn checked_kernel(&self) -> Option<&(Verdict, Option<Kernel>)> {
        let check = || {
            let kernel = Kernel::load(&self.shared.context);
            let replaced =
                [Direction::ToCache, Direction::FromCache].map(|it| self.paths_without_kernel(it));
            let verdict = match &kernel {
                Ok(kernel) => {
                    self.check(|others| Paths { kernel: Some(kernel), ..others }, replaced)
                }
                Err(error) => Verdict::Failed(error.clone()),
            };
            FastPath::new("kernel", self.kernel, &verdict).log();
            (verdict, kernel.ok())
        };
        (self.kernel != Wanted::Never).then(|| self.shared.kernel.get_or_init(check))
    }

    fn check<'a>(
        &self,
        fast: impl Fn(Paths<'a>) -> Paths<'a>,
        replaced: [Paths<'a>; 2],
    ) -> Verdict {
        let verdict = self.with_stream(|stream| {
            let (gpu, host) = (self.allocate(TRIAL_BYTES)?, self.shared.pinned.take(TRIAL_BYTES)?);
            Trial { stream, gpu, host }.verdict(fast, replaced)
        });
        verdict.unwrap_or_else(Verdict::Failed)
    }

    fn make_streams(&self) {
        let Shared { context, pinned, idle_streams, .. } = &*self.shared;
        let missing = STREAMS.saturating_sub(idle_streams.lock().len());
        let made =
            Vec::from_iter((0..missing).map_while(|_| CopyStream::new(context, pinned).ok()));
        idle_streams.lock().extend(made);
    }

    fn with_stream<T>(&self, work: impl FnOnce(&mut CopyStream) -> Result<T>) -> Result<T> {
        let Shared { context, pinned, idle_streams, stream_returned, .. } = &*self.shared;
        let idle = idle_streams.lock().pop();
        let mut stream = match idle.or_else(|| CopyStream::new(context, pinned).ok()) {
            Some(stream) => stream,
            // No more memory can be pinned, so wait for a stream that is in use.
            None => {
                let mut idle = idle_streams.lock();
                stream_returned.wait_while_for(
                    &mut idle,
                    |idle| idle.is_empty(),
                    MAX_WAIT_FOR_A_STREAM,
                );
                idle.pop().ok_or_else(|| {
                    error!(TimedOut, "no stream is free, and no new one can be made")
                })?
            }
        };
        let result = context.while_entered(|| work(&mut stream));
        idle_streams.lock().push(stream);
        stream_returned.notify_one();
        result
    }
}

// SAFETY: the driver allocates its buffers, and each call waits for its stream before it returns.
#[deny(clippy::missing_trait_methods)]
unsafe impl Device for Cuda {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Cuda { ordinal: self.shared.context.ordinal }
    }

    fn allocate(&self, bytes: u64) -> Result<DeviceBuffer> {
        let memory = Vram::new(&self.shared.context, bytes)?;
        // SAFETY: the allocation is new, and is freed when `memory` is dropped.
        Ok(unsafe { DeviceBuffer::from_raw(memory.address, bytes, memory) })
    }

    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()> {
        let is_pinned = |address, bytes| self.shared.pinned.holds(address, bytes);
        let paths = self.paths(direction);
        // SAFETY: our caller's promise is the one that it needs.
        self.with_stream(|stream| unsafe { stream.copy(direction, copies, is_pinned, paths) })
    }

    unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()> {
        let paths = self.paths(Direction::ToCache);
        // SAFETY: our caller's promise is the one that it needs.
        self.with_stream(|stream| unsafe { stream.zero(copies, paths) })
    }

    fn pinned_buffer(&self, bytes: u64) -> Option<HostBuffer> {
        self.shared.pinned.take_if_possible(bytes)
    }

    unsafe fn pin(&self, address: usize, bytes: u64) -> Option<Box<dyn Any + Send + Sync>> {
        // SAFETY: our caller's promise is the one that it needs.
        unsafe { self.shared.pinned.pin(address, bytes as usize) }
    }

    fn can_copy_within(&self) -> bool {
        self.right_kernel().is_some()
    }

    unsafe fn copy_within(&self, copies: &[StridedCopy]) -> Result<()> {
        let kernel = self.right_kernel().ok_or_else(|| error!(Misuse, "the copy kernel is off"))?;
        let fits = copies.iter().all(|copy| u32::try_from(copy.run_bytes()).is_ok());
        ensure!(fits, Misuse, "a run within the GPU has 4 GiB or more");
        // SAFETY: our caller's promise and that check are what it needs.
        self.with_stream(|stream| unsafe { stream.copy_within(copies, kernel) })
    }

    fn fast_paths_off(&self) -> u32 {
        self.fast_paths().iter().filter(|path| !(path.on_for_loads && path.on_for_saves)).count()
            as u32
    }

    fn check_region(&self, address: usize, bytes: u64) -> Result<()> {
        let (context, ordinal) = (&self.shared.context, self.shared.context.ordinal);
        for address in [address, address.saturating_add(bytes.saturating_sub(1) as usize)] {
            let owner = context.gpu_of(address)?;
            ensure!(
                owner == Some(ordinal),
                Config,
                "the address {address:#x} is in the memory of {}, and the device is GPU {ordinal}",
                owner.map_or("no GPU".to_owned(), |other| format!("GPU {other}"))
            );
        }
        // An engine registers its pools at start-up, so no request waits for the checks or a stream.
        self.fast_paths();
        self.make_streams();
        Ok(())
    }

    fn enter(&self) -> Result<Box<dyn Any>> {
        Ok(Box::new(self.shared.context.enter()?))
    }
}

/// Names the GPU and its driver.
impl fmt::Display for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Context { ordinal, name, version, .. } = &*self.shared.context;
        write!(f, "GPU {ordinal}, {name}, CUDA {}.{}", version / 1000, version % 1000 / 10)
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cuda").field(&self.shared.context.ordinal).finish()
    }
}

/// A point in the engine's work on a GPU, for `Worker::end_step_after`.
#[must_use]
pub struct Marker(Event);

impl Marker {
    /// Sleeps until the GPU has reached the marker. Fails if the work before the marker has failed.
    pub fn wait(self) -> Result<()> {
        self.0.wait()
    }
}

impl fmt::Debug for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Marker").finish_non_exhaustive()
    }
}
