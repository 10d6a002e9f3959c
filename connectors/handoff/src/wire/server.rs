//! The answering end of the protocol: accepts connections, and passes their requests to a
//! [`Service`].

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kvrelay_core::time::{sleep, timeout};
use kvrelay_core::{Result, error};
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::limits::{MAX_CONNECTIONS, MAX_REQUEST_BYTES};
use super::network::{BoundPort, Stream};
use super::{Address, Connection};
use crate::config::HandoffSettings;

/// The pause after a failed `accept`, which usually means that the process is out of file
/// descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) trait Service: Send + Sync + 'static {
    type Request: DeserializeOwned + Send;

    /// Answers one request. An error closes the connection.
    fn answer(
        &self,
        request: Self::Request,
        connection: &mut Connection,
    ) -> impl Future<Output = Result<()>> + Send;
}

/// A port that is bound at once, so that a port in use fails the start-up, and is served later.
pub(crate) struct Listener {
    port: BoundPort,
    settings: Arc<HandoffSettings>,
    pub(crate) address: Address,
}

impl Listener {
    pub(crate) fn bind(settings: &Arc<HandoffSettings>, port: u16) -> Result<Self> {
        let host = &settings.bind_host;
        let port = settings.network.bind(host, port).map_err(|cause| {
            error!(Config, "cannot listen on bind_host {host}, port {port}").with_source(cause)
        })?;
        let address = Address { host: settings.advertised_host.clone(), port: port.number };
        Ok(Self { port, settings: settings.clone(), address })
    }

    /// Serves until the future is dropped, which also closes every connection.
    pub(crate) async fn serve(self, service: Arc<impl Service>) {
        let mut incoming = match (self.port.listen)() {
            Ok(incoming) => incoming,
            Err(cause) => return tracing::error!(%cause, "the handoff port cannot be served"),
        };
        let (mut connections, unauthenticated) = (JoinSet::new(), &self.settings.unauthenticated);
        while let Some(accepted) = incoming.next().await {
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok((stream, from))
                    if connections.len() < MAX_CONNECTIONS || unauthenticated.evict_oldest() =>
                {
                    let (settings, service) = (self.settings.clone(), service.clone());
                    let evicted = unauthenticated.add();
                    connections.spawn(async move {
                        let Err(error) =
                            serve_connection(stream, evicted, &settings, &*service).await;
                        tracing::debug!(%from, %error, "a connection has ended");
                    });
                }
                Ok((_, from)) => {
                    kvrelay_core::warn_limited!(%from, "a connection is refused: {MAX_CONNECTIONS} are open")
                }
                Err(cause) => {
                    kvrelay_core::warn_limited!(%cause, "a connection could not be accepted");
                    // Unauthenticated connections must not take the last file descriptors from real
                    // peers.
                    unauthenticated.evict_older_half();
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

async fn serve_connection(
    stream: Stream,
    evicted: oneshot::Receiver<Infallible>,
    settings: &HandoffSettings,
    service: &impl Service,
) -> Result<Infallible> {
    let greeting = timeout(settings.peer_timeout, Connection::as_server(stream, &settings.secrets));
    let mut connection = tokio::select! {
        biased;
        greeted = greeting => greeted.map_err(|_| error!(TimedOut, "the peer sent no greeting"))??,
        _ = evicted => return Err(error!(Unavailable, "it sent no greeting, and the port is full")),
    };
    loop {
        // Both waits need a timeout: a peer that has vanished never closes its end, and a frozen
        // peer never reads its reply.
        let idle = |_| error!(TimedOut, "the peer has been idle for engine_ttl");
        let request = timeout(settings.max_silence, connection.receive(MAX_REQUEST_BYTES));
        let request = request.await.map_err(idle)??;
        let answer = service.answer(request, &mut connection);
        timeout(settings.max_silence + settings.peer_timeout, answer).await.map_err(idle)??;
    }
}
