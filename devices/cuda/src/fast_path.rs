//! Which fast paths are wanted, and which are on after their [trials](crate::trial).

use std::fmt;

use kvrelay_core::Error;
use kvrelay_core::memory::Direction::{self, FromCache, ToCache};

/// A path stays on while it takes at most this much longer, so that noise does not turn it off.
const NOISE: f64 = 1.2;

/// What the check at start-up has found of a fast path. See [`Cuda::fast_paths`](crate::Cuda::fast_paths).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// The path has left the right bytes.
    Right {
        /// How many times as fast it has loaded small pages as the way that it replaces.
        load: f64,
        /// The same for saving them.
        save: f64,
    },
    /// The path has left wrong bytes.
    Wrong,
    /// The path or its check could not run.
    Failed(Error),
}

impl Verdict {
    fn allows_use(&self, direction: Direction, even_if_slower: bool) -> bool {
        let Self::Right { load, save } = *self else { return false };
        even_if_slower || NOISE * if direction == ToCache { load } else { save } >= 1.0
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Right { load, save } => {
                write!(f, "right, at {load:.2} times the speed for loads and {save:.2} for saves")
            }
            Self::Wrong => write!(f, "it has copied wrong bytes"),
            Self::Failed(error) => write!(f, "it could not be checked: {error}"),
        }
    }
}

/// When a fast path is to be used. None is ever used unless its check has found it right.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Never,
    UnlessSlower,
    EvenIfSlower,
}

impl Wanted {
    pub(crate) fn by_variable(name: &str) -> Self {
        match std::env::var(name).as_deref() {
            Ok("0") => Self::Never,
            Ok("1") => Self::EvenIfSlower,
            _ => Self::UnlessSlower,
        }
    }

    pub(crate) fn even_if_slower(self) -> Self {
        if self == Self::Never { self } else { Self::EvenIfSlower }
    }

    pub(crate) fn allows(self, verdict: &Verdict, direction: Direction) -> bool {
        verdict.allows_use(direction, self == Self::EvenIfSlower)
    }
}

/// A faster way to copy, and what its check at start-up has found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FastPath {
    /// `batches` for `cuMemcpyBatchAsync`, or `kernel` for the copy kernel.
    pub name: &'static str,
    /// Whether loads take this path.
    pub on_for_loads: bool,
    /// Whether saves take this path.
    pub on_for_saves: bool,
    /// What the check has found.
    pub verdict: Verdict,
}

impl FastPath {
    pub(crate) fn new(name: &'static str, wanted: Wanted, verdict: &Verdict) -> Self {
        let [on_for_loads, on_for_saves] =
            [ToCache, FromCache].map(|it| wanted.allows(verdict, it));
        Self { name, on_for_loads, on_for_saves, verdict: verdict.clone() }
    }

    pub(crate) fn log(&self) {
        let Self { name, on_for_loads, on_for_saves, verdict } = self;
        if matches!(verdict, Verdict::Right { .. }) {
            tracing::info!(name, on_for_loads, on_for_saves, %verdict, "a fast path of CUDA is checked");
        } else {
            tracing::warn!(name, %verdict, "a fast path of CUDA is off, so some copies will be slower");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_right_path_is_used_and_a_slower_one_only_on_request() {
        let uses = |verdict: &Verdict, even_if_slower| {
            [ToCache, FromCache].map(|direction| verdict.allows_use(direction, even_if_slower))
        };
        let slow_saves = Verdict::Right { load: 0.9, save: 0.5 };
        assert_eq!([uses(&slow_saves, false), uses(&slow_saves, true)], [[true, false], [true; 2]]);
        assert_eq!(uses(&Verdict::Wrong, true), [false; 2]);
    }
}
