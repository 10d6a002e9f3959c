//! Measures how soon the entries of each class are reused, and from that estimates what keeping an
//! entry is worth. In survival analysis this is a life table.

use std::array::from_fn;

/// How many ages are tracked, in epochs. An entry that is older than that is worth nothing.
const AGES: usize = 64;
/// Observations fade over twice the longest age, so the table follows traffic that changes.
const FADE: f32 = 1.0 - 1.0 / (2 * AGES) as f32;
/// A class counts as average until it has had about this many reuses of its own.
const PRIOR_REUSES: f32 = 4.0;

type ByAge = [f32; AGES];

#[derive(Clone)]
struct Class {
    /// Entries of each age that have not been reused so far.
    waiting: ByAge,
    /// Entries that have reached the age, and those of them that were reused at that age.
    reached: ByAge,
    reused: ByAge,
    worth: ByAge,
}

pub(super) struct ReuseTable(Vec<Class>);

impl ReuseTable {
    pub(super) fn new(classes: usize) -> Self {
        let none = [0.0; AGES];
        Self(vec![Class { waiting: none, reached: none, reused: none, worth: none }; classes])
    }

    /// Starts to observe an entry that has just been used.
    pub(super) fn watch(&mut self, class: u8, weight: f32) {
        self.0[usize::from(class)].waiting[0] += weight;
    }

    /// Stops observing an entry. One that is forgotten without a reuse does not count at later ages.
    pub(super) fn unwatch(&mut self, class: u8, weight: f32, age: usize, reused: bool) {
        let class = &mut self.0[usize::from(class)];
        let Some(waiting) = class.waiting.get_mut(age) else { return };
        *waiting = (*waiting - weight).max(0.0);
        if reused {
            class.reached[age] += weight;
            class.reused[age] += weight;
        }
    }

    /// The hits to expect for each further epoch that an entry is kept.
    pub(super) fn worth(&self, class: u8, age: usize) -> f32 {
        self.0[usize::from(class)].worth.get(age).copied().unwrap_or(0.0)
    }

    pub(super) fn end_epoch(&mut self) {
        let (mut reached, mut reused) = ([0.0; AGES], [0.0; AGES]);
        for class in &mut self.0 {
            for age in 0..AGES {
                class.reached[age] = fade(class.reached[age]) + class.waiting[age];
                class.reused[age] = fade(class.reused[age]);
                reached[age] += class.reached[age];
                reused[age] += class.reused[age];
            }
            class.waiting.rotate_right(1);
            class.waiting[0] = 0.0;
        }
        let average: ByAge =
            from_fn(|age| around(&reused, age) / around(&reached, age).max(f32::EPSILON));
        let average_worth = worth(&average);
        for class in &mut self.0 {
            let chance = |age: usize| {
                let expected = around(&class.reached, age) * average[age];
                let seen = around(&class.reused, age);
                (average[age] * (seen + PRIOR_REUSES) / (expected + PRIOR_REUSES)).min(1.0)
            };
            let unseen = class.reached[0] == 0.0;
            class.worth = if unseen { average_worth } else { worth(&from_fn(chance)) };
        }
    }
}

/// Rounds tiny counts to zero, because subnormal floats are slow.
fn fade(count: f32) -> f32 {
    if count < f32::EPSILON { 0.0 } else { count * FADE }
}

/// Late reuses are few, so they are pooled over a quarter of the age to either side.
fn around(counts: &ByAge, age: usize) -> f32 {
    counts[age - age / 4..=(age + age / 4).min(AGES - 1)].iter().sum()
}

/// For each age: the expected hits for each epoch that an entry is kept, if it is evicted at the best
/// later age. This is the Gittins index.
fn worth(chances: &ByAge) -> ByAge {
    from_fn(|age| {
        let (mut not_reused, mut epochs_kept, mut best) = (1.0, 0.0, 0.0f32);
        for chance in &chances[age..] {
            epochs_kept += not_reused;
            not_reused *= 1.0 - chance;
            best = best.max((1.0 - not_reused) / epochs_kept);
        }
        best
    })
}
