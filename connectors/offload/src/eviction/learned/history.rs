//! What is known about a segment's past, and the features by which its reuse is predicted.

use super::age::{AGES, Age};

/// How much the latest pause counts in the usual pause.
const LATEST_PAUSE_WEIGHT: f32 = 0.25;

/// How many values each of [`Features::values`] has.
const VALUES: [usize; 7] = [1, 9, 8, AGES / 2 + 1, AGES * 2 / 3 + 1, 10, 16];

/// The number of values of all features together.
pub(super) const ALL_VALUES: usize = {
    let (mut sum, mut feature) = (0, 0);
    while feature < VALUES.len() {
        sum += VALUES[feature];
        feature += 1;
    }
    sum
};

pub(super) struct Features {
    /// Each feature's value, as a number below [`ALL_VALUES`]. The first is the same for all
    /// segments.
    pub(super) values: [usize; VALUES.len()],
    /// The last and the usual pause, if the segment was ever reused.
    pub(super) pauses: Option<[Age; 2]>,
}

/// What a segment was to the prompt that last used it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Role {
    /// No earlier prompt had these entries.
    #[default]
    New,
    /// The prompt took over most of an earlier prompt, as a conversation's next turn does.
    Continued,
    /// Prompts that otherwise differ start with these entries, as with a system prompt.
    Shared,
}

/// Whether a later prompt has used the entries before a segment, and not the segment.
#[derive(Clone, Copy, Default)]
pub(super) enum Bypassed {
    #[default]
    No,
    /// It had only a short head in common, so it is probably of another conversation.
    ByStranger,
    /// It continued the conversation, as after an edit, or with a newer tail or state snapshot.
    ByNextTurn,
}

#[derive(Clone, Copy, Default)]
pub(super) struct History {
    pub(super) role: Role,
    pub(super) bypassed: Bypassed,
    /// How often the segment was reused. A turn's new entries inherit the conversation's count,
    /// and its pauses too.
    reuses: u16,
    /// The age at the last reuse, and a moving average of those ages.
    last_pause: u8,
    usual_pause: f32,
    /// The magnitudes of how many entries the prompt added, and of how many it has up to the
    /// segment's end.
    added: u8,
    depth: u8,
}

/// Buckets a count by powers of two: 0 gives 0, 1 gives 1, 2 to 3 give 2, 4 to 7 give 3, and so on.
fn magnitude(count: usize) -> u8 {
    (usize::BITS - count.leading_zeros()) as u8
}

impl History {
    pub(super) fn reused_at(self, age: Age) -> Self {
        let reuses = self.reuses.saturating_add(1);
        let weight = LATEST_PAUSE_WEIGHT.max(1.0 / f32::from(reuses));
        let usual_pause = self.usual_pause + (age as f32 - self.usual_pause) * weight;
        Self { bypassed: Bypassed::No, reuses, last_pause: age as u8, usual_pause, ..self }
    }

    /// Notes that the segment ends `depth` entries into a prompt that `added` so many.
    pub(super) fn place(&mut self, depth: usize, added: usize) {
        self.depth = magnitude(depth);
        if self.role != Role::Shared {
            self.added = magnitude(added);
        }
    }

    /// Whether the two were reused about as often, and after about the same pauses.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        magnitude(self.reuses.into()) == magnitude(other.reuses.into())
            && (self.usual_pause - other.usual_pause).abs() < 1.0
    }

    pub(super) fn features(&self) -> Features {
        let if_reused = |value: usize| if self.reuses == 0 { 0 } else { 1 + value };
        let mut values = [
            0,
            self.role as usize * 3 + self.bypassed as usize,
            magnitude(self.reuses.into()).into(),
            if_reused(usize::from(self.last_pause) / 2),
            if_reused((self.usual_pause / 1.5) as usize),
            self.added.into(),
            self.depth.into(),
        ];
        let mut first = 0;
        for (value, count) in values.iter_mut().zip(VALUES) {
            *value = first + (*value).min(count - 1);
            first += count;
        }
        let pauses = [self.last_pause.into(), (self.usual_pause + 0.5) as Age];
        Features { values, pauses: (self.reuses > 0).then_some(pauses) }
    }
}
