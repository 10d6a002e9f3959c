//! In push mode a decode request comes without a handle. The decoder asks the prefiller for one until the
//! prefill has started, and takes no blocks before then.

use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::RequestView;
use kvrelay_core::{Digests, Key, Result, error, time};
use parking_lot::Mutex;

use super::lease_claim::{Claimer, LeaseClaim};
use crate::grant::Direction;
use crate::handle::{Handle, check_transport};
use crate::push::{TransferId, prompt_key};
use crate::wire::{Address, EngineRequest, PrefillState};

/// The pause between two questions is a sixteenth of the wait so far, within these limits. Waiting at the
/// prefiller would take a connection for each queued request.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));

/// One request's search. It goes on if this is dropped, and then releases the lease that it finds, so
/// that the prefiller does not keep the blocks for nobody.
pub(crate) struct PrefillSearch(Arc<Mutex<Option<Result<LeaseClaim>>>>);

impl PrefillSearch {
    pub(crate) fn start(claimer: &Claimer, request: &RequestView) -> Result<Self> {
        let (transfer, prefiller) = TransferId::asked_in(request.params())?;
        let (claimer, prompt, digests) =
            (claimer.clone(), prompt_key(request), request.digests().clone());
        let (runtime, found) = (claimer.runtime.clone(), Arc::<Mutex<_>>::default());
        let search = Self(found.clone());
        runtime.spawn(tracing::Instrument::in_current_span(async move {
            let claim = find(&claimer, &prefiller, transfer, prompt, &digests).await;
            *found.lock() = Some(claim);
            claimer.link.wake();
        }));
        Ok(search)
    }

    /// The claim, or the reason why there is none, once the search has ended.
    pub(crate) fn take(&self) -> Option<Result<LeaseClaim>> {
        self.0.lock().take()
    }
}

/// `prompt` is `None` for a request that the engine has turned away, or that is too short to hand off.
async fn find(
    claimer: &Claimer,
    prefiller: &Address,
    transfer: TransferId,
    prompt: Option<Key>,
    digests: &Digests,
) -> Result<LeaseClaim> {
    let (settings, client) =
        (claimer.peer_checker.settings(), claimer.peer_checker.listed_peer(prefiller).await?);
    let (started, mut other_prompt_since) = (time::now(), None);
    let signed = loop {
        let state = client.call(&EngineRequest::Find { transfer, prompt }).await?;
        let waited = time::now() - started;
        let failure = match state {
            PrefillState::Started(signed) => break signed,
            // The right prompt may be the next of a list.
            PrefillState::OtherPrompt
                if prompt.is_none()
                    || waited
                        >= *other_prompt_since.get_or_insert(waited) + settings.sibling_wait() =>
            {
                error!(
                    Incompatible,
                    "its request with that id has another prompt, salt, adapter or model"
                )
            }
            PrefillState::Absent if waited >= settings.lease_duration => {
                error!(TimedOut, "no request with that id has reached it within kv_lease_duration")
            }
            _ if waited >= settings.queue_timeout => {
                error!(TimedOut, "it has not started the prefill within push_registration_timeout")
            }
            _ => {
                time::sleep((waited / 16).clamp(PAUSES.0, PAUSES.1)).await;
                continue;
            }
        };
        return Err(client.add_peer_to(failure));
    };
    let handle = Handle::verify(&signed, settings)?;
    check_transport(&handle.transport, settings)?;
    // The prefiller has compared the prompts. The lookup and each rank do so again, with their own keys.
    let mut claim = claimer.claim_if(true, handle, Direction::ToDecoder, digests)?;
    claim.is_streamed = true;
    Ok(claim)
}
