//! Counts steps, which no connector is told of.
//!
//! A timer is a save of nothing. The ranks end it when they hear of its tick, and its end makes
//! the scheduler half announce the next. So a tick takes a round trip, and an engine that steps
//! while work is pending reaches every tick that a job waits for, whatever its clock does.

#[derive(Debug)]
pub(super) struct Metronome {
    hold: u64,
    now: u64,
    /// The tick that the timers which are out will reach.
    horizon: u64,
}

impl Metronome {
    pub(super) fn new(hold: u64) -> Self {
        Self { hold, now: 0, horizon: 0 }
    }

    pub(super) fn now(&self) -> u64 {
        self.now
    }

    /// The last tick that is sure to come. A load can start no timer, so it waits no longer.
    pub(super) fn horizon(&self) -> u64 {
        self.horizon.max(self.now)
    }

    /// Moves the horizon a whole hold ahead, and returns the timers to start for that. One for
    /// the present tick is always among them, so that a lost timer does not stop the count.
    pub(super) fn wind(&mut self) -> Vec<u64> {
        let first_new = self.horizon.max(self.now + 1);
        self.horizon = self.now + self.hold;
        [self.now].into_iter().chain(first_new..self.horizon).collect()
    }

    /// Says whether a new tick has come.
    pub(super) fn timer_ended(&mut self, tick: u64) -> bool {
        let advances = tick >= self.now;
        self.now = self.now.max(tick + 1);
        advances
    }
}
