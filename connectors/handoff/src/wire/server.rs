use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::{Result, error};
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::{Address, Connection};
use crate::config::Settings;

const MAX_CONNECTIONS: usize = 16_384;
/// After a failed `accept`, as when the process is out of descriptors.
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

/// A port that is bound at once, so that a clash stops start-up, and is served later.
pub(crate) struct Listener {
    socket: std::net::TcpListener,
    settings: Arc<Settings>,
    pub(crate) address: Address,
}

impl Listener {
    pub(crate) fn bind(settings: &Arc<Settings>, port: u16) -> Result<Self> {
        let host = &settings.bind_host;
        let bind = || {
            let socket = std::net::TcpListener::bind((host.as_str(), port))?;
            socket.set_nonblocking(true)?;
            let address = Address {
                host: settings.advertised_host.clone(),
                port: socket.local_addr()?.port(),
            };
            Ok(Self { socket, settings: settings.clone(), address })
        };
        bind().map_err(|cause: std::io::Error| {
            error!(Config, "cannot listen on bind_host {host}, port {port}: {cause}")
        })
    }

    /// Serves until it is cancelled, which closes every connection too.
    pub(crate) async fn serve(self, service: Arc<impl Service>) {
        let listener = match TcpListener::from_std(self.socket) {
            Ok(listener) => listener,
            Err(cause) => return tracing::error!(%cause, "the handoff port cannot be served"),
        };
        let mut connections = JoinSet::new();
        loop {
            let accepted = listener.accept().await;
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok((stream, from)) if connections.len() < MAX_CONNECTIONS => {
                    let (settings, service) = (self.settings.clone(), service.clone());
                    connections.spawn(async move {
                        let Err(error) = converse(stream, &settings, &*service).await;
                        tracing::debug!(%from, %error, "a connection has ended");
                    });
                }
                Ok((_, from)) => {
                    tracing::warn!(%from, "a connection is refused: {MAX_CONNECTIONS} are open")
                }
                Err(cause) => {
                    tracing::warn!(%cause, "a connection could not be accepted");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

async fn converse(
    stream: TcpStream,
    settings: &Settings,
    service: &impl Service,
) -> Result<std::convert::Infallible> {
    let greeting = tokio::time::timeout(
        settings.peer_timeout,
        Connection::as_server(stream, &settings.secrets),
    );
    let mut connection =
        greeting.await.map_err(|_| error!(TimedOut, "the peer sent no greeting"))??;
    loop {
        // A peer that has vanished never closes its end.
        let request = tokio::time::timeout(settings.peer_ttl, connection.receive());
        let request = request
            .await
            .map_err(|_| error!(TimedOut, "the peer has been idle for engine_ttl"))??;
        service.answer(request, &mut connection).await?;
    }
}
