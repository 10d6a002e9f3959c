use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::cache::check_span;
use crate::{BlockId, Group, GroupId, Result, error};

/// A range of tokens of one group, with the logical blocks that hold it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    group: GroupId,
    tokens: Range<u32>,
    blocks: Vec<BlockId>,
}

impl Piece {
    pub(crate) fn new(
        id: GroupId,
        group: &Group,
        tokens: Range<u32>,
        blocks: Vec<BlockId>,
    ) -> Result<Self> {
        let piece = Self { group: id, tokens, blocks };
        piece.check(group)?;
        Ok(piece)
    }

    /// Its group.
    pub fn group(&self) -> GroupId {
        self.group
    }

    /// Its tokens.
    pub fn tokens(&self) -> Range<u32> {
        self.tokens.clone()
    }

    /// The blocks under its tokens, in order.
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// Returns the place of its first block in the block table.
    pub(super) fn check(&self, group: &Group) -> Result<u32> {
        check_span(group, &self.tokens, self.blocks.iter().map(|block| block.get()))
            .map_err(|error| error!(Misuse, "group {}: {error}", self.group))
    }
}
