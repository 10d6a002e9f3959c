//! Carries each request to its engines, and compares its hit with the one that it must get.

use std::time::Duration;

use kvrelay::{Coverage, FailurePolicy, TransferParams};
use kvrelay_testing_engine::{
    NewRequest, QueuePoint, RequestEvent, RequestOptions, RequestOutcome, RequestState, Side,
    push_params,
};

use super::conversations::EndedTurn;
use super::event::{Milestone, Pairing, RequestNumber, RequestSpec, Route, Tampering, engine_name};
use super::failed_loads::TailLoad;
use super::text::Text;
use super::violation::{CheckResult, require};
use super::{Simulator, Symptom, Violation};

/// A decoder's claim on a lease is assumed to have reached the prefiller after this many turns.
const TURNS_TO_CLAIM: u64 = 32;

/// The config keys that a tier's error names when its load has timed out.
const TIER_TIMEOUTS: [&str; 2] = ["load_timeout_s", "io_timeout_s"];

/// A request on one engine.
pub(super) struct LiveRequest {
    spec: RequestSpec,
    pub(super) side: Side,
    prefilling: bool,
    pub(super) queue: Option<QueuePoint>,
    /// Nothing has happened that would excuse a miss.
    pub(super) undisturbed: bool,
    /// If the request has a valid handle: the prefill request that made it, and the hit that it
    /// must give.
    handle: Option<(RequestNumber, u32)>,
    /// The request asks for a remote prefill that no prefiller can supply.
    cannot_get_prefill: bool,
    /// The hit that the decoder's lease of the previous turn must give.
    owed_by_decoder: u32,
    resumed: Option<u32>,
    /// All that the request resumed with is in a tier that keeps replies, or it had no hit.
    resumed_from_tail: bool,
    /// The KV bytes of all requests before this one.
    bytes_before: u64,
    arrival: u64,
    preemptions_before: u64,
    /// The engine's count of tokens from its prefix cache, if the setup checks those.
    local_hits_before: Option<u64>,
}

impl LiveRequest {
    pub(super) fn needs_renewals(&self) -> bool {
        self.undisturbed && self.handle.is_some()
    }
}

/// The `kv_transfer_params` that a prefiller has returned for one request.
pub(super) struct PrefillResult {
    text: Text,
    params: TransferParams,
    at: Duration,
    /// Nothing has happened that could have ended the lease.
    pub(super) sound: bool,
    /// No decoder has been given the handle, so only a timeout can end the lease.
    pub(super) dangling: bool,
}

impl Simulator {
    pub(super) fn submit(&mut self, number: RequestNumber, spec: RequestSpec) -> CheckResult {
        self.ever_had_bad_params |= matches!(spec.route, Route::Params(..) | Route::NextTurn(..));
        match spec.route {
            Route::Direct(side) => {
                self.add_to_engine(number, spec, side, TransferParams::default()).map(drop)
            }
            Route::Both | Route::PrefillOnly => self
                .add_to_engine(number, spec, Side::Prefill, TransferParams::for_prefill())
                .map(drop),
            Route::NextTurn(earlier, tampering) => {
                let shape = &self.shapes[Side::Prefill as usize];
                let (params, owed) =
                    self.conversations.take_lease(earlier, spec.text, shape, self.now);
                let params =
                    tamper(params, tampering).with_flag(TransferParams::DO_REMOTE_DECODE, true);
                let is_owed = tampering == Tampering::None
                    && self.expected_hits.engines_pair
                    && self.live_requests.is_empty();
                self.add_to_engine(number, spec, Side::Prefill, params)?.owed_by_decoder =
                    if is_owed { owed } else { 0 };
                Ok(())
            }
            Route::HandleOf(prefill, tampering) => {
                self.until(prefill, Milestone::Arrived)?;
                self.pass_on(number, spec, prefill, tampering)
            }
            Route::PushPrefill(id, pairing) => {
                self.needs_time |= pairing == Pairing::Uncertain;
                let params = TransferParams::for_prefill()
                    .with_text(TransferParams::TRANSFER_ID, id.to_string());
                self.add_to_engine(number, spec, Side::Prefill, params).map(drop)
            }
            Route::PushDecode(id, pairing) => {
                let params = push_params(&self.endpoint(Side::Prefill)?, &id.to_string());
                let owed = self.expected_hits.owed_by_handle(&self.shapes, spec.text, spec.text);
                let owed = owed.filter(|_| pairing == Pairing::Paired);
                self.needs_time |= owed.is_none();
                self.add_to_engine(number, spec, Side::Decode, params)?.handle =
                    owed.map(|tokens| (number, tokens));
                self.expected_counts[Side::Decode as usize].may_miss += 1;
                Ok(())
            }
            Route::Params(side, json) => {
                let params = TransferParams::from_json(json);
                let wants_prefill = params.flag(TransferParams::DO_REMOTE_PREFILL) != Ok(false);
                self.add_to_engine(number, spec, side, params)?.cannot_get_prefill = wants_prefill;
                self.expected_counts[side as usize].may_miss += 1;
                Ok(())
            }
        }
    }

    /// Sends a request to the decoder, with what the prefiller returned for `prefill`.
    fn pass_on(
        &mut self,
        number: RequestNumber,
        spec: RequestSpec,
        prefill: RequestNumber,
        tampering: Tampering,
    ) -> CheckResult {
        let lease = self.capabilities.lease().unwrap_or_default();
        let Some(result) = self.prefill_results.get_mut(&prefill) else { return Ok(()) };
        let sound =
            result.sound && tampering == Tampering::None && self.now - result.at <= lease / 2;
        let owed = self
            .expected_hits
            .owed_by_handle(&self.shapes, result.text, spec.text)
            .filter(|_| sound);
        let params = tamper(result.params.clone(), tampering);
        let cannot_get_prefill = params.flag(TransferParams::DO_REMOTE_PREFILL) == Ok(true)
            && spec.text.common(result.text) == 0;
        (result.dangling, result.sound) = (false, owed.is_some());
        self.needs_time |= owed.is_none() && !params.is_empty();
        let live = self.add_to_engine(number, spec, Side::Decode, params)?;
        (live.handle, live.cannot_get_prefill) =
            (owed.map(|tokens| (prefill, tokens)), cannot_get_prefill);
        self.expected_counts[Side::Decode as usize].may_miss += 1;
        Ok(())
    }

    fn add_to_engine(
        &mut self,
        number: RequestNumber,
        spec: RequestSpec,
        side: Side,
        params: TransferParams,
    ) -> CheckResult<&mut LiveRequest> {
        let prefilling = side == Side::Prefill
            && (spec.route.is_through_both()
                || matches!(spec.route, Route::PrefillOnly | Route::PushPrefill(..)));
        let new_request = NewRequest {
            id: number,
            name: spec.request_id(number),
            prompt: spec.text.generate(self.seed),
            output_tokens: if prefilling { 1 } else { spec.output_tokens },
            params,
            abort_after: None,
            options: if prefilling { RequestOptions::default() } else { spec.options },
        };
        let tokens = spec.text.len + new_request.output_tokens;
        let checks_prefix_cache = self.setup.checks_prefix_cache && side == Side::Decode;
        let engine = &mut self.node(side)?.engine;
        engine.add(new_request)?;
        let live = LiveRequest {
            preemptions_before: engine.preemptions(),
            local_hits_before: checks_prefix_cache.then(|| engine.counts().usage.local_cache_hit),
            bytes_before: self.expected_hits.arrived(side, &self.shapes[side as usize], tokens)?,
            undisturbed: !self.disturbed,
            queue: spec.options.queue.filter(|_| !prefilling),
            arrival: self.turns,
            prefilling,
            handle: None,
            cannot_get_prefill: false,
            owed_by_decoder: 0,
            resumed: None,
            resumed_from_tail: false,
            side,
            spec,
        };
        self.expected_counts[side as usize].saw(spec.text);
        self.conversations.arrived(side, spec.request_id(number), spec.text);
        self.excuse_next_turns();
        self.settled = false;
        Ok(self.live_requests.entry(number).or_insert(live))
    }

    pub(super) fn set_queue(&mut self, number: RequestNumber, queue: Option<QueuePoint>) {
        let Some(live) = self.live_requests.get_mut(&number) else { return };
        (live.queue, live.spec.options.queue) = (queue, queue);
        if let Some(node) = &mut self.nodes[live.side as usize] {
            node.engine.set_queue(number, queue);
        }
    }

    /// Aborts a request, or preempts it.
    pub(super) fn interrupt(&mut self, number: RequestNumber, abort: bool) -> CheckResult {
        let Some(live) = self.live_requests.get_mut(&number) else { return Ok(()) };
        live.undisturbed = false;
        self.expected_counts[live.side as usize].interrupted = true;
        let Some(node) = &mut self.nodes[live.side as usize] else { return Ok(()) };
        if abort {
            node.engine.abort(number);
        } else {
            node.engine.preempt(number)?;
        }
        self.take_request_events().map(drop)
    }

    pub(super) fn reject(&mut self, prefill: RequestNumber) -> CheckResult {
        self.until(prefill, Milestone::Arrived)?;
        let Some(result) = self.prefill_results.get_mut(&prefill) else { return Ok(()) };
        result.dangling = false;
        let params = result.params.clone();
        self.spend_handle(prefill);
        self.node(Side::Decode)?.engine.scheduler.reject(params);
        Ok(())
    }

    pub(super) fn request_state(&self, number: RequestNumber) -> Option<RequestState> {
        self.nodes[self.live_requests.get(&number)?.side as usize]
            .as_ref()?
            .engine
            .request_state(number)
    }

    /// Also true where a queue keeps the request from getting any further.
    pub(super) fn has_reached(&self, number: RequestNumber, milestone: Milestone) -> bool {
        let Some(live) = self.live_requests.get(&number) else { return true };
        let least = match (milestone, live.queue) {
            _ if live.prefilling => return false,
            (Milestone::Arrived, _) | (_, Some(QueuePoint::BeforeLookup)) => return true,
            (Milestone::Offered, _) | (_, Some(QueuePoint::AfterLookup)) => {
                RequestState::Offered(0)
            }
            (Milestone::Loading, _) => RequestState::Loading,
            (Milestone::Running, _) => RequestState::Running,
            (Milestone::Ended, _) => return false,
        };
        self.request_state(number) >= Some(least)
    }

    /// Acts on the engines' request events. Returns whether there were any.
    pub(super) fn take_request_events(&mut self) -> CheckResult<bool> {
        let nodes = self.nodes.iter_mut().flatten();
        let news: Vec<_> = nodes.flat_map(|node| node.engine.take_request_events()).collect();
        let any = !news.is_empty();
        for (number, progress) in news {
            match progress {
                RequestEvent::Resumed(tokens) => self.resumed(number, tokens)?,
                RequestEvent::FirstToken => {}
                RequestEvent::Ended(outcome) => self.ended(number, outcome)?,
            }
        }
        Ok(any)
    }

    fn resumed(&mut self, number: RequestNumber, tokens: u32) -> CheckResult {
        let Some(live) = self.live_requests.get_mut(&number) else { return Ok(()) };
        let (side, text, handle) = (live.side, live.spec.text, live.handle);
        let is_pushed = matches!(live.spec.route, Route::PushDecode(..));
        let local_hits_before = live.local_hits_before;
        let failed_tail_load = self.monitor.failed_tail_load(&live.spec.request_id(number));
        let preemptions = self.nodes[side as usize].as_ref().map(|node| node.engine.preemptions());
        live.undisturbed &= preemptions == Some(live.preemptions_before);
        live.resumed = Some(tokens);
        let expected = &mut self.expected_counts[side as usize];
        expected.must_miss += u64::from(live.cannot_get_prefill && tokens < text.len - 1);

        if live.undisturbed && live.spec.options.max_hit.is_none() {
            // A prefiller may stop a token early, and its hit is then shorter too.
            let asked = text.of_len(text.len - u32::from(live.prefilling));
            let (hits, shape) = (&mut self.expected_hits, &self.shapes[side as usize]);
            let from_tails =
                self.conversations.owed_by_tiers(side, shape, hits.engines_pair, asked);
            live.resumed_from_tail = tokens == from_tails || tokens == 0;
            let (from_decoder, from_chunks) =
                (live.owed_by_decoder, hits.owed_by_tiers(side, shape, asked));
            // A load fails as a whole if its tail has been deleted, so only the offer is required.
            let is_excused = tokens < from_chunks
                && failed_tail_load.is_some_and(|load| self.may_have_lost_its_tail(&load))
                && self.not_offered(number, from_chunks).is_some_and(|lacking| lacking.is_empty());
            let (owed, why) = [
                (handle.map_or(0, |(_, owed)| owed), "its prefiller has"),
                (from_decoder, "the decoder of its last turn has"),
                (from_tails, "its last turn has left"),
                (if is_excused { 0 } else { from_chunks }, "earlier requests have left"),
            ]
            .into_iter()
            .max_by_key(|(owed, _)| *owed)
            .unwrap_or_default();
            require!(
                tokens >= owed,
                MissedHit,
                "request {number} resumed after {tokens} tokens on {}, and {why} {owed}{}",
                engine_name(side),
                self.why_missed(number, owed)
            );
            self.expected_counts[side as usize].may_miss -= u64::from(handle.is_some());
            self.totals.hits_checked += u64::from(owed > 0);
            self.totals.push_hits_checked += u64::from(owed > 0 && handle.is_some() && is_pushed);
        }
        if let (Some(before), Some(node)) = (local_hits_before, &self.nodes[side as usize])
            && self.conversations.last_decoded == Some(text)
        {
            let block = self.shapes[side as usize].logical_block;
            let (local, owed) = (
                node.engine.counts().usage.local_cache_hit - before,
                (text.len - 1) / block * block,
            );
            require!(
                local >= owed.into(),
                MissedHit,
                "request {number} found {local} tokens in the prefix cache, and would have found {owed} if the last request had loaded nothing"
            );
        }
        self.totals.tokens_skipped += u64::from(tokens);
        if let Some((prefill, _)) = handle {
            self.spend_handle(prefill);
        }
        Ok(())
    }

    /// A shared store cannot know of other engines' offers when it deletes a tail. So it may delete one
    /// only under the policy `recompute`, where a failed load does not fail the request.
    pub(super) fn may_have_lost_its_tail(&self, load: &TailLoad) -> bool {
        self.setup.failure_policy == FailurePolicy::Recompute
            && load.may_be_replaced_by(&self.conversations.arrivals)
    }

    /// What a hit of `owed` tokens needs, and the connector's last offer for the request did not have.
    fn not_offered(&self, number: RequestNumber, owed: u32) -> Option<Coverage> {
        let LiveRequest { side, spec, .. } = self.live_requests.get(&number)?;
        let controls = self.nodes[*side as usize].as_ref()?.controls.lock();
        let cache = self.shapes[*side as usize].spec().ok()?;
        let mut lacking =
            Coverage::from_iter(cache.groups().map(|(id, group)| (id, group.needs(owed))));
        lacking.subtract(controls.last_offer(&spec.request_id(number))?);
        Some(lacking)
    }

    /// Says which tokens of which group the connector did not offer, or else why it did not deliver them.
    fn why_missed(&self, number: RequestNumber, owed: u32) -> String {
        let not_offered = || {
            let cache = self.shapes[self.live_requests.get(&number)?.side as usize].spec().ok()?;
            let (id, tokens) = self.not_offered(number, owed)?.iter().next()?;
            Some(format!(
                ". The offer lacks tokens {tokens:?} of group {id}, {:?}",
                cache.group(id)?.retention()
            ))
        };
        let failed =
            self.monitor.failed_job().map(|error| format!(". The first job to fail gave: {error}"));
        not_offered().into_iter().chain(failed).collect()
    }

    fn ended(&mut self, number: RequestNumber, outcome: RequestOutcome) -> CheckResult {
        let Some(live) = self.live_requests.remove(&number) else { return Ok(()) };
        let LiveRequest { spec, side, prefilling, undisturbed, .. } = live;
        if let Some((prefill, _)) = live.handle {
            self.spend_handle(prefill);
        }
        let goes_on = prefilling
            && spec.route.is_through_both()
            && matches!(outcome, RequestOutcome::Completed(_));
        self.totals.requests += u64::from(!goes_on);
        let params = match outcome {
            RequestOutcome::Completed(params) => params,
            RequestOutcome::Failed(why) if undisturbed && live.handle.is_some() => {
                let seen = format!("request {number} failed with no fault injected: {why}");
                return Err(Violation { symptom: Symptom::MissedHit, seen });
            }
            // A tier's load may time out when simulated time leaps, and the policy applies to that load.
            RequestOutcome::Failed(why)
                if prefilling
                    && matches!(spec.route, Route::NextTurn(..))
                    && !(self.capabilities.chunk().is_some()
                        && TIER_TIMEOUTS.iter().any(|key| why.contains(key))) =>
            {
                let seen =
                    format!("request {number} failed, and may only lose its decoder's KV: {why}");
                return Err(Violation { symptom: Symptom::Broken, seen });
            }
            RequestOutcome::Failed(_) | RequestOutcome::Aborted => return Ok(()),
        };
        if let Some(resumed) = live.resumed.filter(|_| undisturbed) {
            let text = spec.text.of_len(spec.text.len - u32::from(prefilling));
            self.expected_hits.computed(
                side,
                &self.shapes[side as usize],
                text,
                resumed,
                live.bytes_before,
            );
        }
        let shape = &self.shapes[side as usize];
        let identity = (shape.weights, shape.dtype);
        let turn = EndedTurn { text: spec.text, output_tokens: spec.output_tokens, side, identity };
        if side == Side::Decode {
            self.conversations.last_decoded = undisturbed.then_some(spec.text);
        }
        let fits = self.expected_hits.is_recent(live.bytes_before);
        if undisturbed && live.resumed_from_tail && fits && !prefilling {
            self.conversations.ended(turn);
        }
        let hands_back = self.capabilities.decoder_lease().is_some() && undisturbed;
        let was_handed_off = live.handle.is_some_and(|(_, owed)| owed > 0);
        require!(
            !(hands_back && was_handed_off && params.is_none()),
            MissedHit,
            "the decoder returned no handle for the turn after request {number}"
        );
        let is_for_next_turn =
            |params: &&TransferParams| params.flag(TransferParams::DO_REMOTE_DECODE) == Ok(true);
        if let Some(params) = params.as_ref().filter(is_for_next_turn) {
            self.conversations.leased(
                number,
                params.clone(),
                undisturbed.then_some((turn, self.now)),
            );
        } else if prefilling || params.is_some() {
            let is_awaited = matches!(spec.route, Route::PushPrefill(_, Pairing::Paired));
            let (dangling, params) = (params.is_some() && !is_awaited, params.unwrap_or_default());
            let result = PrefillResult {
                text: spec.text,
                params,
                at: self.now,
                // In push mode, the request's own decoder may have released the lease already.
                sound: undisturbed && !matches!(spec.route, Route::PushPrefill(..)),
                dangling,
            };
            self.prefill_results.insert(number, result);
        }
        if goes_on { self.pass_on(number, spec, number, Tampering::None) } else { Ok(()) }
    }

    /// One user of a handle is done with it. That may end the lease, so a sibling whose own claim
    /// may not have arrived yet is excused from its hit.
    fn spend_handle(&mut self, prefill: RequestNumber) {
        self.prefill_results.entry(prefill).and_modify(|result| result.sound = false);
        let waiting = self.live_requests.values_mut().filter(|live| live.resumed.is_none());
        for sibling in waiting.filter(|live| live.handle.is_some_and(|(of, _)| of == prefill)) {
            if self.turns - sibling.arrival < TURNS_TO_CLAIM {
                (sibling.undisturbed, self.needs_time) = (false, true);
            }
        }
    }

    /// Excuses the prefills that await a decoder's lease. Time or other traffic may end the lease.
    pub(super) fn excuse_next_turns(&mut self) {
        for live in self.live_requests.values_mut() {
            live.owed_by_decoder = 0;
        }
    }

    /// Excuses the requests whose leases may have reached their longest life.
    pub(super) fn excuse_old_handles(&mut self) {
        let longest = self.capabilities.longest_lease().unwrap_or_default();
        for live in self.live_requests.values_mut() {
            let result = live.handle.and_then(|(prefill, _)| self.prefill_results.get(&prefill));
            if result.is_some_and(|result| self.now - result.at > longest / 2) {
                (live.undisturbed, self.needs_time) = (false, true);
            }
        }
    }
}

/// Alters a handle as a client might. It changes no address, so nothing outside the run is dialled.
fn tamper(params: TransferParams, tampering: Tampering) -> TransferParams {
    let forge = |handle: &str| {
        let mut forged = handle.to_owned();
        let other = if forged.pop() == Some('A') { 'Q' } else { 'A' };
        forged.push(other);
        forged
    };
    match (tampering, params.text(TransferParams::HANDLES)) {
        (Tampering::Forged, Ok(Some(handles))) => {
            let forged: Vec<_> = handles.split(',').map(forge).collect();
            params.with_text(TransferParams::HANDLES, forged.join(","))
        }
        (Tampering::Added(keys), _) => {
            let mut merged = TransferParams::from_json(keys);
            merged.merge(params);
            merged
        }
        _ => params,
    }
}
