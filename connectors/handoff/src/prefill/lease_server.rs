//! Answers the requests that peers send to an engine's scheduler. It runs on the I/O threads, so a
//! long forward pass delays no renewal.

use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::{Lease, Link};
use kvrelay_core::{Clock, Key, Result, error};
use parking_lot::Mutex;

use super::lease_table::{Expired, LeasePurpose, LeaseTable};
use crate::config::HandoffSettings;
use crate::secret::Nonce;
use crate::wire::{Connection, EngineDescription, EngineRequest, Service};

/// Grants, renews and ends a prefiller's leases, and serves the engine's description.
pub(crate) struct LeaseServer {
    leases: Mutex<LeaseTable<Lease>>,
    description: Mutex<Option<Arc<EngineDescription>>>,
    clock: Clock,
    link: Link,
    expiry_interval: Duration,
}

impl LeaseServer {
    pub(crate) fn new(settings: &HandoffSettings, clock: Clock, link: Link) -> Self {
        Self {
            leases: Mutex::new(LeaseTable::new(
                settings.lease_duration,
                settings.max_lease_duration,
                settings.sibling_wait(),
            )),
            description: Mutex::default(),
            clock,
            link,
            expiry_interval: (settings.lease_duration / 16)
                .clamp(Duration::from_millis(5), Duration::from_millis(250)),
        }
    }

    /// Publishes the description of a new incarnation, and ends all leases of the previous one.
    pub(crate) fn publish(&self, description: EngineDescription) {
        self.leases.lock().clear();
        *self.description.lock() = Some(Arc::new(description));
    }

    pub(crate) fn description(&self) -> Result<Arc<EngineDescription>> {
        self.description
            .lock()
            .clone()
            .ok_or_else(|| error!(Unavailable, "the engine is still starting"))
    }

    pub(crate) fn grant(&self, id: Nonce, prefixes: Vec<Key>, purpose: LeasePurpose, hold: Lease) {
        let counter = match purpose {
            LeasePurpose::Handoff(_) => "leases_granted",
            LeasePurpose::NextTurn { .. } => "decoder_leases_granted",
        };
        self.leases.lock().grant(id, prefixes, purpose, hold, self.clock.now());
        self.link.count(counter, 1);
    }

    /// Removes a lease whose jobs have ended on every rank.
    pub(crate) fn forget(&self, id: Nonce) {
        let expired = self.leases.lock().revoke(id, self.clock.now());
        self.count_expired(expired);
    }

    pub(crate) async fn expire_leases(self: Arc<Self>) {
        loop {
            kvrelay_core::time::sleep(self.expiry_interval).await;
            // Count while holding the lock, so that an engine that sees the blocks freed also sees
            // the count.
            let mut leases = self.leases.lock();
            self.count_expired(leases.expire(self.clock.now()));
        }
    }

    fn count_expired(&self, Expired { handoffs: leases, next_turns }: Expired) {
        // Every conversation has a last turn, so this is no reason for a warning.
        if next_turns > 0 {
            self.link.count("decoder_leases_expired", next_turns);
        }
        if leases > 0 {
            self.link.count("leases_expired", leases);
            kvrelay_core::warn_limited!(leases, "leases expired before a decoder released them");
        }
    }
}

impl Service for LeaseServer {
    type Request = EngineRequest;

    async fn answer(&self, request: EngineRequest, connection: &mut Connection) -> Result<()> {
        match request {
            EngineRequest::Ping => {
                connection
                    .reply(self.description().map(|description| description.incarnation))
                    .await
            }
            EngineRequest::Describe => connection.reply(self.description()).await,
            EngineRequest::Claim { lease, claim, prefix } => {
                let valid_for = self.leases.lock().claim(lease, claim, prefix, self.clock.now());
                connection.reply(valid_for).await
            }
            EngineRequest::Release { lease, claim } => {
                self.leases.lock().release(lease, claim, self.clock.now());
                connection.reply(Ok(())).await
            }
        }
    }
}
