//! Cache groups: their retention rules, block sizes and limits.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{BlockId, KernelBlockId, MAX_TOKENS, Result, ensure};

const MAX_GROUPS: usize = 256;
/// The planner's work grows with the size of a kernel page, however short the request is.
const MAX_KERNEL_TOKENS: u32 = 1 << 20;

/// A cache group's retention rule: which earlier tokens its layers need to compute the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Retention {
    /// Full attention: every earlier token.
    Full,
    /// A sliding window of this many tokens, the current one included.
    Window(u32),
    /// A recurrent layer, such as Mamba2. It needs one state, taken after exactly the tokens so
    /// far.
    Recurrent,
}

impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("full attention"),
            Self::Window(tokens) => write!(f, "a window of {tokens}"),
            Self::Recurrent => f.write_str("recurrent state"),
        }
    }
}

/// A KV cache group, as in vLLM: layers that share a retention rule and a block table.
///
/// The engine allocates *logical* blocks, and lists those in its block tables. An attention kernel
/// may index smaller *kernel* blocks, a whole number of which make up a logical block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    retention: Retention,
    block_size: u32,
    kernel_block_size: u32,
    num_blocks: u32,
    pool: u32,
    opaque: bool,
}

impl Group {
    /// A group whose logical blocks hold `block_size` tokens, in a pool of `num_blocks` blocks.
    pub fn new(retention: Retention, block_size: u32, num_blocks: u32) -> Self {
        Self {
            retention,
            block_size,
            kernel_block_size: block_size,
            num_blocks,
            pool: 0,
            opaque: false,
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

    /// Allows the group's layers to have [opaque parts](crate::geometry::Part::opaque). An opaque
    /// page is copied only whole, so a load can then be divided between connectors only at the
    /// boundaries of kernel blocks.
    #[must_use]
    pub fn with_opaque_pages(mut self) -> Self {
        self.opaque = true;
        self
    }

    /// The group's retention rule.
    pub fn retention(&self) -> Retention {
        self.retention
    }

    /// Whether the group keeps one recurrent state, and not KV for each token.
    pub fn is_recurrent(&self) -> bool {
        self.retention == Retention::Recurrent
    }

    /// Tokens in a logical block.
    pub fn block_size(&self) -> u32 {
        self.block_size
    }

    /// Tokens in a kernel block.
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
    /// `20..40` give `1..3`.
    pub fn table_span(&self, tokens: &Range<u32>) -> Range<u32> {
        span(tokens, self.block_size.max(1))
    }

    /// The unit, in tokens, in which a load of this group can be divided between two connectors. It
    /// is 1, or the kernel block size if attention pages are opaque.
    pub fn granule(&self) -> u32 {
        if self.opaque && !self.is_recurrent() { self.kernel_block_size } else { 1 }
    }

    /// `tokens` widened to whole kernel blocks. Copying part of a page can take thousands of tiny
    /// copies, where the whole page takes one.
    pub(crate) fn whole_pages(&self, tokens: &Range<u32>) -> Range<u32> {
        let pages = span(tokens, self.kernel_block_size);
        pages.start * self.kernel_block_size..pages.end.saturating_mul(self.kernel_block_size)
    }

    pub(crate) fn kernel_blocks(&self) -> u32 {
        self.block_size / self.kernel_block_size.max(1)
    }

    pub(crate) fn allows_opaque(&self) -> bool {
        self.opaque
    }

    fn check(&self) -> Result<()> {
        let Self { block_size, kernel_block_size, .. } = *self;
        ensure!(
            (1..=MAX_TOKENS).contains(&block_size),
            Config,
            "block_size is {block_size}, outside 1 to {MAX_TOKENS}"
        );
        ensure!(
            block_size.is_multiple_of(kernel_block_size),
            Config,
            "kernel_block_size {kernel_block_size} does not divide block_size {block_size}"
        );
        ensure!(
            self.is_recurrent() || kernel_block_size <= MAX_KERNEL_TOKENS,
            Config,
            "kernel_block_size is {kernel_block_size}, and the most is {MAX_KERNEL_TOKENS}"
        );
        ensure!(self.num_blocks > 0, Config, "num_blocks is 0, and must be at least 1");
        if let Retention::Window(window) = self.retention {
            ensure!(
                (1..=MAX_TOKENS).contains(&window),
                Config,
                "window is {window}, outside 1 to {MAX_TOKENS}"
            );
        }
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
