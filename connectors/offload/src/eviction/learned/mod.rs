//! The default policy. It follows conversations from turn to turn, learns how soon each kind comes
//! back, and evicts from the one with the fewest expected hits for the time that it would be kept.
//! No kind is favoured beforehand. `docs/eviction.md` describes the method and its results.

mod age;
mod history;
mod lineage;
mod margin;
mod ranking;
mod reuse;
mod segments;

use self::age::{AGES, age_after, start_of};
use self::lineage::{Lineage, Overlap};
use self::margin::Margin;
use self::ranking::Ranking;
use self::reuse::ReuseModel;
use self::segments::{Key, Segments};
use super::{Candidates, EntryId, Eviction, MAX_SKIPPED, Use};

/// Until it has seen this many reuses, the policy leaves the choice to the tier, which evicts the
/// least recently used entry.
const LEAST_REUSES: u64 = 16;

/// The next segment that will outlive some age.
#[derive(Clone, Copy, Default)]
struct Cursor {
    key: Key,
    /// It does not do so before the tier has seen this many requests.
    due: u64,
}

pub(super) struct Learned {
    segments: Segments,
    model: ReuseModel,
    ranking: Ranking,
    margin: Margin,
    /// Segments from this key on are not ranked yet, because they were too recent to be evicted.
    first_unranked: Key,
    /// The segment that the last victim came from. It supplies the next ones too, until a request
    /// is reported.
    evicting: Option<Key>,
    cursors: [Cursor; AGES - 1],
    requests: u64,
    reuses: u64,
}

impl Learned {
    pub(super) fn new() -> Self {
        Self {
            segments: Segments::default(),
            model: ReuseModel::new(),
            ranking: Ranking::default(),
            margin: Margin::default(),
            first_unranked: 0,
            evicting: None,
            cursors: [Cursor::default(); AGES - 1],
            requests: 0,
            reuses: 0,
        }
    }

    /// Brings a segment's place in the ranking up to date.
    fn rank(&mut self, key: Key) {
        match self.segments.by_key.get(&key).filter(|segment| !segment.held().is_empty()) {
            Some(segment) if key < self.first_unranked => {
                let age = age_after(self.requests - segment.used_at);
                self.ranking.set(key, self.model.worth(&segment.history.features(), age));
            }
            _ => self.ranking.remove(key),
        }
    }

    /// Ranks the segments that are no longer too recent. When the tier first fills that is nearly
    /// all of them, so one call takes only so many.
    fn rank_unprotected(&mut self, candidates: &Candidates<'_>) {
        for _ in 0..MAX_SKIPPED {
            let next = self.segments.by_key.range(self.first_unranked..).next();
            let Some((&key, segment)) = next else { return };
            if segment.held().last().is_some_and(|id| candidates.is_recent(*id)) {
                return;
            }
            self.first_unranked = key + 1;
            self.rank(key);
        }
    }

    /// Learns from a prompt's use of an earlier segment, and updates what is left of that segment.
    fn take_over(&mut self, overlap: &Overlap) {
        let Overlap { key, entries, repeated, rest } = *overlap;
        let Some(segment) = self.segments.by_key.get_mut(&key) else { return };
        let share = segment.share * (entries as f32 / segment.entries as f32).min(1.0);
        if !repeated {
            let age = age_after(self.requests - segment.used_at);
            self.model.observe(&segment.history.features(), age, true, share);
            self.margin.observe(entries, segment.held().len());
            self.reuses += 1;
        }
        segment.share -= share;
        segment.entries = segment.entries.saturating_sub(entries);
        if let Some(bypassed) = rest {
            let keys: Vec<_> = self.segments.with_tails(key).map(|(key, _)| key).collect();
            for key in keys {
                self.segments.by_key.entry(key).and_modify(|it| it.history.bypassed = bypassed);
                self.rank(key);
            }
        }
    }

    /// Counts a request. Each segment that thereby outlives an age is observed, and ranked anew.
    fn pass_time(&mut self) {
        self.requests += 1;
        for (age, cursor) in self.cursors.iter_mut().enumerate() {
            if cursor.due > self.requests {
                continue;
            }
            let end = start_of(age + 1);
            cursor.due = self.requests + end;
            for (&key, segment) in self.segments.by_key.range(cursor.key..) {
                if segment.used_at + end > self.requests {
                    cursor.due = segment.used_at + end;
                    break;
                }
                cursor.key = key + 1;
                let features = segment.history.features();
                self.model.observe(&features, age, false, segment.share);
                if !segment.held().is_empty() && self.ranking.contains(key) {
                    self.ranking.set(key, self.model.worth(&features, age + 1));
                }
            }
        }
    }

    /// The last entry that the tier holds of a segment or of its tails, unless it is pinned.
    fn last_entry(&self, key: Key, candidates: &Candidates<'_>) -> Option<EntryId> {
        let lasts = self.segments.with_tails(key).filter_map(|(_, it)| it.held().last().copied());
        lasts.last().filter(|id| candidates.contains(*id))
    }

    fn choose_segment(&self, candidates: &Candidates<'_>) -> Option<Key> {
        let is_unpinned = |(key, _): &(Key, f32)| self.last_entry(*key, candidates).is_some();
        let (poorest, least) =
            self.ranking.least_worth_first().take(MAX_SKIPPED).find(is_unpinned)?;
        let oldest = self.ranking.oldest_first().take(MAX_SKIPPED).find(is_unpinned);
        let limit = least * self.margin.get();
        Some(oldest.filter(|(_, worth)| *worth <= limit).map_or(poorest, |(key, _)| key))
    }
}

impl Eviction for Learned {
    fn used(&mut self, prefix: &[Use]) {
        self.evicting = None;
        let Lineage { overlaps, parts } = Lineage::of(prefix, &self.segments, self.requests);
        // Tails first, or a tail would be marked as bypassed before its reuse is observed.
        for overlap in overlaps.iter().rev() {
            self.take_over(overlap);
        }
        let is_new_request = prefix.first().is_some_and(|entry| !entry.repeated);
        let used_at = self.requests + u64::from(is_new_request);
        for (tails, (range, history)) in parts.into_iter().rev().enumerate() {
            self.segments.add(&prefix[range], history, used_at, tails > 0);
        }
        for overlap in &overlaps {
            self.segments.prune(overlap.key);
            self.rank(overlap.key);
        }
        if is_new_request {
            self.pass_time();
        }
    }

    fn victim(&mut self, candidates: &Candidates<'_>) -> Option<EntryId> {
        if self.reuses < LEAST_REUSES {
            return None;
        }
        self.evicting.and_then(|key| self.last_entry(key, candidates)).or_else(|| {
            self.rank_unprotected(candidates);
            self.evicting = self.choose_segment(candidates);
            self.last_entry(self.evicting?, candidates)
        })
    }

    fn removed(&mut self, id: EntryId) {
        if let Some(emptied) = self.segments.evict(id) {
            self.ranking.remove(emptied);
        }
    }

    fn room_for(&mut self, prompt: &[Use], wanted: u64, candidates: &Candidates<'_>) -> u64 {
        if self.reuses < LEAST_REUSES {
            return wanted;
        }
        self.rank_unprotected(candidates);
        let parts = Lineage::of(prompt, &self.segments, self.requests).parts;
        let Some((_, tail)) = parts.last() else { return wanted };
        let limit = self.model.first_worth(&tail.features());

        let (mut room, mut pinned) = (0, 0);
        for (key, _) in self.ranking.least_worth_first().take_while(|(_, worth)| *worth <= limit) {
            let Some(segment) = self.segments.by_key.get(&key) else { continue };
            let unpinned = segment.held().iter().rev().take_while(|id| candidates.contains(**id));
            let bytes = unpinned.count() as u64 * segment.mean_entry_bytes;
            room += bytes;
            pinned += usize::from(bytes == 0);
            if room >= wanted || pinned == MAX_SKIPPED {
                return wanted;
            }
        }
        room
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::eviction::Status;

    /// Reports have holes and repeats, entries leave in any order, and a third of them are pinned.
    #[test]
    fn any_calls_leave_every_held_entry_evictable_and_no_record_behind() {
        for seed in 0..20 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let (mut policy, mut held) = (Learned::new(), BTreeSet::new());
            for _ in 0..500 {
                let (text, repeated) = (rng.u64(..20), rng.usize(..30).saturating_sub(20));
                let places = (0..rng.u64(1..30)).filter(|_| rng.u8(..8) > 0);
                let ids = places.map(|place| place + 100 * if place < 3 { text % 2 } else { text });
                let entry = |(n, id)| Use { id: EntryId(id), bytes: 1, repeated: n < repeated };
                let prompt: Vec<_> = ids.enumerate().map(entry).collect();
                let status = |id: EntryId| match id.0 % 3 {
                    0 => Status::PinnedOrAbsent,
                    _ => Status::Candidate,
                };
                assert!(policy.room_for(&prompt, 10, &Candidates(&status)) <= 10, "seed {seed}");
                policy.used(&prompt);
                held.extend(prompt.iter().map(|entry| entry.id));
                while held.len() > 60 {
                    let advice = policy.victim(&Candidates(&status)).filter(|_| rng.bool());
                    let id = advice.or_else(|| rng.choice(&held).copied()).unwrap();
                    assert!(held.remove(&id), "seed {seed}");
                    policy.removed(id);
                }
            }
            while let Some(id) = policy.victim(&Candidates(&|_| Status::Candidate)) {
                assert!(held.remove(&id), "seed {seed}");
                policy.removed(id);
            }
            assert!(held.is_empty() && policy.segments.by_key.is_empty(), "seed {seed}");
        }
    }
}
