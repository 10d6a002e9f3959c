//! The ways in which a run can fail.

use kvrelay::{Error, ErrorKind};

/// What a run can find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Symptom {
    WrongByte,
    /// A hit that the connector's promises call for did not come.
    MissedHit,
    /// A load failed with no fault injected.
    FailedLoad,
    Leak,
    Hang,
    /// A call did not return, or slept, or did work out of proportion.
    Costly,
    Miscount,
    OverBudget,
    /// The connector panicked, would not start or turned unhealthy.
    Broken,
    /// The connector refused this cache as incompatible.
    Refused,
}

/// A symptom, and what was seen in words.
#[derive(Clone, Debug)]
pub(crate) struct Violation {
    pub(crate) symptom: Symptom,
    pub(crate) seen: String,
}

impl From<Error> for Violation {
    fn from(error: Error) -> Self {
        let symptom = if error.kind() == ErrorKind::Incompatible {
            Symptom::Refused
        } else {
            Symptom::Broken
        };
        Self { symptom, seen: error.to_string() }
    }
}

pub(crate) type CheckResult<T = ()> = Result<T, Violation>;

/// Returns a [`Violation`] from the enclosing function unless a condition holds.
macro_rules! require {
    ($condition:expr, $symptom:ident, $($seen:tt)+) => {
        if !$condition {
            let symptom = $crate::sim::Symptom::$symptom;
            return Err($crate::sim::Violation { symptom, seen: format!($($seen)+) });
        }
    };
}

pub(crate) use require;
