//! What Linux says about this thread's waits. Elsewhere it says nothing, and no check on waits can fail.

use std::fs::read_to_string;
use std::time::{Duration, Instant};

/// Runs `work`, and says whether the thread gave up its core to wait meanwhile.
pub(crate) fn sleeps_in<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let sleeps = || -> Option<u64> {
        let status = read_to_string("/proc/thread-self/status").ok()?;
        status
            .lines()
            .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
    };
    let (before, result) = (sleeps(), work());
    (result, sleeps() > before)
}

/// Runs `work`, and says whether the thread slept and was away for half a millisecond. Time that it spent
/// computing, or waiting for a core on a busy machine, does not count.
pub(crate) fn blocks_in<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let runnable = || -> Option<Duration> {
        let text = read_to_string("/proc/thread-self/schedstat").ok()?;
        let running_and_queued =
            text.split(' ').take(2).map(|nanos| nanos.parse().ok().map(Duration::from_nanos));
        running_and_queued.sum()
    };
    // The kernel adds up a thread's running time only when it schedules.
    std::thread::yield_now();
    let (before, began) = (runnable(), Instant::now());
    let (result, slept) = sleeps_in(work);
    let was_away = || {
        // On a busy machine this yield waits for a core, so both clocks must include it.
        std::thread::yield_now();
        let took = began.elapsed();
        Some(took.saturating_sub(runnable()?.saturating_sub(before?)) >= Duration::from_micros(500))
    };
    (result, slept && was_away() == Some(true))
}
