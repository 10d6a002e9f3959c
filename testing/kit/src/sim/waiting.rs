//! Turns, waits and the passing of time.

use std::time::{Duration, Instant};

use kvrelay::connector::Capabilities;
use kvrelay_testing_engine::{QueuePoint, Side};

use super::event::{Milestone, RequestNumber, engine_name};
use super::violation::{CheckResult, require};
use super::{SIDES, Simulator};

/// More turns than any exchange between two processes takes.
const QUIET_TURNS: u32 = 24;
/// After this many preemptions in one wait, an engine is taken to be waiting for blocks.
const PREEMPTIONS_WITHOUT_PROGRESS: u64 = 24;
/// Every deadline of a connector's own should come within this long after the load timeout.
const LONGEST_WAIT: Duration = Duration::from_secs(100);
/// After a fault has healed, a connector has this long to serve again.
const RECOVERY: Duration = Duration::from_secs(60);
/// Time passes in this many slices. While a claim must be renewed, each lease period has this many.
const SLICES: u32 = 8;
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// While nothing moves, simulated time runs at real time divided by this, up to `MOST_CREEP`. That
/// lets a connector end a short pause before a retry.
const CREEP: u32 = 20;
const MOST_CREEP: Duration = Duration::from_millis(250);

/// The driver's load timeout. It is longer than a lease, so that a timeout cannot hide a read under
/// an expired lease.
pub(crate) fn load_timeout(capabilities: &Capabilities) -> Duration {
    Duration::from_secs(60).max(4 * capabilities.lease().unwrap_or_default())
}

/// How long a wait may take.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub(super) real: Duration,
    /// The simulated time that may pass while nothing moves.
    pub(super) simulated: Duration,
    /// Whether `simulated` starts again whenever something moves.
    pub(super) renewed: bool,
}

impl Simulator {
    /// One turn of every process. Returns whether an engine moved.
    pub(super) fn turn(&mut self) -> CheckResult<bool> {
        self.monitor.heartbeat();
        self.turns += 1;
        let (mut moved, mut sides) = (false, SIDES);
        self.rng.shuffle(&mut sides);
        for side in sides {
            let verification = &mut self.expected_counts[side as usize].verification;
            let Some(node) = &mut self.nodes[side as usize] else { continue };
            let (verified_before, short_before) =
                (verification.bytes_verified, node.engine.short_loads());
            moved |= node.turn(&mut self.rng, verification)?;
            self.totals.short_loads += node.engine.short_loads() - short_before;
            self.totals.bytes_verified += verification.bytes_verified - verified_before;
            require!(
                verification.bytes_wrong == 0,
                WrongByte,
                "bytes are wrong on {}, {}",
                engine_name(side),
                verification.first_wrong.as_deref().unwrap_or_default()
            );
        }
        moved |= self.take_request_events()?;
        if !moved {
            // A connector's own threads need a core too.
            std::thread::yield_now();
        }
        Ok(moved)
    }

    pub(super) fn take_turns(&mut self, turns: u32) -> CheckResult {
        for _ in 0..turns {
            self.turn()?;
        }
        Ok(())
    }

    /// Takes turns until `done`. Returns false if the limit came first.
    pub(super) fn wait(&mut self, limit: Limit, done: impl Fn(&Self) -> bool) -> CheckResult<bool> {
        let most_creep =
            self.capabilities.lease().map_or(MOST_CREEP, |lease| MOST_CREEP.min(lease / 8));
        let (started, mut idle, mut nap) = (Instant::now(), 0, SHORTEST_NAP);
        let (mut passed, mut crept) = (Duration::ZERO, Duration::ZERO);
        let mut preemptions = self.push_preemptions();
        while !done(self) {
            if started.elapsed() > limit.real {
                return Ok(false);
            }
            // In a pool that unclaimed leases fill, a streamed prefill is preempted and starts over
            // again and again. The engine is never idle, but only time can free those blocks.
            if self.push_preemptions() > preemptions + PREEMPTIONS_WITHOUT_PROGRESS
                && !limit.simulated.is_zero()
            {
                preemptions = self.push_preemptions();
                self.disturb();
                self.move_clocks(limit.simulated / SLICES);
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

    /// The preemptions of the engines in push mode.
    fn push_preemptions(&self) -> u64 {
        let engines = self.nodes.iter().flatten().map(|node| &node.engine);
        engines.filter(|engine| engine.is_push).map(|engine| engine.preemptions()).sum()
    }

    pub(super) fn longest_wait(&self) -> Duration {
        LONGEST_WAIT + load_timeout(&self.capabilities)
    }

    /// The limit for requests to make progress. While every peer is sound, no simulated time
    /// passes.
    pub(super) fn limit_for_requests(&self) -> Limit {
        let simulated = if self.time_must_pass() { self.longest_wait() } else { Duration::ZERO };
        Limit { real: self.patience, simulated, renewed: true }
    }

    /// A short limit, for something that a fault may keep from ever happening.
    pub(super) fn limit_under_faults(&self) -> Limit {
        Limit { real: self.patience / 20, simulated: Duration::ZERO, renewed: false }
    }

    pub(super) fn time_must_pass(&self) -> bool {
        self.needs_time || self.prefill_results.values().any(|result| result.dangling)
    }

    pub(super) fn until(&mut self, request: RequestNumber, milestone: Milestone) -> CheckResult {
        let held_up = self.is_held_up();
        let limit = if held_up { self.limit_under_faults() } else { self.limit_for_requests() };
        let reached = self.wait(limit, |this| this.has_reached(request, milestone))?;
        require!(
            reached || held_up,
            Hang,
            "request {request} is stuck at {:?}",
            self.request_state(request)
        );
        Ok(())
    }

    /// Lets deadlines pass until a request has ended, although its transfers or its store hang.
    pub(super) fn pass_deadlines(&mut self, request: RequestNumber) -> CheckResult {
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
            self.request_state(request)
        );
        Ok(())
    }

    pub(super) fn until_struck(&mut self, side: Side) -> CheckResult {
        let struck = |this: &Self| {
            this.backends.has_struck()
                || this.live_requests.is_empty()
                    && this.nodes.iter().flatten().all(|node| node.is_settled())
                || this.nodes[side as usize]
                    .as_ref()
                    .is_some_and(|node| node.controls.lock().has_stalled_jobs())
        };
        self.wait(self.limit_under_faults(), struck).map(drop)
    }

    /// Gives the connector time to recover from a fault. The time passes in one leap, since a call
    /// that began between two slices could time out in the second.
    pub(super) fn recover(&mut self) -> CheckResult {
        self.expected_hits.forget_all();
        // A timer that the last report has set must be running before the leap.
        self.take_turns(QUIET_TURNS)?;
        self.move_clocks(RECOVERY);
        self.take_turns(QUIET_TURNS)
    }

    /// Takes turns until nothing moves, before or after a nap that lets other threads and the
    /// kernel catch up.
    pub(super) fn until_quiet(&mut self) -> CheckResult {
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

    pub(super) fn pass(&mut self, time: Duration) -> CheckResult {
        if self.is_held_up() {
            self.disturb();
        }
        // What is kept may expire, and only a request that has not begun has no deadline running.
        self.expected_hits.forget_all();
        // A thread or a server may be at work, and then its deadline passes.
        (self.must_recover, self.ever_disturbed) = (true, true);
        for live in self
            .live_requests
            .values_mut()
            .filter(|live| live.queue != Some(QueuePoint::BeforeLookup))
        {
            (live.undisturbed, self.needs_time) = (false, true);
            self.expected_counts[live.side as usize].interrupted = true;
        }
        let mut left = time;
        while !left.is_zero() {
            let renewing = self.live_requests.values().any(|live| live.needs_renewals());
            let lease = self.capabilities.lease().filter(|_| renewing);
            if renewing {
                self.until_quiet()?;
            }
            let slice = (lease.unwrap_or(time) / SLICES).max(Duration::from_nanos(1)).min(left);
            self.move_clocks(slice);
            left -= slice;
            self.take_turns(QUIET_TURNS / 3)?;
        }
        Ok(())
    }

    pub(super) fn move_clocks(&mut self, time: Duration) {
        self.now += time;
        for node in self.nodes.iter_mut().flatten() {
            node.pass(time);
        }
        self.excuse_old_handles();
    }
}
