//! A life table: how soon entries of each class come back, and so what keeping one is worth.

use std::array::from_fn;

/// The ages that are told apart, in epochs. An older entry is worth nothing.
const AGES: usize = 64;
/// Observations fade over twice the longest age, so the table follows traffic that changes.
const FADE: f32 = 1.0 - 1.0 / (2 * AGES) as f32;
/// A class counts as average until it has had about this many returns of its own.
const PRIOR_RETURNS: f32 = 4.0;

type ByAge = [f32; AGES];

#[derive(Clone)]
struct Class {
    /// Entries that have not come back so far.
    waiting: ByAge,
    /// Entries that have reached the age, and those of them that came back at it.
    reached: ByAge,
    returned: ByAge,
    worth: ByAge,
}

pub(super) struct Returns(Vec<Class>);

impl Returns {
    pub(super) fn new(classes: usize) -> Self {
        let none = [0.0; AGES];
        Self(vec![Class { waiting: none, reached: none, returned: none, worth: none }; classes])
    }

    pub(super) fn watch(&mut self, class: u8, weight: f32) {
        self.0[usize::from(class)].waiting[0] += weight;
    }

    /// Stops watching an entry. One that is merely forgotten says nothing of later ages.
    pub(super) fn unwatch(&mut self, class: u8, weight: f32, age: usize, returned: bool) {
        let class = &mut self.0[usize::from(class)];
        let Some(waiting) = class.waiting.get_mut(age) else { return };
        *waiting = (*waiting - weight).max(0.0);
        if returned {
            class.reached[age] += weight;
            class.returned[age] += weight;
        }
    }

    /// The hits to expect for each further epoch that an entry is kept.
    pub(super) fn worth(&self, class: u8, age: usize) -> f32 {
        self.0[usize::from(class)].worth.get(age).copied().unwrap_or(0.0)
    }

    pub(super) fn end_epoch(&mut self) {
        let (mut reached, mut returned) = ([0.0; AGES], [0.0; AGES]);
        for class in &mut self.0 {
            for age in 0..AGES {
                class.reached[age] = fade(class.reached[age]) + class.waiting[age];
                class.returned[age] = fade(class.returned[age]);
                reached[age] += class.reached[age];
                returned[age] += class.returned[age];
            }
            class.waiting.rotate_right(1);
            class.waiting[0] = 0.0;
        }
        let average: ByAge =
            from_fn(|age| around(&returned, age) / around(&reached, age).max(f32::EPSILON));
        let average_worth = worth(&average);
        for class in &mut self.0 {
            let chance = |age: usize| {
                let expected = around(&class.reached, age) * average[age];
                let seen = around(&class.returned, age);
                (average[age] * (seen + PRIOR_RETURNS) / (expected + PRIOR_RETURNS)).min(1.0)
            };
            let unseen = class.reached[0] == 0.0;
            class.worth = if unseen { average_worth } else { worth(&from_fn(chance)) };
        }
    }
}

/// Ends at zero, since subnormal numbers are slow.
fn fade(count: f32) -> f32 {
    if count < f32::EPSILON { 0.0 } else { count * FADE }
}

/// Late returns are few, so they are pooled over a quarter of the age to either side.
fn around(counts: &ByAge, age: usize) -> f32 {
    counts[age - age / 4..=(age + age / 4).min(AGES - 1)].iter().sum()
}

/// From each age, hits over time held, for the best age at which to give up: the Gittins index.
fn worth(chances: &ByAge) -> ByAge {
    from_fn(|age| {
        let (mut waiting, mut held, mut best) = (1.0, 0.0, 0.0f32);
        for chance in &chances[age..] {
            held += waiting;
            waiting *= 1.0 - chance;
            best = best.max((1.0 - waiting) / held);
        }
        best
    })
}
