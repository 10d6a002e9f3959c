//! Tracks which blocks each tier has announced, and queues events until the engine takes them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{BlockHash, CacheEvent, Change, EventOptions, Medium, Removed, Stored};
use crate::{CacheSpec, GroupId, Result, Retention, TokenRanges, ensure};

#[derive(Debug)]
struct Tier {
    connector: Arc<str>,
    medium: Medium,
    /// The number of live announcements that include each block. There can be several, because the
    /// tokens that are kept with a snapshot overlap the chunk that they are in. It is a B-tree
    /// because, with constant insertions and removals, a hash table takes several times the memory.
    ref_counts: BTreeMap<(GroupId, BlockHash), u32>,
}

impl Tier {
    fn event(&self, change: Change) -> CacheEvent {
        CacheEvent { connector: self.connector.clone(), medium: self.medium, change }
    }
}

#[derive(Debug, Default)]
struct State {
    events: Vec<CacheEvent>,
    tiers: Vec<Tier>,
    resets: u64,
}

/// A tier, with the number of resets that there had been when it described some blocks. After a
/// further reset, announcing or removing those blocks does nothing.
#[derive(Clone, Copy, Debug)]
pub(super) struct TierEpoch {
    tier: usize,
    resets: u64,
}

/// The result of trying to announce some blocks.
pub(super) enum AnnounceResult {
    Announced,
    Outdated,
    QueueFull,
}

/// The queue of a stack's cache events. Each connector's [`EventEmitter`](super::EventEmitter) adds
/// to it, and the scheduler driver takes from it.
#[derive(Debug)]
pub struct EventQueue {
    pub(super) block_size: u32,
    pub(super) retentions: Vec<Retention>,
    capacity: usize,
    state: Mutex<State>,
}

impl EventQueue {
    /// An empty queue. Fails if an option is out of range.
    pub fn new(options: EventOptions, cache: &CacheSpec) -> Result<Self> {
        ensure!(options.capacity > 0, Config, "the events' capacity is 0, and must be at least 1");
        Ok(Self {
            block_size: options.block_size_for(cache)?,
            retentions: cache.groups().map(|(_, group)| group.retention()).collect(),
            capacity: options.capacity,
            state: Mutex::default(),
        })
    }

    /// The number of tokens that one block hash covers.
    pub fn block_size(&self) -> u32 {
        self.block_size
    }

    /// Takes all the queued events, oldest first.
    pub fn take(&self) -> Vec<CacheEvent> {
        std::mem::take(&mut self.state.lock().events)
    }

    /// Reports every tier as cleared. Events that are still queued no longer matter, and are
    /// discarded.
    pub fn reset(&self) {
        let State { events, tiers, resets } = &mut *self.state.lock();
        *resets += 1;
        for tier in tiers.iter_mut() {
            tier.ref_counts.clear();
        }
        *events = tiers.iter().map(|tier| tier.event(Change::Cleared)).collect();
    }

    /// The index of the connector's tier, which is added if it is new.
    pub(super) fn tier(&self, connector: &str, medium: Medium) -> usize {
        let tiers = &mut self.state.lock().tiers;
        let same = |tier: &Tier| *tier.connector == *connector && tier.medium == medium;
        tiers.iter().position(same).unwrap_or_else(|| {
            tiers.push(Tier { connector: connector.into(), medium, ref_counts: BTreeMap::new() });
            tiers.len() - 1
        })
    }

    pub(super) fn epoch(&self, tier: usize) -> TierEpoch {
        TierEpoch { tier, resets: self.state.lock().resets }
    }

    /// Counts one more announcement of `blocks`, and queues events for those that are new.
    pub(super) fn store(&self, epoch: TierEpoch, blocks: &Stored) -> AnnounceResult {
        let State { events, tiers, resets } = &mut *self.state.lock();
        if epoch.resets != *resets {
            return AnnounceResult::Outdated;
        } else if events.len() >= self.capacity {
            return AnnounceResult::QueueFull;
        }
        let (tier, mut new) = (&mut tiers[epoch.tier], TokenRanges::default());
        for (index, hash) in (0..).zip(&blocks.hashes) {
            let count = tier.ref_counts.entry((blocks.group, hash.clone())).or_default();
            *count += 1;
            if *count == 1 {
                new.insert(index..index + 1);
            }
        }
        events.extend(new.iter().map(|run| tier.event(Change::Stored(part_of(blocks, run)))));
        AnnounceResult::Announced
    }

    /// Counts one announcement fewer, and queues a removal of the blocks that now have none. This
    /// ignores the capacity, and is still bounded, since there are no more removals than
    /// announcements.
    pub(super) fn remove(&self, epoch: TierEpoch, group: GroupId, mut hashes: Vec<BlockHash>) {
        let State { events, tiers, resets } = &mut *self.state.lock();
        if epoch.resets != *resets {
            return;
        }
        let tier = &mut tiers[epoch.tier];
        hashes.reverse();
        hashes.retain(|hash| {
            let Entry::Occupied(mut count) = tier.ref_counts.entry((group, hash.clone())) else {
                return false;
            };
            *count.get_mut() -= 1;
            let was_last = *count.get() == 0;
            if was_last {
                count.remove();
            }
            was_last
        });
        if !hashes.is_empty() {
            events.push(tier.event(Change::Removed(Removed { group, hashes })));
        }
    }
}

/// The event for only those of the blocks of `all` whose indices are in `blocks`.
fn part_of(all: &Stored, blocks: Range<u32>) -> Stored {
    let (first, end, size) = (blocks.start as usize, blocks.end as usize, all.block_size as usize);
    let after = all.tokens.iter().skip(end * size).chain(&all.lookahead);
    Stored {
        hashes: all.hashes[first..end].to_vec(),
        parent: all.hashes[..first].last().or(all.parent.as_ref()).cloned(),
        first_token: all.first_token + blocks.start * all.block_size,
        tokens: all.tokens.get(first * size..end * size).unwrap_or_default().to_vec(),
        lookahead: after.take(all.lookahead.len()).copied().collect(),
        adapter: all.adapter.clone(),
        ..*all
    }
}
