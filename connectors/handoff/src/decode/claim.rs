//! One request's claim on a lease: made at once, renewed while it waits, and always released.

use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::{Link, RequestView, Runtime};
use kvrelay_core::{Error, Key, Result, error};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::pairing::{Pairing, Partner};
use crate::config::Settings;
use crate::handle::{Handle, LeaseRef};
use crate::secret::Nonce;
use crate::wire::{Client, EngineRequest};

const RENEWALS_PER_LEASE: u32 = 3;
const SHORTEST_RENEWAL: Duration = Duration::from_millis(1);

/// What is known of a claim.
#[derive(Clone)]
pub(crate) enum Standing {
    /// The peer is new, and is being checked.
    Unchecked,
    /// The handle is for another cache identity. The check will say which field differs.
    Doomed,
    Good,
    Lost(Error),
}

/// Dropping it releases the claim.
pub(crate) struct Claim {
    pub(crate) handle: Handle,
    standing: Arc<Mutex<Standing>>,
    _release: oneshot::Sender<()>,
}

impl Claim {
    pub(crate) fn start(
        handle: Handle,
        request: &RequestView,
        identity: Key,
        pairing: Arc<Pairing>,
        runtime: &Runtime,
        link: Link,
    ) -> Result<Self> {
        let partner = pairing.partner(&handle.at);
        let (same_prompt, same_weights) = (handle.is_for(request), handle.check_digests(request));
        let ours = same_prompt && same_weights.is_ok();
        let standing = Arc::new(Mutex::new(match (partner.learnt(), same_weights) {
            (_, Err(refusal)) => Standing::Lost(refusal),
            (Some(Err(refusal)), _) => Standing::Lost(refusal.clone()),
            (Some(Ok(_)), _) if ours => Standing::Good,
            (None, _) if ours => Standing::Unchecked,
            (None, _) if handle.identity != identity => Standing::Doomed,
            _ => Standing::Lost(another_prompt()),
        }));
        let (release, released) = oneshot::channel();
        let task = ClaimTask {
            lease: handle.at.lease,
            // With another prompt there is nothing to claim, but the prefiller should still let go.
            claim: ours.then(Nonce::random).transpose()?,
            prefix: handle.prefix,
            standing: standing.clone(),
            partner,
            pairing,
            link,
        };
        runtime.spawn(tracing::Instrument::in_current_span(task.run(released)));
        Ok(Self { handle, standing, _release: release })
    }

    pub(crate) fn standing(&self) -> Standing {
        self.standing.lock().clone()
    }
}

/// The leases that a request came with and that are not this connector's to claim. Dropping it
/// ends those that no other connector of the stack has claimed by then.
pub(crate) struct Spares {
    leases: Vec<LeaseRef>,
    /// How long after the drop they are ended.
    delay: Duration,
    settings: Arc<Settings>,
    runtime: Runtime,
}

impl Spares {
    pub(crate) fn new(handles: Vec<Handle>, settings: Arc<Settings>, runtime: Runtime) -> Self {
        let leases = handles.into_iter().map(|handle| handle.at).collect();
        Self { leases, delay: Duration::ZERO, settings, runtime }
    }

    /// Leaves time for another request to claim them.
    pub(crate) fn for_a_sibling(mut self) -> Self {
        self.delay = self.settings.sibling_wait();
        self
    }

    pub(crate) fn are_for_a_sibling(&self) -> bool {
        !self.delay.is_zero()
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        if self.leases.is_empty() {
            return;
        }
        // One connection at a time and none kept, since a client chooses how many there are.
        let (leases, settings) = (std::mem::take(&mut self.leases), self.settings.clone());
        let delay = self.delay;
        self.runtime.spawn(async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            for LeaseRef { address, lease, .. } in leases {
                release(&Client::new(address, settings.clone()), lease, None).await;
            }
        });
    }
}

async fn release(prefiller: &Client, lease: Nonce, claim: Option<Nonce>) {
    if let Err(error) = prefiller.call::<()>(&EngineRequest::Release { lease, claim }).await {
        tracing::debug!(%error, "a lease could not be released, and is left to expire");
    }
}

pub(crate) fn another_prompt() -> Error {
    error!(Incompatible, "the handle was made for another prompt, salt or adapter")
}

struct ClaimTask {
    lease: Nonce,
    claim: Option<Nonce>,
    prefix: Key,
    standing: Arc<Mutex<Standing>>,
    partner: Partner,
    pairing: Arc<Pairing>,
    link: Link,
}

impl ClaimTask {
    async fn run(self, released: oneshot::Receiver<()>) {
        let held = self.hold(released).await;
        // Only a handle has said that this peer exists, and clients can send any number of those.
        if self.partner.learnt().is_none() {
            self.pairing.forget(&self.partner);
        }
        if let Err(error) = held {
            self.set(Standing::Lost(error));
        }
        release(&self.partner.client, self.lease, self.claim).await;
    }

    /// No request is cancelled half-way, so a release never overtakes its claim.
    async fn hold(&self, mut released: oneshot::Receiver<()>) -> Result<()> {
        let Some(claim) = self.claim else {
            if matches!(*self.standing.lock(), Standing::Doomed) {
                self.pairing.check(&self.partner).await?;
                return Err(another_prompt());
            }
            return Ok(());
        };
        let request = EngineRequest::Claim { lease: self.lease, claim, prefix: self.prefix };
        let stands_for: Duration = self.partner.client.call(&request).await?;
        self.pairing.check(&self.partner).await?;
        self.set(Standing::Good);

        let interval = (stands_for / RENEWALS_PER_LEASE).max(SHORTEST_RENEWAL);
        let mut missed = 0;
        while tokio::time::timeout(interval, &mut released).await.is_err() {
            match self.partner.client.call::<Duration>(&request).await {
                Ok(_) => {
                    missed = 0;
                    self.link.count("claims_renewed", 1);
                }
                // The claim outlasts a renewal or two that get lost.
                Err(error) if error.is_retryable() && missed + 1 < RENEWALS_PER_LEASE => {
                    missed += 1
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn set(&self, standing: Standing) {
        let before = std::mem::replace(&mut *self.standing.lock(), standing);
        if matches!(before, Standing::Unchecked | Standing::Doomed) {
            self.link.wake();
        }
    }
}
