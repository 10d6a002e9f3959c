//! A decoder's table of the prefillers that it knows. An entry stays until its peer restarts, or
//! has been unused for `engine_ttl`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use kvrelay_core::{Clock, Result, ensure};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::blocking::run_blocking;
use crate::config::HandoffSettings;
use crate::handle::check_transport;
use crate::secret::Nonce;
use crate::wire::{Address, Client, EngineDescription, EngineRequest};

/// One incarnation of a peer. `Info` is what the table's owner derives from the peer's description:
/// the result of the compatibility check on the scheduler, and a copy plan on a rank.
pub(super) struct Peer<Info> {
    pub(super) client: Client,
    incarnation: Nonce,
    info: OnceCell<Info>,
}

impl<Info> Peer<Info> {
    pub(super) fn info(&self) -> Option<&Info> {
        self.info.get()
    }
}

/// Each peer by its address and incarnation, with the time of its last use.
type Table<Info> = HashMap<(Address, Nonce), (Arc<Peer<Info>>, Instant)>;

pub(super) struct PeerTable<Info> {
    pub(super) settings: Arc<HandoffSettings>,
    clock: Clock,
    table: Mutex<Table<Info>>,
}

impl<Info> PeerTable<Info> {
    pub(super) fn new(settings: Arc<HandoffSettings>, clock: Clock) -> Self {
        Self { settings, clock, table: Mutex::default() }
    }

    pub(super) fn get(&self, address: &Address, incarnation: Nonce) -> Arc<Peer<Info>> {
        let now = self.clock.now();
        let new = || {
            (
                Arc::new(Peer {
                    client: Client::new(address.clone(), self.settings.clone()),
                    incarnation,
                    info: OnceCell::new(),
                }),
                now,
            )
        };
        let mut table = self.table.lock();
        let (peer, last_used) = table.entry((address.clone(), incarnation)).or_insert_with(new);
        *last_used = now;
        peer.clone()
    }

    /// Returns the peer's `Info`. The first call fetches the peer's description, passes it to
    /// `derive`, and removes every other incarnation at that address from the table.
    pub(super) async fn fetch_info<'a>(
        &self,
        peer: &'a Arc<Peer<Info>>,
        derive: impl FnOnce(EngineDescription) -> Result<Info> + Send + 'static,
    ) -> Result<&'a Info>
    where
        Info: Send + 'static,
    {
        let first_time = || async {
            let description: EngineDescription = peer.client.call(&EngineRequest::Describe).await?;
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
                run_blocking(move || derive(description)).await
            };
            checked.await.map_err(|error| peer.client.add_peer_to(error))
        };
        peer.info.get_or_try_init(first_time).await.inspect_err(|_| self.forget(peer))
    }

    pub(super) fn forget(&self, peer: &Arc<Peer<Info>>) {
        self.table.lock().retain(|_, (known, _)| !Arc::ptr_eq(known, peer));
    }

    /// Drops idle peers on a timer, so that the connections and memory mappings of a dead peer are
    /// freed even if no request comes.
    pub(super) async fn forget_idle(&self) {
        let ttl = self.settings.peer_ttl;
        loop {
            kvrelay_core::time::sleep(ttl / 4).await;
            let now = self.clock.now();
            self.table
                .lock()
                .retain(|_, (_, last_used)| now.saturating_duration_since(*last_used) < ttl);
        }
    }
}
