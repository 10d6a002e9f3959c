//! The prefill-to-decode handoff over any [`Transport`], and [`TcpConnector`], which runs it over
//! TCP.
//!
//! When a prefiller has computed a prompt, it keeps the prompt's blocks pinned under a *lease* and
//! returns a signed *handle* that names the lease. The router passes the handle to a decoder in
//! `kv_transfer_params`. The decoder then:
//!
//! 1. claims the lease, and renews its claim while the request waits in the queue,
//! 2. reads the blocks that its own cache lacks,
//! 3. asks the prefiller to confirm that the lease was valid throughout the read, since the blocks
//!    might otherwise have been reused for another request, and
//! 4. releases its claim, so that the prefiller can free the blocks.
//!
//! In *push mode* the router sends both requests at once, so the decoder asks a listed prefiller for the
//! handle itself. The prefiller gives it out when the prefill starts. It then leases each computed chunk as a
//! *part*, which the decoder reads while the next is computed. Windows and states come with the final lease.
//!
//! With `bidirectional_kv_xfer`, the same steps also run the other way. A decoder keeps a finished
//! request under a *decoder lease*, and the prefiller of the conversation's next turn reads it. The
//! modules `prefill` and `decode` are named for the usual direction.
//!
//! To add a network, implement [`Transport`] and pass it to [`HandoffConnector::new`].

mod blocking;
mod config;
mod decode;
mod fallback;
mod grant;
mod handle;
mod metrics;
mod prefill;
mod push;
mod scheduler;
mod secret;
mod tcp;
mod transport;
#[cfg(feature = "unstable")]
pub mod unstable;
mod wire;
mod worker;

use std::fmt;
use std::sync::Arc;

pub use async_trait::async_trait;
pub use config::HandoffConfig;
use config::HandoffSettings;
use kvrelay_core::Result;
use kvrelay_core::connector::{
    Capabilities, Connector, SchedulerConnector, SchedulerContext, WorkerConnector, WorkerContext,
};
use kvrelay_core::registry::Role;
pub use tcp::{TcpConfig, TcpConnector};
pub use transport::{Channel, Read, RemoteRank, StoppedRead, Transport, TransportContext};

type OpenTransport = dyn Fn(&TransportContext<'_>) -> Result<Box<dyn Transport>> + Send + Sync;

/// A connector that hands KV from a prefiller to a decoder, and moves the bytes with a
/// [`Transport`].
#[derive(Clone)]
pub struct HandoffConnector {
    settings: Arc<HandoffSettings>,
    open: Arc<OpenTransport>,
    /// Opens the transport for the reads that [fall back to TCP](RemoteRank::fall_back_to_tcp).
    open_fallback: Arc<OpenTransport>,
}

impl HandoffConnector {
    /// Checks `config` and builds the connector. Each rank calls `open` to start its transport.
    ///
    /// `name` identifies the transport to peers: two engines hand off only if their connectors have
    /// the same `name`.
    pub fn new(
        name: &'static str,
        config: HandoffConfig,
        role: Role,
        open: impl Fn(&TransportContext<'_>) -> Result<Box<dyn Transport>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let settings =
            HandoffSettings::resolve(name, config, role, &|variable| std::env::var(variable).ok())?;
        Ok(Self::from_settings(settings, Arc::new(open)))
    }

    fn from_settings(settings: HandoffSettings, open: Arc<OpenTransport>) -> Self {
        let open_fallback: Arc<OpenTransport> = Arc::new(TcpConnector::transport);
        #[cfg(feature = "unstable")]
        let [open, open_fallback] = [open, open_fallback].map(unstable::add_wrapper);
        Self { settings: Arc::new(settings), open, open_fallback }
    }
}

impl Connector for HandoffConnector {
    fn name(&self) -> &str {
        self.settings.transport
    }

    fn capabilities(&self) -> Capabilities {
        let forward = Capabilities::default()
            .hands_off(self.settings.lease_duration, self.settings.max_lease_duration)
            .context_parallel()
            .chunks_sinks_and_rings();
        match self.settings.bidirectional {
            true => forward.hands_back(
                self.settings.decoder_lease_duration,
                self.settings.recompute_threshold,
            ),
            false => forward,
        }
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
