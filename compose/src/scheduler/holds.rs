//! Holds: the one way in which blocks are protected.

use std::collections::HashMap;
use std::ops::Deref;

use kvrelay_core::job::Piece;
use kvrelay_core::{CacheSpec, Coverage, SourceId};

use crate::messages::Pin;

/// Pins that the engine must put on before it frees any block. Count each like a reference.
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

    pub(super) fn of(cache: &CacheSpec, coverage: &Coverage) -> Self {
        let share = |(id, tokens)| {
            let group = cache.group(id)?;
            Some(
                group.table_span(&tokens).len() as u128
                    * (Self::WHOLE / u128::from(group.num_blocks())),
            )
        };
        Self(coverage.iter().filter_map(share).sum())
    }
}

/// Pinned blocks. It is not `Clone`, and only [`Holds::release`] takes it apart, so each pin
/// comes off once.
#[derive(Debug, Default)]
#[must_use]
pub(super) struct Hold(Vec<Pin>);

pub(super) fn pins_of(pieces: &[Piece]) -> impl Iterator<Item = Pin> {
    pieces
        .iter()
        .flat_map(|piece| piece.blocks().iter().map(|&block| Pin { group: piece.group(), block }))
}

#[derive(Debug, Default)]
pub(super) struct Holds {
    pins: Vec<Pin>,
    unpins: Vec<Pin>,
    pinned: u64,
    for_saves: PoolShare,
    in_quarantine: HashMap<SourceId, PoolShare>,
}

impl Holds {
    pub(super) fn take(&mut self, pieces: &[Piece]) -> Hold {
        let mut hold = Hold::default();
        self.extend(&mut hold, pieces);
        hold
    }

    pub(super) fn extend(&mut self, hold: &mut Hold, pieces: &[Piece]) {
        let before = hold.0.len();
        hold.0.extend(pins_of(pieces));
        self.pins.extend_from_slice(&hold.0[before..]);
        self.pinned += (hold.0.len() - before) as u64;
    }

    /// Tail first, so that an engine's LRU keeps a prefix's head the longest.
    pub(super) fn release(&mut self, hold: Hold) {
        self.pinned -= hold.0.len() as u64;
        self.unpins.extend(hold.0.into_iter().rev());
    }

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

    /// Charges a save to `budget`, if it has room.
    pub(super) fn charge_save(&mut self, share: PoolShare, budget: PoolShare) -> bool {
        let fits = self.for_saves.0 + share.0 <= budget.0;
        if fits {
            self.for_saves.0 += share.0;
        }
        fits
    }

    pub(super) fn refund_save(&mut self, share: PoolShare) {
        self.for_saves.0 -= share.0;
    }

    pub(super) fn quarantine(&mut self, source: SourceId, share: PoolShare) {
        self.in_quarantine.entry(source).or_default().0 += share.0;
    }

    pub(super) fn end_quarantine(&mut self, source: SourceId, share: PoolShare) {
        self.in_quarantine.entry(source).or_default().0 -= share.0;
    }

    pub(super) fn quarantined(&self, source: SourceId) -> PoolShare {
        self.in_quarantine.get(&source).copied().unwrap_or_default()
    }
}
