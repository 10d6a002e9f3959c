//! Injects faults, deaths and resets, and tracks which misses each of them excuses.

use std::time::Duration;

use kvrelay_testing_engine::Side;

use super::event::{Fault, RankFault, engine_name};
use super::violation::{CheckResult, require};
use super::{Simulator, StackPlacement};
use crate::faults::{StoreFault, Switch, TransportFault};

const DRAIN: Duration = Duration::from_secs(5);

/// The switches of the wrappers around a store or a transport that is under test.
#[derive(Clone, Debug, Default)]
pub(crate) struct BackendSwitches {
    pub(crate) store: Switch<StoreFault>,
    pub(crate) transport: Switch<TransportFault>,
    /// Set for a run in push mode: the `peers` of the next engine to start.
    pub(crate) push_peers: Option<Vec<String>>,
}

impl BackendSwitches {
    pub(super) fn has_struck(&self) -> bool {
        self.strikes() > 0
    }

    fn strikes(&self) -> u64 {
        self.store.strikes() + self.transport.strikes()
    }
}

impl Fault {
    /// Whether the fault only delays and reorders, and so loses nothing as long as no time passes.
    fn is_harmless(self) -> bool {
        use RankFault::{Frozen, LateDevice, LateReports, Repeats, Slow, StallLoads, StallSaves};
        matches!(
            self,
            Self::FrozenEngine(_)
                | Self::Rank(
                    ..,
                    StallLoads | StallSaves | Slow | Frozen | LateDevice | LateReports | Repeats
                )
        )
    }

    /// Whether the fault has an effect only once it meets a job, a copy or a call, which may never
    /// come.
    pub(crate) fn needs_a_trigger(self) -> bool {
        use RankFault::{FailCopy, FailEverySave, FailLoad, FailSave, StallLoads, StallSaves};
        matches!(
            self,
            Self::Store(_)
                | Self::Transport(_)
                | Self::Rank(
                    ..,
                    StallLoads | StallSaves | FailLoad | FailSave | FailEverySave | FailCopy(_)
                )
        )
    }

    /// Whether a request that the fault blocks stays blocked past every deadline.
    pub(super) fn stops_an_engine(self) -> bool {
        use RankFault::{Frozen, LateReports, StallSaves};
        matches!(self, Self::FrozenEngine(_) | Self::Rank(.., StallSaves | Frozen | LateReports))
    }

    fn side(self) -> Option<Side> {
        match self {
            Self::Rank(side, ..) | Self::FrozenEngine(side) | Self::SchedulerPanic(side) => {
                Some(side)
            }
            Self::Store(_) | Self::Transport(_) => None,
        }
    }

    /// Whether the fault may block requests while it lasts.
    pub(super) fn holds_up(self) -> bool {
        self.stops_an_engine()
            || matches!(
                self,
                Self::Rank(.., RankFault::StallLoads)
                    | Self::Store(StoreFault::Hung)
                    | Self::Transport(TransportFault::Hung)
            )
    }
}

impl Simulator {
    pub(super) fn is_held_up(&self) -> bool {
        self.faults.iter().any(|fault| fault.holds_up())
    }

    /// Requires no hit until the engines have settled again, and allows for lost messages.
    pub(super) fn disturb(&mut self) {
        for live in self.live_requests.values_mut() {
            live.undisturbed = false;
        }
        self.conversations.forget();
        for result in self.prefill_results.values_mut() {
            result.sound = false;
        }
        for expected in &mut self.expected_counts {
            expected.interrupted = true;
        }
        self.expected_hits.forget_all();
        (self.disturbed, self.needs_time, self.ever_disturbed) = (true, true, true);
    }

    pub(super) fn inject(&mut self, fault: Fault) -> CheckResult {
        if let Some(side) = fault.side() {
            self.node(side)?;
        }
        let fails_loads = matches!(fault, Fault::Rank(.., RankFault::FailLoad));
        if fails_loads && self.setup.placement == StackPlacement::Twin {
            // The second twin has no fault, so every hit is still required.
            for expected in &mut self.expected_counts {
                expected.interrupted = true;
            }
            self.ever_disturbed = true;
        } else if !fault.is_harmless() {
            // A decoder whose own load fails can still tell its prefiller.
            let needs_time = self.needs_time || !fails_loads;
            self.disturb();
            self.needs_time = needs_time;
        }
        self.backend_failed |= matches!(fault, Fault::Store(_) | Fault::Transport(_));
        self.reads_lost |= fault == Fault::Transport(TransportFault::Panics);
        if let Fault::Rank(side, _, RankFault::Dead | RankFault::Panic) = fault {
            self.finish_peer_connects(side);
        }
        self.totals.faults += 1;
        self.faults.push(fault);
        self.switch(fault, true);
        Ok(())
    }

    pub(super) fn heal(&mut self, which: impl Fn(Fault) -> bool) {
        let healed: Vec<_> = self.faults.extract_if(.., |fault| which(*fault)).collect();
        for fault in healed {
            self.switch(fault, false);
        }
    }

    fn switch(&mut self, fault: Fault, on: bool) {
        self.monitor.struck(self.backends.strikes());
        match fault {
            Fault::Store(fault) if on => self.backends.store.set(fault),
            Fault::Store(_) => self.backends.store.heal(),
            Fault::Transport(fault) if on => self.backends.transport.set(fault),
            Fault::Transport(_) => self.backends.transport.heal(),
            Fault::Rank(side, rank, fault) => {
                if let Some(node) = &mut self.nodes[side as usize] {
                    self.dead_memory.extend(node.set_fault(rank, fault, on));
                }
            }
            Fault::FrozenEngine(side) => {
                if let Some(node) = &mut self.nodes[side as usize] {
                    node.frozen = on;
                }
            }
            Fault::SchedulerPanic(side) => {
                if let Some(node) = &mut self.nodes[side as usize] {
                    node.controls.lock().scheduler_panics = on;
                    node.needs_restart = true;
                }
            }
        }
    }

    pub(super) fn reset(&mut self, side: Side, weights: u32) -> CheckResult {
        self.forget_engine(side);
        self.shapes[side as usize].weights = weights;
        if let Some(node) = &mut self.nodes[side as usize] {
            node.engine.change_weights(weights)?;
        }
        Ok(())
    }

    pub(super) fn reset_in_place(&mut self, side: Side) -> CheckResult {
        self.forget_engine(side);
        self.expected_hits.forget_all();
        Ok(self.node(side)?.engine.update_weights_in_place()?)
    }

    pub(super) fn move_pools(&mut self, side: Side) -> CheckResult {
        self.settle()?;
        self.expected_hits.forget_engine(side);
        self.conversations.forget();
        Ok(self.node(side)?.move_pools()?)
    }

    pub(super) fn kill(&mut self, side: Side) {
        let Some(node) = self.nodes[side as usize].take() else { return };
        self.peer_is_gone = self.setup.is_push && side == Side::Prefill;
        if self.peer_is_gone {
            self.disturb();
        }
        self.forget_engine(side);
        self.finish_peer_connects(side);
        self.dead_memory.extend(self.monitor.call("drop", || node.kill()));
        let before = self.live_requests.len();
        self.live_requests.retain(|_, live| live.side != side);
        self.totals.requests += (before - self.live_requests.len()) as u64;
    }

    pub(super) fn shut_down(&mut self, side: Side) -> CheckResult {
        let Some(node) = &mut self.nodes[side as usize] else { return Ok(()) };
        node.engine.scheduler.drain(DRAIN);
        self.disturb();
        self.pass(DRAIN)?;
        let is_its_own =
            |fault: &Fault| fault.holds_up() && fault.side().is_none_or(|of| of == side);
        if !self.faults.iter().any(is_its_own) && !self.reads_lost {
            let limit =
                super::waiting::Limit { simulated: Duration::ZERO, ..self.limit_for_requests() };
            let busy = |this: &Self| {
                this.nodes[side as usize]
                    .as_ref()
                    .is_some_and(|node| node.engine.scheduler.has_pending_work())
            };
            let drained = self.wait(limit, |this| !busy(this))?;
            require!(
                drained,
                Hang,
                "jobs still run on {} after the deadline of its drain",
                engine_name(side)
            );
        }
        self.kill(side);
        Ok(())
    }

    /// Lets the surviving engine's blocking calls return before the other engine dies. UCX can
    /// abort the process if its peer goes in the middle of a connect, and here that process is the
    /// kit's.
    fn finish_peer_connects(&mut self, dying: Side) {
        if !self.settled
            && let Some(other) = &mut self.nodes[1 - dying as usize]
        {
            other.finish_blocking_calls();
        }
    }

    /// Notes that an engine has lost all that it kept locally. If it was idle, that excuses no
    /// other miss.
    fn forget_engine(&mut self, side: Side) {
        if !self.settled {
            self.disturb();
        }
        self.totals.faults += 1;
        self.expected_hits.forget_engine(side);
        self.conversations.forget();
    }
}
