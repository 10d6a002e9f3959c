//! Runs the blocking calls of a store that is on a mount.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::Semaphore;

/// The most blocking threads that one store uses. A thread that is stuck in a hung mount cannot be
/// cancelled.
const THREADS: usize = 16;
/// The longest that a hung mount delays start-up.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct BlockingCalls(Arc<Semaphore>);

impl Default for BlockingCalls {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(THREADS)))
    }
}

impl BlockingCalls {
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let permit = self.0.clone().acquire_owned().await;
        let done = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        done.await?
    }
}

/// Runs `work` on a thread of its own. Returns `None` if it has not ended within [`START_TIMEOUT`].
pub(crate) fn at_start_up<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<Option<T>> {
    let (done, outcome) = mpsc::channel();
    std::thread::Builder::new().spawn(move || drop(done.send(work())))?;
    outcome.recv_timeout(START_TIMEOUT).ok().transpose()
}
