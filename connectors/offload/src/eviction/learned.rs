//! The default policy. It sorts entries into classes, by how often they were reused and by their
//! place in a conversation, and measures how soon the entries of each class are reused. No class is
//! favoured beforehand. `docs/eviction.md` describes the method and its results.

use foldhash::HashMap;
use hashlink::{LinkedHashMap, LinkedHashSet};

use super::reuse::ReuseTable;
use super::{Candidates, EntryId, Eviction, Use};

/// Time is counted in epochs, and an epoch ends when a quarter of the budget has been loaded or
/// saved. So nothing depends on the tier's size or on the request rate.
const EPOCHS_PER_BUDGET: u64 = 4;
/// A ghost is the record of an evicted entry. Without ghosts, a class that is evicted early could
/// never show that it would have been reused.
const GHOSTS_PER_ENTRY: usize = 4;
/// The estimates are noisy, so the oldest entry is evicted unless it is worth this many times as
/// much as another.
const MARGIN: f32 = 2.0;

/// A new entry is classed by its conversation's turn and by how many entries its prompt added. A
/// reused entry is classed by its number of uses.
const TURN_CLASSES: u8 = 4;
const LENGTH_CLASSES: u8 = 5;
const NEW_CLASSES: u8 = TURN_CLASSES * LENGTH_CLASSES;
const USE_CLASSES: u8 = 6;
const CLASSES: usize = (NEW_CLASSES + USE_CLASSES) as usize;

#[derive(Clone, Copy)]
struct Record {
    /// The sequence number of the entry's last use.
    stamp: u64,
    /// The epoch of that use.
    epoch: u32,
    /// How much the entry counts as an observation.
    weight: f32,
    class: u8,
    /// The number of reuses. It starts at the number of the turn that added the entry.
    uses: u8,
    /// If this was the last entry of the prompt that last used it: that prompt's turn, from 0.
    ended_turn: Option<u8>,
}

pub(super) struct Learned {
    held: HashMap<EntryId, Record>,
    /// By class, oldest first.
    queues: Vec<LinkedHashSet<EntryId>>,
    ghosts: LinkedHashMap<EntryId, Record>,
    reuse: ReuseTable,
    budget: u64,
    stamp: u64,
    epoch: u32,
    /// The traffic of the current epoch, scaled so that the epoch ends when this reaches `budget`.
    progress: u64,
}

/// Buckets a count by powers of two: 0 gives 0, 1 gives 1, 2 to 3 give 2, 4 to 7 give 3, and so on.
fn magnitude(count: usize) -> u8 {
    (usize::BITS - count.leading_zeros()) as u8
}

impl Learned {
    pub(super) fn new(budget: u64) -> Self {
        Self {
            held: HashMap::default(),
            queues: vec![LinkedHashSet::new(); CLASSES],
            ghosts: LinkedHashMap::new(),
            reuse: ReuseTable::new(CLASSES),
            budget: budget.max(1),
            stamp: 0,
            epoch: 0,
            progress: 0,
        }
    }

    fn record(&self, id: EntryId) -> Option<&Record> {
        self.held.get(&id).or_else(|| self.ghosts.get(&id))
    }

    fn age(&self, record: &Record) -> usize {
        self.epoch.wrapping_sub(record.epoch) as usize
    }

    fn take_held(&mut self, id: EntryId) -> Option<Record> {
        let record = self.held.remove(&id)?;
        self.queues[usize::from(record.class)].remove(&id);
        Some(record)
    }

    fn unwatch(&mut self, record: Record, reused: bool) {
        self.reuse.unwatch(record.class, record.weight, self.age(&record), reused);
    }

    /// The prompt's turn, and the class and uses of each of its entries.
    fn classify(&self, prefix: &[Use]) -> (u8, Vec<(u8, u8)>) {
        let records: Vec<_> = prefix.iter().map(|entry| self.record(entry.id)).collect();
        let added = records.iter().rev().take_while(|record| record.is_none()).count();
        // A prompt is a conversation's next turn if its deepest known entry was the end of an earlier
        // prompt. Otherwise it only shares a prefix with one, and is a first turn.
        let deepest = prefix.iter().zip(&records).rev().find_map(|(it, old)| Some((it, (*old)?)));
        let turn = deepest
            .and_then(|(entry, old)| Some(old.ended_turn?.saturating_add((!entry.repeated).into())))
            .unwrap_or(0);
        let new_class = magnitude(turn.into()).min(TURN_CLASSES - 1) * LENGTH_CLASSES
            + (magnitude(added) / 2).min(LENGTH_CLASSES - 1);
        let classes = prefix.iter().zip(records).map(|(entry, record)| match record {
            None => (new_class, turn),
            Some(record) if entry.repeated => (record.class, record.uses),
            Some(record) => {
                let uses = record.uses.saturating_add(1).max(turn);
                (NEW_CLASSES + magnitude(uses.into()).min(USE_CLASSES) - 1, uses)
            }
        });
        (turn, classes.collect())
    }

    fn pass_time(&mut self, bytes: u64) {
        self.progress += bytes.min(self.budget) * EPOCHS_PER_BUDGET;
        while self.progress >= self.budget {
            self.progress -= self.budget;
            self.epoch = self.epoch.wrapping_add(1);
            self.reuse.end_epoch();
        }
    }
}

impl Eviction for Learned {
    fn used(&mut self, prefix: &[Use]) {
        let (turn, classes) = self.classify(prefix);
        let mut entries_in_class = [0.0f32; CLASSES];
        for (class, _) in &classes {
            entries_in_class[usize::from(*class)] += 1.0;
        }
        let mut ended_turn = Some(turn);
        for (entry, (class, uses)) in prefix.iter().zip(classes).rev() {
            if let Some(old) = self.take_held(entry.id).or_else(|| self.ghosts.remove(&entry.id)) {
                self.unwatch(old, !entry.repeated);
            }
            // A prompt's entries are reused together, so n of them count as only √n observations.
            let weight = entries_in_class[usize::from(class)].sqrt().recip();
            self.reuse.watch(class, weight);
            self.stamp += 1;
            let (stamp, epoch, ended_turn) = (self.stamp, self.epoch, ended_turn.take());
            self.held.insert(entry.id, Record { stamp, epoch, weight, class, uses, ended_turn });
            self.queues[usize::from(class)].insert(entry.id);
        }
        self.pass_time(prefix.iter().filter(|it| !it.repeated).map(|it| it.bytes).sum());
    }

    fn victim(&mut self, candidates: &Candidates<'_>) -> Option<EntryId> {
        let fronts = self.queues.iter().filter_map(|queue| {
            let id = candidates.oldest(queue)?;
            let record = self.held.get(&id)?;
            Some((id, record.stamp, self.reuse.worth(record.class, self.age(record))))
        });
        let fronts: Vec<_> = fronts.collect();
        let oldest = fronts.iter().min_by_key(|(_, stamp, _)| stamp)?;
        let poorest = fronts.iter().min_by(|a, b| a.2.total_cmp(&b.2).then(a.1.cmp(&b.1)))?;
        Some(if poorest.2 * MARGIN < oldest.2 { poorest.0 } else { oldest.0 })
    }

    fn removed(&mut self, id: EntryId) {
        let Some(record) = self.take_held(id) else { return };
        self.ghosts.insert(id, record);
        while self.ghosts.len() > GHOSTS_PER_ENTRY * self.held.len()
            && let Some((_, forgotten)) = self.ghosts.pop_front()
        {
            self.unwatch(forgotten, false);
        }
    }
}
