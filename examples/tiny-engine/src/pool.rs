//! The block allocator: reference counts, a table for each request, and the prefix cache.

use std::collections::{HashMap, VecDeque};

use blake3::Hash;

pub(crate) struct Pool {
    block_size: usize,
    references: Vec<u32>,
    /// Free blocks, least recently used first. A free block stays in the prefix cache until it is
    /// allocated again.
    free: VecDeque<usize>,
    tables: HashMap<u64, Vec<usize>>,
    /// Full blocks, by the hash of all tokens up to their end.
    by_prefix: HashMap<Hash, usize>,
    prefix_of: Vec<Option<Hash>>,
}

impl Pool {
    pub(crate) fn new(blocks: usize, block_size: usize) -> Self {
        Self {
            block_size,
            references: vec![0; blocks],
            free: (0..blocks).collect(),
            tables: HashMap::new(),
            by_prefix: HashMap::new(),
            prefix_of: vec![None; blocks],
        }
    }

    /// The tokens that all blocks together hold.
    pub(crate) fn capacity(&self) -> usize {
        self.references.len() * self.block_size
    }

    pub(crate) fn blocks_in_use(&self) -> usize {
        self.references.len() - self.free.len()
    }

    pub(crate) fn table(&self, id: u64) -> &[usize] {
        self.tables.get(&id).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn has_room(&self, id: u64, tokens: usize) -> bool {
        self.table(id).len() * self.block_size >= tokens
    }

    /// How many of `tokens` the prefix cache has.
    pub(crate) fn cached_tokens(&self, tokens: &[u32]) -> usize {
        self.cached_blocks(tokens).len() * self.block_size
    }

    /// Makes the block table `id` for `tokens`, and takes the first `shared` tokens' blocks from
    /// the prefix cache. Returns false, and changes nothing, if there are too few free blocks.
    pub(crate) fn open(&mut self, id: u64, tokens: &[u32], shared: usize) -> bool {
        let table = self.cached_blocks(&tokens[..shared]);
        let revived = table.iter().filter(|block| self.references[**block] == 0).count();
        let fresh = tokens.len().div_ceil(self.block_size) - table.len();
        if revived + fresh > self.free.len() {
            return false;
        }
        table.iter().for_each(|block| self.retain(*block));
        self.tables.insert(id, table);
        self.grow(id, tokens.len())
    }

    /// Extends a table to hold `tokens` tokens. Returns false if the free blocks ran out.
    pub(crate) fn grow(&mut self, id: u64, tokens: usize) -> bool {
        while !self.has_room(id, tokens) {
            let Some(block) = self.free.pop_front() else { return false };
            if let Some(prefix) = self.prefix_of[block].take() {
                self.by_prefix.remove(&prefix);
            }
            self.references[block] = 1;
            self.tables.entry(id).or_default().push(block);
        }
        true
    }

    /// Adds the full blocks of the `computed` tokens to the prefix cache.
    pub(crate) fn publish(&mut self, id: u64, computed: &[u32]) {
        for (prefix, block) in prefixes(computed, self.block_size).zip(&self.tables[&id]) {
            if *self.by_prefix.entry(prefix).or_insert(*block) == *block {
                self.prefix_of[*block] = Some(prefix);
            }
        }
    }

    /// Frees a table's blocks, last one first, so that the start of a prefix stays cached the
    /// longest.
    pub(crate) fn close(&mut self, id: u64) {
        let table = self.tables.remove(&id).unwrap_or_default();
        table.into_iter().rev().for_each(|block| self.release(block));
    }

    pub(crate) fn retain(&mut self, block: usize) {
        if self.references[block] == 0 {
            self.free.retain(|free| *free != block);
        }
        self.references[block] += 1;
    }

    pub(crate) fn release(&mut self, block: usize) {
        self.references[block] -= 1;
        if self.references[block] == 0 {
            self.free.push_back(block);
        }
    }

    fn cached_blocks(&self, tokens: &[u32]) -> Vec<usize> {
        let prefixes = prefixes(tokens, self.block_size);
        prefixes.map_while(|prefix| self.by_prefix.get(&prefix).copied()).collect()
    }
}

/// The hash of `tokens` up to the end of each full block.
fn prefixes(tokens: &[u32], block_size: usize) -> impl Iterator<Item = Hash> {
    let mut hasher = blake3::Hasher::new();
    tokens.chunks_exact(block_size).map(move |block| {
        for token in block {
            hasher.update(&token.to_le_bytes());
        }
        hasher.finalize()
    })
}
