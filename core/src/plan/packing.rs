use std::collections::HashMap;
use std::ops::Range;

use num_integer::Integer;

use super::compact::compact;
use super::{Blocks, Moves};
use crate::geometry::{Dim, Part, RankLayout, Stepping, check_same_content};
use crate::{Group, GroupId, RegionId, Result, ensure, error};

/// The layout of a buffer: gapless pages that hold some shards of some parts, in the same order as
/// the cache that they come from.
#[derive(Clone, Debug)]
pub(super) struct Pages {
    pub(super) group: Group,
    pub(super) parts: Vec<Part>,
    /// How many of the rank's own tokens a page has.
    pub(super) tokens: u32,
    pub(super) bytes: u64,
}

impl Pages {
    /// Pages of `tokens` tokens, which must divide the group's kernel block and split no state.
    pub(super) fn new<'a>(
        group: &Group,
        tokens: u32,
        selection: impl IntoIterator<Item = (&'a Part, Range<u32>)>,
    ) -> Self {
        let innermost = |dims: &[Dim], extent: u64| {
            vec![Dim { extent, stride: Dim::simplify(dims).last().map_or(0, |dim| dim.stride) }]
        };
        let mut parts = Vec::new();
        for (source, shards) in selection {
            let mut part = source.clone();
            part.token =
                innermost(&source.token, source.stepping(group).states(&(0..tokens)).len() as u64);
            if source.packing.is_none() {
                part.shard = innermost(&source.shard, shards.len() as u64);
                part.offset +=
                    Dim::offset(&source.shard, (shards.start - source.shards.start).into());
            }
            part.shards = shards;
            parts.push(part);
        }
        let bytes = compact(&mut parts);
        for part in &mut parts {
            (part.region, part.block_stride) = (RegionId::new(0), bytes);
        }
        Self { group: *group, parts, tokens, bytes }
    }

    /// The pages that `tokens` touch, counted from the request's first page on the rank.
    fn span(&self, tokens: &Range<u32>) -> Range<u32> {
        if self.group.is_recurrent() {
            Stepping::Recurrent.states(tokens)
        } else {
            self.group.token_share().pages(tokens, self.tokens)
        }
    }

    pub(super) fn buffer_bytes(&self, tokens: &Range<u32>) -> u64 {
        self.bytes.saturating_mul(self.span(tokens).len() as u64)
    }

    pub(super) fn blocks(&self, stored: &Range<u32>) -> Blocks<'static> {
        Blocks::Packed { first: self.span(stored).start }
    }

    /// `tokens` cut at page boundaries into ranges of at most `bytes`, or of one page.
    pub(super) fn split(
        &self,
        tokens: Range<u32>,
        bytes: u64,
    ) -> impl Iterator<Item = Range<u32>> + use<> {
        let pages =
            (bytes / self.bytes.max(1)).clamp(1, (crate::MAX_TOKENS / self.tokens).into()) as u32;
        let step = pages * self.tokens;
        let share = self.group.token_share();
        let local = share.local_range(&tokens);
        let first = local.start / self.tokens * self.tokens;
        let starts = (first..local.end.max(first + 1)).step_by(step as usize);
        let ranges = starts.map(move |start| {
            let end = share.token_at(start.saturating_add(step)).min(tokens.end);
            if start == first { tokens.start..end } else { share.token_at(start)..end }
        });
        ranges.filter(|range| !range.is_empty())
    }
}

/// The plan for copying one group of one rank to and from a plain buffer, as a host tier does.
///
/// A buffer is a sequence of gapless pages in the cache's own order, so copies have long runs, and
/// only a rank with the same shards and tokens can read it.
#[derive(Clone, Debug)]
pub struct Packing {
    pages: Pages,
    /// The layer of each of the pages' parts.
    layers: Vec<String>,
    pub(crate) layout: RankLayout,
    pub(crate) group: GroupId,
    pub(crate) pack: Moves,
    pub(crate) unpack: Moves,
}

impl Packing {
    /// A packing for `group` of `layout`. A buffer has no unused bytes if its tokens start and end
    /// at multiples of `chunk`.
    pub fn new(layout: &RankLayout, group: GroupId, chunk: u32) -> Result<Self> {
        let rules = layout.group(group)?;
        let held = || layout.parts().filter(|(layer, ..)| layer.group == group);
        let has_pages =
            held().any(|(_, _, part)| matches!(part.stepping(rules), Stepping::Pages(_)));
        let granule = if has_pages { rules.kernel_block_size() } else { rules.granule() };
        ensure!(
            chunk > 0 && chunk.is_multiple_of(granule),
            Incompatible,
            "a chunk of {chunk} tokens would split the cache's opaque pages of {granule}"
        );
        // On every rank, each chunk starts at a local position that is a multiple of this.
        let (dcp, interleave) = rules.context_parallel();
        let local = if chunk.is_multiple_of(dcp * interleave) {
            chunk / dcp
        } else {
            chunk.gcd(&interleave)
        };
        let tokens = held().fold(local.gcd(&rules.kernel_block_size()), |tokens, (_, _, part)| {
            match part.stepping(rules) {
                Stepping::Tokens(each) | Stepping::Pages(each) => tokens.lcm(&each),
                Stepping::Recurrent => tokens,
            }
        });
        let pages =
            Pages::new(rules, tokens, held().map(|(_, _, part)| (part, part.shards.clone())));
        Self::plan(pages, held().map(|(layer, ..)| layer.name.clone()).collect(), layout, group)
    }

    /// A packing that reads this one's buffers into another `layout` with the same shards, as is
    /// needed after a pool has moved.
    pub fn for_layout(&self, layout: &RankLayout) -> Result<Self> {
        Self::plan(self.pages.clone(), self.layers.clone(), layout, self.group)
    }

    /// The size of a buffer for `tokens`. It is 0 if the rank has none of them.
    pub fn buffer_bytes(&self, tokens: &Range<u32>) -> u64 {
        self.pages.buffer_bytes(tokens)
    }

    pub(crate) fn blocks(&self, stored: &Range<u32>) -> Blocks<'static> {
        self.pages.blocks(stored)
    }

    fn plan(
        pages: Pages,
        layers: Vec<String>,
        layout: &RankLayout,
        group: GroupId,
    ) -> Result<Self> {
        let rules = layout.group(group)?;
        let held: HashMap<_, _> = layout
            .parts()
            .filter(|(layer, ..)| layer.group == group)
            .map(|(layer, _, part)| ((&layer.name, &part.name), part))
            .collect();
        ensure!(
            held.len() == pages.parts.len(),
            Incompatible,
            "group {group} has {} parts in the buffers and {} in the cache",
            pages.parts.len(),
            held.len()
        );
        ensure!(
            pages.group.token_share() == rules.token_share(),
            Incompatible,
            "group {group} has the tokens {:?} in the buffers and {:?} in the cache",
            pages.group.token_share(),
            rules.token_share()
        );
        let mut pairs = Vec::new();
        for (layer, packed) in layers.iter().zip(&pages.parts) {
            let part = held.get(&(layer, &packed.name)).filter(|part| part.shards == packed.shards);
            let part = *part.ok_or_else(|| {
                error!(
                    Incompatible,
                    "the cache lacks shards {:?} of layer `{layer}`, part `{}`",
                    packed.shards,
                    packed.name
                )
            })?;
            check_same_content(
                (&pages.group, packed),
                (rules, part),
                ["the buffers", "the cache"],
            )?;
            pairs.push((part, packed));
        }
        let pack = Moves::compile(
            rules,
            pairs.iter().map(|&(part, packed)| (part, packed, part.shards.clone())),
        )?;
        let unpack = Moves::compile(
            rules,
            pairs.iter().map(|&(part, packed)| (packed, part, part.shards.clone())),
        )?;
        Ok(Self { pages, layers, layout: layout.clone(), group, pack, unpack })
    }
}
