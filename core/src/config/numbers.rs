//! Numbers whose range is checked as they are read.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

use crate::{Error, Result, ensure};

/// A config value that is a whole number from `MIN` to `MAX`, inclusive. Deserialising any other
/// value gives an error that states the range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(transparent)]
pub struct Bounded<const MIN: u64, const MAX: u64>(u64);

impl<const MIN: u64, const MAX: u64> Bounded<MIN, MAX> {
    /// Fails if `value` is out of range.
    pub fn new(value: u64) -> Result<Self> {
        ensure!((MIN..=MAX).contains(&value), Config, "{value} is outside {MIN} to {MAX}");
        Ok(Self(value))
    }

    /// A constant, checked at compile time.
    pub const fn of<const VALUE: u64>() -> Self {
        const { assert!(MIN <= VALUE && VALUE <= MAX) };
        Self(VALUE)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The number as a `u32`. A call compiles only if `MAX` fits in one.
    pub const fn get_u32(self) -> u32 {
        const { assert!(MAX <= u32::MAX as u64) };
        self.0 as u32
    }
}

impl<'de, const MIN: u64, const MAX: u64> Deserialize<'de> for Bounded<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let number = value.as_u64().and_then(|number| Self::new(number).ok());
        number.ok_or_else(|| {
            de::Error::custom(format_args!("{value} is not a whole number from {MIN} to {MAX}"))
        })
    }
}

/// A config value that is a duration, written as a number of seconds. It is from a millisecond to a
/// week.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Seconds(Duration);

impl Seconds {
    const MILLIS: RangeInclusive<u64> = 1..=604_800_000;

    /// A constant, checked at compile time.
    pub const fn of_millis<const MILLIS: u64>() -> Self {
        const { assert!(*Self::MILLIS.start() <= MILLIS && MILLIS <= *Self::MILLIS.end()) };
        Self(Duration::from_millis(MILLIS))
    }

    pub(super) fn limits() -> [f64; 2] {
        [*Self::MILLIS.start(), *Self::MILLIS.end()].map(|millis| millis as f64 / 1e3)
    }

    /// The duration.
    pub fn get(self) -> Duration {
        self.0
    }
}

impl TryFrom<f64> for Seconds {
    type Error = Error;

    fn try_from(seconds: f64) -> Result<Self> {
        let [least, most] = Self::limits();
        ensure!(
            (least..=most).contains(&seconds),
            Config,
            "{seconds} is outside {least} to {most} seconds"
        );
        Ok(Self(Duration::from_secs_f64(seconds)))
    }
}

impl From<Seconds> for f64 {
    fn from(seconds: Seconds) -> Self {
        seconds.0.as_secs_f64()
    }
}
