//! Layers that keep one state for all the tokens so far.

use std::ops::Range;

use super::{Placement, product, shard_range};
use crate::geometry::{Axis, Part};
use crate::{Dtype, Result};

/// The order of the elements in a recurrent layer's convolution state, which has one row for each
/// recent token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConvOrder {
    /// `[row][channel]`: vLLM's `SD`, its default.
    RowMajor,
    /// `[channel][row]`: vLLM's `DS`.
    ChannelMajor,
}

/// One tensor of the state, which tensor parallelism splits into `total` shards of `width`
/// elements. This rank has the shards `held`.
#[derive(Clone, Debug)]
struct Sharded {
    name: &'static str,
    total: u32,
    held: Range<u32>,
    width: u64,
}

impl Sharded {
    fn new(name: &'static str, total: u32, width: impl Into<u64>) -> Self {
        Self { name, total, held: 0..total, width: width.into() }
    }

    fn elements(&self) -> u64 {
        product([self.held.len() as u64, self.width])
    }
}

/// Builds the [`Part`]s of a recurrent layer, either Mamba2 or a gated delta net (GDN).
///
/// The layer's page has the convolution state, followed by the temporal (SSM) state. The
/// convolution state is three parts, one for each projection, because tensor parallelism splits
/// each projection separately.
///
/// A head's temporal state is `[value][key]`, which Mamba2 calls `[head_dim][state_size]`.
#[derive(Clone, Debug)]
pub struct Recurrent {
    conv: [Sharded; 3],
    temporal: Sharded,
    key_dim: u64,
    key_major: bool,
    rows: u64,
    stale_rows: u64,
    speculative_rows: u64,
    order: ConvOrder,
    conv_dtype: Dtype,
    temporal_dtype: Dtype,
}

impl Recurrent {
    /// A Mamba2 layer, with parts `conv.x`, `conv.b`, `conv.c` and `temporal`.
    pub fn mamba2(
        heads: u32,
        head_dim: u32,
        state_size: u32,
        groups: u32,
        conv_kernel: u32,
    ) -> Self {
        let conv = [
            Sharded::new("conv.x", heads, head_dim),
            Sharded::new("conv.b", groups, state_size),
            Sharded::new("conv.c", groups, state_size),
        ];
        Self::new(
            conv,
            Sharded::new("temporal", heads, u64::from(head_dim) * u64::from(state_size)),
            state_size,
            conv_kernel,
        )
    }

    /// A gated delta net layer, with parts `conv.q`, `conv.k`, `conv.v` and `temporal`.
    pub fn gated_delta_net(
        key_heads: u32,
        value_heads: u32,
        key_dim: u32,
        value_dim: u32,
        conv_kernel: u32,
    ) -> Self {
        let conv = [
            Sharded::new("conv.q", key_heads, key_dim),
            Sharded::new("conv.k", key_heads, key_dim),
            Sharded::new("conv.v", value_heads, value_dim),
        ];
        Self::new(
            conv,
            Sharded::new("temporal", value_heads, u64::from(key_dim) * u64::from(value_dim)),
            key_dim,
            conv_kernel,
        )
    }

    fn new(conv: [Sharded; 3], temporal: Sharded, key_dim: u32, conv_kernel: u32) -> Self {
        let rows = conv_kernel.saturating_sub(1).into();
        Self {
            conv,
            temporal,
            key_dim: key_dim.into(),
            key_major: false,
            rows,
            stale_rows: 0,
            speculative_rows: 0,
            order: ConvOrder::RowMajor,
            conv_dtype: Dtype::Bf16,
            temporal_dtype: Dtype::F32,
        }
    }

    /// Describes only the heads and groups that tensor-parallel rank `rank` of `tp` has. See
    /// [`shard_range`].
    pub fn tensor_parallel(mut self, rank: u32, tp: u32) -> Result<Self> {
        for tensor in self.conv.iter_mut().chain([&mut self.temporal]) {
            tensor.held = shard_range(tensor.total, rank, tp)?;
        }
        Ok(self)
    }

    /// Sets the order of the convolution state. The default is [`ConvOrder::RowMajor`].
    #[must_use]
    pub fn order(self, order: ConvOrder) -> Self {
        Self { order, ..self }
    }

    /// Declares that the convolution state starts with `rows` extra rows, which no later token
    /// reads and which are therefore not copied. A convolution of width `k` needs `k - 1` rows, so
    /// an engine that stores `k` rows has one stale row.
    #[must_use]
    pub fn stale_conv_rows(self, rows: u32) -> Self {
        Self { stale_rows: rows.into(), ..self }
    }

    /// Declares that the convolution state ends with `rows` extra rows for draft tokens, which are
    /// not copied. vLLM has one for each speculative token. A final state must be in the rows before
    /// them.
    #[must_use]
    pub fn speculative_conv_rows(self, rows: u32) -> Self {
        Self { speculative_rows: rows.into(), ..self }
    }

    /// Declares that a head's temporal state is `[key][value]`, and not the default `[value][key]`.
    #[must_use]
    pub fn key_major(self) -> Self {
        Self { key_major: true, ..self }
    }

    /// Sets the element types of the convolution state (default bf16) and the temporal state
    /// (default f32).
    #[must_use]
    pub fn dtypes(self, conv: Dtype, temporal: Dtype) -> Self {
        Self { conv_dtype: conv, temporal_dtype: temporal, ..self }
    }

    /// The bytes of one page on this rank, which is the convolution state and the temporal state
    /// together.
    pub fn page_bytes(&self) -> u64 {
        self.conv_bytes().saturating_add(self.temporal_bytes())
    }

    /// The layer's parts, for an engine that keeps both states in one page at `place`.
    pub fn parts(&self, place: Placement) -> Vec<Part> {
        let page = place.block_stride(place.block_stride.unwrap_or(self.page_bytes()));
        self.separate_parts(page, page.offset(page.offset.saturating_add(self.conv_bytes())))
    }

    /// The layer's parts, for an engine that keeps the convolution state and the temporal state in
    /// separate tensors.
    pub fn separate_parts(&self, conv: Placement, temporal: Placement) -> Vec<Part> {
        let part = |tensor: &Sharded, dtype, place: Placement, dense_stride, channel_stride| {
            let block_stride = place.block_stride.unwrap_or(dense_stride);
            Part::new(tensor.name, dtype, place.region, place.offset, block_stride)
                .shards(tensor.held.clone(), tensor.total)
                .axis(
                    Axis::Shard,
                    tensor.held.len() as u64,
                    product([tensor.width, channel_stride]),
                )
        };
        let element = self.conv_dtype.bytes();
        let (row_stride, channel_stride) = match self.order {
            ConvOrder::RowMajor => (product([self.conv_channels(), element]), element),
            ConvOrder::ChannelMajor => (element, self.all_rows() * element),
        };
        let mut parts = Vec::new();
        let mut offset = conv.offset.saturating_add(product([self.stale_rows, row_stride]));
        for projection in &self.conv {
            let place = conv.offset(offset);
            let conv = part(projection, self.conv_dtype, place, self.conv_bytes(), channel_stride);
            parts.push(conv.axis(Axis::Channel, self.rows, row_stride).axis(
                Axis::Channel,
                projection.width,
                channel_stride,
            ));
            offset = offset.saturating_add(product([projection.elements(), channel_stride]));
        }
        let element = self.temporal_dtype.bytes();
        let state =
            part(&self.temporal, self.temporal_dtype, temporal, self.temporal_bytes(), element);
        parts.push(if self.key_major {
            let values = self.temporal.width / self.key_dim.max(1);
            state.axis(Axis::Channel, values, element).axis(
                Axis::Channel,
                self.key_dim,
                values * element,
            )
        } else {
            state.axis(Axis::Channel, self.temporal.width, element)
        });
        parts
    }

    fn all_rows(&self) -> u64 {
        self.stale_rows + self.rows + self.speculative_rows
    }

    fn conv_channels(&self) -> u64 {
        self.conv.iter().map(Sharded::elements).fold(0, u64::saturating_add)
    }

    fn conv_bytes(&self) -> u64 {
        product([self.conv_channels(), self.all_rows(), self.conv_dtype.bytes()])
    }

    fn temporal_bytes(&self) -> u64 {
        product([self.temporal.elements(), self.temporal_dtype.bytes()])
    }
}
