//! Which entries one attempt of a request adds to the store.

use std::collections::BTreeSet;
use std::ops::Range;

use kvrelay_core::connector::RequestView;
use kvrelay_core::tier::SavePoints;
use kvrelay_core::{CacheSpec, Coverage};

use super::search::{Held, Keys, Searcher, Slot};
use super::survey::Survey;
use crate::format::{Class, Entry};
use crate::orders::SaveOrder;

#[derive(Default)]
pub(super) struct Attempt {
    pub(super) survey: Option<Survey>,
    /// The entries that its loads read.
    pub(super) loaded: BTreeSet<Slot>,
    /// A load of this request has failed, so nothing that a lookup sees is taken on trust.
    pub(super) suspicious: bool,
    /// The store had some of its prompt, which was not offered because a rank cannot read.
    pub(super) offer_withheld: bool,
    /// Where it began to compute.
    pub(super) resumed_at: Option<u32>,
    points: SavePoints,
}

impl Attempt {
    pub(super) fn restart(self) -> Self {
        Self { suspicious: self.suspicious, ..Self::default() }
    }

    /// The prompt's new chunks up to `computed`, and what its new snapshots need.
    pub(super) fn orders(
        &mut self,
        request: &RequestView,
        (computed, available): (u32, &Coverage),
        cache: &CacheSpec,
        searcher: &Searcher,
    ) -> Vec<SaveOrder> {
        let chunk = searcher.chunk;
        let points = self.points.advance(request, computed, available, cache, chunk);
        let order = |point: u32, index: usize| {
            let (class, namespace) = (&searcher.classes[index], searcher.namespace);
            let rival =
                match self.survey.as_ref().and_then(|survey| survey.held.get(&(point, index))) {
                    None => None,
                    Some(Held::Whole(entry)) if self.doubts((point, index)) => Some(entry),
                    Some(_) => return None,
                };
            let tokens = worth_keeping(cache, class, point, chunk, available)?;
            let marks = searcher.marks_of((request, Keys::Current), class, &tokens);
            let entry = Entry::ours(class, class.head(namespace, request.key(point)?), tokens);
            Some(SaveOrder {
                class: index,
                rival: rival.filter(|rival| **rival != entry).cloned(),
                marks: marks.iter().map(|name| *name.as_bytes()).collect(),
                entry,
            })
        };
        let slots = points
            .into_iter()
            .flat_map(|at| (0..searcher.classes.len()).map(move |class| (at, class)));
        slots.filter_map(|(point, class)| order(point, class)).collect()
    }

    /// A lookup sees no damage in a body. So the ranks check what had to be computed although it
    /// was stored, and one pass over a prompt repairs all of it.
    fn doubts(&self, slot: Slot) -> bool {
        let computed = self.resumed_at.is_some_and(|resumed| slot.0 > resumed);
        self.suspicious || (computed && !self.loaded.contains(&slot))
    }
}

/// What all the groups of `class` can give.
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
