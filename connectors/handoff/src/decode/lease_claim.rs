//! A decoder's claim on a prefiller's lease. The claim is made when the request arrives, renewed
//! while the request waits, and released however the request ends.

use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::{Link, RequestView, Runtime};
use kvrelay_core::{Digests, Error, Key, Result, error};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::peer_checker::{CheckedPeer, PeerChecker};
use crate::config::HandoffSettings;
use crate::grant::Direction;
use crate::handle::{Handle, LeaseRef};
use crate::secret::Nonce;
use crate::wire::{Client, EngineRequest};

const RENEWALS_PER_LEASE: u32 = 3;
const SHORTEST_RENEWAL: Duration = Duration::from_millis(1);

/// What the scheduler connector knows about a claim so far.
#[derive(Clone)]
pub(crate) enum ClaimState {
    /// The prefiller is new to this decoder, which is still checking that their caches are
    /// compatible. Or the claim is on a decoder lease, and the decoder has yet to confirm it.
    Unchecked,
    /// The handle was made for another cache identity, so the claim will be lost. The lookup waits
    /// for the check of the prefiller, whose error names the field that differs.
    IdentityDiffers,
    /// The request can load from the lease.
    Valid,
    /// The request cannot load from the lease, for this reason.
    Lost(Error),
}

/// One request's claim on a lease. A background task renews the claim, and releases it when this
/// value is dropped.
pub(crate) struct LeaseClaim {
    pub(crate) handle: Handle,
    /// The prefiller may still be computing.
    pub(crate) is_streamed: bool,
    state: Arc<Mutex<ClaimState>>,
    _release: oneshot::Sender<()>,
}

/// Makes the claims of one incarnation of the engine.
#[derive(Clone)]
pub(crate) struct Claimer {
    /// The fingerprint of this engine's cache identity, without digests.
    pub(crate) identity: Key,
    pub(crate) peer_checker: Arc<PeerChecker>,
    pub(crate) runtime: Runtime,
    pub(crate) link: Link,
}

impl Claimer {
    pub(crate) fn claim(
        &self,
        handle: Handle,
        direction: Direction,
        request: &RequestView,
    ) -> Result<LeaseClaim> {
        let same_prompt = handle.is_for(request);
        self.claim_if(same_prompt, handle, direction, request.digests())
    }

    /// A prefiller's lease has only just been granted, so the claim is valid at once if the peer is
    /// known. A decoder lease has often ended by the next turn, so that claim waits for the answer.
    pub(super) fn claim_if(
        &self,
        same_prompt: bool,
        handle: Handle,
        direction: Direction,
        digests: &Digests,
    ) -> Result<LeaseClaim> {
        let Self { identity, peer_checker, runtime, link } = self.clone();
        let (peer, digests_agree) =
            (peer_checker.peer(&handle.lease), handle.check_digests(digests));
        let can_claim = same_prompt && digests_agree.is_ok();
        let state = Arc::new(Mutex::new(match (peer.info(), digests_agree) {
            (_, Err(refusal)) => ClaimState::Lost(refusal),
            (Some(Err(refusal)), _) => ClaimState::Lost(refusal.clone()),
            (Some(Ok(_)), _) if can_claim && direction == Direction::ToDecoder => ClaimState::Valid,
            _ if can_claim => ClaimState::Unchecked,
            (None, _) if handle.identity != identity => ClaimState::IdentityDiffers,
            _ => ClaimState::Lost(wrong_prompt_error()),
        }));
        let (release, released) = oneshot::channel();
        let task = ClaimTask {
            lease: handle.lease.id,
            // A request with another prompt claims nothing, but the task still releases the lease
            // so that the prefiller can free its blocks.
            claim: can_claim.then(Nonce::random).transpose()?,
            prefix: handle.prefix,
            state: state.clone(),
            peer,
            peer_checker,
            link,
        };
        runtime.spawn(tracing::Instrument::in_current_span(task.run(released)));
        Ok(LeaseClaim { handle, is_streamed: false, state, _release: release })
    }
}

impl LeaseClaim {
    pub(crate) fn state(&self) -> ClaimState {
        self.state.lock().clone()
    }
}

/// The leases in a request's `kv_transfer_params` that this connector does not claim. A prefiller
/// with several handoff connectors grants a lease for each of them, for example.
///
/// Dropping this value releases those that nobody else has claimed by then.
pub(crate) struct SpareLeases {
    leases: Vec<LeaseRef>,
    /// How long to wait after the drop before releasing them.
    delay: Duration,
    settings: Arc<HandoffSettings>,
    runtime: Runtime,
}

impl SpareLeases {
    pub(crate) fn new(
        handles: Vec<Handle>,
        settings: Arc<HandoffSettings>,
        runtime: Runtime,
    ) -> Self {
        let leases = handles.into_iter().map(|handle| handle.lease).collect();
        Self { leases, delay: Duration::ZERO, settings, runtime }
    }

    /// Delays the release, so that another request of the same API call has time to claim them.
    pub(crate) fn for_a_sibling(mut self) -> Self {
        self.delay = self.settings.sibling_wait();
        self
    }

    pub(crate) fn are_for_a_sibling(&self) -> bool {
        !self.delay.is_zero()
    }
}

impl Drop for SpareLeases {
    fn drop(&mut self) {
        if self.leases.is_empty() {
            return;
        }
        // A client chooses how many leases there are, so this opens one connection at a time and
        // keeps none.
        let (leases, settings) = (std::mem::take(&mut self.leases), self.settings.clone());
        let delay = self.delay;
        self.runtime.spawn(async move {
            if !delay.is_zero() {
                kvrelay_core::time::sleep(delay).await;
            }
            for LeaseRef { address, id, .. } in leases {
                release(&Client::new(address, settings.clone()), id, None).await;
            }
        });
    }
}

async fn release(prefiller: &Client, lease: Nonce, claim: Option<Nonce>) {
    if let Err(error) = prefiller.call::<()>(&EngineRequest::Release { lease, claim }).await {
        tracing::debug!(%error, "a lease could not be released, and is left to expire");
    }
}

pub(crate) fn wrong_prompt_error() -> Error {
    error!(Incompatible, "the handle was made for another prompt, salt or adapter")
}

/// The background task of a [`LeaseClaim`].
struct ClaimTask {
    lease: Nonce,
    /// The id of the claim, or `None` if the request cannot use the lease.
    claim: Option<Nonce>,
    prefix: Key,
    state: Arc<Mutex<ClaimState>>,
    peer: CheckedPeer,
    peer_checker: Arc<PeerChecker>,
    link: Link,
}

impl ClaimTask {
    async fn run(self, released: oneshot::Receiver<()>) {
        let kept = self.keep_claimed(released).await;
        // A peer that never answered is known only from a handle. Clients can send any number of
        // handles, so such a peer must not stay in the table.
        if self.peer.info().is_none() {
            self.peer_checker.forget(&self.peer);
        }
        if let Err(error) = kept {
            self.set_state(ClaimState::Lost(error));
        }
        release(&self.peer.client, self.lease, self.claim).await;
    }

    /// Claims the lease, and renews the claim until `released` resolves.
    ///
    /// A call to the prefiller is never cancelled half-way, so the release cannot arrive before the
    /// claim.
    async fn keep_claimed(&self, mut released: oneshot::Receiver<()>) -> Result<()> {
        let Some(claim) = self.claim else {
            if matches!(*self.state.lock(), ClaimState::IdentityDiffers) {
                self.peer_checker.check(&self.peer).await?;
                return Err(wrong_prompt_error());
            }
            return Ok(());
        };
        let request = EngineRequest::Claim { lease: self.lease, claim, prefix: self.prefix };
        let valid_for: Duration = self.peer.client.call(&request).await?;
        self.peer_checker.check(&self.peer).await?;
        self.set_state(ClaimState::Valid);

        let interval = (valid_for / RENEWALS_PER_LEASE).max(SHORTEST_RENEWAL);
        let mut missed = 0;
        while kvrelay_core::time::timeout(interval, &mut released).await.is_err() {
            match self.peer.client.call::<Duration>(&request).await {
                Ok(_) => {
                    missed = 0;
                    self.link.count("claims_renewed", 1);
                }
                // The claim is still valid after one or two lost renewals.
                Err(error) if error.is_retryable() && missed + 1 < RENEWALS_PER_LEASE => {
                    missed += 1
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn set_state(&self, state: ClaimState) {
        let before = std::mem::replace(&mut *self.state.lock(), state);
        if matches!(before, ClaimState::Unchecked | ClaimState::IdentityDiffers) {
            self.link.wake();
        }
    }
}
