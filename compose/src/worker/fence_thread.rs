//! A thread that waits for the device to finish each step, so that the engine's thread need not.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, SendError, Sender};

use kvrelay_core::{Result, error};

type Task = Box<dyn FnOnce() + Send>;

/// The thread starts with the first wait. Once this is dropped, it ends after the queued waits.
#[derive(Default)]
pub(super) struct FenceThread(Option<Sender<Task>>);

impl FenceThread {
    /// Runs `wait` after all earlier waits, and passes its result to `then`.
    pub(super) fn after(
        &mut self,
        wait: impl FnOnce() -> Result<()> + Send + 'static,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let task = Box::new(move || {
            let reached = catch_unwind(AssertUnwindSafe(wait));
            then(reached.unwrap_or_else(|_| Err(error!(Panicked, "the wait for it panicked"))));
        });
        // Without a thread the engine waits, which is slow but right.
        if let Err(SendError(task)) = self.0.get_or_insert_with(start).send(task) {
            self.0 = None;
            task();
        }
    }
}

fn start() -> Sender<Task> {
    let (tasks, queue) = mpsc::channel::<Task>();
    let thread = std::thread::Builder::new().name("kvrelay-fence".to_owned());
    let run = move || {
        for task in queue {
            // A task ends in the engine's waker, whose panic must not leave later fences open.
            let _ = catch_unwind(AssertUnwindSafe(task));
        }
    };
    if let Err(cause) = thread.spawn(run) {
        kvrelay_core::warn_limited!(%cause, "cannot start the thread that waits for the device");
    }
    tasks
}
