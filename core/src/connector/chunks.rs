//! What tiers that keep prompts in chunks have in common.

use std::collections::BTreeSet;

use super::RequestView;
use crate::{CacheSpec, Coverage, GroupId, TransferParams};

const ENTRIES_PER_SAVE: usize = 32;
const SAVES_PER_POOL: usize = 8;

/// Finds the positions at which one attempt of a request has something new to keep.
#[derive(Debug, Default)]
pub struct SavePoints {
    chunks_done: u32,
    snapshots_done: BTreeSet<(GroupId, u32)>,
}

impl SavePoints {
    /// In order: the ends of the prompt's whole chunks within `computed` tokens, and its `available`
    /// state snapshots. None is given twice for the same reason, or lies past the request's
    /// `max_offload_tokens`.
    /// [`CacheSpec::worth_keeping`] says what each group keeps there.
    pub fn advance(
        &mut self,
        request: &RequestView,
        computed: u32,
        available: &Coverage,
        cache: &CacheSpec,
        chunk: u32,
    ) -> Vec<u32> {
        // The driver limits `available` too, except at a handoff, whose lease needs all of it.
        let limit = request.params().number(TransferParams::MAX_OFFLOAD_TOKENS).unwrap_or(Some(0));
        let prompt = u64::from(request.prompt_len()).min(limit.unwrap_or(u64::MAX)) as u32;
        let chunks = computed.min(prompt).checked_div(chunk).unwrap_or(0);
        let mut points: BTreeSet<_> = (self.chunks_done + 1..=chunks).map(|n| n * chunk).collect();
        self.chunks_done = self.chunks_done.max(chunks);
        for (id, _) in cache.groups().filter(|(_, group)| group.is_recurrent()) {
            let snapshots = available.group(id).within(0..prompt).flatten().map(|last| last + 1);
            points.extend(snapshots.filter(|point| self.snapshots_done.insert((id, *point))));
        }
        points.into_iter().collect()
    }
}

/// Deals `entries` out to saves in order, given what each `reads`. A save ends as a whole, so a
/// smaller one frees its blocks sooner: each has at most 32 entries and an eighth of the smallest
/// pool, unless one entry is larger.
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
