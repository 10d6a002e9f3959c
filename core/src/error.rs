use std::fmt;

use serde::{Deserialize, Serialize};

/// A result whose error is kvrelay's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms that a caller acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A configuration or a cache description is wrong.
    Config,
    /// Two caches, or a cache and a connector, cannot work together.
    Incompatible,
    /// A caller broke the contract.
    Misuse,
    /// A peer, a library or memory cannot be had right now.
    Unavailable,
    /// A message is malformed.
    Protocol,
    /// A deadline passed.
    TimedOut,
    /// The work was called off.
    Stopped,
    /// A connector panicked.
    Panicked,
}

/// An error with its kind, its cause in words and, where known, the connector that met it.
///
/// Errors cross processes in reports, so they hold text and no source error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    connector: Option<String>,
}

impl Error {
    /// An error of `kind`. The message names the cause.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), connector: None }
    }

    /// Puts where it happened in front of the message.
    #[must_use]
    pub fn context(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    /// Names the connector at fault, unless one deeper in the stack is named already.
    #[must_use]
    pub fn in_connector(mut self, name: &str) -> Self {
        if self.connector.is_some() {
            return self;
        }
        self.connector = Some(name.to_owned());
        self.context(name)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The connector that met the error.
    pub fn connector(&self) -> Option<&str> {
        self.connector.as_deref()
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::TimedOut)
    }
}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`error!`] from the enclosing function unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error!($($error)+));
        }
    };
}
