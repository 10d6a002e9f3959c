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

    /// The KV cache group that the tokens belong to.
    pub fn group(&self) -> GroupId {
        self.group
    }

    /// The tokens, counted from the start of the request.
    pub fn tokens(&self) -> Range<u32> {
        self.tokens.clone()
    }

    /// The blocks that hold the tokens, in order.
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// Checks that the blocks span the tokens, and returns the first block's position in the
    /// request's block table.
    pub(super) fn check(&self, group: &Group) -> Result<u32> {
        check_span(group, &self.tokens, self.blocks.iter().map(|block| block.get()))
            .map_err(|error| error!(Misuse, "group {}: {error}", self.group))
    }
}
