//! The scheduler connector. A prefiller grants leases and a decoder claims them. With
//! `bidirectional_kv_xfer`, each also does the other, for a conversation's next turn.

use std::collections::HashMap;
use std::sync::Arc;

use kvrelay_core::connector::{
    Background, FinishActions, FinishInfo, Intent, JobResult, Link, Load, Lookup, Offer, Outcome,
    Placeholder, Progress, RequestView, Runtime, Save, SchedulerConnector, SchedulerContext,
    Status, Task,
};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::registry::Role;
use kvrelay_core::{CacheIdentity, Clock, Payload, RequestId, Result, TransferParams, error};

use crate::config::HandoffSettings;
use crate::decode::{
    ClaimState, Claimer, LeaseClaim, PeerChecker, PrefillSearch, PullPayload, SpareLeases,
    wrong_prompt_error,
};
use crate::grant::Direction;
use crate::handle::Handle;
use crate::prefill::{Grantor, LeaseServer};
use crate::secret::Nonce;
use crate::wire::{EngineDescription, Listener, RankDescription};

/// The state of one incarnation of the engine. A new incarnation starts when the engine is reset or
/// its memory moves, and handles from earlier incarnations then miss.
struct Incarnation {
    claimer: Claimer,
    _watch: Background,
}

/// What a request has of the leases that its `kv_transfer_params` name.
struct Claims {
    direction: Direction,
    /// This connector's claim, or the reason why it has none.
    own: Result<LeaseClaim>,
    spares: SpareLeases,
}

pub(crate) struct HandoffScheduler {
    settings: Arc<HandoffSettings>,
    name: String,
    grantor: Grantor,
    /// See [`PullPayload::spread`].
    spread: u16,
    link: Link,
    runtime: Runtime,
    clock: Clock,
    lease_server: Arc<LeaseServer>,
    /// The port is bound at start-up but served only from the first `attach`, so that a peer never
    /// sees an engine whose ranks are not ready.
    listener: Option<Listener>,
    current: Option<Incarnation>,
    claims: HashMap<RequestId, Claims>,
    /// In push mode, the decode requests that have no handle yet.
    searches: HashMap<RequestId, PrefillSearch>,
    background: Vec<Background>,
}

impl HandoffScheduler {
    pub(crate) fn start(
        settings: Arc<HandoffSettings>,
        context: &SchedulerContext,
    ) -> Result<Self> {
        let listener = Listener::bind(&settings, settings.port)?;
        let (link, runtime) = (context.link(), context.runtime()?);
        crate::metrics::export(&link);
        link.set_endpoint(listener.address.clone());
        link.set_summary(format!(
            "{:?}, {} mode, transport {}, at {}",
            settings.role,
            if settings.is_push { "push" } else { "pull" },
            settings.transport,
            listener.address
        ));
        let lease_server = Arc::new(LeaseServer::new(&settings, context));
        let [high, low, ..] = Nonce::random()?.0;
        let grantor = Grantor {
            settings: settings.clone(),
            name: context.name().to_owned(),
            engine_id: if context.engine_id().is_empty() {
                listener.address.to_string()
            } else {
                settings.engine_id(context.engine_id())
            },
            address: listener.address.clone(),
            link: link.clone(),
            lease_server: lease_server.clone(),
            streams: HashMap::new(),
            newest_request: RequestId::new(0),
        };
        Ok(Self {
            name: context.name().to_owned(),
            grantor,
            spread: u16::from_be_bytes([high, low]),
            background: vec![runtime.background(lease_server.clone().expire_leases())],
            clock: context.clock(),
            listener: Some(listener),
            current: None,
            claims: HashMap::new(),
            searches: HashMap::new(),
            settings,
            link,
            runtime,
            lease_server,
        })
    }

    fn start_incarnation(
        &mut self,
        layout: CacheLayout,
        ranks: Vec<RankDescription>,
    ) -> Result<()> {
        self.current = None;
        if !self.settings.peers.is_empty() {
            self.link.set_status(Status::NotReady(error!(
                Unavailable,
                "the peers have not been checked yet"
            )));
        }
        let (identity, transport) = (
            layout.spec().identity().without_digests().fingerprint(),
            self.settings.transport.to_owned(),
        );
        let peer_checker =
            Arc::new(PeerChecker::new(layout.clone(), self.settings.clone(), self.clock.clone()));
        self.lease_server.publish(EngineDescription {
            incarnation: Nonce::random()?,
            transport,
            layout,
            ranks,
        });
        let watch = self.runtime.background(peer_checker.clone().watch(self.link.clone()));
        let (runtime, link) = (self.runtime.clone(), self.link.clone());
        let claimer = Claimer { identity, peer_checker, runtime, link };
        self.current = Some(Incarnation { claimer, _watch: watch });
        Ok(())
    }

    /// Starts to look for the prefill of a request that has come without a handle.
    fn search(&mut self, request: &RequestView) {
        let Some(Incarnation { claimer, .. }) = &self.current else { return };
        match PrefillSearch::start(claimer, request) {
            Ok(search) => drop(self.searches.insert(request.id(), search)),
            Err(reason) => self.end_search(request.id(), Err(reason)),
        }
    }

    fn end_search(&mut self, request: RequestId, own: Result<LeaseClaim>) {
        let spares = SpareLeases::new(Vec::new(), self.settings.clone(), self.runtime.clone());
        self.searches.remove(&request);
        self.claims.insert(request, Claims { direction: Direction::ToDecoder, own, spares });
    }

    /// Claims the request's lease. If the handle was made for the request's tokens, returns the
    /// media placeholders that the prompt had on the prefiller.
    fn claim(&mut self, request: &RequestView) -> Option<Vec<Placeholder>> {
        let Incarnation { claimer, .. } = self.current.as_ref()?;
        let (handle, mut others) = Handle::find(request.params(), &self.name, &self.settings);
        let check = |handle: &Handle| self.settings.check_handles_address(&handle.lease.address);
        let handle = handle.and_then(|handle| check(&handle).map(|()| handle));
        others.retain(|handle| check(handle).is_ok());
        let prefilled =
            handle.iter().chain(&others).find_map(|handle| handle.placeholders_for(request));
        if prefilled.as_ref().is_some_and(|theirs| *theirs != request.placeholders()) {
            // The driver adds the request again with the prefiller's placeholders, and the claim is
            // made then.
            return prefilled;
        }
        let for_a_sibling = prefilled.is_none()
            && handle.iter().chain(&others).any(|handle| {
                handle.identity == claimer.identity && self.may_have_a_sibling(request, handle)
            });
        let spares =
            |handles| SpareLeases::new(handles, self.settings.clone(), self.runtime.clone());
        let (own, spares) = if for_a_sibling {
            let reason = handle.as_ref().err().cloned().unwrap_or_else(wrong_prompt_error);
            others.extend(handle);
            (Err(reason), spares(others).for_a_sibling())
        } else {
            let start = |handle| claimer.claim(handle, Direction::ToDecoder, request);
            (handle.and_then(start), spares(others))
        };
        self.claims.insert(request.id(), Claims { direction: Direction::ToDecoder, own, spares });
        prefilled
    }

    /// Claims the lease with which a decoder has kept the previous turn of the request's conversation.
    ///
    /// A handle for other tokens is left alone, since it may be another conversation's, and its
    /// decoder frees the blocks when it needs them.
    fn claim_previous_turn(&mut self, request: &RequestView) {
        let Some(Incarnation { claimer, .. }) = &self.current else { return };
        let (handle, others) = Handle::find(request.params(), &self.name, &self.settings);
        let own = handle.and_then(|handle| {
            let handle = handle.cut_to(request).ok_or_else(wrong_prompt_error)?;
            claimer.claim(handle, Direction::ToNextTurn, request)
        });
        let others = others.iter().filter_map(|handle| handle.cut_to(request)).collect();
        let spares = SpareLeases::new(others, self.settings.clone(), self.runtime.clone());
        self.claims.insert(request.id(), Claims { direction: Direction::ToNextTurn, own, spares });
    }

    fn log_failed_lease(&self, request: &RequestView, error: &kvrelay_core::Error, what: &str) {
        kvrelay_core::warn_limited!(request = request.name(), connector = self.name, operation = "lease", %error, "{what}");
    }

    /// Releases the request's leases. A decoder lease that it could not read is counted, because the
    /// request's output is right all the same.
    fn release(&mut self, request: &RequestView) {
        self.searches.remove(&request.id());
        let Some(Claims { direction: Direction::ToNextTurn, own, .. }) =
            self.claims.remove(&request.id())
        else {
            return;
        };
        if let Err(reason) | Ok(ClaimState::Lost(reason)) = own.map(|claim| claim.state()) {
            self.link.count("decoder_leases_missed", 1);
            kvrelay_core::warn_limited!(
                request = request.name(),
                connector = self.name,
                operation = "load",
                %reason,
                "a prefill got no KV from the previous turn's decoder"
            );
        }
    }

    /// Whether another request may yet claim `handle`, which does not match `request`.
    ///
    /// vLLM gives all prompts of one API call the same `kv_transfer_params`, so the prompt that
    /// `handle` was made for may arrive just before or after `request`. The exception is a rejected
    /// request, which vLLM passes with the prompt `[0]`. Its whole call was rejected, so only a
    /// claim that this engine has already sent has to be waited for.
    fn may_have_a_sibling(&self, request: &RequestView, handle: &Handle) -> bool {
        let mut claims = self.claims.values().filter_map(|claims| claims.own.as_ref().ok());
        request.tokens() != [0] || claims.any(|claim| claim.handle.lease == handle.lease)
    }

    fn offer(&self, claim: &LeaseClaim, direction: Direction) -> Result<Lookup> {
        let offer =
            Offer::new(claim.handle.coverage(self.lease_server.description()?.layout.spec()));
        match (claim.state(), direction) {
            (ClaimState::Lost(reason), _) => Err(reason),
            (ClaimState::Valid, Direction::ToDecoder) => Ok(offer.of_remote_prefill().into()),
            (ClaimState::Unchecked, Direction::ToDecoder) => {
                Ok(offer.of_remote_prefill().provisional().into())
            }
            (ClaimState::Valid, Direction::ToNextTurn) => {
                Ok(offer.of_previous_turn(self.settings.recompute_threshold).into())
            }
            (ClaimState::Unchecked | ClaimState::IdentityDiffers, _) => Ok(Lookup::pending()),
        }
    }
}

impl SchedulerConnector for HandoffScheduler {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        let ranks: Vec<Option<RankDescription>> =
            ranks.iter().map(Payload::decode).collect::<Result<_>>()?;
        self.start_incarnation(layout.clone(), ranks.into_iter().flatten().collect())?;
        if let Some(listener) = self.listener.take() {
            self.background
                .push(self.runtime.background(listener.serve(self.lease_server.clone())));
        }
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        let asks = |key| request.params().flag(key) == Ok(true);
        let has_handle = request.params().text(TransferParams::HANDLES) != Ok(None);
        self.grantor.newest_request = request.id();
        let mut intent = Intent::default();
        if asks(TransferParams::DO_REMOTE_DECODE) && self.settings.role != Role::Consumer {
            intent = Intent::hand_off();
            if let Err(error) = self.grantor.queue(request) {
                self.log_failed_lease(request, &error, "no decoder can find this prefill");
            }
            if self.settings.bidirectional && has_handle && !asks(TransferParams::DO_REMOTE_PREFILL)
            {
                self.claim_previous_turn(request);
            }
        }
        if asks(TransferParams::DO_REMOTE_PREFILL) && self.settings.role != Role::Producer {
            if self.settings.is_push && !has_handle {
                self.search(request);
            } else if let Some(placeholders) = self.claim(request) {
                intent = intent.prefilled_with(placeholders);
            }
        }
        intent
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        if let Some(search) = self.searches.get(&request.id()) {
            let Some(claim) = search.take() else { return Lookup::awaiting_prefill() };
            self.end_search(request.id(), claim);
        }
        let Some(Claims { direction, own: claim, .. }) = self.claims.get(&request.id()) else {
            return Lookup::miss();
        };
        // A rewind or a reset may have changed the prefix since the claim was made.
        let outdated = |claim: &LeaseClaim| {
            matches!(claim.state(), ClaimState::Valid | ClaimState::Unchecked)
                && !(claim.handle.is_for(request)
                    && claim.handle.check_digests(request.digests()).is_ok())
        };
        let answer = match claim {
            Ok(claim) if outdated(claim) => Err(error!(
                Incompatible,
                "the prompt or the weights have changed since the prefill"
            )),
            Ok(claim) => self.offer(claim, *direction),
            Err(reason) => Err(reason.clone()),
        };
        answer.unwrap_or_else(|reason| Lookup::miss_because(reason.in_connector(&self.name)))
    }

    fn start_load(&mut self, request: &RequestView, _: &Load<'_>) -> Result<Task> {
        let claim = self.claims.get(&request.id()).and_then(|claims| claims.own.as_ref().ok());
        let claim = claim.ok_or_else(|| error!(Misuse, "the request has no claim on a lease"))?;
        let prefix = request
            .key_without_digests(claim.handle.tokens)
            .ok_or_else(|| error!(Misuse, "the request is shorter than its lease"))?;
        Ok(Task::new(&PullPayload {
            from: claim.handle.lease.clone(),
            prefix,
            spread: self.spread,
            is_streamed: claim.is_streamed,
        }))
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        // The request has started computing, so release its leases. A lease that a sibling may
        // claim is kept until this request finishes.
        if self.claims.get(&request.id()).is_none_or(|claims| !claims.spares.are_for_a_sibling()) {
            self.release(request);
        }
        let Some(current) = &self.current else { return Vec::new() };
        let part = self.grantor.stream(request, progress, current.claimer.identity);
        let part = part.inspect_err(|error| {
            self.log_failed_lease(request, error, "a chunk could not be streamed")
        });
        part.into_iter().flatten().collect()
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        self.release(request);
        let identity = self.current.as_ref().map(|current| current.claimer.identity);
        (self.grantor.finish(request, finish, identity))
            .inspect_err(|error| self.log_failed_lease(request, error, "no lease could be granted"))
            .unwrap_or_default()
    }

    fn job_ended(&mut self, mut outcome: Outcome) {
        match (outcome.take_memo(), outcome.result()) {
            (Some(lease), _) => self.lease_server.forget(lease),
            // The load failed in another connector, so the request's next attempt can still use the
            // lease.
            (None, JobResult::Discarded) => {}
            // Keep the spare leases, since another connector may take the load over with one of
            // them.
            (None, JobResult::Failed(error)) => {
                if let Some(claims) = self.claims.get_mut(&outcome.request()) {
                    claims.own = Err(error.clone());
                }
            }
            (None, _) => {
                self.claims.remove(&outcome.request());
            }
        }
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        let renewed = self.lease_server.description().and_then(|old| {
            self.start_incarnation(old.layout.with_identity(identity.clone()), old.ranks.clone())
        });
        if let Err(error) = renewed {
            self.link.set_status(Status::Unhealthy(error));
        }
    }
}
