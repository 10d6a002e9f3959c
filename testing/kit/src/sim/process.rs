//! A simulated process: a clock, timers and a tokio runtime that move only when told to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use kvrelay::connector::Runtime;
use kvrelay::time::SimulatedTime;
use kvrelay::{ManualClock, Result, Stack, error};
use tokio::task::yield_now;

use super::monitor::Monitor;

/// How long a dying process waits for a `spawn_blocking` call before it abandons the thread.
const LONGEST_EXIT: Duration = Duration::from_secs(1);
/// An idle blocking thread exits after this. Once all have exited, no blocking call is running.
const BLOCKING_KEEP_ALIVE: Duration = Duration::from_millis(5);

/// Stands for the operating-system process of one scheduler or one rank.
pub(super) struct Process {
    runtime: Option<tokio::runtime::Runtime>,
    /// What `Context::clock` reads. It moves at once, also while the process is frozen.
    clock: ManualClock,
    /// What `kvrelay::time` reads. It catches up in the process's next turn.
    timers: SimulatedTime,
    timers_behind: Duration,
    /// Whether tokio's own timers follow `timers` too.
    #[cfg(feature = "paused-time")]
    pauses_tokio: bool,
    blocking_threads: Arc<AtomicUsize>,
    monitor: Arc<Monitor>,
}

impl Process {
    /// The clock starts `origin` ahead, so that a reading means nothing in another process.
    /// `pauses_tokio` has an effect only with the feature `paused-time`.
    #[cfg_attr(not(feature = "paused-time"), expect(unused_variables))]
    pub(super) fn start(
        origin: Duration,
        pauses_tokio: bool,
        monitor: Arc<Monitor>,
    ) -> Result<Self> {
        let (timers, blocking_threads) = (SimulatedTime::default(), Arc::new(AtomicUsize::new(0)));
        let (thread_timers, spawned, stopped) =
            (timers.clone(), blocking_threads.clone(), blocking_threads.clone());
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder
            .enable_all()
            .thread_keep_alive(BLOCKING_KEEP_ALIVE)
            // Unlike `on_thread_start`, this hook runs before `spawn_blocking` returns.
            .thread_name_fn(move || {
                spawned.fetch_add(1, Ordering::SeqCst);
                "kvrelay-blocking".to_owned()
            })
            .on_thread_start(move || SimulatedTime::set_for_thread(Some(thread_timers.clone())))
            .on_thread_stop(move || {
                stopped.fetch_sub(1, Ordering::SeqCst);
            });
        #[cfg(feature = "paused-time")]
        builder.start_paused(pauses_tokio);
        let runtime = builder
            .build()
            .map_err(|cause| error!(Unavailable, "cannot start a runtime").with_source(cause))?;
        let clock = ManualClock::default();
        clock.advance(origin);
        Ok(Self {
            runtime: Some(runtime),
            clock,
            timers,
            timers_behind: Duration::ZERO,
            #[cfg(feature = "paused-time")]
            pauses_tokio,
            blocking_threads,
            monitor,
        })
    }

    /// A copy of `stack` that uses this process's clock and runtime.
    pub(super) fn host(&self, stack: &Stack) -> Result<Stack> {
        let _inside = self.runtime.as_ref().map(tokio::runtime::Runtime::enter);
        Ok(stack.clone().with_clock(self.clock.clone()).with_runtime(Runtime::current()?))
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.clock.advance(time);
        self.timers_behind += time;
    }

    /// Runs the tasks that are ready, and then those that I/O or a timer wakes. That carries a
    /// conversation between two processes about one message further.
    pub(super) fn turn(&mut self) {
        let Some(runtime) = &self.runtime else { return };
        let passed = std::mem::take(&mut self.timers_behind);
        if passed.is_zero() && runtime.metrics().num_alive_tasks() == 0 {
            return;
        }
        self.timers.advance(passed);
        SimulatedTime::set_for_thread(Some(self.timers.clone()));
        let tasks = async {
            self.poll_io(passed).await;
            self.timers.fire_timers();
            yield_now().await;
        };
        self.monitor.without_blocking("a task on the runtime", || runtime.block_on(tasks));
        SimulatedTime::set_for_thread(None);
    }

    /// Yields once, and moves tokio's timers if they are paused. It must never sleep: a paused
    /// runtime that sleeps skips to its next timer.
    #[cfg_attr(not(feature = "paused-time"), expect(unused_variables))]
    async fn poll_io(&self, passed: Duration) {
        #[cfg(feature = "paused-time")]
        if self.pauses_tokio && !passed.is_zero() {
            return tokio::time::advance(passed).await;
        }
        yield_now().await;
    }

    /// Takes turns until no `spawn_blocking` call is running, or for at most [`LONGEST_EXIT`].
    pub(super) fn finish_blocking_calls(&mut self) {
        let started = Instant::now();
        while self.blocking_threads.load(Ordering::SeqCst) > 0 && started.elapsed() < LONGEST_EXIT {
            std::thread::sleep(BLOCKING_KEEP_ALIVE / 10);
            self.turn();
        }
    }

    /// Drops every task where it stands. Peers see only that the sockets close.
    pub(super) fn kill(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            // This joins the blocking threads. Detaching one as it exits can crash in glibc.
            runtime.shutdown_timeout(LONGEST_EXIT);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn wakes_after_an_hour(pauses_tokio: bool, sleep: impl Future<Output = ()> + Send + 'static) {
        let mut process = Process::start(Duration::ZERO, pauses_tokio, Arc::default()).unwrap();
        let task = process.runtime.as_ref().unwrap().spawn(sleep);
        for time in [Duration::ZERO, HOUR / 2, HOUR] {
            assert!(!task.is_finished());
            process.pass(time);
            process.turn();
        }
        assert!(task.is_finished());
    }

    #[test]
    fn kvrelays_timers_follow_simulated_time() {
        wakes_after_an_hour(false, async { kvrelay::time::sleep(HOUR).await });
    }

    #[test]
    #[cfg(feature = "paused-time")]
    fn tokios_timers_follow_it_when_they_are_paused() {
        wakes_after_an_hour(true, async { tokio::time::sleep(HOUR).await });
    }

    #[test]
    fn a_blocking_call_is_counted_at_once_and_sees_simulated_time() {
        let mut process = Process::start(Duration::ZERO, false, Arc::default()).unwrap();
        process.pass(HOUR);
        process.turn();
        let ((release, released), (tell, told)) = (mpsc::channel::<()>(), mpsc::channel());
        process.runtime.as_ref().unwrap().spawn_blocking(move || {
            let _ = released.recv();
            tell.send(kvrelay::time::now())
        });
        assert_eq!(process.blocking_threads.load(Ordering::SeqCst), 1);
        drop(release);
        assert!(told.recv().unwrap() > Instant::now() + HOUR / 2);
    }
}
