//! The copies between one pair of ranks, and whether to make them directly or through a buffer.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::packing::Pages;
use super::peer::Choice;
use super::{Blocks, Moves, RowSet, Run, RunList};
use crate::cache::{check_span, span};
use crate::geometry::{Common, RankLayout, StateBytes, TokenShare};
use crate::{GroupId, RankId, RemoteBlockId, Result, ensure, error};

/// A larger page is never staged.
const MAX_PAGE_BYTES: u64 = 1 << 30;

/// How a transport moves its bytes: in a stream, as TCP does, or by a descriptor for each contiguous
/// run, as RDMA does. The planner prices a run by this, and a stream writes only to host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fabric {
    /// Runs are gathered into one stream, as over TCP.
    Stream,
    /// Each run is a descriptor of its own, on a link that is none of those below or is not known.
    Descriptors,
    /// Descriptors that an RDMA device reads.
    Rdma,
    /// Descriptors in the host memory of another process on this machine.
    SharedMemory,
    /// Descriptors in another GPU's memory, each of which is a call to CUDA.
    CudaIpc,
}

impl Fabric {
    /// The estimated time of a read, expressed as the bytes that the link could move in that time.
    fn effort(self, bytes: u64, runs: u64) -> u64 {
        let per_run = match self {
            Self::Stream => 256,
            Self::Descriptors | Self::Rdma | Self::SharedMemory => 16 << 10,
            // vLLM's users have measured about 20 times the cost of RDMA (vllm#55434).
            Self::CudaIpc => 320 << 10,
        };
        runs.saturating_mul(per_run).saturating_add(bytes)
    }
}

/// The blocks in which a peer holds some tokens of one of its groups. Nothing in it is trusted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteBlocks {
    group: GroupId,
    tokens: Range<u32>,
    blocks: Vec<RemoteBlockId>,
}

impl RemoteBlocks {
    /// `blocks` hold `tokens` of the peer's `group`, in order.
    pub fn new(group: GroupId, tokens: Range<u32>, blocks: Vec<RemoteBlockId>) -> Self {
        Self { group, tokens, blocks }
    }
}

/// Some shards of one part that a route carries.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// The layer's name.
    pub layer: String,
    /// The part's name.
    pub part: String,
    /// The heads or groups, as the whole model numbers them.
    pub shards: Range<u32>,
    /// The tokens that the peer's rank has. The route carries those that the local rank has too.
    pub tokens: TokenShare,
}

/// How to read some tokens from a peer, directly or through a staging buffer, and how many bytes
/// and runs that takes. [`Route::cost`] works it out as if no two blocks were adjacent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The bytes that reach the cache.
    pub bytes: u64,
    /// The bytes that cross the network: more, if whole pages are staged.
    pub wire_bytes: u64,
    /// The most runs that the transport is asked for.
    pub runs: u64,
    /// Whether the transport should fill a buffer with long runs, to be reshaped locally.
    pub staged: bool,
}

/// The checked copies from one group of one rank of a peer into one group of a local rank.
#[derive(Debug)]
pub struct Route {
    source_rank: RankId,
    source_group: GroupId,
    shares: Vec<Share>,
    fabric: Fabric,
    staging: Staging,
    bytes: StateBytes,
    pub(crate) rows: RowSet,
    pub(crate) layout: RankLayout,
    pub(crate) group: GroupId,
    pub(crate) direct: Moves,
    pub(crate) unpack: Moves,
}

impl Route {
    pub(super) fn new(
        local: &RankLayout,
        group: GroupId,
        choices: &[Choice<'_>],
        fabric: Fabric,
    ) -> Result<Self> {
        let source = choices[0].source;
        // Where heads interleave, a page with the unwanted ones in it can be the cheaper read.
        let mut staging = Staging::new(choices, |choice| choice.shards.clone())?;
        if choices.iter().any(|choice| choice.shards != choice.source.part.shards) {
            let whole = Staging::new(choices, |choice| choice.source.part.shards.clone())?;
            if whole.effort_of_a_page(fabric) < staging.effort_of_a_page(fabric) {
                staging = whole;
            }
        }
        let direct =
            choices.iter().map(|choice| (choice.source.part, choice.target, choice.shards.clone()));
        let direct = Moves::compile(source.group, direct)?;
        let unpack = choices
            .iter()
            .zip(&staging.pages.parts)
            .map(|(choice, page)| (page, choice.target, choice.shards.clone()));
        let share = |choice: &Choice<'_>| Share {
            layer: choice.source.layer.name.clone(),
            part: choice.target.name.clone(),
            shards: choice.shards.clone(),
            tokens: choice.source.part.tokens,
        };
        Ok(Self {
            source_rank: source.rank,
            source_group: source.layer.group,
            shares: choices.iter().map(share).collect(),
            unpack: Moves::compile(source.group, unpack)?,
            bytes: direct.state_bytes(),
            rows: choices.iter().map(Choice::rows).collect(),
            layout: local.clone(),
            fabric,
            staging,
            group,
            direct,
        })
    }

    /// The peer's rank that the route reads.
    pub fn source_rank(&self) -> RankId {
        self.source_rank
    }

    /// The local group that the route fills.
    pub fn group(&self) -> GroupId {
        self.group
    }

    /// The shards that the route carries.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    pub(super) fn source_group(&self) -> GroupId {
        self.source_group
    }

    /// The bytes of `tokens` that the route carries. Under context parallelism that may be none, and
    /// there are then no runs to read.
    pub fn bytes(&self, tokens: &Range<u32>) -> u64 {
        self.bytes.of(tokens, [self.staging.source, self.staging.target])
    }

    /// Cuts `tokens` into up to three ranges. Ask [`cost`](Self::cost) of each whether to stage it.
    ///
    /// A partial page at either end can take more runs than all the whole pages between. It then
    /// becomes a range of its own, so that it can be staged while the whole pages move directly.
    pub fn legs(&self, tokens: Range<u32>) -> impl Iterator<Item = Range<u32>> + use<> {
        let (page, source) = (self.staging.pages.tokens, self.staging.source);
        let local = source.local_range(&tokens);
        let start = source.token_at(local.start.div_ceil(page).saturating_mul(page));
        let whole = start..source.token_at(local.end / page * page).min(tokens.end);
        let runs = |tokens| self.direct.runs(tokens, Blocks::Scattered);
        let (head, tail) = (tokens.start..whole.start, whole.end..tokens.end);
        let apart = !whole.is_empty()
            && [&head, &tail].into_iter().filter(|it| !it.is_empty()).map(runs).sum::<u64>()
                > runs(&whole)
            && !self.cost(&whole).staged;
        let legs = if apart { [head, whole, tail] } else { [tokens, 0..0, 0..0] };
        legs.into_iter().filter(|leg| !leg.is_empty())
    }

    /// The cost of moving `tokens` in the cheaper way: directly, or through a staging buffer.
    pub fn cost(&self, tokens: &Range<u32>) -> Cost {
        let (bytes, runs) = (self.bytes(tokens), self.direct.runs(tokens, Blocks::Scattered));
        // Staging copies the bytes once more, so it must beat the cost of the direct runs alone.
        let allowance = self.fabric.effort(0, runs);
        if self.staging.wire_bytes(tokens) < allowance && self.staging.pages.bytes <= MAX_PAGE_BYTES
        {
            let (wire_bytes, runs) = self.staging.size(tokens);
            if self.fabric.effort(wire_bytes, runs) < allowance {
                return Cost { bytes, wire_bytes, runs, staged: true };
            }
        }
        Cost { bytes, wire_bytes: bytes, runs, staged: false }
    }

    /// The cost of staging `tokens`, for a transport that can write only to a host buffer.
    pub fn staged_cost(&self, tokens: &Range<u32>) -> Result<Cost> {
        let page = self.staging.pages.bytes;
        ensure!(
            page <= MAX_PAGE_BYTES,
            Incompatible,
            "a page of the peer's has {page} bytes, and at most {MAX_PAGE_BYTES} can be staged"
        );
        let (wire_bytes, runs) = self.staging.size(tokens);
        Ok(Cost { bytes: self.bytes(tokens), wire_bytes, runs, staged: true })
    }

    /// Cuts `tokens` into ranges whose buffers have at most `bytes`, or one page.
    pub fn stages(
        &self,
        tokens: Range<u32>,
        bytes: u64,
    ) -> impl Iterator<Item = Range<u32>> + use<> {
        self.staging.pages.split(tokens, bytes)
    }

    /// The size of the buffer that stages `tokens`.
    pub fn buffer_bytes(&self, tokens: &Range<u32>) -> u64 {
        self.staging.pages.buffer_bytes(tokens)
    }

    /// The runs that fill the staging buffer for `tokens`. Once they have landed, give the buffer to
    /// [`LoadJob::submit_write_staged`](crate::job::LoadJob::submit_write_staged).
    pub fn staging_runs(&self, tokens: &Range<u32>, remote: &[RemoteBlocks]) -> Result<Vec<Run>> {
        let Staging { pages, fetch, .. } = &self.staging;
        let (remote, mut runs) = (self.remote_blocks(tokens, remote)?, RunList::default());
        for fetched in self.staging.fetched(tokens) {
            fetch.bind(&fetched, remote, pages.blocks(tokens), |copy| runs.add(&copy, copy.dst));
        }
        runs.merge()
    }

    pub(super) fn loop_nests(&self) -> usize {
        self.direct.len() + self.staging.fetch.len() + self.unpack.len()
    }

    pub(crate) fn staged_blocks(&self, tokens: &Range<u32>) -> Blocks<'static> {
        self.staging.pages.blocks(tokens)
    }

    /// Finds the blocks of `tokens` among those that the peer has named, and checks them.
    pub(crate) fn remote_blocks<'a>(
        &self,
        tokens: &Range<u32>,
        remote: &'a [RemoteBlocks],
    ) -> Result<Blocks<'a>> {
        let in_group = || remote.iter().filter(|held| held.group == self.source_group);
        let held = in_group()
            .find(|held| held.tokens.start <= tokens.start && tokens.end <= held.tokens.end)
            .ok_or_else(|| {
                let offered: Vec<_> = in_group().map(|held| &held.tokens).collect();
                error!(
                    Protocol,
                    "the peer holds tokens {offered:?} of its group {}, and {tokens:?} are needed",
                    self.source_group
                )
            })?;
        ensure!(!tokens.is_empty(), Misuse, "the range of tokens {tokens:?} is empty");
        let first = check_span(
            &self.staging.pages.group,
            &held.tokens,
            held.blocks.iter().map(|block| block.get()),
        )
        .map_err(|error| error.context(format_args!("the peer's group {}", self.source_group)))?;
        Ok(Blocks::Remote { first, ids: &held.blocks })
    }
}

/// The peer's pages as a buffer holds them, with the copies that fill it.
#[derive(Debug)]
struct Staging {
    pages: Pages,
    fetch: Moves,
    /// The tokens of the peer's rank, and of the local rank.
    source: TokenShare,
    target: TokenShare,
}

impl Staging {
    fn new(choices: &[Choice<'_>], shards: impl Fn(&Choice<'_>) -> Range<u32>) -> Result<Self> {
        let group = choices[0].source.group;
        let pages = Pages::new(
            group,
            group.kernel_block_size(),
            choices.iter().map(|choice| (choice.source.part, shards(choice))),
        );
        let pairs = choices
            .iter()
            .zip(&pages.parts)
            .map(|(choice, page)| (choice.source.part, page, page.shards.clone()));
        let (source, target) = (choices[0].source.part.tokens, choices[0].target.tokens);
        Ok(Self { fetch: Moves::compile(group, pairs)?, pages, source, target })
    }

    /// The peer's pages that have some of the local rank's `tokens`. Under context parallelism
    /// other pages may lie between them, and their place in the buffer stays unfilled.
    fn wanted_pages(&self, tokens: &Range<u32>) -> Vec<Range<u32>> {
        let [step, _] = self.source.steps(self.target);
        let mut wanted = Vec::<Range<u32>>::new();
        for Common { first: [first, _], count } in self.source.common(self.target, tokens) {
            let last = first + (count - 1) * step;
            let pages = span(&(first as u32..last as u32 + 1), self.pages.tokens);
            match wanted.last_mut() {
                Some(earlier) if pages.start <= earlier.end => earlier.end = pages.end,
                _ => wanted.push(pages),
            }
        }
        wanted
    }

    /// The tokens of the [wanted pages](Self::wanted_pages).
    fn fetched(&self, tokens: &Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let wanted = self.wanted_pages(tokens).into_iter();
        wanted.map(|pages| self.source.tokens_of_pages(&pages, self.pages.tokens))
    }

    fn wire_bytes(&self, tokens: &Range<u32>) -> u64 {
        let bytes = self.fetched(tokens).map(|fetched| self.pages.buffer_bytes(&fetched));
        bytes.fold(0, u64::saturating_add)
    }

    /// The bytes and the runs that fill a buffer for `tokens`.
    fn size(&self, tokens: &Range<u32>) -> (u64, u64) {
        let runs = self.fetched(tokens).map(|it| self.fetch.runs(&it, self.pages.blocks(tokens)));
        (self.wire_bytes(tokens), runs.fold(0, u64::saturating_add))
    }

    fn effort_of_a_page(&self, fabric: Fabric) -> u64 {
        let page = self.source.tokens_of_pages(&(0..1), self.pages.tokens);
        fabric.effort(self.pages.bytes, self.fetch.runs(&page, self.pages.blocks(&page)))
    }
}
