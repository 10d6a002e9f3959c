//! Cache groups: their block sizes and limits.

mod serialised;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::geometry::TokenShare;
use crate::{BlockId, KernelBlockId, MAX_TOKENS, Result, Retention, ensure};

const MAX_GROUPS: usize = 256;
/// The planner's work grows with the size of a kernel page, however short the request is.
const MAX_KERNEL_TOKENS: u32 = 1 << 20;

/// A KV cache group, as in vLLM: layers that share a retention rule and a block table.
///
/// The engine allocates *logical* blocks, and lists those in its block tables. An attention kernel
/// may index smaller *kernel* blocks, a whole number of which make up a logical block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "serialised::Serialised", into = "serialised::Serialised")]
pub struct Group {
    retention: Retention,
    rank_block_size: u32,
    kernel_block_size: u32,
    num_blocks: u32,
    pool: u32,
    opaque: bool,
    dcp: u32,
    interleave: u32,
    /// Set only in a rank's layout.
    context_rank: u32,
    /// What the opaque layers of all ranks call for. It is set only in an engine's layout.
    granule: u32,
}

impl Group {
    /// A group whose logical blocks hold `block_size` tokens, in a pool of `num_blocks` blocks.
    pub fn new(retention: Retention, block_size: u32, num_blocks: u32) -> Self {
        Self {
            retention,
            rank_block_size: block_size,
            kernel_block_size: block_size,
            num_blocks,
            pool: 0,
            opaque: false,
            dcp: 1,
            interleave: 1,
            context_rank: 0,
            granule: 1,
        }
    }

    /// Splits each logical block into kernel blocks of `tokens`. By default it is not split.
    #[must_use]
    pub fn with_kernel_blocks(mut self, tokens: u32) -> Self {
        self.kernel_block_size = tokens;
        self
    }

    /// Takes the group's block ids from `pool` (default 0). A block id belongs to one group of its
    /// pool at a time, so those groups may use the same bytes for the same id.
    #[must_use]
    pub fn in_pool(mut self, pool: u32) -> Self {
        self.pool = pool;
        self
    }

    /// Divides the group's tokens among `dcp` ranks, which take turns with `interleave` tokens
    /// each (decode context parallelism). Each rank then says which it is, with
    /// [`context_rank`](crate::geometry::RankLayoutBuilder::context_rank).
    ///
    /// The sizes given to [`new`](Self::new) and [`with_kernel_blocks`](Self::with_kernel_blocks)
    /// are those on one rank, and `interleave` must divide the first. One entry of the block table
    /// covers `dcp` times as many tokens.
    #[must_use]
    pub fn with_context_parallel(mut self, dcp: u32, interleave: u32) -> Self {
        (self.dcp, self.interleave) = (dcp, if dcp == 1 { 1 } else { interleave });
        self
    }

    /// Makes the group's [granule](Self::granule) a kernel block, whatever its layers are.
    ///
    /// An [opaque part](crate::geometry::Part::opaque) does not need this. Engines of the first
    /// release always set it with such parts, and pair only with engines that do.
    #[must_use]
    pub fn with_opaque_pages(mut self) -> Self {
        self.opaque = true;
        self
    }

    /// The group's retention rule.
    pub fn retention(&self) -> Retention {
        self.retention
    }

    /// Whether the group keeps one state, and not KV for each token. A [ring](Retention::Ring)
    /// counts as such a state.
    pub fn is_recurrent(&self) -> bool {
        matches!(self.retention, Retention::Recurrent | Retention::Ring(_))
    }

    /// Tokens in a logical block, which is one entry of a block table. Under context parallelism it
    /// counts the tokens of all ranks.
    pub fn block_size(&self) -> u32 {
        self.rank_block_size.saturating_mul(self.dcp)
    }

    /// The tokens of a logical block that one rank has. Without context parallelism, that is all.
    pub fn rank_block_size(&self) -> u32 {
        self.rank_block_size
    }

    /// The number of ranks that divide the group's tokens, and their interleave. See
    /// [`with_context_parallel`](Self::with_context_parallel).
    pub fn context_parallel(&self) -> (u32, u32) {
        (self.dcp, self.interleave)
    }

    /// Tokens in a kernel block on one rank.
    pub fn kernel_block_size(&self) -> u32 {
        self.kernel_block_size
    }

    /// The number of logical blocks in the group's pool.
    pub fn num_blocks(&self) -> u32 {
        self.num_blocks
    }

    /// The pool that the group's block ids come from.
    pub fn pool(&self) -> u32 {
        self.pool
    }

    /// The logical block that holds a kernel block.
    pub fn logical_block(&self, block: KernelBlockId) -> BlockId {
        BlockId::new(block.get() / self.kernel_blocks().max(1))
    }

    /// The indices of the block table entries that hold `tokens`. With blocks of 16, the tokens
    /// `20..40` give `1..3`. A ring's only block is at index 0.
    pub fn table_span(&self, tokens: &Range<u32>) -> Range<u32> {
        match self.retention {
            Retention::Ring(_) => 0..u32::from(!tokens.is_empty()),
            _ => span(tokens, self.block_size().max(1)),
        }
    }

    /// The unit, in tokens, in which a load of this group can be divided between two connectors. It
    /// is 1, unless attention pages are opaque: those move only whole.
    ///
    /// Only the ranks know their pages. So ask the groups of a
    /// [`CacheLayout`](crate::geometry::CacheLayout), as a connector gets it in `attach`.
    pub fn granule(&self) -> u32 {
        match self.opaque {
            _ if self.is_recurrent() => 1,
            true => self.kernel_block_size,
            false => self.granule,
        }
    }

    /// `tokens` widened to whole kernel blocks of this rank. Copying part of a page can take
    /// thousands of tiny copies, where the whole page takes one.
    pub(crate) fn whole_pages(&self, tokens: &Range<u32>) -> Range<u32> {
        if self.is_recurrent() {
            return tokens.clone();
        }
        let (share, size) = (self.token_share(), self.kernel_block_size);
        share.tokens_of_pages(&share.pages(tokens, size), size)
    }

    pub(crate) fn kernel_blocks(&self) -> u32 {
        self.rank_block_size / self.kernel_block_size.max(1)
    }

    /// The tokens of the rank in whose layout this group is.
    pub(crate) fn token_share(&self) -> TokenShare {
        TokenShare::new(self.context_rank, self.dcp, self.interleave).unwrap_or_default()
    }

    pub(crate) fn on_context_rank(self, rank: u32) -> Self {
        Self { context_rank: if self.dcp == 1 { 0 } else { rank }, ..self }
    }

    /// The group without what a layout has added to it.
    pub(crate) fn as_declared(&self) -> Self {
        Self { context_rank: 0, granule: 1, ..*self }
    }

    pub(super) fn set_granule(&mut self, tokens: u32) {
        self.granule = tokens;
    }

    fn check(&self) -> Result<()> {
        self.check_context_parallel()?;
        let Self { rank_block_size, kernel_block_size, .. } = *self;
        let block_size = self.block_size();
        ensure!(
            (1..=MAX_TOKENS).contains(&block_size),
            Config,
            "block_size is {block_size}, outside 1 to {MAX_TOKENS}"
        );
        ensure!(
            rank_block_size.is_multiple_of(kernel_block_size),
            Config,
            "kernel_block_size {kernel_block_size} does not divide block_size {rank_block_size}"
        );
        ensure!(
            self.is_recurrent() || kernel_block_size <= MAX_KERNEL_TOKENS,
            Config,
            "kernel_block_size is {kernel_block_size}, and the most is {MAX_KERNEL_TOKENS}"
        );
        ensure!(self.num_blocks > 0, Config, "num_blocks is 0, and must be at least 1");
        self.retention.check()
    }

    fn check_context_parallel(&self) -> Result<()> {
        let Self { retention, rank_block_size, dcp, interleave, .. } = *self;
        TokenShare::new(self.context_rank, dcp, interleave)?;
        ensure!(
            dcp == 1 || !self.is_recurrent(),
            Config,
            "dcp is {dcp}, and {retention} has no tokens to divide"
        );
        ensure!(
            rank_block_size.is_multiple_of(interleave),
            Config,
            "the interleave {interleave} does not divide block_size {rank_block_size}"
        );
        Ok(())
    }
}

/// The indices of the blocks of `size` tokens that `tokens` overlap.
pub(crate) fn span(tokens: &Range<u32>, size: u32) -> Range<u32> {
    if tokens.is_empty() { 0..0 } else { tokens.start / size..tokens.end.div_ceil(size) }
}

/// Checks that `blocks` has one block for each table entry that `tokens` overlap, and that all are
/// in the pool. Returns the first block's index in the block table.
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

pub(crate) fn check_groups(groups: &[Group]) -> Result<()> {
    ensure!(
        (1..=MAX_GROUPS).contains(&groups.len()),
        Config,
        "the cache has {} groups, outside 1 to {MAX_GROUPS}",
        groups.len()
    );
    for (index, group) in groups.iter().enumerate() {
        group.check().map_err(|error| error.context(format_args!("group {index}")))?;
        let (pool, blocks) = (group.pool, group.num_blocks);
        let first =
            groups.iter().find(|other| other.pool == pool).map_or(blocks, Group::num_blocks);
        ensure!(
            blocks == first,
            Config,
            "num_blocks of pool {pool} is {blocks} in group {index} and {first} in an earlier one"
        );
    }
    Ok(())
}
