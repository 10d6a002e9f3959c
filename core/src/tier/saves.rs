//! Chooses where a request has entries to save, and groups those entries into saves.

use std::collections::BTreeSet;

use crate::connector::{FinishInfo, Progress, RequestView};
use crate::{CacheSpec, Coverage, GroupId, Retention, TransferParams};

const ENTRIES_PER_SAVE: usize = 32;
/// One save holds at most this fraction of the smallest pool's blocks.
const SAVES_PER_POOL: usize = 8;

/// Which of a request's tokens a tier saves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SaveRule {
    /// The tokens of a chunk.
    pub chunk: u32,
    /// Whether the tier also saves generated tokens, and the tails of the prompt and the reply.
    pub replies: bool,
}

impl SaveRule {
    /// Saves the prompt's whole chunks of `chunk` tokens, and its state snapshots.
    pub fn new(chunk: u32) -> Self {
        Self { chunk, replies: false }
    }

    /// Sets [`replies`](Self::replies).
    #[must_use]
    pub fn with_replies(self, replies: bool) -> Self {
        Self { replies, ..self }
    }
}

/// A position at which a request has entries to save. [`CacheSpec::worth_keeping`] says which
/// tokens each group saves there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SavePoint {
    /// The number of tokens before it.
    pub position: u32,
    /// Whether the entries are a *tail*: they are saved only because a prompt or a reply ends there.
    /// A request that finds several tails of its own text needs only the last.
    pub is_tail: bool,
}

/// Finds the positions at which a request has new entries for a tier to save. Use one for each
/// attempt of the request.
#[derive(Debug, Default)]
pub struct SavePoints {
    tokens_done: u32,
    snapshots_done: BTreeSet<(GroupId, u32)>,
}

impl SavePoints {
    /// For `computed`: the points that are new since the last call, in order. They are the ends of
    /// whole chunks and of [sinks](crate::Group::sinks), the positions of state snapshots and, with
    /// replies, the prompt's end. None lies past the request's `max_offload_tokens`. A position is
    /// returned again if a snapshot there becomes available later.
    pub fn after_step(
        &mut self,
        request: &RequestView,
        progress: &Progress<'_>,
        cache: &CacheSpec,
        rule: SaveRule,
    ) -> Vec<SavePoint> {
        let before = self.tokens_done;
        let points =
            self.regular(request, progress.tokens().end, progress.available(), cache, rule);
        // Attention KV is of no use at a position that has no recurrent state.
        let has_state = cache.groups().any(|(_, group)| group.retention() == Retention::Recurrent);
        // A drafter's KV for the prompt's last token depends on the reply, which may be replaced.
        let prompt = request.prompt_len();
        let ends = [prompt.saturating_sub(request.lookahead()), prompt];
        let tails = ends.into_iter().filter(|_| rule.replies && !has_state && before < prompt);
        let is_new = |end: &u32| (before + 1..=self.tokens_done).contains(end);
        with_tails(points, tails.map(|end| cache.last_tier_hit(end)).filter(is_new), cache, rule)
    }

    /// For `request_finished`: the position of the final recurrent state and, with replies, the
    /// reply's end.
    pub fn at_finish(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
        cache: &CacheSpec,
        rule: SaveRule,
    ) -> Vec<SavePoint> {
        let Some(end) = finish.end().filter(|_| rule.replies) else {
            // No later turn continues a reply that was aborted.
            let rule = rule.with_replies(false);
            return with_tails(
                self.regular(request, 0, finish.available(), cache, rule),
                [],
                cache,
                rule,
            );
        };
        // `after_step` has returned the tails up to `tails_done`, which can be short of the prompt's
        // end. For example, a drafter's key for the prompt's end needs the reply's first token, and
        // no step follows a reply of one token.
        let tails_done = self.tokens_done.min(request.prompt_len());
        let mut points = self.regular(request, end, finish.available(), cache, rule);
        let end = cache.last_tier_hit(end);
        points.retain(|point| *point <= end || point.is_multiple_of(rule.chunk));
        let mut states = cache.groups().filter(|(_, it)| it.retention() == Retention::Recurrent);
        let is_tail = match states.next() {
            Some(_) => points.remove(&end),
            None => tails_done < end && end <= self.tokens_done,
        };
        with_tails(points, is_tail.then_some(end), cache, rule)
    }

    /// The positions of a tier that saves prompts only. Call it from `computed`, and once more from
    /// `request_finished` with a `computed` of 0. [`after_step`](Self::after_step) and
    /// [`at_finish`](Self::at_finish) do the same for any [`SaveRule`].
    pub fn advance(
        &mut self,
        request: &RequestView,
        computed: u32,
        available: &Coverage,
        cache: &CacheSpec,
        chunk: u32,
    ) -> Vec<u32> {
        Vec::from_iter(self.regular(request, computed, available, cache, SaveRule::new(chunk)))
    }

    /// The new ends of chunks and of sinks, and the positions of new snapshots.
    fn regular(
        &mut self,
        request: &RequestView,
        computed: u32,
        available: &Coverage,
        cache: &CacheSpec,
        rule @ SaveRule { chunk, .. }: SaveRule,
    ) -> BTreeSet<u32> {
        // The driver limits `available` too, but not for a request that is handed off, because the
        // decoder needs the whole prompt.
        let limit = tokens_to_save(request, rule);
        let (done, end) = (self.tokens_done, computed.min(limit));
        let chunks = |tokens: u32| tokens.checked_div(chunk).unwrap_or(0);
        let mut points: BTreeSet<_> = (chunks(done) + 1..=chunks(end)).map(|n| n * chunk).collect();
        points.extend(cache.sink_ends().filter(|point| (done + 1..=end).contains(point)));
        self.tokens_done = done.max(end);
        for (id, _) in cache.groups().filter(|(_, group)| group.retention() == Retention::Recurrent)
        {
            let snapshots = available.group(id).within(0..limit).flatten().map(|last| last + 1);
            points.extend(snapshots.filter(|point| self.snapshots_done.insert((id, *point))));
        }
        points
    }
}

/// Joins `regular` points and `tails`. An entry that ends a chunk or the sinks is no tail.
fn with_tails(
    regular: BTreeSet<u32>,
    tails: impl IntoIterator<Item = u32>,
    cache: &CacheSpec,
    rule: SaveRule,
) -> Vec<SavePoint> {
    let tails = tails.into_iter().map(|position| SavePoint {
        position,
        is_tail: !position.is_multiple_of(rule.chunk)
            && cache.sink_ends().all(|end| end != position),
    });
    let regular = regular.into_iter().map(|position| SavePoint { position, is_tail: false });
    let mut points: Vec<_> = regular.chain(tails).collect();
    points.sort_by_key(|point| point.position);
    points.dedup();
    points
}

/// How many of the request's tokens a tier may save now, given its `max_offload_tokens`.
pub(super) fn tokens_to_save(request: &RequestView, rule: SaveRule) -> u32 {
    if request.params().flag(TransferParams::DROP_CACHE_SALT) == Ok(true) {
        return 0;
    }
    let limit = request.params().number(TransferParams::MAX_OFFLOAD_TOKENS).unwrap_or(Some(0));
    let with_keys = (request.tokens().len() as u32).saturating_sub(request.lookahead());
    let tokens = if rule.replies { with_keys } else { request.prompt_len() };
    u64::from(tokens).min(limit.unwrap_or(u64::MAX)) as u32
}

/// Groups `entries` into saves, in order. `reads` returns the tokens of one entry, and each save
/// comes with the tokens of all its entries.
///
/// A save pins its blocks until all its entries are copied, so small saves free blocks sooner. Each
/// has at most 32 entries and an eighth of the smallest pool, unless a single entry is larger.
pub fn split_into_saves<T>(
    cache: &CacheSpec,
    entries: impl IntoIterator<Item = T>,
    reads: impl Fn(&T) -> Coverage,
) -> Vec<(Coverage, Vec<T>)> {
    let pool = cache.groups().map(|(_, group)| group.num_blocks() as usize).min().unwrap_or(0);
    let (mut saves, mut blocks) = (Vec::<(Coverage, Vec<T>)>::new(), 0);
    for entry in entries {
        let read = reads(&entry);
        let spans =
            read.iter().filter_map(|(id, tokens)| Some(cache.group(id)?.table_span(&tokens)));
        let more: usize = spans.map(|span| span.len()).sum();
        blocks += more;
        match saves.last_mut() {
            Some((coverage, save))
                if save.len() < ENTRIES_PER_SAVE && blocks * SAVES_PER_POOL <= pool =>
            {
                coverage.extend(read.iter());
                save.push(entry);
            }
            _ => {
                blocks = more;
                saves.push((read, vec![entry]));
            }
        }
    }
    saves
}
