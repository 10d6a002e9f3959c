//! The estimates are noisy, so the oldest segment is evicted unless it is worth some margin more
//! than another. Where nearly every reuse hits, departing from that order can gain little and still
//! lose, so the margin is wider there.

/// The margin where no reuse hits, and where all do.
const NARROWEST: f32 = 2.0;
const WIDEST: f32 = 4.0;
/// The counts fade over about a thousand reuses.
const FADE: f32 = 0.999;

/// Counts the entries that were reused lately, and those of them that the tier still held.
#[derive(Default)]
pub(super) struct Margin {
    reused: f32,
    hit: f32,
}

impl Margin {
    /// Notes a reuse of the first `entries` of a segment, of which the tier `held` so many.
    pub(super) fn observe(&mut self, entries: usize, held: usize) {
        self.reused = self.reused * FADE + entries as f32;
        self.hit = self.hit * FADE + held.min(entries) as f32;
    }

    /// How many times as much as another segment the oldest must be worth, to be kept in its place.
    /// This is halfway to the widest when 92% of reused entries hit.
    pub(super) fn get(&self) -> f32 {
        let share = self.hit / self.reused.max(1.0);
        let eighth_power = (0..3).fold(share, |power, _| power * power);
        NARROWEST + (WIDEST - NARROWEST) * eighth_power
    }
}
