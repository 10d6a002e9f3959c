//! The prefill-to-decode handoff, over any [`Transport`], and [`TcpConnector`].
//!
//! A prefiller keeps a finished prompt's blocks under a lease and returns a handle, which the
//! router passes to a decoder. The decoder claims the lease, renews it while the request is
//! queued, reads what it lacks, and releases it. A read counts only if the prefiller confirms
//! afterwards that the lease still stood.
//!
//! To add a network, implement [`Transport`] and give it to [`HandoffConnector::new`].

mod config;
mod decode;
mod fallback;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod handle;
#[cfg(any(test, feature = "fuzzing"))]
mod lab;
mod metrics;
mod prefill;
mod scheduler;
mod secret;
mod tcp;
#[cfg(test)]
mod tests;
mod transport;
mod wire;
mod worker;

use std::fmt;
use std::sync::Arc;

pub use async_trait::async_trait;
pub use config::HandoffConfig;
use config::Settings;
#[doc(hidden)]
pub use decode::ReadTrap;
use kvrelay_core::Result;
use kvrelay_core::connector::{
    Capabilities, Connector, SchedulerConnector, SchedulerContext, WorkerConnector, WorkerContext,
};
use kvrelay_core::registry::Role;
pub use tcp::{TcpConfig, TcpConnector};
pub use transport::{Channel, Read, RemoteRank, StoppedRead, Transport, TransportContext};

type OpenTransport = dyn Fn(&TransportContext<'_>) -> Result<Box<dyn Transport>> + Send + Sync;

/// The handoff protocol over a transport.
#[derive(Clone)]
pub struct HandoffConnector {
    settings: Arc<Settings>,
    open: Arc<OpenTransport>,
}

impl HandoffConnector {
    /// Checks `config`. `open` starts the transport on each rank. Two engines pair only if their
    /// connectors have the same `name`, which so stands for the transport.
    pub fn new(
        name: &'static str,
        config: HandoffConfig,
        role: Role,
        open: impl Fn(&TransportContext<'_>) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let settings =
            Settings::resolve(name, config, role, &|variable| std::env::var(variable).ok())?;
        Ok(Self { settings: Arc::new(settings), open: Arc::new(open) })
    }
}

impl Connector for HandoffConnector {
    fn name(&self) -> &str {
        self.settings.transport
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default().hands_off(self.settings.lease, self.settings.longest_lease)
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        Ok(Box::new(scheduler::HandoffScheduler::start(self.settings.clone(), context)?))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(worker::HandoffWorker::new(self.clone(), context)?))
    }
}

impl fmt::Debug for HandoffConnector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HandoffConnector").field(&self.settings).finish()
    }
}
