use std::sync::{OnceLock, mpsc};

use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

use crate::{Result, error};

const IO_THREADS: usize = 2;

/// The tokio runtime on which connectors do their I/O. It may have only one thread.
#[derive(Clone, Debug)]
pub struct Runtime(Handle);

impl Runtime {
    /// The runtime that the caller is in.
    pub fn current() -> Result<Self> {
        Handle::try_current()
            .map(Self)
            .map_err(|cause| error!(Misuse, "no tokio runtime").with_source(cause))
    }

    /// Runs `future` to its end.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(future);
    }

    /// Runs `future` until it ends or the guard is dropped.
    pub fn background(&self, future: impl Future<Output = ()> + Send + 'static) -> Background {
        Background(self.0.spawn(future).abort_handle())
    }
}

/// A task that is cancelled when this is dropped.
#[derive(Debug)]
#[must_use = "dropping it cancels the task"]
pub struct Background(AbortHandle);

impl Drop for Background {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A driver's own runtime, which ends with it.
#[derive(Debug, Default)]
pub(super) struct LazyRuntime(OnceLock<Result<tokio::runtime::Runtime>>);

impl LazyRuntime {
    pub(super) fn get(&self) -> Result<Runtime> {
        let runtime = self.0.get_or_init(|| {
            let runtime = Builder::new_multi_thread()
                .worker_threads(IO_THREADS)
                .thread_name("kvrelay-io")
                .enable_all()
                .build();
            runtime.map_err(|cause| {
                error!(Unavailable, "cannot start the I/O threads").with_source(cause)
            })
        });
        runtime.as_ref().map(|runtime| Runtime(runtime.handle().clone())).map_err(Clone::clone)
    }
}

impl Drop for LazyRuntime {
    fn drop(&mut self) {
        let Some(Ok(runtime)) = self.0.take() else { return };
        // A plain drop would block, and would panic inside the engine's own runtime. Shutting down
        // in the background detaches threads as they exit, which can crash in glibc. So another
        // thread joins them, and is itself detached before it can exit.
        let (hand_over, handed) = mpsc::channel::<tokio::runtime::Runtime>();
        let joiner = std::thread::Builder::new().name("kvrelay-io-end".to_owned());
        drop(joiner.spawn(move || drop(handed.recv())));
        if let Err(mpsc::SendError(runtime)) = hand_over.send(runtime) {
            runtime.shutdown_background();
        }
    }
}
