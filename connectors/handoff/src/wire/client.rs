//! The requesting end of the protocol.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::time::{now, sleep, timeout};
use kvrelay_core::{Error, Result, ensure, error};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::limits::MAX_REPLY_BYTES;
use super::{Address, Connection, Refusal, is_loopback};
use crate::config::HandoffSettings;

const MAX_CONNECTIONS: usize = 8;
/// One for each prefill that a peer computes at once.
const MAX_WAITING_CONNECTIONS: usize = 1024;
const LIVENESS_INTERVAL: Duration = Duration::from_millis(500);

/// Sends requests to one address, over a small pool of connections that each carry one request at a
/// time.
pub(crate) struct Client {
    address: Address,
    settings: Arc<HandoffSettings>,
    idle: Mutex<Vec<Connection>>,
    permits: Semaphore,
}

/// A connection whose reply may be followed by raw bytes. Dropping it closes the connection, so
/// that the next request cannot receive the remains of a cancelled one. Call
/// [`give_back`](Self::give_back) to reuse the connection.
pub(crate) struct Exchange<'a> {
    connection: Connection,
    client: &'a Client,
    _permit: SemaphorePermit<'a>,
}

impl Exchange<'_> {
    /// Reads the raw bytes that follow a reply. See [`Connection::fill`].
    pub(crate) async fn fill(&mut self, bytes: &mut [u8]) -> Result<usize> {
        self.connection.fill(bytes, self.client.settings.peer_timeout).await
    }

    pub(crate) fn give_back(self) {
        self.client.idle.lock().push(self.connection);
    }
}

impl Client {
    pub(crate) fn new(address: Address, settings: Arc<HandoffSettings>) -> Self {
        Self { address, settings, idle: Mutex::default(), permits: Semaphore::new(MAX_CONNECTIONS) }
    }

    /// A client for requests that wait at the peer. Each takes a connection meanwhile.
    pub(crate) fn for_waits(address: Address, settings: Arc<HandoffSettings>) -> Self {
        Self { permits: Semaphore::new(MAX_WAITING_CONNECTIONS), ..Self::new(address, settings) }
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    /// Sends a request and returns its reply, within `peer_timeout_s`.
    pub(crate) async fn call<Reply: DeserializeOwned + Send + 'static>(
        &self,
        request: &(impl Serialize + Sync),
    ) -> Result<Reply> {
        let (reply, exchange) =
            self.begin(request).await.map_err(|error| self.add_peer_to(error))?;
        exchange.give_back();
        Ok(reply)
    }

    /// Like [`call`](Self::call), for a reply that is followed by raw bytes. The caller must add
    /// the peer's address to any error.
    pub(crate) async fn begin<Reply: DeserializeOwned + Send + 'static>(
        &self,
        request: &(impl Serialize + Sync),
    ) -> Result<(Reply, Exchange<'_>)> {
        let limit = self.settings.peer_timeout;
        let attempt = timeout(limit, self.exchange(request)).await;
        attempt.map_err(|_| error!(TimedOut, "no answer within peer_timeout_s, {limit:?}"))?
    }

    /// Resolves when the peer's process has ended: its port refuses a connection, or no connection
    /// has succeeded for `engine_ttl`, as when its machine is gone.
    ///
    /// Each connection is kept until the peer closes it. The kernel of a frozen process keeps an
    /// open connection alive, whereas new connections would soon fill its backlog and go
    /// unanswered, which would look like a dead machine.
    pub(crate) async fn until_gone(&self) {
        let HandoffSettings { network, peer_timeout, max_silence, .. } = &*self.settings;
        let mut last_seen = now();
        while now() - last_seen < *max_silence {
            let pause = sleep(LIVENESS_INTERVAL);
            match timeout(*peer_timeout, network.connect(&self.address.host, self.address.port))
                .await
            {
                Ok(Ok(mut stream)) => {
                    let _closed_or_broken = io::copy(&mut stream, &mut io::sink()).await;
                    last_seen = now();
                }
                Ok(Err(cause)) if cause.kind() == ErrorKind::ConnectionRefused => return,
                Ok(Err(_)) | Err(_) => {}
            }
            pause.await;
        }
    }

    pub(crate) fn add_peer_to(&self, error: Error) -> Error {
        error.context(format_args!("peer {}", self.address))
    }

    async fn exchange<Reply: DeserializeOwned + Send + 'static>(
        &self,
        request: &(impl Serialize + Sync),
    ) -> Result<(Reply, Exchange<'_>)> {
        let permit = self
            .permits
            .acquire()
            .await
            .map_err(|_| error!(Stopped, "the connector has shut down"))?;
        loop {
            let idle = self.idle.lock().pop();
            let reused = idle.is_some();
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let reply: Result<Result<Reply, Refusal>> = async {
                connection.send(request).await?;
                connection.receive(MAX_REPLY_BYTES).await
            }
            .await;
            match reply {
                Ok(Ok(reply)) => {
                    return Ok((reply, Exchange { connection, client: self, _permit: permit }));
                }
                Ok(Err(refusal)) => {
                    self.idle.lock().push(connection);
                    // Ignore the kind that the peer gives, so that its error is not mistaken for a
                    // panic or a cancellation in this process.
                    return Err(error!(Protocol, "{:.1000}", refusal.message));
                }
                // The peer may have closed the connection while it was idle, so try another.
                Err(error) if reused && error.is_retryable() => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn connect(&self) -> Result<Connection> {
        ensure!(
            self.settings.secrets.are_set() || is_loopback(&self.address.host),
            Incompatible,
            "it is beyond loopback, and no shared secret is set"
        );
        let stream = self.settings.network.connect(&self.address.host, self.address.port).await;
        let stream =
            stream.map_err(|cause| error!(Unavailable, "cannot connect").with_source(cause))?;
        Connection::as_client(stream, &self.settings.secrets).await
    }
}
