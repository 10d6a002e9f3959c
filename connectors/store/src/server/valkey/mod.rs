//! The backend for Valkey and Redis. Each object is a string value.

mod cluster;
mod connection;
mod scan;
mod settings;
mod sockets;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use connection::ConnectionManager;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kvrelay_core::{Error, ErrorKind, Result, ensure, error};
use redis::{ConnectionInfo, FromRedisValue, Pipeline, RedisError, cmd, pipe};
use scan::Position;
use settings::Settings;
use sockets::Sockets;

use super::start;
use crate::{BlockStore, Delivery, Listing, Location, ObjectInfo, ObjectName, Read, Write};

/// The server takes offsets as signed numbers, and counts negative ones from the end.
const LAST_OFFSET: u64 = i64::MAX as u64;

struct Valkey {
    settings: Settings,
    manager: ConnectionManager,
    sockets: Option<Sockets>,
}

pub(super) fn open(location: &Location) -> Result<Arc<dyn BlockStore>> {
    let mut settings = Settings::parse(location)?;
    if location.for_tools {
        settings.ttl_s = None;
    }
    if settings.tls.is_some() {
        start::install_tls_provider();
    }
    let manager = ConnectionManager::new(&settings)
        .map_err(|cause| error!(Config, "cannot make the client").with_source(cause))?;
    let store = Valkey { sockets: Sockets::new(&settings), settings, manager };
    start::check(store.check_any_node())?;
    Ok(Arc::new(store))
}

impl Valkey {
    /// Checks access at start-up. The first node that answers decides for the whole cluster.
    async fn check_any_node(&self) -> Result<()> {
        let mut probes: FuturesUnordered<_> =
            self.settings.nodes.iter().map(|node| self.check_access(node)).collect();
        let mut outcome = Ok(());
        while let Some(next) = probes.next().await {
            outcome = next;
            if !outcome.as_ref().is_err_and(Error::is_retryable) {
                break;
            }
        }
        outcome
    }

    async fn check_access(&self, node: &ConnectionInfo) -> Result<()> {
        let classify = |cause: RedisError| {
            let kind = if is_refusal(&cause) { ErrorKind::Config } else { ErrorKind::Unavailable };
            self.error(kind, &cause)
        };
        let client = connection::client(node, self.settings.tls.as_ref()).map_err(classify)?;
        let mut server = connection::connect(&client).await.map_err(classify)?;
        let key = self.key(ObjectName::PROBE);
        match cmd("EXISTS").arg(key).exec_async(&mut server).await {
            Err(cause) if !cause.is_cluster_error() => return Err(classify(cause)),
            _ => {}
        }
        // A user may lack the permission for `INFO`, which is not an error.
        if let Ok(info) = cmd("INFO").arg("cluster").query_async::<String>(&mut server).await {
            let (wrong, advice) = match self.settings.cluster {
                true => ("cluster_enabled:0", "is no cluster: leave out `cluster=true`"),
                false => ("cluster_enabled:1", "is part of a cluster: add `cluster=true`"),
            };
            ensure!(!info.contains(wrong), Config, "{} {advice}", node.addr());
        }
        Ok(())
    }

    fn key(&self, name: ObjectName) -> String {
        format!("{}{name}", self.settings.prefix)
    }

    fn name_of(&self, key: &[u8]) -> Option<ObjectName> {
        str::from_utf8(key).ok()?.strip_prefix(&self.settings.prefix)?.parse().ok()
    }

    /// The commands for one read. `GETRANGE` returns no bytes both for an empty range and for a
    /// missing key, so the key's existence is checked before and after. `MULTI` would be exact, but
    /// a full server refuses every command in a transaction.
    fn read_commands(&self, read: &Read) -> Pipeline {
        let (key, range, mut commands) = (self.key(read.name), read.within(LAST_OFFSET), pipe());
        let (first, last) = if range.is_empty() { (1, 0) } else { (range.start, range.end - 1) };
        commands.cmd("EXISTS").arg(&key).cmd("GETRANGE").arg(&key).arg(first).arg(last);
        match self.settings.ttl_s {
            Some(seconds) => commands.cmd("EXPIRE").arg(&key).arg(seconds),
            None => commands.cmd("EXISTS").arg(&key),
        };
        commands
    }

    fn command(&self, command: &str, name: ObjectName) -> Pipeline {
        let mut commands = pipe();
        commands.cmd(command).arg(self.key(name));
        commands
    }

    async fn run<T: FromRedisValue + Send>(&self, all: Vec<Pipeline>) -> Result<Vec<T>> {
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let answers = self.manager.with(|connection| connection.run(&all)).await;
        answers.map_err(|cause| self.error(ErrorKind::Unavailable, &cause))
    }

    /// `cause` is not kept as the source, because its text may hold the password.
    fn error(&self, kind: ErrorKind, cause: &RedisError) -> Error {
        let mut text = cause.to_string();
        // A server quotes the arguments of a command that it does not know, AUTH's too.
        if let Some(password) = &self.settings.password {
            text = text.replace(password, "…");
        }
        Error::new(kind, text).context(self.hosts())
    }

    fn hosts(&self) -> String {
        let hosts = self.settings.nodes.iter().map(|node| node.addr().to_string());
        hosts.collect::<Vec<_>>().join(",")
    }
}

/// Whether the object exists, given the replies to [`Valkey::read_commands`].
fn exists(before: bool, bytes: usize, after: bool) -> bool {
    bytes > 0 || (before && after)
}

/// Whether the error is permanent, so that a retry cannot help.
fn is_refusal(cause: &RedisError) -> bool {
    use redis::ErrorKind::{AuthenticationFailed, InvalidClientConfig, Parse};
    let text = cause.to_string();
    let refused = matches!(cause.kind(), AuthenticationFailed | InvalidClientConfig | Parse)
        || matches!(cause.code(), Some("NOAUTH" | "NOPERM" | "DENIED"))
        || text.contains("refused to switch database")
        || start::is_tls_refusal(&text);
    // A server with too many clients gives this error for any first command, even `AUTH`.
    refused && !text.contains("max number of clients")
}

#[async_trait]
impl BlockStore for Valkey {
    async fn deliver(&self, mut delivery: Delivery) -> Result<()> {
        if let Some(sockets) = &self.sockets
            && let Err(cause) = sockets.answer(&mut delivery, |read| self.read_commands(read)).await
        {
            tracing::debug!(%cause, "a load's own connection failed, and the client takes over");
        }
        delivery.by_small_gets(self).await
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let answers: Vec<(bool, Vec<u8>, bool)> =
            self.run(reads.iter().map(|read| self.read_commands(read)).collect()).await?;
        let found = |(before, bytes, after): (bool, Vec<u8>, bool)| {
            exists(before, bytes.len(), after).then_some(bytes)
        };
        Ok(answers.into_iter().map(found).collect())
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        let set = |Write { name, bytes, .. }| {
            let mut set = self.command("SET", name);
            set.arg(bytes).arg(self.settings.ttl_s.map(|seconds| ("EX", seconds)));
            set
        };
        self.run::<()>(writes.into_iter().map(set).collect()).await.map(drop)
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        let unlinks = names.iter().map(|name| self.command("UNLINK", *name)).collect();
        self.run::<()>(unlinks).await.map(drop)
    }

    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        let at = page.map_or(Some(Position::default()), Position::parse);
        let at = at.ok_or_else(|| error!(Misuse, "no listing of Valkey names that page"))?;
        let page =
            self.manager.with(|connection| scan::page(connection, &self.settings.prefix, at));
        let (keys, next) =
            page.await.map_err(|cause| self.error(ErrorKind::Unavailable, &cause))?;

        let names: Vec<_> = keys.iter().filter_map(|key| self.name_of(key)).collect();
        let measure = |name: &ObjectName| {
            let mut commands = self.command("STRLEN", *name);
            commands.cmd("EXISTS").arg(self.key(*name));
            commands
        };
        let sizes: Vec<(u64, bool)> = self.run(names.iter().map(measure).collect()).await?;
        let objects = (names.into_iter().zip(sizes))
            .filter_map(|(name, (size, exists))| exists.then_some(ObjectInfo::new(name, size)));
        Ok(Listing::new(objects.collect(), next.map(|next| next.to_string())))
    }
}

impl fmt::Debug for Valkey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (hosts, prefix) = (self.hosts(), &self.settings.prefix);
        f.debug_struct("Valkey")
            .field("hosts", &hosts)
            .field("prefix", prefix)
            .finish_non_exhaustive()
    }
}
