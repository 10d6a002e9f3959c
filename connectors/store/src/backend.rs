//! Finds a backend by the scheme of a URL.

use std::fmt;
use std::panic::{AssertUnwindSafe, RefUnwindSafe};
use std::sync::Arc;

use kvrelay_core::config::unknown_name;
use kvrelay_core::{Result, ensure, error};
use parking_lot::Mutex;

use crate::directory::DIRECTORY;
use crate::shm::SHARED_MEMORY;
use crate::{BlockStore, server};

static REGISTERED: Mutex<Vec<Backend>> = Mutex::new(Vec::new());

/// Where a store is: the `url` of a config. One without a scheme is a directory's path.
#[derive(Clone, PartialEq, Eq)]
pub struct Location {
    url: String,
    /// The store is opened to be inspected, which must not count as a use of its objects.
    pub(crate) for_tools: bool,
}

impl Location {
    pub(crate) fn parse(url: &str) -> Result<Self> {
        ensure!(!url.is_empty(), Config, "it is empty");
        let in_scheme = |letter: char| letter.is_ascii_alphanumeric() || "+-.".contains(letter);
        let url = match url.split_once("://") {
            Some((scheme, rest)) if scheme.chars().all(in_scheme) => {
                format!("{}://{rest}", scheme.to_ascii_lowercase())
            }
            // Anything else is a path. Refuse what looks like a mistyped URL, or it would create a
            // folder with the password in its name.
            other => {
                let mut before = [":", "//"].into_iter().filter_map(|mark| url.split_once(mark));
                let names_a_scheme = before.any(|(word, _)| {
                    let word = word.to_ascii_lowercase();
                    word == SHARED_MEMORY.scheme || server::feature_of(&word).is_some()
                });
                let has_a_password =
                    url.split_once(':').is_some_and(|(_, rest)| rest.contains('@'));
                ensure!(
                    other.is_none() && !names_a_scheme && !has_a_password,
                    Config,
                    "it does not start with SCHEME://. If it is a path, put `file://` before it"
                );
                // A released config may have such a path, so it cannot be refused.
                if url.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) {
                    tracing::warn!(
                        url,
                        "the store's url is taken as a directory. For a server, put its SCHEME:// first"
                    );
                }
                format!("{}://{url}", DIRECTORY.scheme)
            }
        };
        Ok(Self { url, for_tools: false })
    }

    /// The whole URL, which may hold a password.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// What comes before `://`, in lowercase.
    pub fn scheme(&self) -> &str {
        self.url.split_once("://").map_or("", |(scheme, _)| scheme)
    }

    /// What comes after `://`, as it was written.
    pub fn rest(&self) -> &str {
        self.url.split_once("://").map_or("", |(_, rest)| rest)
    }

    pub(crate) fn backend(&self) -> Result<Backend> {
        let (scheme, known) = (self.scheme(), Backend::known(&REGISTERED.lock()));
        let mut claims = known.iter().filter(|backend| backend.scheme == scheme);
        let backend = claims.next().ok_or_else(|| {
            if let Some(feature) = server::feature_of(scheme) {
                return error!(Config, "this build has no `{scheme}` backend: turn on the feature `{feature}` of kvrelay-store, or of kvrelay-cli for the command");
            }
            let unknown = unknown_name("scheme", scheme, known.iter().map(|each| each.scheme));
            error!(Config, "{unknown}. Any other scheme needs its plugin: a Python package beside the wheel, or a crate in the build")
        })?;
        ensure!(claims.next().is_none(), Config, "two backends are registered as `{scheme}`");
        Ok(*backend)
    }

    pub(crate) fn open(&self) -> Result<Arc<dyn BlockStore>> {
        match self.backend()?.open {
            Open::Function(open) => open(self),
            Open::Closure(open) => open(self),
        }
    }
}

// Only the scheme is shown, because the rest may hold a password.
impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://…", self.scheme())
    }
}

/// A kind of store: a URL scheme, and the function that opens a [`BlockStore`] for such a URL.
#[derive(Clone, Copy)]
pub struct Backend {
    scheme: &'static str,
    open: Open,
}

#[derive(Clone, Copy)]
enum Open {
    Function(fn(&Location) -> Result<Arc<dyn BlockStore>>),
    Closure(&'static OpenClosure),
}

type OpenClosure = dyn Fn(&Location) -> Result<Arc<dyn BlockStore>> + Sync + RefUnwindSafe;

inventory::collect!(Backend);

impl Backend {
    /// A backend for `scheme`, which is in lowercase.
    ///
    /// `open` is called at start-up, by the scheduler and by each rank, perhaps outside any tokio
    /// runtime. An error stops the engine, so return one only for what a person must fix, such as a
    /// bad URL. A store that is merely down must still open.
    pub const fn new(
        scheme: &'static str,
        open: fn(&Location) -> Result<Arc<dyn BlockStore>>,
    ) -> Self {
        Self { scheme, open: Open::Function(open) }
    }

    /// Like [`new`](Self::new), for a host that finds its plugins at run time and then calls
    /// [`register`](Self::register). The scheme and the closure live until the process ends.
    pub fn from_fn(
        scheme: &str,
        open: impl Fn(&Location) -> Result<Arc<dyn BlockStore>> + Sync + 'static,
    ) -> Self {
        let open = AssertUnwindSafe(open);
        let open = Box::leak(Box::new(move |location: &Location| (*open)(location)));
        Self { scheme: scheme.to_ascii_lowercase().leak(), open: Open::Closure(open) }
    }

    /// Registers the backend for the whole process at run time, as
    /// [`register!`](kvrelay_core::register) does at link time. It is an error if the scheme is
    /// taken.
    pub fn register(self) -> Result<()> {
        let mut registered = REGISTERED.lock();
        ensure!(
            Self::known(&registered).iter().all(|other| other.scheme != self.scheme),
            Config,
            "two backends are registered as `{}`",
            self.scheme
        );
        registered.push(self);
        Ok(())
    }

    /// The schemes that a `url` may have in this program.
    pub fn schemes() -> Vec<&'static str> {
        let mut schemes: Vec<_> =
            Self::known(&REGISTERED.lock()).iter().map(|backend| backend.scheme).collect();
        schemes.sort_unstable();
        schemes
    }

    fn known(registered: &[Self]) -> Vec<Self> {
        let linked = inventory::iter::<Self>.into_iter().copied();
        let built_in = [DIRECTORY, SHARED_MEMORY].into_iter().chain(server::BUILT.iter().copied());
        built_in.chain(linked).chain(registered.iter().copied()).collect()
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backend").field("scheme", &self.scheme).finish_non_exhaustive()
    }
}

/// Opens the store at `url` with the backend that has its scheme.
pub fn open(url: &str) -> Result<Arc<dyn BlockStore>> {
    Location::parse(url)?.open()
}
