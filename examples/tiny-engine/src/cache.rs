//! The KV cache's memory: `[layer][block][token][head][K, V][channel]` in f32.
//!
//! Connectors copy to and from some blocks on other threads while the model uses other blocks. A
//! tensor or a slice over the whole pool would alias those copies, so tokens are copied in and out
//! by pointer.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use memmap2::{MmapMut, MmapRaw};

use crate::Options;
use crate::llama::Config;

/// Clones share the memory.
#[derive(Clone)]
pub(crate) struct PagedCache {
    memory: Arc<MmapRaw>,
    blocks: usize,
    block_size: usize,
    heads: usize,
    head_dim: usize,
}

impl PagedCache {
    pub(crate) fn new(config: &Config, options: &Options) -> Result<Self> {
        let (blocks, block_size) = (options.num_blocks as usize, options.block_size as usize);
        let (heads, head_dim) = (config.kv_heads(), config.head_dim());
        let shape = [config.num_hidden_layers, blocks, block_size, heads, 2, head_dim];
        let bytes = shape.into_iter().fold(size_of::<f32>(), usize::saturating_mul);
        let memory = MmapMut::map_anon(bytes)
            .with_context(|| format!("cannot allocate {blocks} blocks of {block_size} tokens"))?;
        Ok(Self { memory: Arc::new(memory.into()), blocks, block_size, heads, head_dim })
    }

    pub(crate) fn base(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }

    /// Stores `k` and `v`, each `[token][head][channel]`, as the tokens from `start` on.
    pub(crate) fn write(
        &self,
        layer: usize,
        table: &[usize],
        start: usize,
        k: &Tensor,
        v: &Tensor,
    ) -> Result<()> {
        let rows = Tensor::cat(&[k, v], 2)?.flatten_all()?.to_vec1::<f32>()?;
        for (position, row) in (start..).zip(rows.chunks_exact(self.row_len())) {
            let slot = self.slot(layer, table, position);
            // SAFETY: the slot is in bounds, in a block that belongs to this request. Its token is
            // neither final nor being loaded, so no connector reads or writes it.
            unsafe { ptr::copy_nonoverlapping(row.as_ptr(), slot, row.len()) };
        }
        Ok(())
    }

    /// K and V of the first `tokens` tokens, each `[head][token][channel]`.
    pub(crate) fn read(
        &self,
        layer: usize,
        table: &[usize],
        tokens: usize,
    ) -> Result<(Tensor, Tensor)> {
        let mut rows = Vec::with_capacity(tokens * self.row_len());
        for position in 0..tokens {
            let slot = self.slot(layer, table, position);
            // SAFETY: the slot is in bounds. Any load into it has ended, so other threads only read
            // it.
            rows.extend_from_slice(unsafe { std::slice::from_raw_parts(slot, self.row_len()) });
        }
        let dim = self.head_dim;
        let rows = Tensor::from_vec(rows, (tokens, self.heads, 2 * dim), &Device::Cpu)?;
        let by_head = rows.transpose(0, 1)?;
        Ok((by_head.narrow(2, 0, dim)?, by_head.narrow(2, dim, dim)?))
    }

    /// The elements of one token in one layer.
    fn row_len(&self) -> usize {
        self.heads * 2 * self.head_dim
    }

    fn slot(&self, layer: usize, table: &[usize], position: usize) -> *mut f32 {
        let page = layer * self.blocks + table[position / self.block_size];
        let start = (page * self.block_size + position % self.block_size) * self.row_len();
        assert!((start + self.row_len()) * size_of::<f32>() <= self.memory.len());
        self.base().cast::<f32>().wrapping_add(start)
    }
}
