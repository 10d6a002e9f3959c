//! Limits how often one place in the code logs, whatever `tracing` subscriber the host has.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use metrics::{Counter, Unit, counter, describe_counter};
use parking_lot::Mutex;

const MESSAGES_PER_PERIOD: u32 = 10;
const PERIOD: Duration = Duration::from_secs(60);
const METRIC: &str = "kvrelay_log_messages_suppressed_total";

/// The counter of suppressed messages of each live [`LogMeter`]. A host may install its metrics
/// recorder only while it builds a scheduler, so the counters are created then, and not when a
/// message is suppressed.
static COUNTERS: Mutex<Vec<Weak<Counter>>> = Mutex::new(Vec::new());

/// Like `tracing::warn!`, for a warning that a request, a peer or a store can repeat. The calling
/// crate must depend on `tracing`.
///
/// Each call site logs at most ten messages a minute. The tenth has the field `muted_for_s`, which
/// says how long the site will be silent. The next message that is logged has the field
/// `suppressed`, which says how many were left out. The metric
/// `kvrelay_log_messages_suppressed_total` counts those too.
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
        if let Some(fields) = LIMIT.admit(::tracing::enabled!(::tracing::Level::$level)) {
            ::tracing::event!(
                ::tracing::Level::$level,
                suppressed = fields.suppressed,
                muted_for_s = fields.muted_for_s,
                $($event)+
            );
        }
    }};
}

/// The rate limiter of one call site of [`warn_limited!`] or [`error_limited!`].
#[derive(Debug, Default)]
pub struct LogLimit(Mutex<Period>);

#[derive(Debug, Default)]
struct Period {
    began: Option<Instant>,
    logged: u32,
    suppressed: u64,
}

/// The extra fields of a message that is logged, which describe those that are suppressed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SuppressionFields {
    /// How many messages were suppressed since the last one that was logged.
    pub suppressed: Option<u64>,
    /// For how many seconds further messages will be suppressed.
    pub muted_for_s: Option<u64>,
}

impl LogLimit {
    /// A call site that has logged nothing yet.
    pub const fn new() -> Self {
        Self(Mutex::new(Period { began: None, logged: 0, suppressed: 0 }))
    }

    /// Returns the extra fields if a message is to be logged, and `None` if it is suppressed. A
    /// message that no subscriber wants does not count against the limit.
    pub fn admit(&self, is_wanted: bool) -> Option<SuppressionFields> {
        if !is_wanted {
            return Some(SuppressionFields::default());
        }
        let fields = self.0.lock().admit(Instant::now());
        if fields.is_none() {
            for counter in COUNTERS.lock().iter().filter_map(Weak::upgrade) {
                counter.increment(1);
            }
        }
        fields
    }
}

impl Period {
    fn admit(&mut self, now: Instant) -> Option<SuppressionFields> {
        let mut age = now.saturating_duration_since(*self.began.get_or_insert(now));
        if age >= PERIOD {
            (self.began, self.logged, age) = (Some(now), 0, Duration::ZERO);
        }
        if self.logged == MESSAGES_PER_PERIOD {
            self.suppressed += 1;
            return None;
        }
        self.logged += 1;
        Some(SuppressionFields {
            suppressed: Some(std::mem::take(&mut self.suppressed)).filter(|count| *count > 0),
            muted_for_s: (self.logged == MESSAGES_PER_PERIOD)
                .then(|| (PERIOD - age).as_secs_f64().ceil() as u64),
        })
    }
}

/// While it exists, the log messages that this process suppresses are counted in the metric
/// `kvrelay_log_messages_suppressed_total`.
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
        (0..9).for_each(|second| assert_eq!(at(second), Some(SuppressionFields::default())));
        assert_eq!(at(15), Some(SuppressionFields { suppressed: None, muted_for_s: Some(45) }));
        (16..60).for_each(|second| assert_eq!(at(second), None));
        assert_eq!(at(60), Some(SuppressionFields { suppressed: Some(44), muted_for_s: None }));
        assert_eq!(at(61), Some(SuppressionFields::default()));
    }
}
