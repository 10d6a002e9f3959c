//! Checks that this engine and a peer have compatible caches, before any byte moves between them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use kvrelay_core::connector::{Link, Status};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::plan::{Fabric, PeerPlan};
use kvrelay_core::registry::Role;
use kvrelay_core::{Clock, Result, ensure, error};
use parking_lot::Mutex;

use super::peer_table::{Peer, PeerTable};
use crate::config::HandoffSettings;
use crate::handle::LeaseRef;
use crate::wire::{Address, Client, EngineDescription, EngineRequest, RankRequest};

/// The addresses behind a DNS name come and go, so the clients are dropped when there are this many.
const MAX_LISTED_CLIENTS: usize = 1024;
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The addresses of the peer's ranks that this engine would read from, or the reason why the two
/// engines are incompatible.
type CheckResult = Result<Vec<Address>>;

pub(super) type CheckedPeer = Arc<Peer<CheckResult>>;

/// Checks each peer once and remembers the result. It also checks the config's `peers`
/// periodically, for the connector's health.
pub(crate) struct PeerChecker {
    layout: CacheLayout,
    peers: PeerTable<CheckResult>,
    /// A client for each listed peer that a request has named.
    listed: Mutex<HashMap<Address, Arc<Client>>>,
}

impl PeerChecker {
    pub(crate) fn new(layout: CacheLayout, settings: Arc<HandoffSettings>, clock: Clock) -> Self {
        Self { layout, peers: PeerTable::new(settings, clock), listed: Mutex::default() }
    }

    pub(super) fn settings(&self) -> &HandoffSettings {
        &self.peers.settings
    }

    /// A client for `address`, which a request has named. It must be one of the config's `peers`, or an
    /// address that one of them resolves to now. The request's own host is never resolved.
    pub(super) async fn listed_peer(&self, address: &Address) -> Result<Arc<Client>> {
        let settings = &self.peers.settings;
        let mut is_listed = settings.peers.contains(address);
        for name in settings.peers.iter().filter(|name| name.port == address.port) {
            if !is_listed {
                let hosts = settings.network.resolve(&name.host, name.port);
                let hosts = kvrelay_core::time::timeout(settings.peer_timeout, hosts).await;
                is_listed = matches!(hosts, Ok(Ok(hosts)) if hosts.contains(&address.host));
            }
        }
        ensure!(
            is_listed,
            Config,
            "the request names the prefiller {:.300}, and in push mode a decoder dials only what its peers resolve to",
            address.to_string()
        );
        let mut listed = self.listed.lock();
        if listed.len() >= MAX_LISTED_CLIENTS {
            listed.clear();
        }
        let new = || Arc::new(Client::new(address.clone(), settings.clone()));
        Ok(listed.entry(address.clone()).or_insert_with(new).clone())
    }

    pub(super) fn peer(&self, lease: &LeaseRef) -> CheckedPeer {
        self.peers.get(&lease.address, lease.incarnation)
    }

    pub(super) fn forget(&self, peer: &CheckedPeer) {
        self.peers.forget(peer);
    }

    pub(super) async fn check(self: &Arc<Self>, peer: &CheckedPeer) -> CheckResult {
        let (this, checked) = (self.clone(), peer.clone());
        let plan = move |peer: EngineDescription| {
            Ok(this.check_description(&peer).map_err(|error| checked.client.add_peer_to(error)))
        };
        self.peers.fetch_info(peer, plan).await?.clone()
    }

    fn check_description(&self, peer: &EngineDescription) -> CheckResult {
        // The fabric affects how bytes move but not whether they can, so any fabric will do here.
        let pair =
            |prefiller, decoder| PeerPlan::for_engine(prefiller, decoder, Fabric::Stream).map(drop);
        if self.peers.settings.role == Role::Producer {
            pair(&self.layout, &peer.layout)?;
            // A decoder's ranks listen only if it keeps requests for their next turns.
            if !self.peers.settings.bidirectional || peer.ranks.is_empty() {
                return Ok(Vec::new());
            }
        }
        peer.check_prefiller()?;
        pair(&peer.layout, &self.layout)?;
        Ok(peer.ranks.iter().map(|rank| rank.address.clone()).collect())
    }

    /// Keeps the connector's status up to date with the configured peers, and drops idle peers. It
    /// never returns.
    pub(crate) async fn watch(self: Arc<Self>, link: Link) {
        tokio::join!(self.peers.forget_idle(), self.watch_configured(&link));
    }

    async fn watch_configured(self: &Arc<Self>, link: &Link) {
        let configured = &self.peers.settings.peers;
        if configured.is_empty() {
            return;
        }
        let mut statuses = vec![None; configured.len()];
        loop {
            let results = join_all(configured.iter().map(|name| self.check_configured(name))).await;
            for ((name, status), result) in configured.iter().zip(&mut statuses).zip(results) {
                log_readiness(name, status.as_ref(), &result);
                *status = Some(match (status.take(), result) {
                    (_, Ok(())) => Status::Healthy,
                    (_, Err(error)) if !error.is_retryable() => Status::Unhealthy(error),
                    (None | Some(Status::NotReady(_)), Err(error)) => Status::NotReady(error),
                    // A prefiller that has gone down only causes recomputes. Its decoders must not
                    // become unhealthy with it.
                    (Some(last), Err(_)) => last,
                });
            }
            let severity = |status: &&Status| match status {
                Status::Healthy => 0,
                Status::NotReady(_) => 1,
                _ => 2,
            };
            let worst =
                statuses.iter().flatten().max_by_key(severity).cloned().unwrap_or(Status::Healthy);
            let interval = if matches!(worst, Status::NotReady(_)) {
                RETRY_INTERVAL
            } else {
                RECHECK_INTERVAL
            };
            link.set_status(worst);
            kvrelay_core::time::sleep(interval).await;
        }
    }

    /// Checks one entry of the config's `peers`. A DNS name can resolve to several engines. If any
    /// of them answers and is incompatible, the check fails. Otherwise one compatible engine is
    /// enough.
    async fn check_configured(self: &Arc<Self>, name: &Address) -> Result<()> {
        let resolved = self.peers.settings.network.resolve(&name.host, name.port).await;
        let hosts = resolved.map_err(|cause| {
            error!(Unavailable, "peer {name}: cannot resolve it").with_source(cause)
        })?;
        let results = join_all(hosts.into_iter().map(|host| async move {
            let address = Address { host, port: name.port };
            let incarnation = Client::new(address.clone(), self.peers.settings.clone())
                .call(&EngineRequest::Ping)
                .await?;
            let ranks = self.check(&self.peers.get(&address, incarnation)).await?;
            let ping = |rank| async move {
                Client::new(rank, self.peers.settings.clone()).call::<()>(&RankRequest::Ping).await
            };
            try_join_all(ranks.into_iter().map(ping))
                .await
                .map(drop)
                .map_err(|error| error.context(format_args!("a rank of {address}")))
        }));
        let decisive = results.await.into_iter().min_by_key(|result| match result {
            Err(error) if !error.is_retryable() => 0,
            Ok(()) => 1,
            Err(_) => 2,
        });
        decisive
            .unwrap_or_else(|| Err(error!(Unavailable, "peer {name}: it resolves to no address")))
    }
}

/// Says why the connector is not ready, and when that has ended. `Link` logs the other changes of status.
fn log_readiness(peer: &impl std::fmt::Display, before: Option<&Status>, check: &Result<()>) {
    match (before, check) {
        (None, Err(error)) if error.is_retryable() => {
            kvrelay_core::warn_limited!(%peer, %error, "a listed peer has not answered yet");
        }
        (Some(Status::NotReady(_)), Ok(())) => tracing::info!(%peer, "a listed peer has answered"),
        _ => {}
    }
}
