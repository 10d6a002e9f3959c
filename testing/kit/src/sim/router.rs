//! Carries each request to its engines, and holds its hit against what it is owed.

use std::time::Duration;

use kvrelay::TransferParams;
use kvrelay_testing_engine::{Fate, Handling, Order, Progress, Queue, Side, Standing};

use super::event::{Ask, Milestone, RequestNumber, Route, Tampering, engine_name};
use super::prompt::Text;
use super::violation::{Checked, require};
use super::{Simulator, Symptom, Violation};

/// A claim is taken to have reached the prefiller after so many turns.
const TURNS_TO_CLAIM: u64 = 32;

/// A request on one engine.
pub(super) struct Flight {
    ask: Ask,
    pub(super) side: Side,
    prefilling: bool,
    pub(super) queue: Option<Queue>,
    /// Nothing has happened that would excuse a miss.
    pub(super) undisturbed: bool,
    /// The request whose sound handle it has, and the hit that it owes.
    handle: Option<(RequestNumber, u32)>,
    /// It asks for a remote prefill that cannot be had.
    hopeless: bool,
    resumed: Option<u32>,
    mark: u64,
    arrival: u64,
    preemptions_before: u64,
}

impl Flight {
    pub(super) fn needs_renewals(&self) -> bool {
        self.undisturbed && self.handle.is_some()
    }
}

/// What a prefiller has returned.
pub(super) struct Grant {
    text: Text,
    params: TransferParams,
    at: Duration,
    /// Nothing has happened that could have ended its lease.
    pub(super) sound: bool,
    /// No decoder has been told of it in a way that lets it release the lease.
    pub(super) dangling: bool,
}

impl Simulator {
    pub(super) fn submit(&mut self, number: RequestNumber, ask: Ask) -> Checked {
        match ask.route {
            Route::Direct(side) => {
                self.board(number, ask, side, TransferParams::default()).map(drop)
            }
            Route::Both | Route::PrefillOnly => {
                self.board(number, ask, Side::Prefill, TransferParams::for_prefill()).map(drop)
            }
            Route::HandleOf(prefill, tampering) => {
                self.until(prefill, Milestone::Arrived)?;
                self.pass_on(number, ask, prefill, tampering)
            }
            Route::Params(side, json) => {
                let params = TransferParams::from_json(json);
                let asks = params.flag(TransferParams::DO_REMOTE_PREFILL) != Ok(false);
                self.board(number, ask, side, params)?.hopeless = asks;
                self.accounts[side as usize].may_miss += 1;
                Ok(())
            }
        }
    }

    /// Sends a request to the decoder, with what the prefiller returned for `prefill`.
    fn pass_on(
        &mut self,
        number: RequestNumber,
        ask: Ask,
        prefill: RequestNumber,
        tampering: Tampering,
    ) -> Checked {
        let lease = self.capabilities.lease().unwrap_or_default();
        let Some(grant) = self.grants.get_mut(&prefill) else { return Ok(()) };
        let sound = grant.sound && tampering == Tampering::None && self.now - grant.at <= lease / 2;
        let owed =
            self.promises.owed_by_handle(&self.shapes, grant.text, ask.text).filter(|_| sound);
        let params = tamper(grant.params.clone(), tampering);
        let hopeless = params.flag(TransferParams::DO_REMOTE_PREFILL) == Ok(true)
            && ask.text.common(grant.text) == 0;
        (grant.dangling, grant.sound) = (false, owed.is_some());
        self.needs_time |= owed.is_none() && !params.is_empty();
        let flight = self.board(number, ask, Side::Decode, params)?;
        (flight.handle, flight.hopeless) = (owed.map(|tokens| (prefill, tokens)), hopeless);
        self.accounts[Side::Decode as usize].may_miss += 1;
        Ok(())
    }

    fn board(
        &mut self,
        number: RequestNumber,
        ask: Ask,
        side: Side,
        params: TransferParams,
    ) -> Checked<&mut Flight> {
        let prefilling =
            side == Side::Prefill && matches!(ask.route, Route::Both | Route::PrefillOnly);
        let order = Order {
            id: number,
            name: ask.name.map_or_else(|| format!("request-{number}"), str::to_owned),
            words: ask.text.words(self.seed),
            output_tokens: if prefilling { 1 } else { ask.output_tokens },
            params,
            abort_after: None,
            handling: if prefilling { Handling::default() } else { ask.handling },
        };
        let tokens = ask.text.len + order.output_tokens;
        let engine = &mut self.node(side)?.engine;
        engine.add(order)?;
        let flight = Flight {
            preemptions_before: engine.preemptions(),
            mark: self.promises.arrived(side, &self.shapes[side as usize], tokens)?,
            undisturbed: !self.disturbed,
            queue: ask.handling.queue.filter(|_| !prefilling),
            arrival: self.turns,
            prefilling,
            handle: None,
            hopeless: false,
            resumed: None,
            side,
            ask,
        };
        self.accounts[side as usize].saw(ask.text);
        self.at_rest = false;
        Ok(self.flights.entry(number).or_insert(flight))
    }

    pub(super) fn set_queue(&mut self, number: RequestNumber, queue: Option<Queue>) {
        let Some(flight) = self.flights.get_mut(&number) else { return };
        (flight.queue, flight.ask.handling.queue) = (queue, queue);
        self.nodes[flight.side as usize]
            .iter_mut()
            .for_each(|node| node.engine.set_queue(number, queue));
    }

    /// Aborts a request, or preempts it.
    pub(super) fn interrupt(&mut self, number: RequestNumber, abort: bool) -> Checked {
        let Some(flight) = self.flights.get_mut(&number) else { return Ok(()) };
        flight.undisturbed = false;
        self.accounts[flight.side as usize].interrupted = true;
        let Some(node) = &mut self.nodes[flight.side as usize] else { return Ok(()) };
        if abort {
            node.engine.abort(number);
        } else {
            node.engine.preempt(number)?;
        }
        self.take_progress().map(drop)
    }

    pub(super) fn reject(&mut self, prefill: RequestNumber) -> Checked {
        self.until(prefill, Milestone::Arrived)?;
        let Some(grant) = self.grants.get_mut(&prefill) else { return Ok(()) };
        grant.dangling = false;
        let params = grant.params.clone();
        self.spend_handle(prefill);
        self.node(Side::Decode)?.engine.scheduler.reject(params);
        Ok(())
    }

    pub(super) fn standing(&self, number: RequestNumber) -> Option<Standing> {
        self.nodes[self.flights.get(&number)?.side as usize].as_ref()?.engine.standing(number)
    }

    /// Also true where a queue keeps the request from getting any further.
    pub(super) fn has_reached(&self, number: RequestNumber, milestone: Milestone) -> bool {
        let Some(flight) = self.flights.get(&number) else { return true };
        let least = match (milestone, flight.queue) {
            _ if flight.prefilling => return false,
            (Milestone::Arrived, _) | (_, Some(Queue::BeforeLookup)) => return true,
            (Milestone::Offered, _) | (_, Some(Queue::AfterLookup)) => Standing::Offered(0),
            (Milestone::Loading, _) => Standing::Loading,
            (Milestone::Running, _) => Standing::Running,
            (Milestone::Ended, _) => return false,
        };
        self.standing(number) >= Some(least)
    }

    /// Acts on what the engines have to tell, and says whether there was any.
    pub(super) fn take_progress(&mut self) -> Checked<bool> {
        let nodes = self.nodes.iter_mut().flatten();
        let news: Vec<_> = nodes.flat_map(|node| node.engine.take_progress()).collect();
        let any = !news.is_empty();
        for (number, progress) in news {
            match progress {
                Progress::Resumed(tokens) => self.resumed(number, tokens)?,
                Progress::FirstToken => {}
                Progress::Ended(fate) => self.ended(number, fate)?,
            }
        }
        Ok(any)
    }

    fn resumed(&mut self, number: RequestNumber, tokens: u32) -> Checked {
        let Some(flight) = self.flights.get_mut(&number) else { return Ok(()) };
        let (side, text, handle) = (flight.side, flight.ask.text, flight.handle);
        let preemptions = self.nodes[side as usize].as_ref().map(|node| node.engine.preemptions());
        flight.undisturbed &= preemptions == Some(flight.preemptions_before);
        flight.resumed = Some(tokens);
        let account = &mut self.accounts[side as usize];
        account.must_miss += u64::from(flight.hopeless && tokens < text.len - 1);

        if flight.undisturbed && flight.ask.handling.max_hit.is_none() {
            // A prefiller may stop a token early, and its hit is then shorter too.
            let asked = text.of_len(text.len - u32::from(flight.prefilling));
            let from_tiers = self.promises.owed_by_tiers(side, &self.shapes[side as usize], asked);
            let owed = from_tiers.max(handle.map_or(0, |(_, owed)| owed));
            let why =
                if owed > from_tiers { "its prefiller has" } else { "earlier requests have left" };
            require!(
                tokens >= owed,
                MissedHit,
                "request {number} resumed after {tokens} tokens on {}, and {why} {owed}",
                engine_name(side)
            );
            account.may_miss -= u64::from(handle.is_some());
            self.totals.hits_checked += u64::from(owed > 0);
        }
        self.totals.tokens_skipped += u64::from(tokens);
        handle.into_iter().for_each(|(prefill, _)| self.spend_handle(prefill));
        Ok(())
    }

    fn ended(&mut self, number: RequestNumber, fate: Fate) -> Checked {
        let Some(flight) = self.flights.remove(&number) else { return Ok(()) };
        let Flight { ask, side, prefilling, undisturbed, .. } = flight;
        flight.handle.into_iter().for_each(|(prefill, _)| self.spend_handle(prefill));
        let goes_on = prefilling && ask.route == Route::Both && matches!(fate, Fate::Completed(_));
        self.totals.requests += u64::from(!goes_on);
        let params = match fate {
            Fate::Completed(params) => params,
            Fate::Failed(why) if undisturbed && flight.handle.is_some() => {
                let seen = format!("request {number} failed with no fault injected: {why}");
                return Err(Violation { symptom: Symptom::MissedHit, seen });
            }
            Fate::Failed(_) | Fate::Aborted => return Ok(()),
        };
        if let Some(resumed) = flight.resumed.filter(|_| undisturbed) {
            let text = ask.text.of_len(ask.text.len - u32::from(prefilling));
            self.promises.computed(side, &self.shapes[side as usize], text, resumed, flight.mark);
        }
        if prefilling || params.is_some() {
            let (dangling, params) = (params.is_some(), params.unwrap_or_default());
            let grant =
                Grant { text: ask.text, params, at: self.now, sound: undisturbed, dangling };
            self.grants.insert(number, grant);
        }
        if goes_on { self.pass_on(number, ask, number, Tampering::None) } else { Ok(()) }
    }

    /// A user of a handle has let go of it. That may end its lease, unless another has claimed it.
    fn spend_handle(&mut self, prefill: RequestNumber) {
        self.grants.entry(prefill).and_modify(|grant| grant.sound = false);
        let waiting = self.flights.values_mut().filter(|flight| flight.resumed.is_none());
        for sibling in waiting.filter(|flight| flight.handle.is_some_and(|(of, _)| of == prefill)) {
            if self.turns - sibling.arrival < TURNS_TO_CLAIM {
                (sibling.undisturbed, self.needs_time) = (false, true);
            }
        }
    }

    /// Excuses the requests whose leases may have reached their longest life.
    pub(super) fn excuse_old_handles(&mut self) {
        let longest = self.capabilities.longest_lease().unwrap_or_default();
        for flight in self.flights.values_mut() {
            let grant = flight.handle.and_then(|(prefill, _)| self.grants.get(&prefill));
            if grant.is_some_and(|grant| self.now - grant.at > longest / 2) {
                (flight.undisturbed, self.needs_time) = (false, true);
            }
        }
    }
}

/// It changes no address, so that nothing is dialled that the run did not start.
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
