//! Answers the requests that peers send to an engine's scheduler. It runs on the I/O threads, so a
//! long forward pass delays no renewal.

use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::{Lease, Link, SchedulerContext};
use kvrelay_core::{Clock, Key, Result, ensure, error};
use parking_lot::Mutex;

use super::lease_table::{Expired, LeasePurpose, LeaseTable};
use super::stream::Announcement;
use super::transfer_table::TransferTable;
use crate::config::HandoffSettings;
use crate::push::TransferId;
use crate::secret::Nonce;
use crate::wire::{Connection, EngineDescription, EngineRequest, PrefillState, Service};

/// What ends with a lease.
#[derive(Default)]
struct Hold {
    /// Its own blocks, and those of its parts.
    pins: Vec<Lease>,
    announcement: Option<Announcement>,
}

/// Grants, renews and ends a prefiller's leases, and serves the engine's description.
pub(crate) struct LeaseServer {
    leases: Mutex<LeaseTable<Hold>>,
    /// Locked before `leases`.
    transfers: Mutex<TransferTable>,
    is_push: bool,
    description: Mutex<Option<Arc<EngineDescription>>>,
    clock: Clock,
    link: Link,
    connector: String,
    expiry_interval: Duration,
}

impl LeaseServer {
    pub(crate) fn new(settings: &HandoffSettings, context: &SchedulerContext) -> Self {
        Self {
            leases: Mutex::new(LeaseTable::new(
                settings.lease_duration,
                settings.max_lease_duration,
                settings.sibling_wait(),
            )),
            transfers: Mutex::default(),
            is_push: settings.is_push,
            description: Mutex::default(),
            clock: context.clock(),
            link: context.link(),
            connector: context.name().to_owned(),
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
            LeasePurpose::Handoff { .. } => "leases_granted",
            LeasePurpose::NextTurn { .. } => "decoder_leases_granted",
        };
        let hold = Hold { pins: vec![hold], announcement: None };
        self.leases.lock().grant(id, prefixes, purpose, hold, self.clock.now());
        self.link.count(counter, 1);
    }

    /// Lets decoders find a request that has just arrived, under the id that its lease will have.
    pub(crate) fn queue_stream(
        &self,
        id: Nonce,
        transfer: TransferId,
        prompt: Key,
        purpose: LeasePurpose,
    ) {
        self.leases.lock().grant_ahead(id, purpose, Hold::default(), self.clock.now());
        self.transfers.lock().add(transfer, prompt, id);
    }

    /// Whether the lease has not ended, as it does at a reset.
    pub(crate) fn stands(&self, id: Nonce) -> bool {
        self.leases.lock().contents(id, self.clock.now()).is_some()
    }

    /// Gives `handle` to the decoders that ask from now on.
    pub(crate) fn start_stream(&self, id: Nonce, prefix: Key, handle: String) {
        if let Some((prefixes, hold)) = self.leases.lock().contents(id, self.clock.now()) {
            *prefixes = vec![prefix];
            hold.announcement
                .get_or_insert_with(|| Announcement::new(self.link.clone(), id, prefix));
        }
        self.transfers.lock().set_handle(id, handle);
    }

    /// Keeps `pins` until the streamed lease ends.
    pub(crate) fn add_to_stream(&self, id: Nonce, pins: Lease) {
        if let Some((_, hold)) = self.leases.lock().contents(id, self.clock.now()) {
            hold.pins.push(pins);
        }
    }

    /// The streamed request has finished, and `pins` has all its KV.
    pub(crate) fn finish_stream(&self, id: Nonce, pins: Lease, purpose: LeasePurpose) {
        self.add_to_stream(id, pins);
        self.leases.lock().finish(id, purpose, self.clock.now());
        self.link.count("leases_granted", 1);
    }

    fn find(&self, transfer: TransferId, prompt: Option<Key>) -> Result<PrefillState> {
        ensure!(
            self.is_push,
            Incompatible,
            "transfer_mode is pull on the prefiller and push on the decoder"
        );
        let (mut transfers, now) = (self.transfers.lock(), self.clock.now());
        let mut leases = self.leases.lock();
        if let Some(prompt) = prompt {
            return transfers.find(transfer, prompt, |lease| leases.contents(lease, now).is_some());
        }
        let unwanted = transfers.leases_of(transfer);
        unwanted.iter().for_each(|lease| leases.mark_surplus(*lease, now));
        Ok(if unwanted.is_empty() { PrefillState::Absent } else { PrefillState::OtherPrompt })
    }

    /// Removes a lease whose jobs have ended on every rank, or whose request has ended without a job.
    pub(crate) fn forget(&self, id: Nonce) {
        self.transfers.lock().remove(id);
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

    fn count_expired(&self, Expired { handoffs, next_turns }: Expired) {
        // Every conversation has a last turn, so this is no reason for a warning.
        if next_turns > 0 {
            self.link.count("decoder_leases_expired", next_turns);
        }
        for request in handoffs {
            self.link.count("leases_expired", 1);
            kvrelay_core::warn_limited!(
                request,
                connector = self.connector,
                operation = "lease",
                "a lease expired before a decoder released it"
            );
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
            EngineRequest::Find { transfer, prompt } => {
                connection.reply(self.find(transfer, prompt)).await
            }
            EngineRequest::Release { lease, claim } => {
                self.leases.lock().release(lease, claim, self.clock.now());
                connection.reply(Ok(())).await
            }
        }
    }
}
