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
    value_dim: u64,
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
            value_dim: head_dim.into(),
            dtype,
            order: PageOrder::HeadMajor,
        }
    }

    /// Describes only the heads that tensor-parallel rank `rank` of `tp` has. See [`shard_range`].
    pub fn tensor_parallel(self, rank: u32, tp: u32) -> Result<Self> {
        Ok(Self { heads: shard_range(self.total_heads, rank, tp)?, ..self })
    }

    /// Sets the size of V's heads, where it is not `head_dim`. MiMo V2 has a K of 192 and a V of
    /// 128.
    #[must_use]
    pub fn value_dim(self, value_dim: u32) -> Self {
        Self { value_dim: value_dim.into(), ..self }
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
            self.head_dim + self.value_dim,
            self.dtype.bytes(),
        ])
    }

    /// The layer's parts `k` and `v`, for an engine that keeps both in one tensor at `place`.
    pub fn parts(&self, group: &Group, place: Placement) -> Result<Vec<Part>> {
        let (tokens, heads) = (u64::from(group.kernel_block_size()), self.heads.len() as u64);
        let (key_dim, value_dim, element) = (self.head_dim, self.value_dim, self.dtype.bytes());
        let (key_row, value_row, column) =
            (key_dim * element, value_dim * element, tokens * element);
        let (key_plane, value_plane) = (product([tokens, key_row]), product([tokens, value_row]));
        let cell = key_row + value_row;
        let head = product([tokens, cell]);
        let part = |name, inset, head_stride, token_stride| {
            place
                .paged(name, self.dtype, group, product([heads, head]), inset)
                .shards(self.heads.clone(), self.total_heads)
                .axis(Axis::Shard, heads, place.head_stride.unwrap_or(head_stride))
                .axis(Axis::Token, tokens, token_stride)
        };
        let cells = |head_stride, token_stride| {
            [("k", 0, key_dim), ("v", key_row, value_dim)].map(|(name, inset, dim)| {
                part(name, inset, head_stride, token_stride).axis(Axis::Channel, dim, element)
            })
        };
        Ok(Vec::from(match self.order {
            PageOrder::HeadMajor => cells(head, cell),
            PageOrder::TokenMajor => cells(cell, product([heads, cell])),
            PageOrder::KTransposed => [
                part("k", 0, head, element).axis(Axis::Channel, key_dim, column),
                part("v", key_plane, head, value_row).axis(Axis::Channel, value_dim, element),
            ],
            PageOrder::KInterleaved => [
                self.interleave_channels(part("k", 0, key_plane, 16), tokens)?,
                part("v", product([heads, key_plane]), value_plane, element).axis(
                    Axis::Channel,
                    value_dim,
                    column,
                ),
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

    /// The part `v` alone, to go with [`key_part`](Self::key_part).
    pub fn value_part(&self, group: &Group, place: Placement) -> Part {
        let values = Self { head_dim: self.value_dim, ..self.clone() };
        values.separate_part("v", group, place, self.order == PageOrder::KInterleaved)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RegionId, Retention};

    /// Two heads and four tokens. A row of K has 32 bytes, and a row of V has 16.
    #[test]
    fn a_narrow_v_follows_k_in_every_order() {
        let (group, region) = (Group::new(Retention::Full, 4, 10), RegionId::new(0));
        let part = |name, offset, head, token| {
            let part = Part::new(name, Dtype::Bf16, region, offset, 384).shards(0..2, 2);
            let one_kernel_block = part.axis(Axis::Token, 1, 384);
            one_kernel_block.axis(Axis::Shard, 2, head).axis(Axis::Token, 4, token)
        };
        let k = |head, token, channel| part("k", 0, head, token).axis(Axis::Channel, 16, channel);
        let v = |offset, head, token, channel| {
            part("v", offset, head, token).axis(Axis::Channel, 8, channel)
        };
        let interleaved =
            part("k", 0, 128, 16).axis(Axis::Channel, 2, 64).axis(Axis::Channel, 8, 2);
        for (order, expected) in [
            (PageOrder::HeadMajor, [k(192, 48, 2), v(32, 192, 48, 2)]),
            (PageOrder::TokenMajor, [k(48, 96, 2), v(32, 48, 96, 2)]),
            (PageOrder::KTransposed, [k(192, 2, 8), v(128, 192, 16, 2)]),
            (PageOrder::KInterleaved, [interleaved, v(256, 64, 2, 8)]),
        ] {
            let attention = Attention::new(2, 16, Dtype::Bf16).value_dim(8).order(order);
            assert_eq!(attention.page_bytes(&group), 384);
            let parts = attention.parts(&group, Placement::new(region)).unwrap();
            assert_eq!(parts, expected, "{order:?}");
            let alone = Attention::new(2, 8, Dtype::Bf16).order(order);
            let place = Placement::new(region);
            assert_eq!(attention.value_part(&group, place), alone.value_part(&group, place));
        }
    }
}
