//! Brings the engines to rest, and checks what must hold then.

use std::time::Duration;

use kvrelay::ErrorKind;
use kvrelay_testing_engine::{Handling, Queue, Side, Standing};

use super::engine::Node;
use super::event::{Ask, Fault, Milestone, RankFault, RequestNumber, Route, engine_name};
use super::prompt::{Text, Variant};
use super::violation::{Checked, require};
use super::waiting::Limit;
use super::{Placement, SIDES, Simulator};

/// A longest life of more leases than this takes too many turns to check.
const MOST_RENEWED_LEASES: u32 = 200;
/// A pool so large that a handshake of a byte a block stands out.
pub(crate) const HUGE_POOL: u32 = 1 << 18;

impl Simulator {
    pub(super) fn settle(&mut self) -> Checked {
        self.heal(Fault::holds_up);
        self.flights
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|request| self.set_queue(request, None));
        self.wait(self.limit_for_requests(), |this| this.flights.is_empty())?;
        if let Some(request) = self.flights.keys().next() {
            require!(false, Hang, "request {request} is stuck at {:?}", self.standing(*request));
        }
        if std::mem::take(&mut self.reads_lost) {
            // Only the death of its rank ends a quarantine.
            let nodes = self.nodes.iter_mut().flatten();
            self.remains.extend(nodes.flat_map(|node| node.set_fault(None, RankFault::Dead, true)));
        }
        self.wait_for_pins()?;
        self.heal(|_| true);
        for side in SIDES {
            self.check_engine(side)?;
        }

        (self.at_rest, self.needs_time, self.backend_failed) = (true, false, false);
        self.promises.came_to_rest(&self.shapes);
        self.grants.values_mut().for_each(|grant| (grant.sound, grant.dangling) = (false, false));
        self.remains.clear();
        for side in SIDES {
            if self.nodes[side as usize].as_ref().is_some_and(|node| node.maimed) {
                self.kill(side);
            }
        }
        if std::mem::take(&mut self.disturbed) | std::mem::take(&mut self.must_recover) {
            self.recover()?;
            self.send_a_first_request()?;
        }
        Ok(())
    }

    /// A connector reaches its ranks only through a request's jobs. So a shared store may need one
    /// request to learn that they can read again. Its one token is too short for any hit.
    fn send_a_first_request(&mut self) -> Checked {
        if self.capabilities.shared_chunk().is_none() {
            return Ok(());
        }
        let (request, text) =
            (RequestNumber::MAX - 1, Text { number: u64::MAX, len: 1, variant: Variant::Plain });
        let served = self.totals.requests;
        for side in SIDES {
            if self.nodes[side as usize].is_some() {
                self.submit(request, Ask::new(text, Route::Direct(side)))?;
                self.until(request, Milestone::Ended)?;
            }
        }
        self.wait_for_pins()?;
        (self.at_rest, self.totals.requests) = (true, served);
        Ok(())
    }

    fn wait_for_pins(&mut self) -> Checked {
        let simulated = match self.capabilities.lease() {
            _ if !self.time_must_pass() => Duration::ZERO,
            Some(lease) if !self.backend_failed => lease + lease / 4,
            _ => self.longest_wait(),
        };
        let limit = Limit { real: self.patience, simulated, renewed: false };
        self.wait(limit, |this| this.nodes.iter().flatten().all(Node::is_at_rest))?;
        for (side, node) in SIDES.into_iter().zip(&self.nodes) {
            let Some(node) = node.as_ref().filter(|node| !node.is_at_rest()) else { continue };
            let waited = match simulated {
                Duration::ZERO => "with every peer sound and the clock stopped".to_owned(),
                time => format!("{time:?} after the last request"),
            };
            let (pins, name) = (node.engine.scheduler.stats().pins, engine_name(side));
            require!(pins == 0, Leak, "{pins} pins are still on in {name}, {waited}");
            require!(false, Hang, "{name} still has work pending, {waited}");
        }
        Ok(())
    }

    /// Lets queued requests renew their leases past their longest life, when they must have ended.
    pub(super) fn outlive_leases(&mut self) -> Checked {
        let (Some(lease), Some(longest)) =
            (self.capabilities.lease(), self.capabilities.longest_lease())
        else {
            return Ok(());
        };
        if self.is_held_up() || longest > MOST_RENEWED_LEASES * lease {
            return Ok(());
        }
        self.disturb();
        let (slice, end) = (lease / 4, self.now + longest + lease / 4);
        while self.now < end && !slice.is_zero() {
            self.lull()?;
            self.move_clocks(slice);
        }
        let limit = Limit { real: self.patience, simulated: Duration::ZERO, renewed: false };
        let let_go = self
            .wait(limit, |this| this.nodes[Side::Prefill as usize].iter().all(Node::is_at_rest))?;
        require!(let_go, Leak, "a lease still stands after its longest life, {longest:?}");
        Ok(())
    }

    fn check_engine(&self, side: Side) -> Checked {
        self.check_for_panics()?;
        let Some(node) = self.nodes[side as usize].as_ref().filter(|node| !node.maimed) else {
            return Ok(());
        };
        if let Some(ailment) = node.ailment().filter(|_| !self.ever_disturbed) {
            require!(
                false,
                Broken,
                "{} is not healthy, with no fault injected: {ailment}",
                engine_name(side)
            );
        }
        self.accounts[side as usize].check(&self.shapes[side as usize], &node.engine.tally())
    }

    /// A panic is the cause of whatever else is seen after it.
    pub(super) fn check_for_panics(&self) -> Checked {
        let ailments =
            self.nodes.iter().flatten().filter(|node| !node.maimed).filter_map(Node::ailment);
        ailments
            .filter(|error| error.kind() == ErrorKind::Panicked)
            .try_for_each(|panic| Err(panic.into()))
    }

    /// The checks that come once, after the last event.
    pub(super) fn conclude(&mut self) -> Checked {
        self.settle()?;
        for node in self.nodes.iter_mut().flatten() {
            node.engine.audit_free_blocks();
        }
        self.settle()?;
        if self.setup.thrifty { self.check_thrift() } else { Ok(()) }
    }

    fn check_thrift(&self) -> Checked {
        if let Some((call, calls, sleepy)) = self.watch.sleepy_call() {
            require!(
                false,
                Costly,
                "the scheduler's thread slept in {sleepy} of {calls} calls of `{call}`"
            );
        }
        for ((node, account), shape) in self.nodes.iter().zip(&self.accounts).zip(&self.shapes) {
            let Some(node) = node else { continue };
            let (bytes, blocks) = (node.hello_bytes, shape.num_blocks);
            require!(
                blocks < HUGE_POOL || bytes < blocks as usize,
                Costly,
                "a rank tells its scheduler {bytes} bytes about a pool of {blocks} blocks"
            );
            // A few tiers may each copy a block once.
            let unit = self
                .capabilities
                .chunk()
                .map_or(shape.kernel_block, |chunk| chunk.min(shape.kernel_block));
            let (copies, tokens) = (node.copies(), account.tokens);
            require!(
                copies <= 4 * tokens / u64::from(unit),
                Costly,
                "a rank's device was called {copies} times for {tokens} tokens in blocks of {}",
                shape.kernel_block
            );
        }
        Ok(())
    }

    /// What the engine is still offered of all its texts must fit the budget.
    pub(super) fn census(&mut self, side: Side) -> Checked {
        self.settle()?;
        let texts = std::mem::take(&mut self.accounts[side as usize].texts);
        let handling = Handling { queue: Some(Queue::AfterLookup), ..Handling::default() };
        let (request, mut tokens) = (RequestNumber::MAX, 0);
        for text in texts.into_values() {
            self.submit(request, Ask { handling, ..Ask::new(text, Route::Direct(side)) })?;
            self.until(request, Milestone::Offered)?;
            if let Some(Standing::Offered(offered)) = self.standing(request) {
                tokens += offered;
            }
            self.interrupt(request, true)?;
        }
        let shape = &self.shapes[side as usize];
        let bytes = u64::from(tokens / shape.logical_block) * shape.block_bytes()?;
        let copies = if self.setup.placement == Placement::Twin { 2 } else { 1 };
        let budget =
            self.capabilities.budget().map_or(u64::MAX, |budget| budget.saturating_mul(copies));
        require!(
            bytes <= budget,
            OverBudget,
            "it still offers {bytes} bytes, and its budget is {budget}"
        );
        Ok(())
    }
}
