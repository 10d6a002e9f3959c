//! The connection to a server or a cluster. It is opened on demand, and replaced after an error or
//! a timeout.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionInfo, FromRedisValue, Pipeline, RedisResult,
    TlsCertificates,
};
use tokio::sync::OnceCell;

use super::cluster::Cluster;
use super::settings::Settings;

/// The cluster client tries every node before it serves, so one dead node must not use up the whole
/// deadline.
const NODE_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Enough to follow a slot that moves. The client's own default retries for many minutes.
const CLUSTER_RETRIES: u32 = 3;
const CLUSTER_RETRY_WAIT_MS: (u64, u64) = (10, 50);

#[derive(Clone)]
pub(super) enum Connection {
    Server(MultiplexedConnection),
    Cluster(Cluster),
}

impl Connection {
    /// Sends all the pipelines at once. Each is about one key, so a cluster can route it.
    pub(super) async fn run<T: FromRedisValue>(self, all: &[Pipeline]) -> RedisResult<Vec<T>> {
        try_join_all(all.iter().map(|pipeline| self.clone().query(pipeline))).await
    }

    async fn query<T: FromRedisValue>(self, pipeline: &Pipeline) -> RedisResult<T> {
        match self {
            Self::Server(mut server) => pipeline.query_async(&mut server).await,
            Self::Cluster(cluster) => cluster.query(pipeline).await,
        }
    }
}

enum Target {
    Server(Box<Client>),
    Cluster(Box<ClusterClient>),
}

type Shared = Arc<OnceCell<Connection>>;

/// Hands out the shared connection, and reconnects when a call on it has failed.
pub(super) struct ConnectionManager {
    target: Target,
    current: Mutex<Shared>,
}

impl ConnectionManager {
    pub(super) fn new(settings: &Settings) -> RedisResult<Self> {
        let target = match &settings.nodes[..] {
            [node] if !settings.cluster => {
                Target::Server(client(node, settings.tls.as_ref())?.into())
            }
            nodes => {
                let mut cluster = ClusterClient::builder(nodes.to_vec())
                    .tcp_settings(TcpSettings::default().set_nodelay(true))
                    .connection_timeout(NODE_CONNECT_TIMEOUT)
                    .retries(CLUSTER_RETRIES)
                    .min_retry_wait(CLUSTER_RETRY_WAIT_MS.0)
                    .max_retry_wait(CLUSTER_RETRY_WAIT_MS.1);
                if let Some(certificates) = &settings.tls {
                    cluster = cluster.certs(certificates.clone());
                }
                Target::Cluster(cluster.build()?.into())
            }
        };
        Ok(Self { target, current: Mutex::default() })
    }

    /// Runs `work`, which must be safe to repeat: a server may have closed an idle connection, and
    /// then it runs again on a new one.
    pub(super) async fn with<T, Work: Future<Output = RedisResult<T>>>(
        &self,
        work: impl Fn(Connection) -> Work,
    ) -> RedisResult<T> {
        let was_connected = self.current.lock().initialized();
        match self.attempt(&work).await {
            Err(cause) if was_connected && cause.is_unrecoverable_error() => {
                self.attempt(&work).await
            }
            outcome => outcome,
        }
    }

    async fn attempt<T, Work: Future<Output = RedisResult<T>>>(
        &self,
        work: &impl Fn(Connection) -> Work,
    ) -> RedisResult<T> {
        let shared = self.current.lock().clone();
        let connection = shared.get_or_try_init(|| self.connect()).await?.clone();
        let mut guard = ReconnectGuard { manager: self, connection: Some(shared) };
        let outcome = work(connection).await;
        // Keep the connection to a server that is merely full. After another error, such as
        // READONLY, a new connection may reach a better server.
        if outcome.as_ref().err().is_none_or(|cause| cause.to_string().contains("OOM")) {
            guard.connection = None;
        }
        outcome
    }

    async fn connect(&self) -> RedisResult<Connection> {
        match &self.target {
            Target::Server(server) => connect(server).await.map(Connection::Server),
            Target::Cluster(nodes) => {
                nodes.get_async_connection().await.map(Cluster::new).map(Connection::Cluster)
            }
        }
    }
}

/// Unless it is disarmed, dropping this guard makes the next call reconnect. That covers a call
/// that is dropped at its deadline: the peer may have vanished, and commands must not pile up.
/// Calls that are already running keep the old connection.
struct ReconnectGuard<'a> {
    manager: &'a ConnectionManager,
    connection: Option<Shared>,
}

impl Drop for ReconnectGuard<'_> {
    fn drop(&mut self) {
        let mut current = self.manager.current.lock();
        if self.connection.as_ref().is_some_and(|used| Arc::ptr_eq(used, &current)) {
            *current = Shared::default();
        }
    }
}

pub(super) fn client(node: &ConnectionInfo, tls: Option<&TlsCertificates>) -> RedisResult<Client> {
    match tls {
        Some(certificates) => Client::build_with_tls(node.clone(), certificates.clone()),
        None => Client::open(node.clone()),
    }
}

pub(super) async fn connect(server: &Client) -> RedisResult<MultiplexedConnection> {
    // The caller sets the deadline. The client's own would be half a second.
    let config = AsyncConnectionConfig::new().set_connection_timeout(None);
    server.get_multiplexed_async_connection_with_config(&config.set_response_timeout(None)).await
}
