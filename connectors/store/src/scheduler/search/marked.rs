//! Finds a request's snapshots and tails through their [marks](crate::format::marks).
//!
//! Only a late snapshot gives a long hit. So the search goes backwards from where the attention KV ends,
//! and stops at the first stretch with a hit.

use std::collections::BTreeSet;
use std::ops::Range;

use kvrelay_core::{Coverage, Result, hit};

use super::Search;
use crate::format::marks::{self, ListedEnd, SPAN_TOKENS, STRETCH_TOKENS, Stretch, StretchMark};
use crate::{ObjectName, Read};

/// Where each read is a request: how many more stretches each round asks for.
const STRETCHES_IN_ROUND: [u32; 3] = [4, 16, 64];
/// How many marked stretches are searched at once, in each round. The first number covers all tails of
/// a conversation: the last two replies' ends, and the last prompt's with and without a lookahead.
const MARKED_IN_ROUND: [usize; 3] = [4, 12, 48];

type MarkedStretch = (Stretch, StretchMark);

impl Search<'_> {
    /// The stretches among `tokens` that have a mark.
    pub(super) async fn stretch_marks(&self, tokens: Range<u32>) -> Result<Vec<MarkedStretch>> {
        let Some((_, class)) = self.searcher.marked_class() else { return Ok(Vec::new()) };
        let stretches = Vec::from_iter(Stretch::over(tokens, |at| self.key(at)));
        let names = stretches.iter().map(|stretch| stretch.mark(class, self.searcher.namespace));
        let reads = Vec::from_iter(names.map(StretchMark::read));
        let mut marked = Vec::new();
        for ((stretch, read), bytes) in
            stretches.into_iter().zip(&reads).zip(self.get(&reads).await?)
        {
            let Some(bytes) = bytes else { continue };
            self.note_used([read.name], stretch.tokens().start);
            marked.push((
                stretch,
                StretchMark::parse(read.name, &bytes).unwrap_or(StretchMark::SharedSpans),
            ));
        }
        Ok(marked)
    }

    /// `marked` has the marks of all the request's stretches, unless each read is a request.
    pub(super) async fn marked_entries(&self, mut marked: Vec<MarkedStretch>) -> Result<()> {
        let Some((_, class)) = self.searcher.marked_class() else { return Ok(()) };
        let mut end = self.last_useful_position();
        marked.retain(|(stretch, _)| stretch.tokens().start < end);
        let is_costly = self.searcher.client.reads_are_requests();
        let mut further_back =
            STRETCHES_IN_ROUND.into_iter().take(if class.recurrent { usize::MAX } else { 1 });
        // Only a search for replaced tails needs more than the last snapshot.
        let last_alone = (is_costly && !self.searcher.rule.replies).then_some(1);
        for most in last_alone.into_iter().chain(MARKED_IN_ROUND) {
            while is_costly
                && marked.is_empty()
                && let Some(stretches) = further_back.next()
            {
                let tokens = (stretches * STRETCH_TOKENS).max(self.searcher.rule.chunk);
                let start = end.saturating_sub(tokens) / STRETCH_TOKENS * STRETCH_TOKENS;
                (marked, end) = (self.stretch_marks(start..end).await?, start);
            }
            let searched = marked.split_off(marked.len().saturating_sub(most));
            self.entries_at(self.likely_ends(&searched).await?).await?;
            // Without recurrent state, the chunks give a hit that no earlier tail can lengthen.
            if !class.recurrent
                || searched.first().is_some_and(|(first, _)| self.hit() > first.tokens().start)
            {
                break;
            }
        }
        Ok(())
    }

    /// An entry is of no use without the attention KV of the chunks before it.
    fn last_useful_position(&self) -> u32 {
        if self.searcher.classes.iter().all(|class| class.recurrent) {
            return self.len;
        }
        let chunk = self.searcher.rule.chunk;
        let found = self.progress.lock().coverage.iter().map(|(_, tokens)| tokens.end).max();
        self.len.min(found.unwrap_or(0) / chunk * chunk + chunk)
    }

    /// The longest hit that the entries found so far give.
    fn hit(&self) -> u32 {
        let (cache, found) = (&self.searcher.cache, &self.progress.lock().coverage);
        hit::resume_point(cache, &Coverage::new(), &[found], self.longest_hit())
    }

    /// A prefiller with recurrent state may stop a token early, and then needs an earlier snapshot.
    fn longest_hit(&self) -> u32 {
        self.searcher.cache.longest_hit(self.len.saturating_sub(1))
    }

    /// The positions of the request's own entries in a mark's list.
    fn listed_ends(&self, (stretch, mark): &MarkedStretch) -> Vec<u32> {
        let StretchMark::Listed(list) = mark else { return Vec::new() };
        let is_ours = |end: &&ListedEnd| {
            stretch.tokens().contains(&end.position.wrapping_sub(1))
                && self
                    .key(end.position)
                    .is_some_and(|key| ListedEnd::new(end.position, key) == **end)
        };
        list.iter().filter(is_ours).map(|end| end.position).collect()
    }

    /// The positions in `stretches` at which the request may have marked entries.
    ///
    /// Of two engines that write a list at once, one's entry may be left out. So a list spares only the
    /// spans up to the last listed entry that can give a hit.
    async fn likely_ends(&self, stretches: &[MarkedStretch]) -> Result<Vec<u32>> {
        let Some((_, class)) = self.searcher.marked_class() else { return Ok(Vec::new()) };
        let mut ends = BTreeSet::from_iter(stretches.iter().flat_map(|it| self.listed_ends(it)));
        let usable = ..=self.longest_hit().min(self.last_useful_position());
        let last_usable = ends.range(usable).next_back().copied();
        let (namespace, mut spans) = (self.searcher.namespace, Vec::new());
        for (stretch, mark) in stretches {
            let has_listed =
                |tokens: &Range<u32>| ends.range(tokens.start + 1..=tokens.end).count() > 0;
            let start = last_usable.filter(|_| has_listed(&stretch.tokens())).unwrap_or(0);
            let unlisted =
                |span: &Range<u32>| (start..self.len).contains(&span.start) && !has_listed(span);
            spans.extend(stretch.spans().filter(unlisted).filter_map(|span| {
                let name = match mark {
                    StretchMark::SharedSpans => stretch.shared_span_mark(class, namespace, &span),
                    _ => marks::of_span(class, namespace, self.key(span.start)?, &span),
                };
                Some((name, (stretch, span)))
            }));
        }
        // The mark of that entry's own span cannot show a second entry, and a block may end with the span.
        ends.extend(last_usable.map(|end| end.next_multiple_of(SPAN_TOKENS)));
        for (name, (stretch, span)) in self.existing(spans).await? {
            self.note_used([name, stretch.shared_span_mark(class, namespace, &span)], span.start);
            ends.extend(span.map(|last_token| last_token + 1));
        }
        Ok(ends
            .into_iter()
            .filter(|end| class.recurrent || !self.searcher.is_asked_for(*end))
            .collect())
    }

    /// Reports the marked class's entries at `ends`, with the other classes' KV up to each.
    async fn entries_at(&self, ends: Vec<u32>) -> Result<()> {
        let Some((marked, _)) = self.searcher.marked_class() else { return Ok(()) };
        let heads = self.heads(ends.into_iter().map(|end| (end, marked)).collect()).await?;
        let inner = Vec::from_iter(
            heads.keys().map(|(end, _)| *end).filter(|end| !self.searcher.is_asked_for(*end)),
        );
        let mut others = self.attention_at(inner.iter().copied());
        others.retain(|(_, class)| *class != marked);
        let tail_marks = inner.iter().filter(|_| self.searcher.rule.replies);
        let tail_marks = tail_marks
            .filter_map(|end| Some((self.searcher.tail_mark(self.key(*end)?)?, *end)))
            .collect();
        let (mut found, others, tails) = tokio::try_join!(biased; self.checked(heads), self.entries(others), self.existing(tail_marks))?;
        found.extend(others);
        tails.iter().for_each(|(name, end)| self.note_used([*name], *end));
        self.report(found, tails.into_iter().map(|(_, end)| end).collect());
        Ok(())
    }

    /// Those of `marks` that the store has.
    async fn existing<T>(&self, marks: Vec<(ObjectName, T)>) -> Result<Vec<(ObjectName, T)>> {
        let answers =
            self.get(&Vec::from_iter(marks.iter().map(|(name, _)| Read::new(*name, 0..1)))).await?;
        Ok(marks.into_iter().zip(answers).filter_map(|(mark, bytes)| bytes.map(|_| mark)).collect())
    }
}
