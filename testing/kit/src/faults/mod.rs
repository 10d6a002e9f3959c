//! Wrappers that make a store or a transport fail on demand.

mod store;
mod transport;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use store::{FaultyStore, StoreFault};
use tokio::sync::watch;
pub use transport::{FaultyTransport, TransportFault};

/// Sets the fault of every wrapper that was given a clone of it, from any thread.
#[derive(Clone, Debug)]
pub struct Switch<Fault> {
    fault: watch::Sender<Option<Fault>>,
    strikes: Arc<AtomicU64>,
}

impl<Fault: Copy + PartialEq> Switch<Fault> {
    /// Applies `fault` to every call from now on, in the place of any other fault.
    pub fn set(&self, fault: Fault) {
        self.strikes.store(0, Ordering::Relaxed);
        self.fault.send_replace(Some(fault));
    }

    /// Ends the fault. Calls that were hanging resume.
    pub fn heal(&self) {
        self.strikes.store(0, Ordering::Relaxed);
        self.fault.send_replace(None);
    }

    /// How many calls have met the current fault.
    pub fn strikes(&self) -> u64 {
        self.strikes.load(Ordering::Relaxed)
    }

    fn is_set(&self) -> bool {
        self.fault.borrow().is_some()
    }

    /// Counts a call, waits for as long as the fault is `hang`, and returns the fault that is set
    /// then.
    async fn meet(&self, hang: Fault) -> Option<Fault> {
        let mut fault = self.fault.subscribe();
        if fault.borrow().is_some() {
            self.strikes.fetch_add(1, Ordering::Relaxed);
        }
        fault.wait_for(|fault| *fault != Some(hang)).await.ok().and_then(|fault| *fault)
    }
}

impl<Fault> Default for Switch<Fault> {
    fn default() -> Self {
        Self { fault: watch::Sender::new(None), strikes: Arc::default() }
    }
}
