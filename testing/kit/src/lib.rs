//! The conformance kit, the simulator that runs its cases, and the wrappers that inject its faults.
//!
//! This crate is a part of `kvrelay-testing`. Depend on that crate, whose paths are the stable ones.

mod caches;
mod case;
mod cases;
pub mod faults;
mod report;
mod rule;
mod script;
mod sim;
mod soak;
mod store_contract;
mod subject;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kvrelay::config::unknown_name;
use kvrelay::connector::{Capabilities, Connector, SingleGroup, SingleGroupConnector};
use kvrelay::memory::{Device, Host};
use kvrelay::registry::Registry;
use kvrelay::{Error, Result, error};
use kvrelay_handoff::{Transport, TransportContext};
use kvrelay_store::BlockStore;
use kvrelay_testing_engine::Side;
pub use report::{CaseOutcome, CaseReport, Conformance, Failure};
pub use rule::Rule;
pub use soak::Soak;
use subject::{Origin, Subject};

use crate::sim::{Accelerator, Event, Setup, Trial};

const SEED_VARIABLE: &str = "KVRELAY_SEED";

/// A plugin under test, and how to test it.
#[derive(Clone)]
#[must_use]
pub struct Kit {
    subject: Subject,
    device: Arc<dyn Device>,
    seed: u64,
    bad_seed: Option<Error>,
    patience: Duration,
    quick: bool,
}

impl Kit {
    /// Tests a connector. Each engine gets a clone, so give it no fixed port.
    pub fn connector(connector: impl Connector + 'static) -> Self {
        let connector: Box<dyn Connector> = Box::new(connector);
        Self::of(Subject::connector(move |_| Ok(connector.clone())))
    }

    /// Tests a connector that handles one full-attention group.
    pub fn single_group(connector: impl SingleGroupConnector + Clone + 'static) -> Self {
        Self::of(Subject::connector(move |cache| {
            let proof =
                cache.single_group().map_err(|error| error.in_connector(connector.name()))?;
            Ok(Box::new(SingleGroup::new(connector.clone(), proof)))
        }))
    }

    /// Tests the stack that a `kv_transfer_config` describes. Every connector plays `kv_both`,
    /// handoffs listen on free loopback ports, and the drivers have the kit's settings.
    pub fn config(json: &str, registry: Registry) -> Result<Self> {
        Subject::config(json, registry).map(Self::of)
    }

    /// Like [`config`](Self::config), for the JSON in a file.
    pub fn config_file(path: &Path, registry: Registry) -> Result<Self> {
        Self::config(&kvrelay_testing_model::text_file::read(path)?, registry)
            .map_err(|error| error.context(path.display()))
    }

    /// Tests a store, by itself and under a `StoreConnector`. `open` is called for each simulated
    /// process, and every handle that it returns must reach the same objects.
    pub fn store(open: impl Fn() -> Result<Arc<dyn BlockStore>> + Send + Sync + 'static) -> Self {
        Self::of(Subject::store(open))
    }

    /// Tests a transport under a `HandoffConnector`. `open` is called for each rank.
    pub fn transport(
        open: impl Fn(&TransportContext<'_>) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) -> Self {
        Self::of(Subject::transport(open))
    }

    /// Chooses the tokens, the order of messages and the random traffic. The default is the
    /// variable `KVRELAY_SEED` if that is set, and else 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, bad_seed: None, ..self }
    }

    /// The real time after which a wait counts as a hang. The default is 20 seconds.
    pub fn patience(self, patience: Duration) -> Self {
        Self {
            patience: patience.clamp(Duration::from_millis(1), Duration::from_secs(86_400)),
            ..self
        }
    }

    /// Runs a case in 4 setups instead of 32, for a connector that is slow to start. The four still
    /// cover every kind of cache, one rank and several, and every placement in the stack.
    pub fn quick(self) -> Self {
        Self { quick: true, ..self }
    }

    /// Keeps the engines' pools on `device`, and so tests the device too. The default is host
    /// memory.
    pub fn on_device(self, device: impl Device + 'static) -> Self {
        Self { device: Arc::new(device), ..self }
    }

    /// Keeps the engines' pools on a simulated accelerator. Its copies end late, and a connector
    /// that touches its memory other than through a job crashes, as it would on a GPU.
    pub fn on_simulated_device(self) -> Self {
        self.on_device(Accelerator)
    }

    /// The names of the cases, in order.
    pub fn cases() -> impl ExactSizeIterator<Item = &'static str> {
        cases::ALL.iter().map(|(name, _)| *name)
    }

    /// Starts one engine. An error here, such as a missing library, would fail every case.
    pub fn try_to_start(&self) -> Result<()> {
        let trial = self.trial(self.subject.capabilities()?, caches::dense(), 1);
        let started = trial.run(&[Event::Start(Side::Decode)]);
        started.map(drop).map_err(|stopped| error!(Config, "{}", stopped.violation.seen))
    }

    /// Runs the case called `name`.
    pub fn run_case(&self, name: &str) -> Result<CaseReport> {
        self.check_seed()?;
        let known = cases::ALL.iter().find(|(known, _)| *known == name);
        known.map(|case| self.report(case)).ok_or_else(|| {
            // The list of valid names is too long to be of help.
            let unknown = unknown_name("case", name, Self::cases()).to_string();
            error!(Config, "{}", unknown.split(" (valid:").next().unwrap_or_default())
        })
    }

    /// Runs every case.
    pub fn run(&self) -> Result<Conformance> {
        Self::cases().map(|case| self.run_case(case)).collect()
    }

    fn check_seed(&self) -> Result<()> {
        self.bad_seed.clone().map_or(Ok(()), Err)
    }

    fn of(subject: Subject) -> Self {
        let text = std::env::var(SEED_VARIABLE).unwrap_or_default();
        let seed = if text.is_empty() { Ok(0) } else { text.trim().parse() };
        let bad_seed = seed
            .is_err()
            .then(|| error!(Config, "{SEED_VARIABLE} is `{text}`, which is not a whole number"));
        Self {
            subject,
            device: Arc::new(Host),
            bad_seed,
            seed: seed.unwrap_or(0),
            patience: Duration::from_secs(20),
            quick: false,
        }
    }

    fn report(&self, (name, make): &cases::Entry) -> CaseReport {
        let case = make();
        CaseReport { name, about: case.about, outcome: case.run(name, self) }
    }

    fn trial(&self, capabilities: Capabilities, mut setup: Setup, longest: u32) -> Trial {
        // Around a store or a transport, the built-in connector sets every deadline.
        setup.pauses_tokio = matches!(self.subject.origin, Origin::Connector | Origin::Config(..));
        let (build, seed, patience) = (self.subject.build.clone(), self.seed, self.patience);
        Trial { build, capabilities, device: self.device.clone(), setup, longest, seed, patience }
    }
}

impl fmt::Debug for Kit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, seed, patience, quick, .. } = self;
        f.debug_struct("Kit")
            .field("device", device)
            .field("seed", seed)
            .field("patience", patience)
            .field("quick", quick)
            .finish_non_exhaustive()
    }
}

/// Makes a `#[test]` of every case of a [`Kit`], in a module with the given name, or else
/// `conformance`. A case that does not apply passes, and prints why it was skipped.
///
/// ```
/// # use kvrelay_testing_kit as kvrelay_testing;
/// use kvrelay_offload::OffloadingConnector;
/// use kvrelay_testing::{Kit, conformance};
///
/// conformance!(Kit::connector(OffloadingConnector::new(1 << 30).unwrap()));
/// conformance!(small: Kit::connector(OffloadingConnector::new(1 << 24).unwrap()).quick());
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! conformance {
    ($module:ident: $kit:expr $(,)?) => {
        #[cfg(test)]
        mod $module {
            #[allow(unused_imports)]
            use super::*;

            fn kit_under_test() -> $crate::Kit {
                $kit
            }

            $crate::__with_cases!($crate::__conformance_tests);
        }
    };
    ($kit:expr $(,)?) => {
        $crate::conformance!(conformance: $kit);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __conformance_tests {
    ($($file:ident { $($case:ident)+ })+) => {$($(
        #[test]
        fn $case() {
            kit_under_test().run_case(stringify!($case)).unwrap().assert_not_failed();
        }
    )+)+};
}
