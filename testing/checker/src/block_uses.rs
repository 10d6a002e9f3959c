//! Which of a rank's blocks are pinned, and for what.

use std::collections::HashMap;
use std::sync::Arc;

use kvrelay::BlockId;

use super::messages::Owner;
use super::spans::BlockSpan;
use super::{Breach, Finding};

/// Says that one job expects one block to hold one span of tokens.
#[derive(Clone, Debug)]
pub(super) struct BlockUse {
    pub(super) job: u64,
    pub(super) owner: Arc<Owner>,
    pub(super) span: BlockSpan,
    pub(super) pool: u32,
    pub(super) block: BlockId,
    pub(super) loading: bool,
}

impl BlockUse {
    pub(super) fn finding(&self, rule: Breach, what_happened: &str) -> Finding {
        let detail = format!("tokens {:?} {what_happened}", self.span.tokens);
        let finding = Finding::new(rule, detail).of_request(&self.owner.name);
        Finding { group: Some(self.span.group), block: Some(self.block), ..finding }
    }

    /// The finding that `by` uses the same block for other tokens.
    pub(super) fn overlap_finding(&self, rule: Breach, by: &Self) -> Finding {
        let (tokens, group, name) = (&by.span.tokens, by.span.group, &by.owner.name);
        self.finding(rule, &format!("share it with tokens {tokens:?} of group {group} of `{name}`"))
    }

    /// Whether the two cannot both be right. A load needs blocks of its own, so not even a request
    /// with the same prefix may share them.
    fn excludes(&self, other: &Self) -> bool {
        !self.span.agrees_with(&other.span)
            || ((self.loading || other.loading) && self.owner != other.owner)
    }
}

/// The blocks that this rank's running jobs use, by pool and block. The driver has pinned each.
#[derive(Default)]
pub(super) struct BlockUses(HashMap<(u32, BlockId), Vec<BlockUse>>);

impl BlockUses {
    /// Adds a use, and reports an earlier one that conflicts with it.
    pub(super) fn add(&mut self, new: &BlockUse) -> Option<Finding> {
        let block_uses = self.0.entry((new.pool, new.block)).or_default();
        // Two groups may use the same block id without sharing bytes. A conflict between groups is
        // reported only when a checksum changes.
        let conflict =
            block_uses.iter().find(|old| old.span.group == new.span.group && old.excludes(new));
        let finding = conflict.map(|old| match old {
            _ if old.job == new.job => old.overlap_finding(Breach::BlockGivenTwice, new),
            _ if old.loading => old.overlap_finding(Breach::LoadingBlockReused, new),
            _ => old.overlap_finding(Breach::PinnedBlockReused, new),
        });
        block_uses.push(new.clone());
        finding
    }

    /// A conflicting use in any group, which would explain why the bytes of `ours` have changed.
    pub(super) fn conflicting_use(&self, ours: &BlockUse) -> Option<&BlockUse> {
        self.0.get(&(ours.pool, ours.block))?.iter().find(|other| other.excludes(ours))
    }

    pub(super) fn remove(&mut self, block_use: &BlockUse) {
        let key = (block_use.pool, block_use.block);
        let block_uses = self.0.entry(key).or_default();
        block_uses.retain(|other| other.job != block_use.job);
        if block_uses.is_empty() {
            self.0.remove(&key);
        }
    }
}
