//! Waits until the engines are idle, and checks what must hold then.

use std::time::Duration;

use kvrelay::ErrorKind;
use kvrelay_testing_engine::{QueuePoint, RequestOptions, RequestState, Side};

use super::device::SimulatedDevice;
use super::event::{Fault, Milestone, RankFault, RequestNumber, RequestSpec, Route, engine_name};
use super::failed_loads::FailedLoad;
use super::node::Node;
use super::text::{Text, Variant};
use super::violation::{CheckResult, require};
use super::waiting::Limit;
use super::{SIDES, Simulator, StackPlacement};

/// A lease that can be renewed for more than this many lease periods takes too many turns to check.
const MOST_RENEWED_LEASES: u32 = 200;
/// A pool so large that a handshake of a byte a block stands out.
pub(crate) const HUGE_POOL: u32 = 1 << 18;

impl Simulator {
    /// Lets every request end and every pin come off, heals all faults, and compares the counts.
    pub(super) fn settle(&mut self) -> CheckResult {
        self.heal(Fault::holds_up);
        let requests: Vec<_> = self.live_requests.keys().copied().collect();
        for request in requests {
            self.set_queue(request, None);
        }
        self.wait(self.limit_for_requests(), |this| this.live_requests.is_empty())?;
        if let Some(request) = self.live_requests.keys().next() {
            require!(
                false,
                Hang,
                "request {request} is stuck at {:?}",
                self.request_state(*request)
            );
        }
        if std::mem::take(&mut self.reads_lost) {
            // Only the death of its rank ends a quarantine.
            let nodes = self.nodes.iter_mut().flatten();
            self.dead_memory
                .extend(nodes.flat_map(|node| node.set_fault(None, RankFault::Dead, true)));
        }
        self.wait_for_pins()?;
        self.heal(|_| true);
        for side in SIDES {
            self.check_engine(side)?;
        }

        self.check_for_failed_loads()?;

        (self.settled, self.needs_time, self.backend_failed) = (true, false, false);
        self.expected_hits.on_settled(&self.shapes);
        self.conversations.on_settled();
        for result in self.prefill_results.values_mut() {
            (result.sound, result.dangling) = (false, false);
        }
        self.dead_memory.clear();
        for side in SIDES {
            if self.nodes[side as usize].as_ref().is_some_and(|node| node.needs_restart) {
                self.kill(side);
            }
        }
        if std::mem::take(&mut self.peer_is_gone) {
            self.kill(Side::Decode);
        }
        if std::mem::take(&mut self.disturbed) | std::mem::take(&mut self.must_recover) {
            self.recover()?;
            self.send_a_first_request()?;
        }
        Ok(())
    }

    /// Sends each engine a request of one token, which is too short for any hit. A scheduler
    /// connector reaches its ranks only through a request's jobs, so a shared store may need one
    /// request to learn that the ranks can read again.
    fn send_a_first_request(&mut self) -> CheckResult {
        if self.capabilities.shared_chunk().is_none() {
            return Ok(());
        }
        let (request, text) =
            (RequestNumber::MAX - 1, Text { number: u64::MAX, len: 1, variant: Variant::Plain });
        let served = self.totals.requests;
        for side in SIDES {
            if self.nodes[side as usize].is_some() {
                self.submit(request, RequestSpec::new(text, Route::Direct(side)))?;
                self.until(request, Milestone::Ended)?;
            }
        }
        self.wait_for_pins()?;
        (self.settled, self.totals.requests) = (true, served);
        Ok(())
    }

    fn wait_for_pins(&mut self) -> CheckResult {
        for node in self.nodes.iter_mut().flatten() {
            node.engine.scheduler.give_up_decoder_leases(usize::MAX);
        }
        let simulated = match self.capabilities.lease() {
            _ if !self.time_must_pass() => Duration::ZERO,
            Some(lease) if !self.backend_failed => lease + lease / 4,
            _ => self.longest_wait(),
        };
        let limit = Limit { real: self.patience, simulated, renewed: false };
        self.wait(limit, |this| this.nodes.iter().flatten().all(Node::is_settled))?;
        for (side, node) in SIDES.into_iter().zip(&self.nodes) {
            let Some(node) = node.as_ref().filter(|node| !node.is_settled()) else { continue };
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
    pub(super) fn outlive_leases(&mut self) -> CheckResult {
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
            self.until_quiet()?;
            self.move_clocks(slice);
        }
        let limit = Limit { real: self.patience, simulated: Duration::ZERO, renewed: false };
        let let_go = self
            .wait(limit, |this| this.nodes[Side::Prefill as usize].iter().all(Node::is_settled))?;
        require!(let_go, Leak, "a lease still stands after its longest life, {longest:?}");
        Ok(())
    }

    fn check_engine(&self, side: Side) -> CheckResult {
        self.check_for_panics()?;
        let Some(node) = self.nodes[side as usize].as_ref().filter(|node| !node.needs_restart)
        else {
            return Ok(());
        };
        // A decoder checks its listed prefiller in the background, and is not ready until then.
        let is_checking = |error: &kvrelay::Error| self.setup.is_push && error.is_retryable();
        if let Some(health_error) =
            node.health_error().filter(|error| !self.ever_disturbed && !is_checking(error))
        {
            require!(
                false,
                Broken,
                "{} is not healthy, with no fault injected: {health_error}",
                engine_name(side)
            );
        }
        self.expected_counts[side as usize]
            .check(&self.shapes[side as usize], &node.engine.counts())
    }

    /// The engine would recompute what a load fails to deliver, or a twin would take over. So a connector
    /// that offers what it does not have may leave no other trace.
    fn check_for_failed_loads(&mut self) -> CheckResult {
        self.ever_had_bad_params |= self.needs_time;
        // A shared store's offer is advisory, since another engine's save may evict it.
        let may_evict =
            self.capabilities.shared_chunk().is_some() && !self.expected_hits.is_recent(0);
        let is_excused = self.ever_disturbed || self.ever_had_bad_params || may_evict;
        for FailedLoad { error, tail_load } in self.monitor.take_failed_loads() {
            require!(
                is_excused || tail_load.is_some_and(|load| self.may_have_lost_its_tail(&load)),
                FailedLoad,
                "a load failed with no fault injected: {error}"
            );
        }
        Ok(())
    }

    /// A panic is the cause of whatever else is seen after it.
    pub(super) fn check_for_panics(&self) -> CheckResult {
        let mut health_errors = self
            .nodes
            .iter()
            .flatten()
            .filter(|node| !node.needs_restart)
            .filter_map(Node::health_error);
        match health_errors.find(|error| error.kind() == ErrorKind::Panicked) {
            Some(panic) => Err(panic.into()),
            None => Ok(()),
        }
    }

    /// The checks that come once, after the last event.
    pub(super) fn conclude(&mut self) -> CheckResult {
        self.settle()?;
        for node in self.nodes.iter_mut().flatten() {
            node.engine.audit_free_blocks();
        }
        self.settle()?;
        if self.setup.checks_costs { self.check_costs() } else { Ok(()) }
    }

    fn check_costs(&self) -> CheckResult {
        if let Some((call, calls, slept_in)) = self.monitor.sleeping_call() {
            require!(
                false,
                Costly,
                "the scheduler's thread slept in {slept_in} of {calls} calls of `{call}`"
            );
        }
        if let Some((work, times)) = self.monitor.blocking_work() {
            require!(false, Costly, "{work} has blocked its thread {times} times");
        }
        for ((node, expected), shape) in
            self.nodes.iter().zip(&self.expected_counts).zip(&self.shapes)
        {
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
            let (copies, tokens) = (node.copies(), expected.tokens);
            require!(
                copies <= 4 * tokens / u64::from(unit),
                Costly,
                "a rank's device was called {copies} times for {tokens} tokens in blocks of {}",
                shape.kernel_block
            );
        }
        Ok(())
    }

    /// Checks that the offers for all texts that the engine has seen fit the connector's budget.
    pub(super) fn check_budget(&mut self, side: Side) -> CheckResult {
        self.settle()?;
        let texts = std::mem::take(&mut self.expected_counts[side as usize].texts);
        let options =
            RequestOptions { queue: Some(QueuePoint::AfterLookup), ..RequestOptions::default() };
        let (request, mut tokens) = (RequestNumber::MAX, 0);
        for text in texts.into_values() {
            self.submit(
                request,
                RequestSpec { options, ..RequestSpec::new(text, Route::Direct(side)) },
            )?;
            self.until(request, Milestone::Offered)?;
            if let Some(RequestState::Offered(offered)) = self.request_state(request) {
                tokens += offered;
            }
            self.interrupt(request, true)?;
        }
        let shape = &self.shapes[side as usize];
        let bytes = u64::from(tokens / shape.logical_block) * shape.block_bytes()?;
        let copies = if self.setup.placement == StackPlacement::Twin { 2 } else { 1 };
        let budget =
            self.capabilities.budget().map_or(u64::MAX, |budget| budget.saturating_mul(copies));
        require!(
            bytes <= budget,
            OverBudget,
            "it still offers {bytes} bytes, and its budget is {budget}"
        );
        // The margin is for a tier that rounds its buffers up, or keeps some for reuse.
        let kept: u64 = self.devices(side).map(SimulatedDevice::buffer_bytes).sum();
        require!(
            kept <= budget.saturating_add(budget / 2),
            OverBudget,
            "it keeps {kept} bytes of copy buffers, and its budget is {budget}"
        );
        Ok(())
    }

    /// A store or a handoff has buffers for bytes in transit, which no budget covers.
    pub(super) fn track_buffers(&self, side: Side) {
        if self.capabilities.shared_chunk().is_none() && self.capabilities.lease().is_none() {
            self.devices(side).for_each(SimulatedDevice::track_buffers);
        }
    }

    fn devices(&self, side: Side) -> impl Iterator<Item = &SimulatedDevice> {
        self.nodes[side as usize].iter().flat_map(Node::devices)
    }
}
