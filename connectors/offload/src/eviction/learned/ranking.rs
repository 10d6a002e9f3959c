//! The segments that may be evicted, by their worth and by their age.

use std::collections::{BTreeMap, BTreeSet};

use super::segments::Key;

#[derive(Default)]
pub(super) struct Ranking {
    by_age: BTreeMap<Key, f32>,
    /// A worth is never negative, so its bits sort as it does.
    by_worth: BTreeSet<(u32, Key)>,
}

impl Ranking {
    pub(super) fn contains(&self, key: Key) -> bool {
        self.by_age.contains_key(&key)
    }

    pub(super) fn set(&mut self, key: Key, worth: f32) {
        if let Some(old) = self.by_age.insert(key, worth) {
            self.by_worth.remove(&(old.to_bits(), key));
        }
        self.by_worth.insert((worth.to_bits(), key));
    }

    pub(super) fn remove(&mut self, key: Key) {
        if let Some(worth) = self.by_age.remove(&key) {
            self.by_worth.remove(&(worth.to_bits(), key));
        }
    }

    pub(super) fn oldest_first(&self) -> impl Iterator<Item = (Key, f32)> {
        self.by_age.iter().map(|(key, worth)| (*key, *worth))
    }

    pub(super) fn least_worth_first(&self) -> impl Iterator<Item = (Key, f32)> {
        self.by_worth.iter().map(|(bits, key)| (*key, f32::from_bits(*bits)))
    }
}
