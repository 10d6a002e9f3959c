//! Turns any bytes into two valid layouts of one model.
//!
//! A layout's extents must agree with its strides, its regions and the other engine's layout, so
//! nearly every mutation of an encoded layout is refused. Here the input only chooses how axes are
//! split, ordered and padded, and everything else is computed from that.

use std::ops::Range;

use kvrelay_core::geometry::{Axis, CacheLayout, Layer, Part, RankLayout, RankLayoutBuilder};
use kvrelay_core::{CacheIdentity, CacheSpec, Dtype, Group, GroupId, Result, Retention};

/// Makes one choice from each byte of the input. When the input runs out, every byte counts as 0.
struct Choices<'a>(&'a [u8]);

impl Choices<'_> {
    fn below(&mut self, bound: u32) -> u32 {
        self.0.split_off_first().map_or(0, |byte| u32::from(*byte) % bound)
    }

    /// A size that is usually at most `most`, and occasionally up to a million times that.
    fn size(&mut self, most: u32) -> u32 {
        (1 + self.below(most)) << self.below(256).saturating_sub(235)
    }

    /// Up to three factors of `count`.
    fn split(&mut self, mut count: u32) -> Vec<u32> {
        let mut factors = Vec::new();
        for _ in 0..2 {
            let factor = 1 + self.below(8);
            if factor > 1 && count.is_multiple_of(factor) {
                factors.push(factor);
                count /= factor;
            }
        }
        factors.push(count);
        factors
    }
}

/// What both engines agree on about a layer.
struct Content {
    retention: Retention,
    dtype: Dtype,
    /// The number of parts. All have the same shape, as K and V do, so that they can interleave.
    parts: u32,
    shards: u32,
    channels: u32,
    tokens_per_state: u32,
}

/// Returns a prefiller's layout and a decoder's. It fails only if a size exceeds a limit.
pub(super) fn pair(bytes: &[u8]) -> Result<Vec<CacheLayout>> {
    let choices = &mut Choices(bytes);
    let layers = 1 + choices.below(3);
    let content = |_| Content {
        retention: [Retention::Full, Retention::Window(9), Retention::Recurrent]
            [choices.below(3) as usize],
        dtype: [Dtype::U8, Dtype::Bf16, Dtype::F32][choices.below(3) as usize],
        parts: 1 + choices.below(3),
        shards: choices.size(12),
        channels: choices.size(24),
        tokens_per_state: 1 + choices.below(3),
    };
    let model: Vec<_> = (0..layers).map(content).collect();
    (0..2).map(|_| engine(&model, choices)).collect()
}

/// Each layer is a group, in a pool of its own.
fn engine(model: &[Content], choices: &mut Choices<'_>) -> Result<CacheLayout> {
    // Only some inputs have ranks that divide the tokens.
    let dcp = choices.below(8).saturating_sub(4).max(1);
    let group = |(content, pool): (&Content, u32)| {
        let (each, states) = (content.tokens_per_state, choices.size(12));
        let kernels = 1 + choices.below(3);
        let group = Group::new(content.retention, each * states * kernels, 8 + choices.below(32))
            .with_kernel_blocks(each * states)
            .in_pool(pool);
        if dcp == 1 || group.is_recurrent() {
            return group;
        }
        group.with_context_parallel(dcp, each * choices.split(states * kernels)[0])
    };
    let groups: Vec<_> = model.iter().zip(0..).map(group).collect();
    let cache = CacheSpec::new(CacheIdentity::new("drawn", Dtype::Bf16), &groups[..])?;
    let ranks = 1 + choices.below(4);
    let rank = |index: u32| {
        let (rank, mut layout) = (index / dcp, RankLayout::builder(&cache));
        layout.context_rank(index % dcp);
        for (content, (id, group)) in model.iter().zip(cache.groups()) {
            // Where the ranks do not divide the shards, neighbours share some.
            let held = content.shards * rank / ranks..(content.shards * (rank + 1)).div_ceil(ranks);
            add_layer(&mut layout, content, (id, group), held, choices);
        }
        layout.build()
    };
    CacheLayout::new(&cache, (0..ranks * dcp).map(rank).collect::<Result<_>>()?)
}

fn add_layer(
    layout: &mut RankLayoutBuilder,
    content: &Content,
    (id, group): (GroupId, &Group),
    held: Range<u32>,
    choices: &mut Choices<'_>,
) {
    let states =
        if group.is_recurrent() { 1 } else { group.rank_block_size() / content.tokens_per_state };
    let mut splits = Vec::new();
    for (axis, count) in
        [(Axis::Token, states), (Axis::Shard, held.len() as u32), (Axis::Channel, content.channels)]
    {
        splits.extend(choices.split(count).into_iter().map(|extent| (axis, extent)));
    }
    let mut extents = vec![group.num_blocks(), content.parts];
    extents.extend(splits.iter().map(|(_, extent)| extent));

    // Assign strides from the innermost axis outwards. An input of zeros gives a dense array of
    // blocks.
    let (mut strides, mut bytes) = (vec![0; extents.len()], content.dtype.bytes());
    let mut unplaced: Vec<_> = (0..extents.len()).rev().collect();
    while !unplaced.is_empty() {
        let next = unplaced.remove(choices.below(unplaced.len() as u32) as usize);
        strides[next] = bytes.saturating_add(choices.below(16).saturating_sub(12).into());
        bytes = strides[next].saturating_mul(extents[next].into());
    }

    let region = layout.region(bytes);
    let part = |index: u32| {
        let offset = strides[1].saturating_mul(index.into());
        let part = Part::new(format!("part {index}"), content.dtype, region, offset, strides[0])
            .shards(held.clone(), content.shards)
            .tokens_per_state(content.tokens_per_state);
        let dims = splits.iter().zip(&strides[2..]);
        dims.fold(part, |part, ((axis, extent), stride)| {
            part.axis(*axis, (*extent).into(), *stride)
        })
    };
    let parts: Vec<_> = (0..content.parts).map(part).collect();
    layout.layer(Layer::new(format!("layer {id}"), id, parts));
}
