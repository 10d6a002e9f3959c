//! Answers for an engine and its leases, off the engine's thread.

use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::{Lease, Link};
use kvrelay_core::{Clock, Key, Result, error};
use parking_lot::Mutex;

use super::leases::{Call, Leases};
use crate::config::Settings;
use crate::secret::Nonce;
use crate::wire::{Connection, Description, EngineRequest, Service};

pub(crate) struct Desk {
    leases: Mutex<Leases<Lease>>,
    description: Mutex<Option<Arc<Description>>>,
    clock: Clock,
    link: Link,
    expiry_interval: Duration,
}

impl Desk {
    pub(crate) fn new(settings: &Settings, clock: Clock, link: Link) -> Self {
        Self {
            leases: Mutex::new(Leases::new(
                settings.lease,
                settings.longest_lease,
                settings.sibling_wait(),
            )),
            description: Mutex::default(),
            clock,
            link,
            expiry_interval: (settings.lease / 16)
                .clamp(Duration::from_millis(5), Duration::from_millis(250)),
        }
    }

    /// Starts a new incarnation. The leases of the last one end.
    pub(crate) fn publish(&self, description: Description) {
        self.leases.lock().clear();
        *self.description.lock() = Some(Arc::new(description));
    }

    pub(crate) fn description(&self) -> Result<Arc<Description>> {
        self.description
            .lock()
            .clone()
            .ok_or_else(|| error!(Unavailable, "the engine is still starting"))
    }

    pub(crate) fn grant(&self, id: Nonce, prefix: Key, call: Call, hold: Lease) {
        self.leases.lock().grant(id, prefix, call, hold, self.clock.now());
        self.link.count("leases_granted", 1);
    }

    /// Forgets a lease whose jobs have ended.
    pub(crate) fn forget(&self, id: Nonce) {
        let expired = self.leases.lock().revoke(id, self.clock.now());
        self.count_expired(expired.into());
    }

    pub(crate) async fn expire_leases(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.expiry_interval).await;
            // Counted under the lock, so that an engine that sees the blocks free sees the count too.
            let mut leases = self.leases.lock();
            self.count_expired(leases.expire(self.clock.now()));
        }
    }

    fn count_expired(&self, leases: u64) {
        if leases > 0 {
            self.link.count("leases_expired", leases);
            kvrelay_core::warn_limited!(leases, "leases expired before a decoder released them");
        }
    }
}

impl Service for Desk {
    type Request = EngineRequest;

    async fn answer(&self, request: EngineRequest, connection: &mut Connection) -> Result<()> {
        match request {
            EngineRequest::Ping => {
                connection
                    .send(&self.description().map(|description| description.incarnation))
                    .await
            }
            EngineRequest::Describe => connection.send(&self.description()).await,
            EngineRequest::Claim { lease, claim, prefix } => {
                let stands_for = self.leases.lock().claim(lease, claim, prefix, self.clock.now());
                connection.send(&stands_for).await
            }
            EngineRequest::Release { lease, claim } => {
                self.leases.lock().release(lease, claim, self.clock.now());
                connection.send(&Result::<()>::Ok(())).await
            }
        }
    }
}
