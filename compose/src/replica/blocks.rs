//! Block tables that are given by their ends.

use kvrelay_core::{BlockId, CacheSpec, Coverage, GroupId, Result, ensure};

use crate::{BlockTables, Snapshot};

/// For each group, the end of its block table, and the place after the table's last block.
#[derive(Debug)]
pub(super) struct LastBlocks(Vec<(Vec<BlockId>, u32)>);

impl LastBlocks {
    pub(super) fn new(cache: &CacheSpec, tokens: u32, blocks: &[Vec<BlockId>]) -> Result<Self> {
        let (lists, groups) = (blocks.len(), cache.groups().len());
        ensure!(lists == groups, Misuse, "there are {lists} lists of blocks for {groups} groups");
        let mut tables = Vec::new();
        for ((id, group), blocks) in cache.groups().zip(blocks) {
            let end = group.table_span(&(0..tokens)).end;
            // A longer list would shift every token into another block.
            let most = if group.is_recurrent() { 1 } else { end };
            ensure!(
                blocks.len() <= most as usize,
                Misuse,
                "group {id} has {} blocks for {tokens} tokens, which take {most}. \
                 A list must end with the block of the last token",
                blocks.len()
            );
            let pool = group.num_blocks();
            let are_in_pool = blocks.iter().all(|block| block.get() < pool);
            ensure!(are_in_pool, Misuse, "group {id} has a block outside its pool of {pool}");
            tables.push((blocks.clone(), end));
        }
        Ok(Self(tables))
    }

    /// The attention KV and the states that the blocks hold after `tokens`.
    pub(super) fn contents(&self, cache: &CacheSpec, tokens: u32) -> (Coverage, Vec<Snapshot>) {
        let (mut filled, mut states) = (Coverage::new(), Vec::new());
        for ((id, group), (blocks, end)) in cache.groups().zip(&self.0) {
            if group.is_recurrent() {
                states.extend(blocks.last().map(|block| Snapshot::new(id, *block, tokens)));
            } else if !blocks.is_empty() {
                let first = end.saturating_sub(blocks.len() as u32);
                filled.insert(id, first * group.block_size()..tokens);
            }
        }
        (filled, states)
    }
}

impl BlockTables for LastBlocks {
    fn block(&self, group: GroupId, place: u32) -> Option<BlockId> {
        let (blocks, end) = self.0.get(group.index())?;
        blocks.iter().nth_back(end.checked_sub(place + 1)? as usize).copied()
    }
}
