//! Limits how often one place in the code logs, whatever `tracing` subscriber the host has.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use metrics::{Counter, Unit, counter, describe_counter};
use parking_lot::Mutex;

const MESSAGES_PER_PERIOD: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);
const METRIC: &str = "kvrelay_log_messages_suppressed_total";

/// A host's recorder may be in place only while a scheduler is built, so the counters are made then.
static COUNTERS: Mutex<Vec<Weak<Counter>>> = Mutex::new(Vec::new());

/// Like `tracing::warn!`, for a warning that a request, a peer or a store can repeat. The calling
/// crate must depend on `tracing`.
///
/// Each call site logs at most ten messages a minute. The tenth has the field `muted_for_s`, and
/// the next one that is logged has `suppressed`, the number left out in between. Those are also
/// counted in the metric `kvrelay_log_messages_suppressed_total`.
///
/// ```
/// let error = "no space left on device";
/// kvrelay_core::warn_limited!(%error, "a save failed");
/// ```
#[macro_export]
macro_rules! warn_limited {
    ($($event:tt)+) => { $crate::__log_limited!(WARN, $($event)+) };
}

/// Like `tracing::error!`, with the limit of [`warn_limited!`].
#[macro_export]
macro_rules! error_limited {
    ($($event:tt)+) => { $crate::__log_limited!(ERROR, $($event)+) };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __log_limited {
    ($level:ident, $($event:tt)+) => {{
        static LIMIT: $crate::LogLimit = $crate::LogLimit::new();
        if let Some(passed) = LIMIT.admit(::tracing::enabled!(::tracing::Level::$level)) {
            ::tracing::event!(
                ::tracing::Level::$level,
                suppressed = passed.suppressed,
                muted_for_s = passed.muted_for_s,
                $($event)+
            );
        }
    }};
}

/// The state of one call site.
#[derive(Debug, Default)]
pub struct LogLimit(Mutex<Period>);

#[derive(Debug, Default)]
struct Period {
    began: Option<Instant>,
    logged: u32,
    suppressed: u64,
}

/// What a message that is logged says about those that are not.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Passed {
    /// How many were left out before it.
    pub suppressed: Option<u64>,
    /// For how long the next ones will be left out.
    pub muted_for_s: Option<u64>,
}

impl LogLimit {
    /// A call site that has logged nothing yet.
    pub const fn new() -> Self {
        Self(Mutex::new(Period { began: None, logged: 0, suppressed: 0 }))
    }

    /// Says whether to log a message. One that no subscriber wants does not use up the limit.
    pub fn admit(&self, is_wanted: bool) -> Option<Passed> {
        if !is_wanted {
            return Some(Passed::default());
        }
        let passed = self.0.lock().admit(Instant::now());
        if passed.is_none() {
            COUNTERS.lock().iter().filter_map(Weak::upgrade).for_each(|total| total.increment(1));
        }
        passed
    }
}

impl Period {
    fn admit(&mut self, now: Instant) -> Option<Passed> {
        let mut age = now.saturating_duration_since(*self.began.get_or_insert(now));
        if age >= PERIOD {
            (self.began, self.logged, age) = (Some(now), 0, Duration::ZERO);
        }
        if self.logged == MESSAGES_PER_PERIOD {
            self.suppressed += 1;
            return None;
        }
        self.logged += 1;
        Some(Passed {
            suppressed: Some(std::mem::take(&mut self.suppressed)).filter(|count| *count > 0),
            muted_for_s: (self.logged == MESSAGES_PER_PERIOD)
                .then(|| (PERIOD - age).as_secs_f64().ceil() as u64),
        })
    }
}

/// Counts this process's suppressed messages in a metric, for as long as it lives.
#[derive(Debug)]
pub struct LogMeter {
    _counter: Arc<Counter>,
}

impl LogMeter {
    /// Registers the metric with the recorder that is in place now.
    pub fn register() -> Self {
        describe_counter!(
            METRIC,
            Unit::Count,
            "Repeated warnings and errors that the scheduler's process left out of its log."
        );
        let (counter, mut counters) = (Arc::new(counter!(METRIC)), COUNTERS.lock());
        counters.retain(|counter| counter.strong_count() > 0);
        counters.push(Arc::downgrade(&counter));
        Self { _counter: counter }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_messages_a_minute_pass_and_the_next_says_how_many_did_not() {
        let (mut period, start) = (Period::default(), Instant::now());
        let mut at = |second| period.admit(start + Duration::from_secs(second));
        (0..9).for_each(|second| assert_eq!(at(second), Some(Passed::default())));
        assert_eq!(at(15), Some(Passed { suppressed: None, muted_for_s: Some(45) }));
        (16..60).for_each(|second| assert_eq!(at(second), None));
        assert_eq!(at(60), Some(Passed { suppressed: Some(44), muted_for_s: None }));
        assert_eq!(at(61), Some(Passed::default()));
    }
}
