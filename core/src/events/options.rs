use num_integer::gcd;

use crate::{CacheSpec, MAX_TOKENS, Result, ensure};

/// The settings with which an engine turns on cache events: the tokens in a block, and the length
/// of the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct EventOptions {
    block_size: Option<u32>,
    pub(super) capacity: usize,
}

impl Default for EventOptions {
    fn default() -> Self {
        Self { block_size: None, capacity: 65_536 }
    }
}

impl EventOptions {
    /// Sets the number of tokens that one block hash covers, in every group. The default is the
    /// greatest common divisor of the groups' kernel block sizes.
    pub fn block_size(self, tokens: u32) -> Self {
        Self { block_size: Some(tokens), ..self }
    }

    /// Sets how many events may wait for the engine to take them (default 65,536). Beyond that, new
    /// blocks are not announced, and count as `events_dropped`. Removals are never dropped, so a
    /// router's index may lack blocks, but never lists one that is gone.
    pub fn capacity(self, events: usize) -> Self {
        Self { capacity: events, ..self }
    }

    pub(super) fn block_size_for(&self, cache: &CacheSpec) -> Result<u32> {
        let common = || cache.groups().map(|(_, group)| group.kernel_block_size()).fold(0, gcd);
        let tokens = self.block_size.unwrap_or_else(common);
        ensure!(
            (1..=MAX_TOKENS).contains(&tokens),
            Config,
            "the events' block size is {tokens}, outside 1 to {MAX_TOKENS}"
        );
        Ok(tokens)
    }
}
