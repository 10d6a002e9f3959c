//! Counts the engine's steps, which the driver does not tell a connector about.
//!
//! The count advances by timers. A timer is a save job with no blocks, due at some tick. The ranks
//! finish it when they are told of that tick, and its end makes the scheduler connector announce
//! the next one. So each tick takes one round trip to the ranks. A timer is pending work, so the
//! engine keeps stepping until every tick that a job waits for has come, whatever its clock does.

#[derive(Debug)]
pub(super) struct StepCounter {
    hold: u64,
    now: u64,
    /// The tick that the running timers will reach.
    horizon: u64,
}

impl StepCounter {
    pub(super) fn new(hold: u64) -> Self {
        Self { hold, now: 0, horizon: 0 }
    }

    pub(super) fn now(&self) -> u64 {
        self.now
    }

    /// The last tick that is sure to come. A load cannot start a timer, so none is held past this.
    pub(super) fn horizon(&self) -> u64 {
        self.horizon.max(self.now)
    }

    /// Moves the horizon to `hold` ticks from now, and returns the ticks that need a new timer. The
    /// present tick is always among them, so that a lost timer does not stop the count.
    pub(super) fn extend_horizon(&mut self) -> Vec<u64> {
        let first_new = self.horizon.max(self.now + 1);
        self.horizon = self.now + self.hold;
        [self.now].into_iter().chain(first_new..self.horizon).collect()
    }

    /// Returns whether the count has advanced.
    pub(super) fn timer_ended(&mut self, tick: u64) -> bool {
        let advances = tick >= self.now;
        self.now = self.now.max(tick + 1);
        advances
    }
}
