//! Finds the attention KV of a request's chunks.
//!
//! Where a batch of reads is one request, the search asks for every chunk. Where each read is a
//! request, it asks for a sample. For example, of 47 chunks it asks for 8, evenly spread. If chunk 19 is
//! there and chunk 26 is not, it presumes all up to 19, and asks for the 6 between those two.
//!
//! Where each read fetches a whole object, the sample is the first and the last chunk, and then the
//! middle one of those that are in doubt.

use std::collections::BTreeSet;
use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use kvrelay_core::Result;

use super::{EntryAddress, FoundEntries, FoundEntry, Search};
use crate::scheduler::searcher::Searcher;

/// The chunks in the first call and in the largest. The first is small, so that a slow store soon gives
/// a prefix.
const CALL_CHUNKS: [usize; 2] = [32, 256];
const CALLS_AT_ONCE: usize = 8;
/// The chunks in one round of a sample.
const SAMPLE: usize = 8;

/// Where the entries end that a request of `len` tokens may have without any mark.
pub(super) fn ends(searcher: &Searcher, len: u32) -> Vec<u32> {
    let chunks = (1..=len / searcher.rule.chunk).map(|count| count * searcher.rule.chunk);
    let sinks =
        searcher.classes.iter().map(|class| class.sinks).filter(|end| (1..=len).contains(end));
    Vec::from_iter(BTreeSet::from_iter(chunks.chain(sinks)))
}

impl Search<'_> {
    /// The next round's sample of `places`, evenly spread. The first round has the first and the last.
    fn spread(&self, places: Range<usize>, is_first_round: bool) -> Vec<usize> {
        let count = match self.searcher.client.abilities().reads_ranges {
            true => SAMPLE,
            false if is_first_round || places.len() < 2 => 2,
            false => return vec![places.start + places.len() / 2],
        };
        match places.len() {
            len if len <= count => places.collect(),
            len => (0..count).map(|nth| places.start + nth * (len - 1) / (count - 1)).collect(),
        }
    }

    pub(super) async fn chunks(&self) -> Result<()> {
        let mut ends = ends(self.searcher, self.len);
        // With a drafter, the last tokens have no key yet.
        while ends.pop_if(|end| self.key(*end).is_none()).is_some() {}
        let client = &self.searcher.client;
        // If a presumed chunk is missing, the load fails.
        let saves_requests =
            client.reads_are_requests() && self.searcher.recomputes && ends.len() > SAMPLE;
        if saves_requests || !client.abilities().reads_ranges {
            self.sample(&ends).await
        } else {
            self.every_chunk(&ends).await
        }
    }

    fn attention_classes(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.searcher.classes.len()).filter(|class| !self.searcher.classes[*class].recurrent)
    }

    pub(super) fn attention_at(&self, ends: impl IntoIterator<Item = u32>) -> Vec<EntryAddress> {
        ends.into_iter()
            .flat_map(|end| self.attention_classes().map(move |class| (end, class)))
            .collect()
    }

    async fn every_chunk(&self, mut ends: &[u32]) -> Result<()> {
        let ([mut count, most], mut calls) = (CALL_CHUNKS, Vec::new());
        while let Some(ends) = ends.split_off(..count.min(ends.len())).filter(|it| !it.is_empty()) {
            calls.push(self.entries(self.attention_at(ends.iter().copied())));
            count = most.min(2 * count);
        }
        // A store with a limit on its requests would serve the calls' first rounds before any second.
        let at_once = if self.searcher.client.reads_are_requests() { 1 } else { CALLS_AT_ONCE };
        let mut calls = stream::iter(calls).buffered(at_once);
        while let Some(found) = calls.try_next().await? {
            self.report(found, BTreeSet::new());
        }
        Ok(())
    }

    async fn sample(&self, ends: &[u32]) -> Result<()> {
        let classes = &self.searcher.classes;
        let Some(leader) = self.attention_classes().min_by_key(|class| !classes[*class].full)
        else {
            return Ok(());
        };
        let sinks =
            (0..ends.len()).filter(|place| !ends[*place].is_multiple_of(self.searcher.rule.chunk));
        // The first chunk is the first to expire, so it is always in the sample.
        let first_chunk = ends.binary_search(&self.searcher.rule.chunk).unwrap_or(0);
        let mut round =
            BTreeSet::from_iter(sinks.chain(self.spread(first_chunk..ends.len(), true)));
        let (mut asked, mut found, mut reach) = (BTreeSet::new(), FoundEntries::new(), 0);
        while !round.is_empty() {
            let addresses = self.attention_at(round.iter().map(|place| ends[*place]));
            let mut new = self.last_checked(self.heads(addresses).await?).await?;
            asked.append(&mut round);
            found.extend(new.clone());
            let presumed = self.presumed(ends, &asked, &found);
            // Where a failed load would end its request, a presumed chunk must at least exist.
            new.extend(if self.searcher.recomputes {
                presumed
            } else {
                self.complete(presumed, 0).await?
            });
            found.extend(new.clone());
            self.report(new, BTreeSet::new());

            // Full attention ends at its first gap. A window may resume after one.
            let has = |place: &usize| {
                found.get(&(ends[*place], leader)).is_some_and(|it| it.readable().is_some())
            };
            let chunks = asked.range(first_chunk..);
            let last = if classes[leader].full {
                chunks.take_while(|it| has(it)).last()
            } else {
                chunks.rev().find(|it| has(it))
            };
            let Some(&last) = last else { return Ok(()) };
            reach = ends[last];
            round.extend(
                asked
                    .range(last + 1..)
                    .next()
                    .into_iter()
                    .flat_map(|next| self.spread(last + 1..*next, false)),
            );
        }
        // A decoder has saved a window only for the prompt's end, which the sample may have skipped.
        let first_needed = |class: usize| self.needed_at(class, reach.min(self.len) - 1).start;
        let skipped =
            (0..ends.len()).filter(|place| !asked.contains(place)).map(|place| ends[place]);
        let mut rest = self.attention_at(skipped.filter(|end| *end < reach));
        rest.retain(|address @ &(end, class)| {
            !classes[class].full && end > first_needed(class) && !found.contains_key(address)
        });
        self.report(self.entries(rest).await?, BTreeSet::new());
        Ok(())
    }

    /// Checks the entries that end last, and all others only if one of those is incomplete.
    async fn last_checked(&self, mut found: FoundEntries) -> Result<FoundEntries> {
        let Some(&(last, _)) = found.keys().next_back() else { return Ok(found) };
        let last = found.split_off(&(last, 0));
        let (count, mut last) = (last.len(), self.checked(last).await?);
        if last.len() < count {
            found = self.checked(found).await?;
        }
        found.append(&mut last);
        Ok(found)
    }

    /// The new entries that lie between two neighbours of the sample which both have that class.
    fn presumed(
        &self,
        ends: &[u32],
        asked: &BTreeSet<usize>,
        found: &FoundEntries,
    ) -> FoundEntries {
        let (mut presumed, chunk) = (FoundEntries::new(), self.searcher.rule.chunk);
        for (&before, &after) in asked.iter().zip(asked.iter().skip(1)) {
            for class in self.attention_classes() {
                let at =
                    |place: usize| found.get(&(ends[place], class)).and_then(FoundEntry::readable);
                let (Some(_), Some(neighbour)) = (at(before), at(after)) else { continue };
                for &end in ends[before + 1..after]
                    .iter()
                    .filter(|end| !found.contains_key(&(**end, class)))
                {
                    // A writer keeps at least this much of the chunk.
                    let tokens = self.needed_at(class, end).start.max(end - chunk)..end;
                    let head = self
                        .head((end, class))
                        .filter(|head| !self.searcher.damaged.contains(*head));
                    if let Some(head) = head.filter(|_| !tokens.is_empty()) {
                        presumed.insert(
                            (end, class),
                            FoundEntry::Presumed(neighbour.like_this(head, tokens)),
                        );
                    }
                }
            }
        }
        presumed
    }

    fn needed_at(&self, class: usize, position: u32) -> Range<u32> {
        let group = self.searcher.classes[class]
            .groups
            .first()
            .and_then(|id| self.searcher.cache.group(*id));
        group.map_or(position..position, |group| group.needs(position))
    }
}
