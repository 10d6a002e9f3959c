//! Timers that the conformance kit can move forward.
//!
//! In an engine these are tokio's timers. Under the kit they follow simulated time, so a case
//! lets a lease of 30 seconds run out without waiting for it. Use them for a connector's timeouts,
//! renewals and pauses between retries, in tasks on its [`Runtime`](crate::connector::Runtime).
//!
//! ```
//! use std::time::Duration;
//!
//! use kvrelay_core::{Result, error, time};
//!
//! async fn within_a_second(read: impl Future<Output = Vec<u8>>) -> Result<Vec<u8>> {
//!     let answer = time::timeout(Duration::from_secs(1), read).await;
//!     answer.map_err(|_| error!(TimedOut, "the backend did not answer"))
//! }
//! ```

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Longer waits are cut to this, 30 years, so that adding one to an [`Instant`] cannot overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(30 * 365 * 86_400);

thread_local! {
    static SIMULATED: RefCell<Option<SimulatedTime>> = const { RefCell::new(None) };
}

/// The time on the timers' clock. Subtract an earlier reading to measure a duration:
/// [`Instant::elapsed`] always reads the real clock.
pub fn now() -> Instant {
    let simulated = SIMULATED.with_borrow(|time| time.as_ref().map(|time| time.0.lock().now));
    simulated.unwrap_or_else(|| tokio::time::Instant::now().into_std())
}

/// Waits until [`now`] has reached `deadline`.
pub async fn sleep_until(deadline: Instant) {
    match SIMULATED.with_borrow(Clone::clone) {
        Some(time) => time.sleep_until(deadline).await,
        None => tokio::time::sleep_until(deadline.into()).await,
    }
}

/// Waits for `duration`, which counts from this call and not from the first poll.
pub fn sleep(duration: Duration) -> impl Future<Output = ()> {
    sleep_until(now() + duration.min(LONGEST_WAIT))
}

/// Runs `future` for at most `limit`. If both are ready at once, the future's output wins.
pub fn timeout<F: Future>(
    limit: Duration,
    future: F,
) -> impl Future<Output = Result<F::Output, Elapsed>> {
    // A busy `future` may use up the task's cooperative budget, and must still time out.
    let expired = tokio::task::unconstrained(sleep(limit));
    async move {
        tokio::select! {
            biased;
            output = future => Ok(output),
            () = expired => Err(Elapsed),
        }
    }
}

/// The limit of a [`timeout`] has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Elapsed;

/// Takes the place of tokio's clock behind this module's functions, for a simulator such as the
/// conformance kit's. It moves only when told to. Clones share one time.
#[derive(Clone, Debug)]
pub struct SimulatedTime(Arc<Mutex<Timers>>);

#[derive(Debug)]
struct Timers {
    now: Instant,
    /// By deadline, and oldest first among equals. Dropping a sender wakes its sleeper.
    sleepers: Vec<(Instant, oneshot::Sender<()>)>,
}

impl SimulatedTime {
    /// Makes the calling thread use this time, or with `None` tokio's again.
    pub fn set_for_thread(time: Option<Self>) {
        SIMULATED.set(time);
    }

    /// Moves the time forward. No sleeper wakes before [`fire_timers`](Self::fire_timers), so the
    /// caller can poll for I/O in between, and a reply that has arrived beats its timeout.
    pub fn advance(&self, by: Duration) {
        self.0.lock().now += by;
    }

    /// Wakes the sleepers whose deadline has come, earliest first.
    pub fn fire_timers(&self) {
        let Timers { now, sleepers } = &mut *self.0.lock();
        sleepers.retain(|(deadline, _)| deadline > now);
    }

    async fn sleep_until(&self, deadline: Instant) {
        let (sender, fired) = oneshot::channel();
        {
            let Timers { now, sleepers } = &mut *self.0.lock();
            if deadline <= *now {
                return;
            }
            sleepers.retain(|(_, sender)| !sender.is_closed());
            let place = sleepers.partition_point(|(earlier, _)| *earlier <= deadline);
            sleepers.insert(place, (deadline, sender));
        }
        let _ = fired.await;
    }
}

impl Default for SimulatedTime {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Timers { now: Instant::now(), sleepers: Vec::new() })))
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::task::yield_now;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn simulated_timers_fire_in_order_and_only_when_due() {
        let time = SimulatedTime::default();
        SimulatedTime::set_for_thread(Some(time.clone()));
        let (started, woken) = (now(), Arc::new(Mutex::new(Vec::new())));
        for hours in [3, 2, 1] {
            let (asleep, woken) = (sleep(hours * HOUR), woken.clone());
            tokio::spawn(async move {
                asleep.await;
                woken.lock().push(hours);
            });
        }
        yield_now().await;
        time.advance(2 * HOUR);
        time.fire_timers();
        yield_now().await;
        assert_eq!((now() - started, woken.lock().clone()), (2 * HOUR, vec![1, 2]));
    }

    #[tokio::test]
    async fn a_timeout_ends_only_a_future_that_is_not_ready() {
        let time = SimulatedTime::default();
        SimulatedTime::set_for_thread(Some(time.clone()));
        let (ready, stuck) = (timeout(HOUR, async { 7 }), timeout(HOUR, pending::<()>()));
        time.advance(HOUR);
        assert_eq!((ready.await, stuck.await), (Ok(7), Err(Elapsed)));
    }

    #[tokio::test]
    async fn without_a_simulator_the_timers_are_tokios() {
        assert_eq!(timeout(Duration::ZERO, pending::<()>()).await, Err(Elapsed));
        assert_eq!(timeout(Duration::MAX, yield_now()).await, Ok(()));
    }
}
