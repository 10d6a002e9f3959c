//! Whether this engine and a peer can hand off, found out before any byte moves.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use kvrelay_core::connector::{Link, Status};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::plan::{Fabric, PeerPlan};
use kvrelay_core::registry::Role;
use kvrelay_core::{Clock, Result, error};

use super::peers::{Peer, Peers};
use crate::config::Settings;
use crate::handle::LeaseRef;
use crate::wire::{Address, Client, Description, EngineRequest, RankRequest};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);

/// The addresses of the ranks that this engine would read, or why it cannot pair.
type Answer = Result<Vec<Address>>;

pub(super) type Partner = Arc<Peer<Answer>>;

pub(crate) struct Pairing {
    layout: CacheLayout,
    peers: Peers<Answer>,
}

impl Pairing {
    pub(crate) fn new(layout: CacheLayout, settings: Arc<Settings>, clock: Clock) -> Self {
        Self { layout, peers: Peers::new(settings, clock) }
    }

    pub(super) fn partner(&self, lease: &LeaseRef) -> Partner {
        self.peers.get(&lease.address, lease.incarnation)
    }

    pub(super) fn forget(&self, partner: &Partner) {
        self.peers.forget(partner);
    }

    pub(super) async fn check(self: &Arc<Self>, partner: &Partner) -> Answer {
        let (this, asked) = (self.clone(), partner.clone());
        let plan = move |peer: Description| {
            Ok(this.plan(&peer).map_err(|error| asked.client.locate(error)))
        };
        self.peers.learn(partner, plan).await?.clone()
    }

    fn plan(&self, peer: &Description) -> Answer {
        // The fabric changes how bytes move, and not whether they can.
        let pair =
            |prefiller, decoder| PeerPlan::for_engine(prefiller, decoder, Fabric::Stream).map(drop);
        if self.peers.settings.role == Role::Producer {
            return pair(&self.layout, &peer.layout).map(|()| Vec::new());
        }
        peer.check_prefiller()?;
        pair(&peer.layout, &self.layout)?;
        Ok(peer.ranks.iter().map(|rank| rank.address.clone()).collect())
    }

    /// Keeps the connector's status in step with the configured peers, and retires idle ones.
    pub(crate) async fn watch(self: Arc<Self>, link: Link) {
        tokio::join!(self.peers.forget_idle(), self.watch_configured(&link));
    }

    async fn watch_configured(self: &Arc<Self>, link: &Link) {
        let configured = &self.peers.settings.peers;
        let mut statuses = vec![None; configured.len()];
        while !configured.is_empty() {
            let results = join_all(configured.iter().map(|name| self.check_named(name))).await;
            for (status, result) in statuses.iter_mut().zip(results) {
                *status = Some(match (status.take(), result) {
                    (_, Ok(())) => Status::Healthy,
                    (_, Err(error)) if !error.is_retryable() => Status::Unhealthy(error),
                    (None | Some(Status::NotReady(_)), Err(error)) => Status::NotReady(error),
                    // A prefiller that goes down costs recomputes. It must not take its decoders along.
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
            tokio::time::sleep(interval).await;
        }
    }

    /// A name may stand for several engines. One that cannot pair decides; else one that can.
    async fn check_named(self: &Arc<Self>, name: &Address) -> Result<()> {
        let resolved = self.peers.settings.network.resolve(name).await;
        let resolved = resolved
            .map_err(|cause| error!(Unavailable, "peer {name}: cannot resolve it: {cause}"))?;
        let results = join_all(resolved.into_iter().map(|address| async move {
            let incarnation = Client::new(address.clone(), self.peers.settings.clone())
                .call(&EngineRequest::Ping)
                .await?;
            let ranks = self.check(&self.peers.get(&address, incarnation)).await?;
            let reach = |rank| async move {
                Client::new(rank, self.peers.settings.clone()).call::<()>(&RankRequest::Ping).await
            };
            try_join_all(ranks.into_iter().map(reach))
                .await
                .map(drop)
                .map_err(|error| error.context(format_args!("a rank of {address}")))
        }));
        let decisive = results.await.into_iter().min_by_key(|result| {
            result.as_ref().map_or_else(|error| 2 * u8::from(error.is_retryable()), |()| 1)
        });
        decisive
            .unwrap_or_else(|| Err(error!(Unavailable, "peer {name}: it resolves to no address")))
    }
}
