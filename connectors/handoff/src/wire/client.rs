use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::{Error, Result, ensure, error};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout};

use super::limits::MAX_REPLY_BYTES;
use super::{Address, Connection, is_loopback};
use crate::config::Settings;

const MAX_CONNECTIONS: usize = 8;
const LIVENESS_INTERVAL: Duration = Duration::from_millis(500);

/// Asks one address, over a few connections that each carry one request at a time.
pub(crate) struct Client {
    address: Address,
    settings: Arc<Settings>,
    idle: Mutex<Vec<Connection>>,
    turns: Semaphore,
}

/// A connection in the middle of an exchange. Unless it is given back, it is closed, so that a
/// cancelled request leaves no reply for the next one.
pub(crate) struct Exchange<'a> {
    connection: Connection,
    client: &'a Client,
    _turn: SemaphorePermit<'a>,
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
    pub(crate) fn new(address: Address, settings: Arc<Settings>) -> Self {
        Self { address, settings, idle: Mutex::default(), turns: Semaphore::new(MAX_CONNECTIONS) }
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    /// Sends a request and returns its reply, within `peer_timeout_s`.
    pub(crate) async fn call<Reply: DeserializeOwned + Send + 'static>(
        &self,
        request: &(impl Serialize + Sync),
    ) -> Result<Reply> {
        let (reply, exchange) = self.begin(request).await.map_err(|error| self.locate(error))?;
        exchange.give_back();
        Ok(reply)
    }

    /// The same for a reply that raw bytes follow. Its caller names the peer in an error.
    pub(crate) async fn begin<Reply: DeserializeOwned + Send + 'static>(
        &self,
        request: &(impl Serialize + Sync),
    ) -> Result<(Reply, Exchange<'_>)> {
        let limit = self.settings.peer_timeout;
        let attempt = timeout(limit, self.exchange(request)).await;
        attempt.map_err(|_| error!(TimedOut, "no answer within peer_timeout_s, {limit:?}"))?
    }

    /// Resolves when the port refuses a connection, or has had none for `engine_ttl`, as when its
    /// machine is gone.
    ///
    /// It keeps each connection until the peer closes it. A frozen process's kernel keeps that one
    /// alive, whereas new ones would soon fill its backlog and then go unanswered.
    pub(crate) async fn until_gone(&self) {
        let Settings { network, peer_timeout, longest_silence, .. } = &*self.settings;
        let mut last_seen = Instant::now();
        while last_seen.elapsed() < *longest_silence {
            let pause = sleep(LIVENESS_INTERVAL);
            match timeout(*peer_timeout, network.connect(&self.address)).await {
                Ok(Ok(mut stream)) => {
                    let _closed_or_broken = io::copy(&mut stream, &mut io::sink()).await;
                    last_seen = Instant::now();
                }
                Ok(Err(cause)) if cause.kind() == ErrorKind::ConnectionRefused => return,
                Ok(Err(_)) | Err(_) => {}
            }
            pause.await;
        }
    }

    pub(crate) fn locate(&self, error: Error) -> Error {
        error.context(format_args!("peer {}", self.address))
    }

    async fn exchange<Reply: DeserializeOwned + Send + 'static>(
        &self,
        request: &(impl Serialize + Sync),
    ) -> Result<(Reply, Exchange<'_>)> {
        let turn = self
            .turns
            .acquire()
            .await
            .map_err(|_| error!(Stopped, "the connector has shut down"))?;
        loop {
            let idle = self.idle.lock().pop();
            let reused = idle.is_some();
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.dial().await?,
            };
            let reply: Result<Result<Reply>> = async {
                connection.send(request).await?;
                connection.receive(MAX_REPLY_BYTES).await
            }
            .await;
            match reply {
                Ok(Ok(reply)) => {
                    return Ok((reply, Exchange { connection, client: self, _turn: turn }));
                }
                Ok(Err(refusal)) => {
                    self.idle.lock().push(connection);
                    // A peer's word must not pass for a panic or a stop of our own.
                    return Err(error!(Protocol, "{:.1000}", refusal.to_string()));
                }
                // The peer may have closed it while it was idle.
                Err(error) if reused && error.is_retryable() => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn dial(&self) -> Result<Connection> {
        ensure!(
            self.settings.secrets.are_set() || is_loopback(&self.address.host),
            Incompatible,
            "it is beyond loopback, and no shared secret is set"
        );
        let stream = self.settings.network.connect(&self.address).await;
        let stream = stream.map_err(|cause| error!(Unavailable, "cannot connect: {cause}"))?;
        Connection::as_client(stream, &self.settings.secrets).await
    }
}
