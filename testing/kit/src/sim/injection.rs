//! Faults, deaths and resets, and the promises that each of them excuses.

use std::time::Duration;

use kvrelay_testing_engine::Side;

use super::engine::Node;
use super::event::{Fault, RankFault, engine_name};
use super::violation::{Checked, require};
use super::{Placement, Simulator};
use crate::faults::{StoreFault, Switch, TransportFault};

const DRAIN: Duration = Duration::from_secs(5);

/// The switches of the wrappers around a store or a transport that is under test.
#[derive(Clone, Debug, Default)]
pub(crate) struct Backends {
    pub(crate) store: Switch<StoreFault>,
    pub(crate) transport: Switch<TransportFault>,
}

impl Backends {
    pub(super) fn has_struck(&self) -> bool {
        self.strikes() > 0
    }

    fn strikes(&self) -> u64 {
        self.store.strikes() + self.transport.strikes()
    }
}

impl Fault {
    /// It delays and reorders, and loses nothing as long as no time passes.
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

    /// It waits for a job, a copy or a call, which may never come.
    pub(crate) fn lies_in_wait(self) -> bool {
        use RankFault::{FailCopy, FailLoad, FailSave, StallLoads, StallSaves};
        matches!(
            self,
            Self::Store(_)
                | Self::Transport(_)
                | Self::Rank(.., StallLoads | StallSaves | FailLoad | FailSave | FailCopy(_))
        )
    }

    /// No deadline ends a wait for it.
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

    /// Requests may not get on while it lasts.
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

    /// Nothing is owed until the engines are at rest again, and messages may be lost.
    pub(super) fn disturb(&mut self) {
        self.flights.values_mut().for_each(|flight| flight.undisturbed = false);
        self.grants.values_mut().for_each(|grant| grant.sound = false);
        self.accounts.iter_mut().for_each(|account| account.interrupted = true);
        self.promises.forget_all();
        (self.disturbed, self.needs_time, self.ever_disturbed) = (true, true, true);
    }

    pub(super) fn inject(&mut self, fault: Fault) -> Checked {
        if let Some(side) = fault.side() {
            self.node(side)?;
        }
        let fails_loads = matches!(fault, Fault::Rank(.., RankFault::FailLoad));
        if fails_loads && self.setup.placement == Placement::Twin {
            // The twin owes every hit still.
            self.accounts.iter_mut().for_each(|account| account.interrupted = true);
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
            self.spare_connecting_peers(side);
        }
        self.totals.faults += 1;
        self.faults.push(fault);
        self.switch(fault, true);
        Ok(())
    }

    pub(super) fn heal(&mut self, which: impl Fn(Fault) -> bool) {
        let healed = self.faults.extract_if(.., |fault| which(*fault));
        healed.collect::<Vec<_>>().into_iter().for_each(|fault| self.switch(fault, false));
    }

    fn switch(&mut self, fault: Fault, on: bool) {
        self.watch.struck(self.backends.strikes());
        match fault {
            Fault::Store(fault) if on => self.backends.store.set(fault),
            Fault::Store(_) => self.backends.store.heal(),
            Fault::Transport(fault) if on => self.backends.transport.set(fault),
            Fault::Transport(_) => self.backends.transport.heal(),
            Fault::Rank(side, rank, fault) => {
                let node = self.nodes[side as usize].iter_mut();
                self.remains.extend(node.flat_map(|node| node.set_fault(rank, fault, on)));
            }
            Fault::FrozenEngine(side) => {
                self.nodes[side as usize].iter_mut().for_each(|node| node.frozen = on);
            }
            Fault::SchedulerPanic(side) => self.nodes[side as usize].iter_mut().for_each(|node| {
                (node.controls.lock().scheduler_panics, node.maimed) = (on, true);
            }),
        }
    }

    pub(super) fn reset(&mut self, side: Side, weights: u32) -> Checked {
        self.upset(side);
        self.shapes[side as usize].weights = weights;
        self.nodes[side as usize]
            .iter_mut()
            .try_for_each(|node| node.engine.change_weights(weights))?;
        Ok(())
    }

    pub(super) fn kill(&mut self, side: Side) {
        let Some(node) = self.nodes[side as usize].take() else { return };
        self.upset(side);
        self.spare_connecting_peers(side);
        self.remains.extend(self.watch.call("drop", || node.kill()));
        let before = self.flights.len();
        self.flights.retain(|_, flight| flight.side != side);
        self.totals.requests += (before - self.flights.len()) as u64;
    }

    pub(super) fn shut_down(&mut self, side: Side) -> Checked {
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

    /// UCX can abort the process if its peer goes in the middle of a connect, and here that process
    /// is the kit's. So a death comes between the other engine's blocking calls.
    fn spare_connecting_peers(&mut self, dying: Side) {
        let other = &mut self.nodes[1 - dying as usize];
        other.iter_mut().filter(|_| !self.at_rest).for_each(Node::finish_blocking_calls);
    }

    /// An engine forgets all that it has. If nothing was under way, that excuses no miss.
    fn upset(&mut self, side: Side) {
        if !self.at_rest {
            self.disturb();
        }
        self.totals.faults += 1;
        self.promises.forget_engine(side);
    }
}
