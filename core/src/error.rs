use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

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
    /// A peer, a library or memory is not available right now.
    Unavailable,
    /// A message is malformed.
    Protocol,
    /// A deadline passed.
    TimedOut,
    /// The work was cancelled, for example because its request was aborted.
    Stopped,
    /// A connector panicked.
    Panicked,
}

/// What kvrelay was doing when an [`Error`] arose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Operation {
    /// Building a connector from its config.
    StartUp,
    /// Telling a connector about the cache's memory.
    Attach,
    /// Finding what a connector has for a request.
    Lookup,
    /// Writing KV into the engine's cache.
    Load,
    /// Reading KV out of the engine's cache, for a tier or for a decoder.
    Save,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::StartUp => "start_up",
            Self::Attach => "attach",
            Self::Lookup => "lookup",
            Self::Load => "load",
            Self::Save => "save",
        })
    }
}

/// An error with its kind, a message and, where known, the connector, the operation and the
/// underlying error.
///
/// The message is complete by itself, because errors travel from workers to the scheduler and
/// the [`source`](std::error::Error::source) stays behind in the worker's process. The drivers add
/// the connector and the operation, so a connector gives only the rest:
///
/// ```
/// use std::error::Error as _;
/// use std::io;
///
/// let cause = io::Error::other("no space left");
/// let error = kvrelay_core::error!(Unavailable, "cannot write /mnt/kv").with_source(cause);
/// assert_eq!(error.to_string(), "cannot write /mnt/kv: no space left");
/// assert!(error.source().is_some_and(|source| source.is::<io::Error>()));
/// ```
///
/// Two errors are equal if their kinds, messages and connectors are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    connector: Option<String>,
    #[serde(default)]
    operation: Option<Operation>,
    // The wrapper keeps `Error` unwind safe. Only shared references to the source are given out.
    #[serde(skip)]
    source: Option<Arc<AssertUnwindSafe<Source>>>,
}

type Source = Box<dyn std::error::Error + Send + Sync>;

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message, &self.connector)
            == (other.kind, &other.message, &other.connector)
    }
}

impl Eq for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| &*source.0 as _)
    }
}

impl Error {
    /// An error of `kind`. The message names the cause.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { kind, message, connector: None, operation: None, source: None }
    }

    /// Keeps the underlying error, such as an [`std::io::Error`], and adds its text to the message.
    #[must_use]
    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        let source = source.into();
        self.message = format!("{}: {source}", self.message);
        self.source = Some(Arc::new(AssertUnwindSafe(source)));
        self
    }

    /// Records the operation, unless one is recorded already.
    #[must_use]
    pub fn during(mut self, operation: Operation) -> Self {
        self.operation.get_or_insert(operation);
        self
    }

    /// Puts a place, such as a config key or a rank, in front of the message.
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

    /// What kvrelay was doing when the error arose.
    pub fn operation(&self) -> Option<Operation> {
        self.operation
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
