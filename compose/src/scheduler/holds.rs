//! Holds: the one way in which blocks are protected from reuse.
//!
//! A hold is a list of pins that a load, a save or a lease owns. Acquiring a hold queues its pins for
//! the engine, and releasing the hold queues the same blocks as unpins.

use std::collections::hash_map::Entry;
use std::ops::{AddAssign, Deref, SubAssign};

use foldhash::HashMap;
use kvrelay_core::job::Piece;
use kvrelay_core::{BlockId, CacheSpec, Coverage, Group};

use crate::messages::Pin;

/// Blocks that the engine must not reuse until `get_finished` unpins them. Add one to each block's
/// reference count before freeing any block. A block may be pinned several times.
#[derive(Debug, Default, PartialEq, Eq)]
#[must_use = "the engine must not reuse these blocks until they are unpinned"]
pub struct Pins(Vec<Pin>);

impl Deref for Pins {
    type Target = [Pin];

    fn deref(&self) -> &[Pin] {
        &self.0
    }
}

impl IntoIterator for Pins {
    type Item = Pin;
    type IntoIter = std::vec::IntoIter<Pin>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// A share of the pool in fixed point, so that pools of different sizes add up exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PoolShare(u128);

impl PoolShare {
    const WHOLE: u128 = 1 << 64;

    pub(super) fn fraction(fraction: f64) -> Self {
        Self((fraction * Self::WHOLE as f64) as u128)
    }

    fn of_block(group: &Group) -> u128 {
        Self::WHOLE / u128::from(group.num_blocks())
    }

    pub(super) fn of(cache: &CacheSpec, coverage: &Coverage) -> Self {
        let share = |(id, tokens)| {
            let group = cache.group(id)?;
            Some(group.table_span(&tokens).len() as u128 * Self::of_block(group))
        };
        Self(coverage.iter().filter_map(share).sum())
    }
}

impl AddAssign for PoolShare {
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl SubAssign for PoolShare {
    fn sub_assign(&mut self, other: Self) {
        self.0 -= other.0;
    }
}

/// Pinned blocks. A hold is not `Clone`, and only [`Holds::release`] takes it apart, so each pin
/// comes off once.
#[derive(Debug, Default)]
#[must_use]
pub(super) struct Hold(Vec<Pin>);

impl Hold {
    pub(super) fn pins(&self) -> usize {
        self.0.len()
    }
}

pub(super) fn pins_of(pieces: &[Piece]) -> impl Iterator<Item = Pin> {
    pieces
        .iter()
        .flat_map(|piece| piece.blocks().iter().map(|&block| Pin { group: piece.group(), block }))
}

/// The blocks that saves hold.
#[derive(Debug, Default)]
struct SavedBlocks {
    /// How many saves hold each, by pool and block.
    holders: HashMap<(u32, BlockId), u32>,
    share: PoolShare,
}

impl SavedBlocks {
    fn add(&mut self, group: &Group, blocks: impl ExactSizeIterator<Item = BlockId>) {
        let before = self.holders.len();
        self.holders.reserve(blocks.len());
        for block in blocks {
            *self.holders.entry((group.pool(), block)).or_default() += 1;
        }
        self.share.0 += (self.holders.len() - before) as u128 * PoolShare::of_block(group);
    }

    fn remove(&mut self, group: &Group, blocks: impl Iterator<Item = BlockId>) {
        let before = self.holders.len();
        for block in blocks {
            if let Entry::Occupied(mut holders) = self.holders.entry((group.pool(), block)) {
                *holders.get_mut() -= 1;
                if *holders.get() == 0 {
                    holders.remove();
                }
            }
        }
        self.share.0 -= (before - self.holders.len()) as u128 * PoolShare::of_block(group);
    }
}

#[derive(Debug, Default)]
pub(super) struct Holds {
    /// What the engine has yet to be told.
    pins: Vec<Pin>,
    unpins: Vec<Pin>,
    /// The pins of all holds.
    pinned: u64,
    for_saves: SavedBlocks,
}

impl Holds {
    pub(super) fn acquire(&mut self, pieces: &[Piece]) -> Hold {
        let mut hold = Hold::default();
        self.extend(&mut hold, pieces);
        hold
    }

    pub(super) fn extend(&mut self, hold: &mut Hold, pieces: &[Piece]) {
        let before = hold.0.len();
        hold.0.reserve(pieces.iter().map(|piece| piece.blocks().len()).sum());
        hold.0.extend(pins_of(pieces));
        self.pins.extend_from_slice(&hold.0[before..]);
        self.pinned += (hold.0.len() - before) as u64;
    }

    /// Tail first, so that an engine's LRU keeps a prefix's head the longest.
    pub(super) fn release(&mut self, hold: Hold) {
        self.pinned -= hold.0.len() as u64;
        self.unpins.extend(hold.0.into_iter().rev());
    }

    /// The pins that the engine has yet to put on.
    pub(super) fn take_pins(&mut self) -> Pins {
        Pins(std::mem::take(&mut self.pins))
    }

    pub(super) fn take_unpins(&mut self) -> Vec<Pin> {
        std::mem::take(&mut self.unpins)
    }

    pub(super) fn has_unpins(&self) -> bool {
        !self.unpins.is_empty()
    }

    pub(super) fn pinned(&self) -> u64 {
        self.pinned
    }

    /// Acquires a hold for a save, if `budget` has room. A block that several saves hold counts once.
    pub(super) fn acquire_for_save(
        &mut self,
        cache: &CacheSpec,
        pieces: &[Piece],
        budget: PoolShare,
    ) -> Option<Hold> {
        let by_group = pieces.iter().filter_map(|piece| {
            Some((cache.group(piece.group())?, piece.blocks().iter().copied()))
        });
        for (group, blocks) in by_group.clone() {
            self.for_saves.add(group, blocks);
        }
        if self.for_saves.share > budget {
            for (group, blocks) in by_group {
                self.for_saves.remove(group, blocks);
            }
            return None;
        }
        Some(self.acquire(pieces))
    }

    pub(super) fn release_save(&mut self, cache: &CacheSpec, hold: Hold) {
        for pins in hold.0.chunk_by(|a, b| a.group == b.group) {
            if let Some(group) = cache.group(pins[0].group) {
                self.for_saves.remove(group, pins.iter().map(|pin| pin.block));
            }
        }
        self.release(hold);
    }
}
