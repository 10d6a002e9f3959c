//! Retention rules: which earlier tokens a layer needs to compute the next one.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{MAX_TOKENS, Result, ensure};

/// A cache group's retention rule: which earlier tokens its layers need to compute the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Retention {
    /// Full attention: every earlier token.
    Full,
    /// A sliding window of this many tokens, the current one included.
    Window(u32),
    /// A recurrent layer, such as Mamba2. It needs one state, taken after exactly the tokens so
    /// far.
    Recurrent,
    /// Chunked-local attention, as in Llama 4. The tokens fall into runs of this many, and a token
    /// sees only the earlier ones of its own run.
    ChunkedLocal(u32),
    /// A request's first tokens, which stay as attention sinks, and a sliding window. Sinks that are
    /// learned weights belong to no request, and need no rule.
    SinkWindow {
        /// How many of the first tokens stay.
        sinks: u32,
        /// The window's tokens, the current one included.
        window: u32,
    },
    /// A ring buffer that collects each run of this many tokens until the run is compressed, as in
    /// DeepSeek V4.1. A request has one block, at place 0 of its table, which is overwritten as the
    /// request goes on.
    ///
    /// So a ring is described and moved like a recurrent state, and is final only when its request
    /// has finished. Unlike such a state, it is not needed at the end of a run. Tiers keep no rings,
    /// and their hits end there.
    Ring(u32),
}

impl Retention {
    /// The first of the tokens, other than sinks, that are needed to resume after `t`. It is `t` if
    /// none is.
    pub(crate) fn first_needed(self, t: u32) -> u32 {
        match self {
            Self::Full => 0,
            Self::Window(window) | Self::SinkWindow { window, .. } => {
                t.saturating_sub(window.saturating_sub(1))
            }
            Self::Ring(run) if t.is_multiple_of(run) => t,
            Self::Recurrent | Self::Ring(_) => t.saturating_sub(1),
            Self::ChunkedLocal(run) => t - t % run.max(1),
        }
    }

    /// The last position up to `t` at which a request can resume with no earlier token.
    pub(crate) fn last_fresh_start(self, t: u32) -> u32 {
        match self {
            Self::ChunkedLocal(run) | Self::Ring(run) => t - t % run.max(1),
            _ => 0,
        }
    }

    pub(super) fn check(self) -> Result<()> {
        let in_range = |name: &str, tokens: u32| {
            ensure!(
                (1..=MAX_TOKENS).contains(&tokens),
                Config,
                "{name} is {tokens}, outside 1 to {MAX_TOKENS}"
            );
            Ok(())
        };
        match self {
            Self::Full | Self::Recurrent => Ok(()),
            Self::Window(window) => in_range("window", window),
            Self::ChunkedLocal(run) => in_range("the attention chunk", run),
            Self::SinkWindow { sinks, window } => {
                in_range("sinks", sinks).and_then(|()| in_range("window", window))
            }
            Self::Ring(run) => in_range("the ring's run", run),
        }
    }
}

impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("full attention"),
            Self::Window(tokens) => write!(f, "a window of {tokens}"),
            Self::Recurrent => f.write_str("recurrent state"),
            Self::ChunkedLocal(tokens) => write!(f, "local attention in chunks of {tokens}"),
            Self::SinkWindow { sinks, window } => {
                write!(f, "{sinks} sinks and a window of {window}")
            }
            Self::Ring(tokens) => write!(f, "a ring for runs of {tokens}"),
        }
    }
}
