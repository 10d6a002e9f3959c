//! Numbers in flags.

use std::time::Duration;

use kvrelay::config::{Bounded, Json};

/// Reads a duration in seconds, which may have a fraction.
pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or("give a number of seconds from 0, as in 60 or 0.5")
}

/// Reads a size or a count as a config does, so `1e9` is a whole number.
pub(crate) fn whole<const MIN: u64, const MAX: u64>(text: &str) -> Result<u64, String> {
    let number = Json::parse(text).and_then(|json| json.read::<Bounded<MIN, MAX>>());
    number.map(Bounded::get).map_err(|_| match MAX {
        u64::MAX => format!("give a whole number from {MIN}, as in 2000 or 2e3"),
        _ => format!("give a whole number from {MIN} to {MAX}, as in 2000 or 2e3"),
    })
}
