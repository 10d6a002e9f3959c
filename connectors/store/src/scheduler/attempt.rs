//! Chooses the entries that one attempt of a request saves to the store.

use std::collections::BTreeSet;
use std::ops::Range;

use kvrelay_core::connector::RequestView;
use kvrelay_core::tier::{SavePoint, SavePoints};
use kvrelay_core::{CacheSpec, Coverage, hit};

use super::lookup::StoreLookup;
use super::search::EntryAddress;
use super::searcher::{Keys, Searcher};
use super::uses::Uses;
use crate::ObjectName;
use crate::format::{Class, Entry};
use crate::messages::SaveOrder;

/// What one attempt of a request has found in the store, loaded and saved.
#[derive(Default)]
pub(super) struct Attempt {
    pub(super) lookup: Option<StoreLookup>,
    /// The entries that its loads read.
    pub(super) loaded: BTreeSet<EntryAddress>,
    /// A load of this request has failed, in this attempt or an earlier one. The ranks then check
    /// even the entries that the lookup found.
    pub(super) load_failed: bool,
    /// The store had some of its prompt, which was not offered because a rank cannot read.
    pub(super) offer_withheld: bool,
    /// The position at which it began to compute.
    pub(super) resumed_at: Option<u32>,
    pub(super) points: SavePoints,
    pub(super) uses: Uses,
}

impl Attempt {
    /// The state for the request's next attempt.
    pub(super) fn restart(self) -> Self {
        Self { load_failed: self.load_failed, ..Self::default() }
    }

    /// The entries to save at `points`. An entry that the lookup found is left out, unless it may be
    /// damaged.
    pub(super) fn orders(
        &self,
        request: &RequestView,
        (points, available): (Vec<SavePoint>, &Coverage),
        searcher: &Searcher,
    ) -> Vec<SaveOrder> {
        let (cache, chunk) = (&searcher.cache, searcher.rule.chunk);
        let order = |SavePoint { position: point, is_tail, .. }, index: usize| {
            let (class, namespace) = (&searcher.classes[index], searcher.namespace);
            let address = (point, index);
            let existing = match self.lookup.as_ref().and_then(|it| it.found.get(&address)) {
                None => None,
                Some(found) => Some(found.readable().filter(|_| self.needs_check(address))?),
            };
            let tokens = worth_keeping(cache, class, point, chunk, available)?;
            let key = request.key(point)?;
            let mut marks = searcher.marks_of((request, Keys::Current), index, point);
            if let Some(marks) = marks.as_mut().filter(|_| is_tail) {
                marks.others.extend(searcher.tail_mark(key).map(|name| *name.as_bytes()));
            }
            let entry = Entry::ours(class, class.head(namespace, key), tokens);
            Some(SaveOrder {
                class: index,
                existing: existing.filter(|existing| **existing != entry).cloned(),
                marks,
                entry,
            })
        };
        let addresses = points
            .into_iter()
            .flat_map(|at| (0..searcher.classes.len()).map(move |class| (at, class)));
        addresses.filter_map(|(point, class)| order(point, class)).collect()
    }

    /// The objects of the tails that this request's conversation has left behind, and the number of
    /// their entries. Marks of stretches and spans stay, since other conversations share them.
    pub(super) fn replaced_tails(
        &self,
        request: &RequestView,
        searcher: &Searcher,
    ) -> (Vec<ObjectName>, u64) {
        let (mut objects, mut entries) = (Vec::new(), 0);
        let Some(lookup) = &self.lookup else { return (objects, entries) };
        for position in lookup.replaced_tails(request.prompt_len()) {
            for ((_, class), found) in lookup.found.range((position, 0)..(position + 1, 0)) {
                let Some(entry) = found.readable() else { continue };
                objects.extend(entry.objects(&searcher.classes[*class]).map(|object| object.name));
                entries += 1;
            }
            objects.extend(request.key(position).and_then(|key| searcher.tail_mark(key)));
        }
        (objects, entries)
    }

    /// Whether the request, which has resumed after `resumed` tokens, would have had a longer hit if
    /// this engine's own saves had ended.
    pub(super) fn has_lost_a_hit(
        &self,
        request: &RequestView,
        resumed: u32,
        cache: &CacheSpec,
    ) -> bool {
        self.lookup.as_ref().filter(|lookup| !lookup.expected.is_empty()).is_some_and(|lookup| {
            let (offers, longest) =
                ([&lookup.coverage, &lookup.expected], cache.longest_hit(request.prompt_len()));
            hit::resume_point(cache, &Coverage::new(), &offers, longest) > resumed
        })
    }

    /// Whether the ranks should check an entry that the lookup found, and rewrite it if it is bad.
    /// A lookup reads only headers, so it misses damage in a body. Checking every stored entry that
    /// the request had to compute anyway lets one request repair a whole prompt.
    fn needs_check(&self, address: EntryAddress) -> bool {
        let computed = self.resumed_at.is_some_and(|resumed| address.0 > resumed);
        self.load_failed || (computed && !self.loaded.contains(&address))
    }
}

/// The tokens to save for `class` at `point`: those that all of its groups have available.
fn worth_keeping(
    cache: &CacheSpec,
    class: &Class,
    point: u32,
    chunk: u32,
    available: &Coverage,
) -> Option<Range<u32>> {
    let start = class.groups.iter().try_fold(0, |start, group| {
        Some(cache.worth_keeping(*group, point, chunk, available)?.start.max(start))
    })?;
    Some(start..point).filter(|tokens| !tokens.is_empty())
}
