//! Chooses where a prompt has entries to save, and groups those entries into saves.

use std::collections::BTreeSet;

use crate::connector::RequestView;
use crate::{CacheSpec, Coverage, GroupId, Retention, TransferParams};

const ENTRIES_PER_SAVE: usize = 32;
/// One save holds at most this fraction of the smallest pool's blocks.
const SAVES_PER_POOL: usize = 8;

/// Finds the positions at which a request has new entries for a tier to save. Use one for each
/// attempt of the request.
#[derive(Debug, Default)]
pub struct SavePoints {
    tokens_done: u32,
    snapshots_done: BTreeSet<(GroupId, u32)>,
}

impl SavePoints {
    /// Returns the positions that are new since the last call, in order: the ends of the prompt's
    /// whole chunks and of its [sinks](crate::Group::sinks) within its first `computed` tokens, and
    /// the positions of its `available` state snapshots. None lies past the request's
    /// `max_offload_tokens`. A position is returned again if a snapshot there becomes available
    /// later.
    ///
    /// Call it from `computed`, and once more from `request_finished` with a `computed` of 0, which
    /// finds the final recurrent state. [`CacheSpec::worth_keeping`] says which tokens each group
    /// saves at a position.
    pub fn advance(
        &mut self,
        request: &RequestView,
        computed: u32,
        available: &Coverage,
        cache: &CacheSpec,
        chunk: u32,
    ) -> Vec<u32> {
        // The driver limits `available` too, but not for a request that is handed off, because the
        // decoder needs the whole prompt.
        let prompt = tokens_to_save(request);
        let (done, end) = (self.tokens_done, computed.min(prompt));
        let chunks = |tokens: u32| tokens.checked_div(chunk).unwrap_or(0);
        let mut points: BTreeSet<_> = (chunks(done) + 1..=chunks(end)).map(|n| n * chunk).collect();
        points.extend(cache.sink_ends().filter(|point| (done + 1..=end).contains(point)));
        self.tokens_done = done.max(end);
        for (id, _) in cache.groups().filter(|(_, group)| group.retention() == Retention::Recurrent)
        {
            let snapshots = available.group(id).within(0..prompt).flatten().map(|last| last + 1);
            points.extend(snapshots.filter(|point| self.snapshots_done.insert((id, *point))));
        }
        points.into_iter().collect()
    }
}

/// How many of the prompt's tokens a tier may save, given the request's `max_offload_tokens`.
pub(super) fn tokens_to_save(request: &RequestView) -> u32 {
    let limit = request.params().number(TransferParams::MAX_OFFLOAD_TOKENS).unwrap_or(Some(0));
    u64::from(request.prompt_len()).min(limit.unwrap_or(u64::MAX)) as u32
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
