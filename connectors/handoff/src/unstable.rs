//! Hooks for kvrelay's own test tools. **This module is not stable API:** any release may change it.
//!
//! - [`with_transport_wrapper`] and [`partial_read`] let `kvrelay run` pause a read half-way, so
//!   that a scenario can kill or freeze a process at that point.
//! - [`isolated_tcp_connector`] lets tests and fuzz targets run the protocol on a network in memory.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::Arc;

use kvrelay_core::Result;
use kvrelay_core::plan::Run;
use kvrelay_core::registry::Role;

use crate::config::HandoffSettings;
use crate::secret::SECRET_VARIABLE;
use crate::transport::Destination;
use crate::wire::UnauthenticatedConnections;
pub use crate::wire::network::{BoundPort, Incoming, Network, Stream};
use crate::{
    HandoffConfig, HandoffConnector, OpenTransport, Read, RemoteRank, StoppedRead, TcpConnector,
    Transport, tcp,
};

type Wrapper = Arc<dyn Fn(Box<dyn Transport>) -> Box<dyn Transport> + Send + Sync>;

thread_local! {
    static WRAPPER: RefCell<Option<Wrapper>> = const { RefCell::new(None) };
}

/// Runs `build`. Every [`HandoffConnector`] that it creates on this thread passes its transports,
/// including the TCP fallback, through `wrap`.
///
/// This reaches connectors that a config names, whose constructors the caller cannot change.
pub fn with_transport_wrapper<T>(
    wrap: impl Fn(Box<dyn Transport>) -> Box<dyn Transport> + Send + Sync + 'static,
    build: impl FnOnce() -> T,
) -> T {
    struct Restore(Option<Wrapper>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WRAPPER.set(self.0.take());
        }
    }
    let _restore = Restore(WRAPPER.replace(Some(Arc::new(wrap))));
    build()
}

pub(crate) fn add_wrapper(open: Arc<OpenTransport>) -> Arc<OpenTransport> {
    match WRAPPER.with_borrow(Clone::clone) {
        Some(wrap) => Arc::new(move |context| Ok(wrap(open(context)?))),
        None => open,
    }
}

/// The `host:port` of the engine that `rank` belongs to, as that engine's health gives it.
pub fn engine_endpoint(rank: &RemoteRank) -> String {
    rank.engine.to_string()
}

/// Makes a read of some of the bytes of `whole`.
///
/// # Safety
/// `runs` lie within the runs of `whole`, and no other read writes them at the same time. `whole`
/// is not ended until the returned read has stopped.
pub unsafe fn partial_read(whole: &Read, runs: Vec<Run>) -> Read {
    Read::new(whole.lease, whole.peer.clone(), Destination::Part(runs), whole.stop.clone())
}

/// Whether a [partial read](partial_read) wrote all of its runs.
pub fn partial_result(read: StoppedRead) -> Result<()> {
    read.result
}

/// A `TcpConnector` that runs on `network`, and reads no file and no environment variable. The
/// value of `shared_secret_file` is taken as the secret itself.
pub fn isolated_tcp_connector(
    mut config: HandoffConfig,
    role: Role,
    network: Arc<dyn Network>,
) -> Result<HandoffConnector> {
    let secret = config.shared_secret_file.take().map(|text| text.display().to_string());
    let environment = |name: &str| secret.clone().filter(|_| name == SECRET_VARIABLE);
    let mut settings = HandoffSettings::resolve(tcp::NAME, config, role, &environment)?;
    settings.network = network;
    // Its connections use none of the process's file descriptors.
    settings.unauthenticated = Arc::new(UnauthenticatedConnections::new(usize::MAX));
    Ok(HandoffConnector::from_settings(settings, Arc::new(TcpConnector::transport)))
}
