//! Layers that keep a key and a value for each head and token.

use std::ops::Range;

use super::{Placement, product, shard_range};
use crate::geometry::{Axis, Layer, Part, RankLayout};
use crate::{CacheSpec, Dtype, Group, GroupId, Result, ensure};

/// The order of the elements within one page of an attention layer, outermost index first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageOrder {
    /// `[head][token][K, V]`, as in vLLM's layouts that end in `HNC` or `NC`.
    HeadMajor,
    /// `[token][head][K, V]`, as in vLLM's layouts that end in `NHC`.
    TokenMajor,
    /// For each head, K as `[dim][token]` and then V as `[token][dim]`, as on vLLM's CPU backend.
    KTransposed,
    /// K as `[head][dim / x][token][x]` with `x` 16 bytes, then V as `[head][dim][token]`.
    /// mistral.rs has this order in two tensors: see [`Attention::key_part`].
    KInterleaved,
}

/// Builds the [`Part`]s of an attention layer, which are named `k` and `v`. The [module's
/// page](crate::geometry) has an example.
#[derive(Clone, Debug)]
pub struct Attention {
    total_heads: u32,
    heads: Range<u32>,
    head_dim: u64,
    dtype: Dtype,
    order: PageOrder,
}

impl Attention {
    /// A layer with all of the model's `kv_heads`, in [`PageOrder::HeadMajor`].
    pub fn new(kv_heads: u32, head_dim: u32, dtype: Dtype) -> Self {
        Self {
            total_heads: kv_heads,
            heads: 0..kv_heads,
            head_dim: head_dim.into(),
            dtype,
            order: PageOrder::HeadMajor,
        }
    }

    /// Describes only the heads that tensor-parallel rank `rank` of `tp` has. See [`shard_range`].
    pub fn tensor_parallel(self, rank: u32, tp: u32) -> Result<Self> {
        Ok(Self { heads: shard_range(self.total_heads, rank, tp)?, ..self })
    }

    /// Sets the order of the elements within a page.
    #[must_use]
    pub fn order(self, order: PageOrder) -> Self {
        Self { order, ..self }
    }

    /// The bytes of one logical block of this layer on this rank, K and V together.
    pub fn page_bytes(&self, group: &Group) -> u64 {
        product([
            group.rank_block_size().into(),
            self.heads.len() as u64,
            2,
            self.head_dim,
            self.dtype.bytes(),
        ])
    }

    /// The layer's parts `k` and `v`, for an engine that keeps both in one tensor at `place`.
    pub fn parts(&self, group: &Group, place: Placement) -> Result<Vec<Part>> {
        let (tokens, heads) = (u64::from(group.kernel_block_size()), self.heads.len() as u64);
        let (dim, element) = (self.head_dim, self.dtype.bytes());
        let row = dim * element;
        let (plane, column) = (product([tokens, row]), tokens * element);
        let part = |name, inset, head_stride, token_stride| {
            place
                .paged(name, self.dtype, group, product([2, heads, plane]), inset)
                .shards(self.heads.clone(), self.total_heads)
                .axis(Axis::Shard, heads, place.head_stride.unwrap_or(head_stride))
                .axis(Axis::Token, tokens, token_stride)
        };
        let cells = |head_stride, token_stride| {
            [("k", 0), ("v", row)].map(|(name, inset)| {
                part(name, inset, head_stride, token_stride).axis(Axis::Channel, dim, element)
            })
        };
        Ok(Vec::from(match self.order {
            PageOrder::HeadMajor => cells(product([2, plane]), 2 * row),
            PageOrder::TokenMajor => cells(2 * row, product([2, heads, row])),
            PageOrder::KTransposed => [
                part("k", 0, product([2, plane]), element).axis(Axis::Channel, dim, column),
                part("v", plane, product([2, plane]), row).axis(Axis::Channel, dim, element),
            ],
            PageOrder::KInterleaved => [
                self.interleave_channels(part("k", 0, plane, 16), tokens)?,
                part("v", product([heads, plane]), plane, element).axis(Axis::Channel, dim, column),
            ],
        }))
    }

    /// The part `k` alone, for an engine that keeps K and V in separate tensors. A page is ordered
    /// as the [`PageOrder`] says, with V left out.
    pub fn key_part(&self, group: &Group, place: Placement) -> Result<Part> {
        if self.order != PageOrder::KInterleaved {
            return Ok(self.separate_part("k", group, place, self.order == PageOrder::KTransposed));
        }
        let tokens = u64::from(group.kernel_block_size());
        let part = self.separate_page("k", group, place).axis(Axis::Token, tokens, 16);
        self.interleave_channels(part, tokens)
    }

    /// The part `v` alone, to go with [`key_part`](Self::key_part). If V's head size differs from
    /// K's, call this on a second `Attention` that has V's size.
    pub fn value_part(&self, group: &Group, place: Placement) -> Part {
        self.separate_part("v", group, place, self.order == PageOrder::KInterleaved)
    }

    /// The whole layout of a plain model: `layers` such layers, named `layers.0` and so on, one
    /// after another in one region. The cache must have one group.
    pub fn layout(&self, cache: &CacheSpec, layers: u32) -> Result<RankLayout> {
        let groups = cache.group_list();
        ensure!(
            groups.len() == 1,
            Config,
            "the cache has {} groups; with more than one, describe each layer",
            groups.len()
        );
        let group = &groups[0];
        let layer_bytes = product([self.page_bytes(group), group.num_blocks().into()]);
        let mut layout = RankLayout::builder(cache);
        let place = Placement::new(layout.region(product([layer_bytes, layers.into()])));
        for layer in 0..layers {
            let parts = self.parts(group, place.offset(product([layer_bytes, layer.into()])))?;
            layout.layer(Layer::new(format!("layers.{layer}"), GroupId::new(0), parts));
        }
        layout.build()
    }

    /// Adds the channel axis of [`PageOrder::KInterleaved`] to `key`, for a page of `tokens`
    /// tokens.
    fn interleave_channels(&self, key: Part, tokens: u64) -> Result<Part> {
        let (dim, element) = (self.head_dim, self.dtype.bytes());
        let row = dim * element;
        ensure!(
            row.is_multiple_of(16),
            Config,
            "head_dim {dim} gives {row} bytes, and interleaved K needs a multiple of 16"
        );
        let key = key.axis(Axis::Channel, row / 16, tokens * 16);
        Ok(key.axis(Axis::Channel, 16 / element, element))
    }

    /// Starts the part for a tensor of only K or only V, with the axes of its kernel blocks and its
    /// heads. The caller adds those of the tokens and channels.
    fn separate_page(&self, name: &str, group: &Group, place: Placement) -> Part {
        let (heads, row) = (self.heads.len() as u64, self.head_dim * self.dtype.bytes());
        let plane = product([group.kernel_block_size().into(), row]);
        let head_stride = if self.order == PageOrder::TokenMajor { row } else { plane };
        place
            .paged(name, self.dtype, group, product([heads, plane]), 0)
            .shards(self.heads.clone(), self.total_heads)
            .axis(Axis::Shard, heads, place.head_stride.unwrap_or(head_stride))
    }

    fn separate_part(&self, name: &str, group: &Group, place: Placement, transposed: bool) -> Part {
        let (tokens, element) = (u64::from(group.kernel_block_size()), self.dtype.bytes());
        let row = self.head_dim * element;
        let (token_stride, channel_stride) = match self.order {
            _ if transposed => (element, tokens * element),
            PageOrder::TokenMajor => (product([self.heads.len() as u64, row]), element),
            _ => (row, element),
        };
        let part = self.separate_page(name, group, place).axis(Axis::Token, tokens, token_stride);
        part.axis(Axis::Channel, self.head_dim, channel_stride)
    }

    /// Describes the layer as one [opaque part](Part::opaque), for an attention backend whose order
    /// within a page is not known. `packing` is a name for that order.
    pub fn opaque_parts(&self, packing: &str, group: &Group, place: Placement) -> Vec<Part> {
        let page = self.page_bytes(group) / u64::from(group.kernel_blocks().max(1));
        let part = place
            .paged("page", self.dtype, group, page, 0)
            .shards(self.heads.clone(), self.total_heads);
        vec![
            part.axis(Axis::Channel, page / self.dtype.bytes(), self.dtype.bytes()).opaque(packing),
        ]
    }
}
