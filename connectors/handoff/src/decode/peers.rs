//! What is kept for each incarnation of a peer, until it is replaced or long unused.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use kvrelay_core::{Clock, Result, ensure};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::config::Settings;
use crate::handle::check_transport;
use crate::secret::Nonce;
use crate::wire::{Address, Client, Description, EngineRequest, without_stalling};

/// One incarnation of a peer, with what is learnt of it once.
pub(super) struct Peer<Learnt> {
    pub(super) client: Client,
    incarnation: Nonce,
    learnt: OnceCell<Learnt>,
}

impl<Learnt> Peer<Learnt> {
    pub(super) fn learnt(&self) -> Option<&Learnt> {
        self.learnt.get()
    }
}

type Table<Learnt> = HashMap<(Address, Nonce), (Arc<Peer<Learnt>>, Instant)>;

pub(super) struct Peers<Learnt> {
    pub(super) settings: Arc<Settings>,
    clock: Clock,
    table: Mutex<Table<Learnt>>,
}

impl<Learnt> Peers<Learnt> {
    pub(super) fn new(settings: Arc<Settings>, clock: Clock) -> Self {
        Self { settings, clock, table: Mutex::default() }
    }

    pub(super) fn get(&self, address: &Address, incarnation: Nonce) -> Arc<Peer<Learnt>> {
        let now = self.clock.now();
        let new = || {
            (
                Arc::new(Peer {
                    client: Client::new(address.clone(), self.settings.clone()),
                    incarnation,
                    learnt: OnceCell::new(),
                }),
                now,
            )
        };
        let mut table = self.table.lock();
        let (peer, last_used) = table.entry((address.clone(), incarnation)).or_insert_with(new);
        *last_used = now;
        peer.clone()
    }

    /// Asks the peer for its description, once, and keeps what `learn` makes of it. That also
    /// retires every other incarnation at its address.
    pub(super) async fn learn<'a>(
        &self,
        peer: &'a Arc<Peer<Learnt>>,
        learn: impl FnOnce(Description) -> Result<Learnt> + Send + 'static,
    ) -> Result<&'a Learnt>
    where
        Learnt: Send + 'static,
    {
        let first_time = || async {
            let description: Description = peer.client.call(&EngineRequest::Describe).await?;
            self.table.lock().retain(|(address, incarnation), _| {
                address != peer.client.address() || *incarnation == description.incarnation
            });
            let checked = async {
                ensure!(
                    description.incarnation == peer.incarnation,
                    Unavailable,
                    "it has restarted or was reset since it made the handle"
                );
                check_transport(&description.transport, &self.settings)?;
                without_stalling(move || learn(description)).await
            };
            checked.await.map_err(|error| peer.client.locate(error))
        };
        peer.learnt.get_or_try_init(first_time).await.inspect_err(|_| self.forget(peer))
    }

    pub(super) fn forget(&self, peer: &Arc<Peer<Learnt>>) {
        self.table.lock().retain(|_, (known, _)| !Arc::ptr_eq(known, peer));
    }

    /// Frees a dead peer's connections and mappings without waiting for new traffic.
    pub(super) async fn forget_idle(&self) {
        let ttl = self.settings.peer_ttl;
        loop {
            tokio::time::sleep(ttl / 4).await;
            let now = self.clock.now();
            self.table
                .lock()
                .retain(|_, (_, last_used)| now.saturating_duration_since(*last_used) < ttl);
        }
    }
}
