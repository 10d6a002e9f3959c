use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{BlockId, Group, GroupId, MAX_TOKENS, Result, ensure, error};

/// A range of tokens of one group, with the logical blocks that hold it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    group: GroupId,
    tokens: Range<u32>,
    blocks: Vec<BlockId>,
}

impl Piece {
    #[doc(hidden)]
    pub fn new(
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

/// Checks that `blocks` are as many as `tokens` span, and lie in the pool. Returns the place of
/// the first in the block table.
pub(crate) fn check_span(
    group: &Group,
    tokens: &Range<u32>,
    blocks: impl ExactSizeIterator<Item = u32>,
) -> Result<u32> {
    let most = if group.is_recurrent() { 1 } else { MAX_TOKENS };
    ensure!(
        tokens.end <= 2 * MAX_TOKENS && (1..=most as usize).contains(&tokens.len()),
        Protocol,
        "the tokens are {tokens:?}, and a piece has 1 to {most}"
    );
    let span = group.table_span(tokens);
    ensure!(
        blocks.len() == span.len(),
        Protocol,
        "{} blocks are given for tokens {tokens:?}, which span {}",
        blocks.len(),
        span.len()
    );
    let highest = blocks.max().unwrap_or(0);
    ensure!(
        highest < group.num_blocks(),
        Protocol,
        "block {highest} is outside the pool: num_blocks is {}",
        group.num_blocks()
    );
    Ok(span.start)
}
