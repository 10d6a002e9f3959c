//! The block pool: reference counts, and a prefix cache among the blocks that nobody holds.

use std::collections::HashMap;

use hashlink::LinkedHashSet;
use kvrelay::BlockId;

use super::rank::{POISON, Work};

/// Names a block in the prefix cache: its group, and the hash of the tokens up to its end.
pub(super) type CacheKey = (usize, u64);

#[derive(Clone, Copy, Default)]
struct Block {
    references: u32,
    cached_as: Option<CacheKey>,
}

pub(super) struct Pool {
    size: usize,
    /// The blocks that have ever been used.
    blocks: Vec<Block>,
    empty: Vec<BlockId>,
    /// Cached and unreferenced, least recently used first.
    evictable: LinkedHashSet<BlockId>,
    cache: HashMap<CacheKey, BlockId>,
    to_poison: Vec<u32>,
    /// With `audit` set: a check of each free block that was allocated since the last batch.
    audit: Option<Vec<Work>>,
}

impl Pool {
    pub(super) fn new(size: u32, audit: bool) -> Self {
        Self {
            size: size as usize,
            blocks: Vec::new(),
            empty: Vec::new(),
            evictable: LinkedHashSet::new(),
            cache: HashMap::new(),
            to_poison: Vec::new(),
            audit: audit.then(Vec::new),
        }
    }

    pub(super) fn in_use(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.evictable.len()
    }

    pub(super) fn free(&self) -> usize {
        self.size - self.in_use()
    }

    /// Takes a block, which is poisoned before its first use. `None` if none is
    /// [`free`](Self::free).
    pub(super) fn allocate(&mut self) -> Option<BlockId> {
        let id = match self.empty.pop() {
            Some(id) => {
                if let Some(audit) =
                    self.audit.as_mut().filter(|_| !self.to_poison.contains(&id.get()))
                {
                    audit.push(Work::VerifyFree { block: id.get(), fill: POISON });
                }
                id
            }
            None => {
                let id =
                    if self.blocks.len() < self.size { self.first_use() } else { self.evict()? };
                self.to_poison.push(id.get());
                id
            }
        };
        self.blocks[id.index()].references = 1;
        Some(id)
    }

    pub(super) fn retain(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.index()];
        if block.references == 0 {
            assert!(
                self.evictable.remove(&id),
                "block {id} is pinned, but the engine has freed it"
            );
        }
        block.references += 1;
    }

    pub(super) fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.index()];
        assert!(block.references > 0, "block {id} is freed twice");
        block.references -= 1;
        match (block.references, block.cached_as) {
            (0, Some(_)) => {
                self.evictable.insert(id);
            }
            (0, None) => {
                self.empty.push(id);
                self.to_poison.push(id.get());
            }
            _ => {}
        }
    }

    pub(super) fn cache(&mut self, id: BlockId, key: CacheKey) {
        if *self.cache.entry(key).or_insert(id) == id {
            self.blocks[id.index()].cached_as = Some(key);
        }
    }

    pub(super) fn cached(&self, key: CacheKey) -> Option<BlockId> {
        self.cache.get(&key).copied()
    }

    /// Empties the prefix cache.
    pub(super) fn forget_cached(&mut self) {
        self.cache.clear();
        for block in &mut self.blocks {
            block.cached_as = None;
        }
        for id in self.evictable.drain() {
            self.empty.push(id);
            self.to_poison.push(id.get());
        }
    }

    pub(super) fn has_poison(&self) -> bool {
        !self.to_poison.is_empty()
    }

    pub(super) fn take_poison(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.to_poison)
    }

    pub(super) fn take_audit(&mut self) -> Vec<Work> {
        self.audit.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// A check of every free block that is not cached. Call it when no block waits to be poisoned.
    pub(super) fn audit_all(&self) -> impl Iterator<Item = Work> {
        let poisoned =
            self.empty.iter().map(|id| Work::VerifyFree { block: id.get(), fill: POISON });
        poisoned.chain(
            (self.blocks.len() as u32..self.size as u32)
                .map(|block| Work::VerifyFree { block, fill: 0 }),
        )
    }

    fn first_use(&mut self) -> BlockId {
        let block = self.blocks.len() as u32;
        if let Some(audit) = &mut self.audit {
            audit.push(Work::VerifyFree { block, fill: 0 });
        }
        self.blocks.push(Block::default());
        BlockId::new(block)
    }

    fn evict(&mut self) -> Option<BlockId> {
        let id = self.evictable.pop_front()?;
        self.cache.remove(&self.blocks[id.index()].cached_as.take()?);
        Some(id)
    }
}
