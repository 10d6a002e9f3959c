//! Turns, waits and the passing of time.

use std::time::{Duration, Instant};

use kvrelay::connector::Capabilities;
use kvrelay_testing_engine::{Queue, Side};

use super::event::{Milestone, RequestNumber, engine_name};
use super::violation::{Checked, require};
use super::{SIDES, Simulator};

/// More turns than any exchange between two processes takes.
const QUIET_TURNS: u32 = 24;
/// Within so long of the load timeout, every deadline of a connector's own should have come.
const LONGEST_WAIT: Duration = Duration::from_secs(100);
/// After a fault has healed, a connector has so long to serve again.
const RECOVERY: Duration = Duration::from_secs(60);
/// Time passes in so many slices, unless a claim must be renewed meanwhile.
const SLICES: u32 = 8;
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// While nothing moves, time creeps on at this fraction of its real pace and up to a limit, for a
/// client library that pauses before it tries again.
const CREEP: u32 = 20;
const MOST_CREEP: Duration = Duration::from_millis(250);

/// Long enough that a lease runs out first, so that the driver hides no stale read.
pub(crate) fn load_timeout(capabilities: &Capabilities) -> Duration {
    Duration::from_secs(60).max(4 * capabilities.lease().unwrap_or_default())
}

/// How long a wait may take.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub(super) real: Duration,
    /// The simulated time that may pass while nothing moves.
    pub(super) simulated: Duration,
    /// Each move starts that time afresh.
    pub(super) renewed: bool,
}

impl Simulator {
    /// One turn of every process. Says whether an engine moved.
    pub(super) fn turn(&mut self) -> Checked<bool> {
        self.watch.beat();
        self.turns += 1;
        let (mut moved, mut sides) = (false, SIDES);
        self.rng.shuffle(&mut sides);
        for side in sides {
            let findings = &mut self.accounts[side as usize].findings;
            let Some(node) = &mut self.nodes[side as usize] else { continue };
            let (verified_before, short_before) =
                (findings.bytes_verified, node.engine.short_loads());
            moved |= node.turn(&mut self.rng, findings)?;
            self.totals.short_loads += node.engine.short_loads() - short_before;
            self.totals.bytes_verified += findings.bytes_verified - verified_before;
            require!(
                findings.bytes_wrong == 0,
                WrongByte,
                "bytes are wrong on {}, {}",
                engine_name(side),
                findings.first_wrong.as_deref().unwrap_or_default()
            );
        }
        moved |= self.take_progress()?;
        if !moved {
            // A connector's own threads need a core too.
            std::thread::yield_now();
        }
        Ok(moved)
    }

    /// Takes turns until `done`, and says whether that came within the limit.
    pub(super) fn wait(&mut self, limit: Limit, done: impl Fn(&Self) -> bool) -> Checked<bool> {
        let most_creep =
            self.capabilities.lease().map_or(MOST_CREEP, |lease| MOST_CREEP.min(lease / 8));
        let (started, mut idle, mut nap) = (Instant::now(), 0, SHORTEST_NAP);
        let (mut passed, mut crept) = (Duration::ZERO, Duration::ZERO);
        while !done(self) {
            if started.elapsed() > limit.real {
                return Ok(false);
            }
            if self.turn()? {
                (idle, nap) = (0, SHORTEST_NAP);
                passed = if limit.renewed { Duration::ZERO } else { passed };
            } else if idle < QUIET_TURNS {
                idle += 1;
            } else if passed < limit.simulated {
                self.disturb();
                self.move_clocks(limit.simulated / SLICES);
                (idle, passed) = (0, passed + limit.simulated / SLICES);
            } else {
                std::thread::sleep(nap);
                if nap == LONGEST_NAP && crept < most_creep {
                    self.move_clocks(nap / CREEP);
                    crept += nap / CREEP;
                }
                nap = LONGEST_NAP.min(nap * 2);
            }
        }
        Ok(true)
    }

    pub(super) fn longest_wait(&self) -> Duration {
        LONGEST_WAIT + load_timeout(&self.capabilities)
    }

    /// The limit for requests to get on. With every peer sound, no time passes.
    pub(super) fn limit_for_requests(&self) -> Limit {
        let simulated = if self.time_must_pass() { self.longest_wait() } else { Duration::ZERO };
        Limit { real: self.patience, simulated, renewed: true }
    }

    /// The limit for what a fault may keep from ever happening.
    pub(super) fn limit_under_faults(&self) -> Limit {
        Limit { real: self.patience / 20, simulated: Duration::ZERO, renewed: false }
    }

    pub(super) fn time_must_pass(&self) -> bool {
        self.needs_time || self.grants.values().any(|grant| grant.dangling)
    }

    pub(super) fn until(&mut self, request: RequestNumber, milestone: Milestone) -> Checked {
        let held_up = self.is_held_up();
        let limit = if held_up { self.limit_under_faults() } else { self.limit_for_requests() };
        let reached = self.wait(limit, |this| this.has_reached(request, milestone))?;
        require!(
            reached || held_up,
            Hang,
            "request {request} is stuck at {:?}",
            self.standing(request)
        );
        Ok(())
    }

    /// Lets deadlines pass until a request has ended, although its transfers or its store hang.
    pub(super) fn outlast(&mut self, request: RequestNumber) -> Checked {
        if self.faults.iter().any(|fault| fault.stops_an_engine()) {
            return Ok(());
        }
        self.disturb();
        let ended = self
            .wait(self.limit_for_requests(), |this| this.has_reached(request, Milestone::Ended))?;
        require!(
            ended,
            Hang,
            "request {request} is stuck at {:?}, past every deadline",
            self.standing(request)
        );
        Ok(())
    }

    pub(super) fn until_struck(&mut self, side: Side) -> Checked {
        let struck = |this: &Self| {
            this.backends.has_struck()
                || this.flights.is_empty()
                    && this.nodes.iter().flatten().all(|node| node.is_at_rest())
                || this.nodes[side as usize]
                    .as_ref()
                    .is_some_and(|node| node.controls.lock().has_stalled_jobs())
        };
        self.wait(self.limit_under_faults(), struck).map(drop)
    }

    /// One leap, since a call that began between two slices could time out in the second.
    pub(super) fn recover(&mut self) -> Checked {
        self.promises.forget_all();
        // A timer that the last report has set must be running before the leap.
        (0..QUIET_TURNS).try_for_each(|_| self.turn().map(drop))?;
        self.move_clocks(RECOVERY);
        (0..QUIET_TURNS).try_for_each(|_| self.turn().map(drop))
    }

    /// Takes turns until nothing moves, before or after a nap that lets other threads and the
    /// kernel catch up.
    pub(super) fn lull(&mut self) -> Checked {
        let started = Instant::now();
        let mut idle = 0;
        while idle < 2 * QUIET_TURNS && started.elapsed() < self.patience {
            idle = if self.turn()? { 0 } else { idle + 1 };
            if idle == QUIET_TURNS {
                std::thread::sleep(SHORTEST_NAP);
            }
        }
        Ok(())
    }

    pub(super) fn pass(&mut self, time: Duration) -> Checked {
        if self.is_held_up() {
            self.disturb();
        }
        // What is kept may expire, and only a request that has not begun has no deadline running.
        self.promises.forget_all();
        // A thread or a server may be at work, and then its deadline passes.
        (self.must_recover, self.ever_disturbed) = (true, true);
        for flight in
            self.flights.values_mut().filter(|flight| flight.queue != Some(Queue::BeforeLookup))
        {
            (flight.undisturbed, self.needs_time) = (false, true);
            self.accounts[flight.side as usize].interrupted = true;
        }
        let mut left = time;
        while !left.is_zero() {
            let renewing = self.flights.values().any(|flight| flight.needs_renewals());
            let lease = self.capabilities.lease().filter(|_| renewing);
            if renewing {
                self.lull()?;
            }
            let slice = (lease.unwrap_or(time) / SLICES).max(Duration::from_nanos(1)).min(left);
            self.move_clocks(slice);
            left -= slice;
            (0..QUIET_TURNS / 3).try_for_each(|_| self.turn().map(drop))?;
        }
        Ok(())
    }

    pub(super) fn move_clocks(&mut self, time: Duration) {
        self.now += time;
        self.nodes.iter_mut().flatten().for_each(|node| node.pass(time));
        self.excuse_old_handles();
    }
}
