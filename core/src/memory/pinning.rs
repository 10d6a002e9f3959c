//! Pins host memory on a thread of its own. A GPU pins only a few GB a second, and no request
//! should wait for that.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use crate::warn_limited;

/// What keeps one piece of memory pinned.
type Guard = Box<dyn Any + Send + Sync>;

/// Memory that is being pinned in the background, or has been. Dropping this waits for the piece that
/// is under way, and unpins all. [`Pools::pin`](super::Pools::pin) makes one.
#[derive(Debug)]
pub struct Pinning {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Vec<Guard>>>,
}

impl Pinning {
    /// `pieces` pins one piece for each item. Without a thread, the memory stays as it is.
    pub(super) fn start(mut pieces: impl Iterator<Item = Guard> + Send + 'static) -> Self {
        let stop = Arc::<AtomicBool>::default();
        let stopped = stop.clone();
        let next = move || if stopped.load(Ordering::Relaxed) { None } else { pieces.next() };
        let thread = thread::Builder::new()
            .name("kvrelay-pin".to_owned())
            .spawn(|| std::iter::from_fn(next).collect())
            .inspect_err(|cause| warn_limited!(%cause, "cannot start a thread to pin memory"));
        Self { stop, thread: thread.ok() }
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let _guards_or_a_printed_panic = self.thread.take().map(JoinHandle::join);
    }
}
