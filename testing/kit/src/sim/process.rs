//! A simulated process: its clock and its I/O move only when the simulator moves them.

use std::sync::mpsc;
use std::time::Duration;

use kvrelay::connector::Runtime;
use kvrelay::{ManualClock, Result, Stack, error};
use tokio::sync::oneshot;
use tokio::task::yield_now;

/// A blocking call that outlasts its process by this long is left behind.
const LONGEST_EXIT: Duration = Duration::from_secs(1);

pub(super) struct Process {
    runtime: Option<tokio::runtime::Runtime>,
    clock: ManualClock,
    /// Time that has passed and that its timers have yet to see.
    unseen: Duration,
}

impl Process {
    /// Its clock starts `origin` ahead, so that a reading means nothing in another process.
    pub(super) fn start(origin: Duration) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build();
        let runtime =
            runtime.map_err(|cause| error!(Unavailable, "cannot start a runtime: {cause}"))?;
        let clock = ManualClock::default();
        clock.advance(origin);
        Ok(Self { runtime: Some(runtime), clock, unseen: Duration::ZERO })
    }

    /// `stack`, to be run in this process.
    pub(super) fn host(&self, stack: &Stack) -> Result<Stack> {
        let _inside = self.runtime.as_ref().map(tokio::runtime::Runtime::enter);
        Ok(stack.clone().with_clock(self.clock.clone()).with_runtime(Runtime::current()?))
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.clock.advance(time);
        self.unseen += time;
    }

    /// Runs the tasks that are ready, and those that waiting input wakes: one hop of a conversation.
    pub(super) fn turn(&mut self) {
        let unseen = std::mem::take(&mut self.unseen);
        // An idle runtime must see the time too: a connector may have noted a moment on its clock.
        let busy = self
            .runtime
            .as_ref()
            .filter(|runtime| !unseen.is_zero() || runtime.metrics().num_alive_tasks() > 0);
        let Some(runtime) = busy else { return };
        // It yields and never sleeps, since a paused runtime that sleeps skips to its next timer.
        runtime.block_on(async {
            if unseen.is_zero() {
                yield_now().await
            } else {
                tokio::time::advance(unseen).await
            }
            yield_now().await;
        });
    }

    /// Runs it until its `spawn_blocking` calls have returned, or have taken too long.
    pub(super) fn finish_blocking_calls(&mut self) {
        let Some(runtime) = &self.runtime else { return };
        let ((finished, has_finished), (give_up, given_up)) =
            (mpsc::channel::<()>(), oneshot::channel::<()>());
        std::thread::scope(|scope| {
            let timer = scope.spawn(move || {
                let _ = has_finished.recv_timeout(LONGEST_EXIT);
                drop(give_up);
            });
            // Paused time skips ahead only when no blocking call is under way.
            runtime.block_on(async {
                tokio::select! {
                    () = tokio::time::sleep(Duration::from_millis(1)) => {}
                    _ = given_up => {}
                }
            });
            drop(finished);
            let _ = timer.join();
        });
    }

    /// Ends its tasks where they stand. Their sockets close, and nobody is told more.
    pub(super) fn kill(&mut self) {
        // It joins its blocking threads: detaching one as it exits can crash in glibc.
        self.runtime.take().into_iter().for_each(|runtime| runtime.shutdown_timeout(LONGEST_EXIT));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
