//! From tokens to the blocks that hold them.

use std::ops::Range;

use kvrelay_core::job::Piece;
use kvrelay_core::{BlockId, CacheSpec, Coverage, GroupId, Result, driver, ensure, error};

/// A request's block tables, one for each group, however the engine keeps them.
pub trait BlockTables {
    /// The block at `place` in the table of `group`. A null or scratch block is `None`.
    ///
    /// For a recurrent group, only a load calls this, to find the block that is to receive the
    /// state. Saves take a state's block from a [`Snapshot`].
    fn block(&self, group: GroupId, place: u32) -> Option<BlockId>;
}

impl<Entry: Copy + Into<Option<BlockId>>> BlockTables for Vec<Vec<Entry>> {
    fn block(&self, group: GroupId, place: u32) -> Option<BlockId> {
        (*self.get(group.index())?.get(place as usize)?).into()
    }
}

/// For a request that has no blocks.
impl BlockTables for () {
    fn block(&self, _: GroupId, _: u32) -> Option<BlockId> {
        None
    }
}

/// A block that holds a recurrent (Mamba) group's state or a ring at some position, and that the
/// engine will not write again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Snapshot {
    group: GroupId,
    block: BlockId,
    position: u32,
}

impl Snapshot {
    /// `block` holds the state of `group` after exactly `position` tokens.
    pub fn new(group: GroupId, block: BlockId, position: u32) -> Self {
        Self { group, block, position }
    }

    /// The number of tokens after which the state was taken.
    pub fn position(&self) -> u32 {
        self.position
    }

    /// The snapshot as a piece, if it is of a recurrent group and lies within `computed` tokens.
    pub(super) fn piece(&self, cache: &CacheSpec, computed: u32) -> Result<Piece> {
        let Self { group: id, block, position } = *self;
        let group = cache.group(id).filter(|group| group.is_recurrent());
        let group = group.ok_or_else(|| {
            error!(Misuse, "a snapshot is of group {id}, which is no recurrent group")
        })?;
        ensure!(
            (1..=computed).contains(&position),
            Misuse,
            "a snapshot is at token {position}, and {computed} are computed"
        );
        driver::piece(id, group, position - 1..position, vec![block])
    }
}

/// Finds the blocks of token ranges: first among the `known` pieces, then in the engine's tables.
pub(super) struct BlockFinder<'a> {
    pub(super) cache: &'a CacheSpec,
    pub(super) known: [&'a [Piece]; 2],
    pub(super) tables: &'a dyn BlockTables,
}

impl BlockFinder<'_> {
    pub(super) fn pieces(&self, coverage: &Coverage) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        for (id, tokens) in coverage.iter() {
            if self.cache.group(id).is_some_and(|group| group.is_recurrent()) {
                for token in tokens {
                    pieces.push(self.piece(id, token..token + 1)?);
                }
            } else {
                pieces.push(self.piece(id, tokens)?);
            }
        }
        Ok(pieces)
    }

    /// The end of `tokens` for which the engine's table has blocks without a gap.
    pub(super) fn end_with_blocks(&self, id: GroupId, tokens: Range<u32>) -> Range<u32> {
        let Some(group) = self.cache.group(id) else { return tokens };
        let gap = group.table_span(&tokens).rfind(|place| self.tables.block(id, *place).is_none());
        gap.map_or(tokens.start, |place| ((place + 1) * group.block_size()).min(tokens.end))
            ..tokens.end
    }

    fn piece(&self, id: GroupId, tokens: Range<u32>) -> Result<Piece> {
        let group = self.cache.group(id).ok_or_else(|| error!(Misuse, "there is no group {id}"))?;
        // Two states may have the same place in the table and yet lie in different blocks.
        let relevant = |piece: &&Piece| {
            piece.group() == id && (!group.is_recurrent() || piece.tokens() == tokens)
        };
        let known: Vec<_> = self
            .known
            .into_iter()
            .flatten()
            .filter(relevant)
            .map(|piece| (group.table_span(&piece.tokens()).start, piece.blocks()))
            .collect();
        let block = |place: u32| {
            let known = known.iter().find_map(|(first, blocks)| {
                blocks.get(place.checked_sub(*first)? as usize).copied()
            });
            known.or_else(|| self.tables.block(id, place)).ok_or_else(|| {
                error!(Misuse, "the table of group {id} has no block at place {place}")
            })
        };
        let places = group.table_span(&tokens);
        let mut blocks = Vec::with_capacity(places.len());
        for place in places {
            blocks.push(block(place)?);
        }
        driver::piece(id, group, tokens, blocks)
    }
}

pub(super) fn coverage_of(pieces: &[Piece]) -> impl Iterator<Item = (GroupId, Range<u32>)> {
    pieces.iter().map(|piece| (piece.group(), piece.tokens()))
}
