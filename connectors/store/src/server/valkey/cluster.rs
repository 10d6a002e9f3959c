//! Sends pipelines to a cluster, also while their slots migrate.
//!
//! A node that is importing a slot serves a command only directly after `ASKING`. The client
//! follows an `ASK` redirect with one `ASKING`, sent apart from the pipeline on a shared connection.
//! So the node refuses the pipeline's later commands, and under load its first one too.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::cluster_async::ClusterConnection;
use redis::{FromRedisValue, Pipeline, RedisResult, pipe};
use tokio::time::Instant;

/// For so long after a redirect has failed, every command has an `ASKING` of its own. Always sending
/// one would double the commands, and a client with an old slot map could write to the wrong node.
const ASKING_FOR: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Cluster {
    pub(super) connection: ClusterConnection,
    failed_redirect: Arc<Mutex<Option<Instant>>>,
}

impl Cluster {
    pub(super) fn new(connection: ClusterConnection) -> Self {
        Self { connection, failed_redirect: Arc::default() }
    }

    /// `pipeline` is about one key, and is safe to repeat.
    pub(super) async fn query<T: FromRedisValue>(mut self, pipeline: &Pipeline) -> RedisResult<T> {
        let is_migrating = self.failed_redirect.lock().is_some_and(|at| at.elapsed() < ASKING_FOR);
        if !is_migrating {
            match pipeline.query_async(&mut self.connection).await {
                Err(cause) if cause.redirect_node().is_some() => {
                    *self.failed_redirect.lock() = Some(Instant::now());
                }
                outcome => return outcome,
            }
        }
        let mut asking = pipe();
        for command in pipeline.cmd_iter() {
            asking.cmd("ASKING").ignore().add_command(command.clone());
        }
        asking.query_async(&mut self.connection).await
    }
}
