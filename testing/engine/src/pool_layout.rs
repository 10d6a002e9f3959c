//! Where one rank puts each layer within its single allocation, and the `RankLayout` that says so.

use std::collections::HashMap;

use kvrelay::geometry::{
    Attention, Axis, ConvOrder, Latent, Layer, PageOrder, Part, Placement, RankLayout, Recurrent,
};
use kvrelay::{CacheSpec, Dtype, Group, GroupId, RegionId, Result, ensure, error};
use kvrelay_testing_model::LayerKind;

use super::content::Content;
use super::groups::ModelLayer;
use super::shape::{CacheShape, LocalLayer};
use crate::config::{ConvLayout, Layout};

/// Small enough that offsets fit in 64 bits, even in a pool with the most blocks.
const MAX_BLOCK_BYTES: u64 = 1 << 36;

/// A layer, and the offset and strides in bytes at which it lies.
#[derive(Clone, Debug)]
pub(super) struct PlacedLayer {
    pub(super) layer: LocalLayer,
    pub(super) offset: u64,
    pub(super) block_stride: u64,
    pub(super) kernel_stride: u64,
    /// Set in the layouts where a page's heads are not next to each other.
    pub(super) head_stride: Option<u64>,
}

/// A part of the allocation that is divided evenly among the blocks. Block `b` has the `len` bytes
/// at `offset + b × len`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stripe {
    pub(super) offset: u64,
    pub(super) len: u64,
}

/// The places of one rank's layers. As in vLLM, cache groups overlay the same bytes: block `b` has
/// the same stripes whichever group uses it.
#[derive(Debug, Default)]
pub(super) struct PoolLayout {
    rank: u32,
    pub(super) layers: Vec<PlacedLayer>,
    pub(super) stripes: Vec<Stripe>,
    pub(super) bytes: u64,
}

/// A layer's kernel page, and how many of those make a logical block.
struct Page {
    bytes: u64,
    kernels: u64,
    /// The number of heads, if the layout stores each head apart.
    heads: Option<u64>,
}

impl Page {
    fn of(shape: &CacheShape, layer: &LocalLayer) -> Self {
        let heads = match (&layer.content, shape.config.layout) {
            (Content::Attention { heads, .. }, Layout::Lhbnc | Layout::Bhlnc) => {
                Some(heads.count())
            }
            _ => None,
        };
        Self {
            bytes: layer.content.page_bytes(shape.kernel_block.into()),
            kernels: shape.pages_in_a_block(layer),
            heads,
        }
    }

    fn head_bytes(&self) -> u64 {
        self.bytes / self.heads.unwrap_or(1)
    }
}

impl PoolLayout {
    pub(super) fn new(shape: &CacheShape, rank: u32) -> Result<Self> {
        let layers: Vec<_> = shape
            .layers_on(rank)?
            .into_iter()
            .map(|layer| (Page::of(shape, &layer), layer))
            .collect();
        let block_bytes: u64 = layers.iter().map(|(page, _)| page.bytes * page.kernels).sum();
        ensure!(
            block_bytes <= MAX_BLOCK_BYTES,
            Config,
            "one block takes {block_bytes} bytes on a rank, and the most is {MAX_BLOCK_BYTES}"
        );
        let mut pool_layout = Self { rank, ..Self::default() };
        match shape.config.layout {
            Layout::Blhnc | Layout::Blnhc | Layout::Bhlnc => {
                pool_layout.pack_layers_into_blocks(shape, &layers)
            }
            _ => pool_layout.give_each_layer_a_slot(shape, &layers),
        }
        pool_layout.layers.sort_by_key(|placed| placed.layer.index);
        Ok(pool_layout)
    }

    fn add_stripe(&mut self, shape: &CacheShape, len: u64) -> u64 {
        let offset = self.bytes;
        self.stripes.push(Stripe { offset, len });
        self.bytes += len * u64::from(shape.num_blocks);
        offset
    }

    /// The n-th layers of all groups share a slot as wide as the widest. Layers whose heads lie
    /// apart share one only with layers of as many heads.
    fn give_each_layer_a_slot(&mut self, shape: &CacheShape, layers: &[(Page, LocalLayer)]) {
        let mut taken: HashMap<_, usize> = HashMap::new();
        let mut slots: Vec<(_, Vec<&(Page, LocalLayer)>)> = Vec::new();
        for entry @ (page, layer) in layers {
            let number = taken.entry((layer.group, page.heads)).or_default();
            let key = (page.heads, *number);
            *number += 1;
            match slots.iter_mut().find(|(slot, _)| *slot == key) {
                Some((_, sharers)) => sharers.push(entry),
                None => slots.push((key, vec![entry])),
            }
        }
        for ((heads, _), sharers) in slots {
            let width =
                sharers.iter().map(|(page, _)| page.head_bytes() * page.kernels).max().unwrap_or(0);
            let offset = self.bytes;
            for _ in 0..heads.unwrap_or(1) {
                self.add_stripe(shape, width);
            }
            let head_stride = heads.map(|_| width * u64::from(shape.num_blocks));
            let place = |(page, layer): &(Page, LocalLayer)| PlacedLayer {
                layer: layer.clone(),
                offset,
                block_stride: width,
                kernel_stride: page.head_bytes(),
                head_stride,
            };
            self.layers.extend(sharers.into_iter().map(place));
        }
    }

    /// Each kernel block holds all of its group's layers. In a layout with heads outside layers,
    /// the layers that have the same number of heads are interleaved.
    fn pack_layers_into_blocks(&mut self, shape: &CacheShape, layers: &[(Page, LocalLayer)]) {
        let of_group = |group: usize| layers.iter().filter(move |(_, layer)| layer.group == group);
        let groups = 0..shape.groups.len();
        let block_stride = groups
            .clone()
            .map(|group| of_group(group).map(|(page, _)| page.bytes * page.kernels).sum())
            .max()
            .unwrap_or(0);
        self.add_stripe(shape, block_stride);
        for group in groups {
            let mut members: Vec<_> = of_group(group).collect();
            members.sort_by_key(|(page, _)| page.heads);
            let kernel_stride = members.iter().map(|(page, _)| page.bytes).sum();
            let mut start = 0;
            for cluster in members.chunk_by(|a, b| a.0.heads == b.0.heads) {
                let row: u64 = cluster.iter().map(|(page, _)| page.head_bytes()).sum();
                let mut offset = start;
                for (page, layer) in cluster {
                    self.layers.push(PlacedLayer {
                        layer: layer.clone(),
                        offset,
                        block_stride,
                        kernel_stride,
                        head_stride: page.heads.map(|_| row),
                    });
                    offset += page.head_bytes();
                    start += page.bytes;
                }
            }
        }
    }

    pub(super) fn describe(&self, shape: &CacheShape, spec: &CacheSpec) -> Result<RankLayout> {
        let mut layout = RankLayout::builder(spec);
        layout.context_rank(shape.dcp_rank(self.rank));
        let region = layout.region(self.bytes);
        for placed in &self.layers {
            let (index, id) = (placed.layer.index, GroupId::new(placed.layer.group as u32));
            let group = spec.group(id).ok_or_else(|| error!(Misuse, "there is no group {id}"))?;
            let parts = self
                .parts(shape, placed, group, region)
                .map_err(|error| error.context(format_args!("layer {index}")))?;
            layout.layer(Layer::new(format!("layers.{index}"), id, parts));
        }
        layout.build()
    }

    fn parts(
        &self,
        shape: &CacheShape,
        placed: &PlacedLayer,
        group: &Group,
        region: RegionId,
    ) -> Result<Vec<Part>> {
        let PlacedLayer { layer: local, offset, block_stride, kernel_stride, head_stride } = placed;
        let place = Placement::new(region)
            .offset(*offset)
            .block_stride(*block_stride)
            .kernel_block_stride(*kernel_stride);
        let place = head_stride.map_or(place, |stride| place.head_stride(stride));
        let whole_page = |name: &str| {
            let bytes = local.content.page_bytes(shape.kernel_block.into());
            Part::new(name, Dtype::U8, region, *offset, *block_stride).axis(Axis::Channel, bytes, 1)
        };
        let (config, rank) = (&shape.config, shape.tp_rank(self.rank));
        let ModelLayer { kind, is_opaque, .. } = shape.layers[local.index];
        let recurrent = match kind {
            LayerKind::Attention(layer) => {
                let order = page_order(config.layout);
                let attention =
                    Attention::new(layer.kv_heads.get_u32(), layer.head_dim.get_u32(), shape.dtype)
                        .value_dim(layer.value_dim.unwrap_or(layer.head_dim).get_u32());
                let attention = attention.tensor_parallel(rank, config.tp.get_u32())?.order(order);
                let parts = attention.parts(group, place)?;
                return Ok(if is_opaque {
                    attention.opaque_parts(&format!("{order:?}"), group, place)
                } else {
                    parts
                });
            }
            LayerKind::Mla(layer) => {
                let parts = Latent::new(layer.state_bytes.get_u32())
                    .tokens_per_state(layer.tokens_per_state.get_u32())
                    .parts(group, place)?;
                let pages = shape.pages_in_a_block(local);
                let opaque = whole_page("page").axis(Axis::Token, pages, *kernel_stride);
                return Ok(if is_opaque { vec![opaque.opaque("latent")] } else { parts });
            }
            LayerKind::Ring(_) => return Ok(vec![whole_page("ring")]),
            LayerKind::Mamba2(layer) => Recurrent::mamba2(
                layer.heads.get_u32(),
                layer.head_dim.get_u32(),
                layer.state_size.get_u32(),
                layer.groups.get_u32(),
                layer.conv_kernel.get_u32(),
            )
            .dtypes(layer.conv_dtype.into(), layer.temporal_dtype.into()),
            LayerKind::Gdn(layer) => Recurrent::gated_delta_net(
                layer.key_heads.get_u32(),
                layer.value_heads.get_u32(),
                layer.key_dim.get_u32(),
                layer.value_dim.get_u32(),
                layer.conv_kernel.get_u32(),
            )
            .dtypes(layer.conv_dtype.into(), layer.temporal_dtype.into()),
        };
        let order = if config.conv_layout == ConvLayout::Sd {
            ConvOrder::RowMajor
        } else {
            ConvOrder::ChannelMajor
        };
        let recurrent = recurrent.speculative_conv_rows(shape.speculative_tokens()).order(order);
        Ok(recurrent.tensor_parallel(rank, config.tp.get_u32())?.parts(place))
    }
}

fn page_order(layout: Layout) -> PageOrder {
    match layout {
        Layout::Lbhnc | Layout::Lhbnc | Layout::Blhnc | Layout::Bhlnc => PageOrder::HeadMajor,
        Layout::Lbnhc | Layout::Blnhc => PageOrder::TokenMajor,
        Layout::KTransposed => PageOrder::KTransposed,
        Layout::KInterleaved => PageOrder::KInterleaved,
    }
}
