//! The stand-in for KV: the bytes that each row of the cache must hold.

use serde::{Deserialize, Serialize};

use super::indexing::{Row, for_each_row};
use super::memory::PoolMemory;
use super::pool_layout::PoolLayout;
use super::shape::CacheShape;
use crate::mix::mix;

/// Consecutive tokens of one group, and their blocks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Span {
    pub(super) group: usize,
    pub(super) first_token: u32,
    /// For each token, the hash of the tokens up to and including it. Then the same for the token
    /// after the span, which a draft layer's KV depends on.
    pub(super) hashes: Vec<u64>,
    pub(super) blocks: Vec<u32>,
}

/// Visits each row of `span` with its layer and token, and the bytes that it must hold: a function
/// of the tokens so far, the layer, the tensor, the model's head and the channel.
pub(super) fn for_each_value(
    shape: &CacheShape,
    pool_layout: &PoolLayout,
    span: &Span,
    mut visit: impl FnMut((usize, u32), Row, &[u8]),
) {
    let mut words: Vec<[u8; 8]> = Vec::new();
    let first_block = span.first_token / shape.logical_block;
    for placed in pool_layout.layers.iter().filter(|placed| placed.layer.group == span.group) {
        let (index, lookahead) =
            (placed.layer.index, usize::from(shape.layers[placed.layer.index].is_draft));
        for (token, hashes) in (span.first_token..).zip(span.hashes.windows(2)) {
            let block = span.blocks[(token / shape.logical_block - first_block) as usize];
            for_each_row(shape, placed, block, token % shape.logical_block, |row| {
                let seed =
                    mix(hashes[lookahead] ^ ((index as u64) << 40 | row.tensor << 20 | row.head));
                words.clear();
                words.extend(
                    (0..row.len.div_ceil(8)).map(|word| mix(seed.wrapping_add(word)).to_le_bytes()),
                );
                visit((index, token), row, &words.as_flattened()[..row.len as usize]);
            });
        }
    }
}

impl Row {
    pub(super) fn write(&self, memory: &mut PoolMemory, value: &[u8]) {
        for (index, piece) in (0..).zip(value.chunks(self.piece as usize)) {
            memory.bytes_mut(self.start + index * self.step, piece.len()).copy_from_slice(piece);
        }
    }

    pub(super) fn read(&self, memory: &PoolMemory) -> Vec<u8> {
        let piece = |index| memory.bytes(self.start + index * self.step, self.piece as usize);
        (0..self.len / self.piece).flat_map(piece).copied().collect()
    }

    pub(super) fn count_wrong(&self, memory: &PoolMemory, expected: &[u8]) -> u64 {
        let mut wrong = 0;
        for (index, piece) in (0..).zip(expected.chunks(self.piece as usize)) {
            let found = memory.bytes(self.start + index * self.step, piece.len());
            if found != piece {
                wrong +=
                    found.iter().zip(piece).filter(|(found, expected)| found != expected).count()
                        as u64;
            }
        }
        wrong
    }
}
