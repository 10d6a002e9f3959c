//! What an engine's cache means, apart from where its bytes lie.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{BlockId, GroupId, KernelBlockId, Result, ensure};

/// The most tokens in a request, a block or a window. Sums of two then fit in 32 bits.
pub const MAX_TOKENS: u32 = 1 << 30;
const MAX_GROUPS: usize = 256;
/// Plans walk a kernel page, whatever the size of the request.
const MAX_KERNEL_TOKENS: u32 = 1 << 20;

/// The type of a cached element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// 8-bit floating point in the usual format, E4M3.
    Fp8,
    /// 8-bit floating point as E5M2.
    #[serde(rename = "fp8_e5m2")]
    Fp8E5m2,
    /// 8-bit floating point as E4M3 with AMD's bias, FNUZ.
    #[serde(rename = "fp8_fnuz")]
    Fp8Fnuz,
    /// Bytes of a packed format.
    U8,
}

impl Dtype {
    /// The size of one element.
    pub const fn bytes(self) -> u64 {
        match self {
            Self::Fp8 | Self::Fp8E5m2 | Self::Fp8Fnuz | Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

// Keys hash these names, so they never change.
impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::Fp8 => "fp8",
            Self::Fp8E5m2 => "fp8_e5m2",
            Self::Fp8Fnuz => "fp8_fnuz",
            Self::U8 => "u8",
        })
    }
}

/// Everything about an engine that decides what KV a prompt gives. Keys start from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheIdentity {
    pub(crate) model: String,
    pub(crate) weights_version: String,
    pub(crate) dtype: Dtype,
    pub(crate) drafter: String,
    pub(crate) lookahead: u32,
    pub(crate) holdback: u32,
}

impl CacheIdentity {
    /// The cache of `model`, whose attention KV has type `dtype`.
    pub fn new(model: impl Into<String>, dtype: Dtype) -> Self {
        Self {
            model: model.into(),
            weights_version: String::new(),
            dtype,
            drafter: String::new(),
            lookahead: 0,
            holdback: 0,
        }
    }

    /// Tells apart weights that share a model name.
    #[must_use]
    pub fn weights_version(mut self, version: impl Into<String>) -> Self {
        self.weights_version = version.into();
        self
    }

    /// Declares a drafter whose KV is cached too. Its KV at a token depends on the next
    /// `lookahead` tokens, and a decoder must compute `holdback` more prompt tokens itself.
    #[must_use]
    pub fn drafter(mut self, name: impl Into<String>, lookahead: u16, holdback: u16) -> Self {
        (self.drafter, self.lookahead, self.holdback) =
            (name.into(), lookahead.into(), holdback.into());
        self
    }
}

/// Which tokens a group must have for a request to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Retention {
    /// Full attention: every earlier token.
    Full,
    /// A sliding window of this many tokens, the current one included.
    Window(u32),
    /// One state, taken after exactly the tokens so far.
    Recurrent,
}

impl fmt::Display for Retention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("full attention"),
            Self::Window(tokens) => write!(f, "a window of {tokens}"),
            Self::Recurrent => f.write_str("recurrent state"),
        }
    }
}

/// Layers that share a retention rule and a block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    retention: Retention,
    block_size: u32,
    kernel_block_size: u32,
    num_blocks: u32,
    pool: u32,
    opaque: bool,
}

impl Group {
    /// A group whose logical blocks span `block_size` tokens and are numbered below `num_blocks`.
    pub fn new(retention: Retention, block_size: u32, num_blocks: u32) -> Self {
        Self {
            retention,
            block_size,
            kernel_block_size: block_size,
            num_blocks,
            pool: 0,
            opaque: false,
        }
    }

    /// Splits each logical block into kernel blocks of `tokens`. By default it is not split.
    #[must_use]
    pub fn with_kernel_blocks(mut self, tokens: u32) -> Self {
        self.kernel_block_size = tokens;
        self
    }

    /// Takes block ids from `pool` (default 0). Groups of one pool may overlay the same bytes.
    #[must_use]
    pub fn in_pool(mut self, pool: u32) -> Self {
        self.pool = pool;
        self
    }

    /// Allows [opaque parts](crate::geometry::Part::opaque). Loads then split only at kernel blocks.
    #[must_use]
    pub fn with_opaque_pages(mut self) -> Self {
        self.opaque = true;
        self
    }

    /// Which tokens it keeps.
    pub fn retention(&self) -> Retention {
        self.retention
    }

    /// Whether it keeps one state instead of tokens.
    pub fn is_recurrent(&self) -> bool {
        self.retention == Retention::Recurrent
    }

    /// Tokens in a logical block.
    pub fn block_size(&self) -> u32 {
        self.block_size
    }

    /// Tokens in a kernel block.
    pub fn kernel_block_size(&self) -> u32 {
        self.kernel_block_size
    }

    /// Logical blocks in its pool.
    pub fn num_blocks(&self) -> u32 {
        self.num_blocks
    }

    /// The pool that its block ids come from.
    pub fn pool(&self) -> u32 {
        self.pool
    }

    /// The logical block that holds a kernel block.
    pub fn logical_block(&self, block: KernelBlockId) -> BlockId {
        BlockId::new(block.get() / self.kernel_blocks().max(1))
    }

    /// The places in a block table that `tokens` lie in.
    pub fn table_span(&self, tokens: &Range<u32>) -> Range<u32> {
        span(tokens, self.block_size.max(1))
    }

    /// Two sources can share this group's tokens only at multiples of this.
    pub fn granule(&self) -> u32 {
        if self.opaque && !self.is_recurrent() { self.kernel_block_size } else { 1 }
    }

    /// `tokens` rounded out to kernel blocks. Part of a page can be thousands of tiny runs where
    /// the whole page is one.
    pub(crate) fn whole_pages(&self, tokens: &Range<u32>) -> Range<u32> {
        let pages = span(tokens, self.kernel_block_size);
        pages.start * self.kernel_block_size..pages.end.saturating_mul(self.kernel_block_size)
    }

    pub(crate) fn kernel_blocks(&self) -> u32 {
        self.block_size / self.kernel_block_size.max(1)
    }

    pub(crate) fn allows_opaque(&self) -> bool {
        self.opaque
    }

    fn check(&self) -> Result<()> {
        let Self { block_size, kernel_block_size, .. } = *self;
        ensure!(
            (1..=MAX_TOKENS).contains(&block_size),
            Config,
            "block_size is {block_size}, outside 1 to {MAX_TOKENS}"
        );
        ensure!(
            block_size.is_multiple_of(kernel_block_size),
            Config,
            "kernel_block_size {kernel_block_size} does not divide block_size {block_size}"
        );
        ensure!(
            self.is_recurrent() || kernel_block_size <= MAX_KERNEL_TOKENS,
            Config,
            "kernel_block_size is {kernel_block_size}, and the most is {MAX_KERNEL_TOKENS}"
        );
        ensure!(self.num_blocks > 0, Config, "num_blocks is 0, and must be at least 1");
        if let Retention::Window(window) = self.retention {
            ensure!(
                (1..=MAX_TOKENS).contains(&window),
                Config,
                "window is {window}, outside 1 to {MAX_TOKENS}"
            );
        }
        Ok(())
    }
}

/// The units of `size` tokens that `tokens` touch.
pub(crate) fn span(tokens: &Range<u32>, size: u32) -> Range<u32> {
    if tokens.is_empty() { 0..0 } else { tokens.start / size..tokens.end.div_ceil(size) }
}

pub(crate) fn check_groups(groups: &[Group]) -> Result<()> {
    ensure!(
        (1..=MAX_GROUPS).contains(&groups.len()),
        Config,
        "the cache has {} groups, outside 1 to {MAX_GROUPS}",
        groups.len()
    );
    for (index, group) in groups.iter().enumerate() {
        group.check().map_err(|error| error.context(format_args!("group {index}")))?;
        let (pool, blocks) = (group.pool, group.num_blocks);
        let first =
            groups.iter().find(|other| other.pool == pool).map_or(blocks, Group::num_blocks);
        ensure!(
            blocks == first,
            Config,
            "num_blocks of pool {pool} is {blocks} in group {index} and {first} in an earlier one"
        );
    }
    Ok(())
}

/// An engine's cache as its scheduler sees it: an identity and the cache groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheSpec {
    identity: CacheIdentity,
    groups: Vec<Group>,
    resume_step: u32,
}

impl CacheSpec {
    /// Checks the groups. Their order gives their [`GroupId`]s.
    pub fn new(identity: CacheIdentity, groups: impl Into<Vec<Group>>) -> Result<Self> {
        let groups = groups.into();
        check_groups(&groups)?;
        Ok(Self { identity, groups, resume_step: 1 })
    }

    /// The engine can resume only at multiples of `tokens`. By default it can after any token.
    pub fn resuming_at_multiples_of(self, tokens: u32) -> Result<Self> {
        ensure!(
            (1..=MAX_TOKENS).contains(&tokens),
            Config,
            "the resume step is {tokens}, outside 1 to {MAX_TOKENS}"
        );
        Ok(Self { resume_step: tokens, ..self })
    }

    /// The engine resumes at multiples of this many tokens.
    pub fn resume_step(&self) -> u32 {
        self.resume_step
    }

    /// What the cached bytes mean.
    pub fn identity(&self) -> &CacheIdentity {
        &self.identity
    }

    /// The same groups under another identity.
    #[must_use]
    pub fn with_identity(&self, identity: CacheIdentity) -> Self {
        Self { identity, ..self.clone() }
    }

    /// The groups with their ids.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = (GroupId, &Group)> + Clone {
        self.groups.iter().enumerate().map(|(index, group)| (GroupId::new(index as u32), group))
    }

    /// One group.
    pub fn group(&self, id: GroupId) -> Option<&Group> {
        self.groups.get(id.index())
    }

    /// Proves that the cache is one full-attention group, or says what it is instead.
    pub fn single_group(&self) -> Result<SingleGroupProof> {
        let rules: Vec<_> = self.groups.iter().map(|group| group.retention.to_string()).collect();
        ensure!(
            matches!(self.groups[..], [Group { retention: Retention::Full, .. }]),
            Incompatible,
            "it handles one full-attention group only, and this model's cache has: {}",
            rules.join(", ")
        );
        Ok(SingleGroupProof(()))
    }

    pub(crate) fn group_list(&self) -> &[Group] {
        &self.groups
    }
}

/// Proof that a cache is one full-attention group. Only [`CacheSpec::single_group`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct SingleGroupProof(());
