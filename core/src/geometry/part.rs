use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::TokenShare;
use crate::cache::span;
use crate::{Dtype, Group, MAX_TOKENS, RegionId, Result, ensure, error};

const MAX_SPLITS: usize = 4;

/// One of the three axes that index a [`Part`]'s elements within a logical block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Axis {
    /// The tokens that the rank has of the block. If several tokens are compressed into one state,
    /// it counts those states.
    Token,
    /// The units that tensor parallelism divides among the ranks, such as heads.
    Shard,
    /// The elements of one shard for one token, such as the `head_dim` values of a head.
    Channel,
}

/// One dimension of a strided view: `extent` indices that are `stride` bytes apart. An axis is a
/// list of these, outermost first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Dim {
    pub(crate) extent: u64,
    pub(crate) stride: u64,
}

impl Dim {
    /// The number of indices on the axis `dims`. It saturates, and the bounds check refuses a
    /// saturated size.
    pub(crate) fn count(dims: &[Self]) -> u64 {
        dims.iter().fold(1, |count, dim| count.saturating_mul(dim.extent))
    }

    /// The byte offset of `index` on the axis `dims`.
    pub(crate) fn offset(dims: &[Self], mut index: u64) -> u64 {
        let mut offset = 0;
        for dim in dims.iter().rev() {
            offset += index % dim.extent * dim.stride;
            index /= dim.extent;
        }
        offset
    }

    /// The same axis with the fewest dimensions: contiguous ones are merged, and those of extent 1
    /// are dropped.
    pub(crate) fn simplify(dims: &[Self]) -> Vec<Self> {
        let mut simple: Vec<Self> = Vec::new();
        for dim in dims.iter().filter(|dim| dim.extent > 1) {
            match simple.last_mut() {
                Some(outer) if outer.stride == dim.extent * dim.stride => {
                    *outer = Self { extent: outer.extent * dim.extent, stride: dim.stride };
                }
                _ => simple.push(*dim),
            }
        }
        simple
    }
}

/// How a range of tokens maps to a part's states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Stepping {
    /// One state for every so many tokens. A range of tokens includes a state if it includes that
    /// state's last token.
    Tokens(u32),
    /// An opaque page of so many tokens. The whole page is copied if any of them is wanted.
    Pages(u32),
    /// One recurrent state in each block.
    Recurrent,
}

impl Stepping {
    /// The indices of the states, or of the opaque pages, that must be copied for `tokens`.
    pub(crate) fn states(self, tokens: &Range<u32>) -> Range<u32> {
        match self {
            Self::Tokens(each) => tokens.start / each..tokens.end / each,
            Self::Pages(each) => span(tokens, each),
            Self::Recurrent => 0..u32::from(!tokens.is_empty()),
        }
    }

    /// `share`, counted in states or pages instead of tokens.
    pub(crate) fn share(self, share: TokenShare) -> TokenShare {
        match self {
            Self::Tokens(each) | Self::Pages(each) => share.in_runs_of(each),
            Self::Recurrent => TokenShare::ALL,
        }
    }

    /// How many of the [states](Self::states) of `tokens` are in both `shares`.
    pub(crate) fn count(self, tokens: &Range<u32>, shares: [TokenShare; 2]) -> u64 {
        self.count_of(&self.states(tokens), shares)
    }

    /// How many of `states` are in both `shares`.
    pub(crate) fn count_of(self, states: &Range<u32>, shares: [TokenShare; 2]) -> u64 {
        match shares.map(|share| self.share(share)) {
            [TokenShare::ALL, share] | [share, TokenShare::ALL] => share.count(states).into(),
            [first, second] => first.common(second, states).map(|common| common.count).sum(),
        }
    }

    /// Checks that `share` divides no state and no opaque page between ranks.
    pub(crate) fn check_share(self, share: TokenShare) -> Result<()> {
        let (what, each) = match self {
            Self::Tokens(each) => ("a state", each),
            Self::Pages(each) => ("an opaque page", each),
            Self::Recurrent => ("a recurrent state", MAX_TOKENS),
        };
        ensure!(
            share.keeps_runs_of(each),
            Config,
            "the interleave is {}, and would divide {what} of {each} tokens between ranks",
            share.interleave()
        );
        Ok(())
    }
}

/// The size of one state, summed over all parts that have the same [`Stepping`]. With it, sizing a
/// range of tokens needs no loop over the parts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct StateBytes(Vec<(Stepping, u64)>);

impl StateBytes {
    pub(crate) fn add(&mut self, stepping: Stepping, bytes: u64) {
        match self.0.iter_mut().find(|(each, _)| *each == stepping) {
            Some((_, total)) => *total += bytes,
            None => self.0.push((stepping, bytes)),
        }
    }

    /// The bytes that all the parts together have for those of `tokens` that are in both `shares`.
    pub(crate) fn of(&self, tokens: &Range<u32>, shares: [TokenShare; 2]) -> u64 {
        let each = self
            .0
            .iter()
            .map(|(stepping, bytes)| bytes.saturating_mul(stepping.count(tokens, shares)));
        each.fold(0, u64::saturating_add)
    }
}

/// One tensor of one layer on one rank, such as K, V or a temporal state, described by its strides.
/// The builders in [`geometry`](crate::geometry) make the usual ones.
///
/// Element `(block, token, shard, channel)` is at byte `offset + block × block_stride` of the
/// part's region, plus the offset of each other index on its [`Axis`].
///
/// A recurrent part has one state in each block, so it has no token axis. Here a rank has heads 4
/// to 7 of a model's 8, and keeps their states in a tensor of `[block][head][64 × 128]`:
///
/// ```
/// use kvrelay_core::geometry::{Axis, Layer, Part, RankLayout};
/// use kvrelay_core::{CacheIdentity, CacheSpec, Dtype, Group, GroupId, Retention};
///
/// let group = Group::new(Retention::Recurrent, 256, 100);
/// let cache = CacheSpec::new(CacheIdentity::new("my-model", Dtype::Bf16), [group])?;
/// let mut layout = RankLayout::builder(&cache);
///
/// let head_bytes = 64 * 128 * 4;
/// let block_bytes = 4 * head_bytes;
/// let state = Part::new("temporal", Dtype::F32, layout.region(100 * block_bytes), 0, block_bytes)
///     .shards(4..8, 8)
///     .axis(Axis::Shard, 4, head_bytes)
///     .axis(Axis::Channel, 64 * 128, 4);
/// layout.layer(Layer::new("layers.0", GroupId::new(0), [state]));
///
/// // The state after 256 tokens is written as its last token.
/// assert_eq!(layout.build()?.bytes(GroupId::new(0), &(255..256)), block_bytes);
/// # Ok::<(), kvrelay_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) region: RegionId,
    pub(crate) offset: u64,
    pub(crate) block_stride: u64,
    pub(crate) shards: Range<u32>,
    pub(crate) total_shards: u32,
    pub(crate) tokens_per_state: u32,
    pub(crate) packing: Option<String>,
    pub(crate) token: Vec<Dim>,
    pub(crate) shard: Vec<Dim>,
    pub(crate) channel: Vec<Dim>,
    /// The tokens that the token axis counts. A rank's layout takes them from the part's group.
    #[serde(skip)]
    pub(crate) tokens: TokenShare,
}

impl Part {
    /// A part whose logical block 0 starts `offset` bytes into `region`, and whose blocks are
    /// `block_stride` bytes apart. Two engines match their parts by `name`. Add the axes with
    /// [`axis`](Self::axis).
    pub fn new(
        name: impl Into<String>,
        dtype: Dtype,
        region: RegionId,
        offset: u64,
        block_stride: u64,
    ) -> Self {
        Self {
            name: name.into(),
            dtype,
            region,
            offset,
            block_stride,
            shards: 0..1,
            total_shards: 1,
            tokens_per_state: 1,
            packing: None,
            token: Vec::new(),
            shard: Vec::new(),
            channel: Vec::new(),
            tokens: TokenShare::ALL,
        }
    }

    /// Gives `axis` `extent` indices that are `stride` bytes apart.
    ///
    /// Call it again with the same axis to split that axis into up to four dimensions, outermost
    /// first. For example, a logical block of 4 kernel blocks of 16 tokens takes two calls for
    /// [`Axis::Token`], with the extents 4 and then 16.
    #[must_use]
    pub fn axis(mut self, axis: Axis, extent: u64, stride: u64) -> Self {
        self.dims_mut(axis).push(Dim { extent, stride });
        self
    }

    /// Says which of the model's `total` shards (usually heads) this rank has. By default the part
    /// is a single shard, which every rank has.
    #[must_use]
    pub fn shards(mut self, held: Range<u32>, total: u32) -> Self {
        (self.shards, self.total_shards) = (held, total);
        self
    }

    /// Declares that the layer compresses every `tokens` tokens into one state (default 1).
    #[must_use]
    pub fn tokens_per_state(mut self, tokens: u32) -> Self {
        self.tokens_per_state = tokens;
        self
    }

    /// Declares that the order of the bytes within a page is unknown. `packing` is a name for that
    /// order. Pages are then copied only whole, and only to a part with the same `packing`, page
    /// size and shards. Other parts are not affected, except that a load of the group is divided
    /// between connectors only at the boundaries of pages.
    ///
    /// In an opaque part the token axis counts kernel blocks, the channel axis spans one whole
    /// page, and there is no shard axis.
    #[must_use]
    pub fn opaque(mut self, packing: impl Into<String>) -> Self {
        self.packing = Some(packing.into());
        self
    }

    pub(crate) fn dims_mut(&mut self, axis: Axis) -> &mut Vec<Dim> {
        match axis {
            Axis::Token => &mut self.token,
            Axis::Shard => &mut self.shard,
            Axis::Channel => &mut self.channel,
        }
    }

    pub(crate) fn dims(&self) -> impl Iterator<Item = Dim> {
        self.token.iter().chain(&self.shard).chain(&self.channel).copied()
    }

    pub(crate) fn stepping(&self, group: &Group) -> Stepping {
        match &self.packing {
            _ if group.is_recurrent() => Stepping::Recurrent,
            Some(_) => Stepping::Pages(group.kernel_block_size()),
            None => Stepping::Tokens(self.tokens_per_state),
        }
    }

    pub(crate) fn state_bytes(&self) -> u64 {
        Dim::count(&self.shard) * Dim::count(&self.channel) * self.dtype.bytes()
    }

    /// Checks the axes against `group`, and that the part stays within its region. After this
    /// check, no arithmetic on the part's offsets can overflow.
    pub(crate) fn check(&self, group: &Group, regions: &[u64]) -> Result<()> {
        let splits = self.token.len().max(self.shard.len()).max(self.channel.len());
        ensure!(
            splits <= MAX_SPLITS,
            Config,
            "an axis has {splits} splits, and the most is {MAX_SPLITS}"
        );
        ensure!(
            self.dims().all(|dim| dim.extent > 0),
            Config,
            "an axis has extent 0, and needs at least 1"
        );
        self.check_shards()?;
        self.check_states(group)?;

        let region = self.region;
        let size = *regions.get(region.index()).ok_or_else(|| {
            error!(Config, "it is in region {region}, and the rank has {} regions", regions.len())
        })?;
        let blocks = Dim { extent: group.num_blocks().into(), stride: self.block_stride };
        let reach = |end: u128, dim: Dim| {
            end.saturating_add(u128::from(dim.extent - 1) * u128::from(dim.stride))
        };
        let end = self
            .dims()
            .chain([blocks])
            .fold(u128::from(self.offset) + u128::from(self.dtype.bytes()), reach);
        ensure!(
            end <= size.into(),
            Config,
            "it ends at byte {end}, and region {region} has {size} bytes"
        );
        let stride = self.dims().chain([blocks]).map(|dim| dim.stride).max().unwrap_or(0);
        ensure!(
            stride <= super::rank::MAX_REGION_BYTES,
            Config,
            "it has a stride of {stride}, and region {region} has {size} bytes"
        );
        Ok(())
    }

    fn check_shards(&self) -> Result<()> {
        let (shards, total) = (&self.shards, self.total_shards);
        ensure!(
            !shards.is_empty() && shards.end <= total,
            Config,
            "it holds shards {shards:?}, and the model has {total}"
        );
        let described = Dim::count(&self.shard);
        let held = if self.packing.is_some() { 1 } else { shards.len() as u64 };
        ensure!(
            described == held,
            Config,
            "its shard axis has extent {described}, and must have {held}"
        );
        Ok(())
    }

    fn check_states(&self, group: &Group) -> Result<()> {
        let expected = match self.stepping(group) {
            Stepping::Recurrent => 1,
            Stepping::Tokens(each) | Stepping::Pages(each) => {
                let kernel = group.kernel_block_size();
                ensure!(
                    kernel.is_multiple_of(each),
                    Config,
                    "tokens_per_state {each} does not divide the kernel block size {kernel}"
                );
                self.stepping(group).check_share(group.token_share())?;
                group.rank_block_size() / each
            }
        };
        let described = Dim::count(&self.token);
        ensure!(
            described == u64::from(expected),
            Config,
            "its token axis has extent {described}, and a block holds {expected}"
        );
        Ok(())
    }
}
