//! The connection to a server or a cluster: made on demand, and forgotten when in doubt.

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

/// A cluster's client tries every node before it serves, so a dead one must not take all the time.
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

pub(super) struct Line {
    target: Target,
    current: Mutex<Shared>,
}

impl Line {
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
        let mut doubt = Doubt { line: self, about: Some(shared) };
        let outcome = work(connection).await;
        // A server that is full is still the right one. After READONLY, say, it may not be.
        if outcome.as_ref().err().is_none_or(|cause| cause.to_string().contains("OOM")) {
            doubt.about = None;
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

/// Makes the next call connect anew, also if this one is dropped at its deadline: the peer may be
/// gone without a word, and commands must not pile up. Calls under way keep the old connection.
struct Doubt<'a> {
    line: &'a Line,
    about: Option<Shared>,
}

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        let mut current = self.line.current.lock();
        if self.about.as_ref().is_some_and(|used| Arc::ptr_eq(used, &current)) {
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
