use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::packing::Pages;
use super::{Blocks, Moves};
use crate::geometry::{CacheLayout, Layer, Part, RankLayout, check_same_content};
use crate::job::check_span;
use crate::{Group, GroupId, RankId, RegionId, RemoteBlockId, Result, ensure, error};

const SIDES: [&str; 2] = ["the prefiller", "the decoder"];
/// Below this, a transport spends more on a run's descriptor than on its bytes.
const LONG_RUN_BYTES: u64 = 16 << 10;

/// Contiguous bytes to read from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// The peer's region.
    pub region: RegionId,
    /// Where in that region they start.
    pub offset: u64,
    /// How many there are.
    pub len: u64,
    /// Where they go: an address, or an offset into a buffer.
    pub local: u64,
}

/// Orders runs by their local place and joins those that touch on both sides. Runs come with
/// their local region, since two allocations may touch and still need a descriptor each.
pub(crate) fn merge_runs(mut runs: Vec<(RegionId, Run)>) -> Vec<Run> {
    runs.sort_unstable_by_key(|(_, run)| run.local);
    runs.dedup_by(|(next_region, next), (region, run)| {
        let touches = (*region, run.region, run.offset + run.len, run.local + run.len)
            == (*next_region, next.region, next.offset, next.local);
        if touches {
            run.len += next.len;
        }
        touches
    });
    runs.into_iter().map(|(_, run)| run).collect()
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
}

/// What it takes to move some tokens along a route when no two blocks are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The bytes that reach the cache.
    pub bytes: u64,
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
    pages: Pages,
    fetch: Moves,
    pub(crate) layout: RankLayout,
    pub(crate) group: GroupId,
    pub(crate) direct: Moves,
    pub(crate) unpack: Moves,
}

impl Route {
    /// The peer's rank that it reads.
    pub fn source_rank(&self) -> RankId {
        self.source_rank
    }

    /// The local group that it fills.
    pub fn group(&self) -> GroupId {
        self.group
    }

    /// What it carries.
    pub fn shares(&self) -> &[Share] {
        &self.shares
    }

    /// What moving `tokens` takes.
    pub fn cost(&self, tokens: &Range<u32>) -> Cost {
        let (mut bytes, mut direct, mut staged) = (0, 0, 0);
        self.direct.bind(tokens, Blocks::Scattered, Blocks::Scattered, |copy| {
            bytes += copy.nest.bytes();
            direct += copy.nest.runs();
        });
        if bytes < direct * LONG_RUN_BYTES {
            self.fetch.bind(
                &self.pages.group.whole_pages(tokens),
                Blocks::Scattered,
                self.pages.blocks(tokens),
                |copy| staged += copy.nest.runs(),
            );
            if staged * 2 <= direct {
                return Cost { bytes, runs: staged, staged: true };
            }
        }
        Cost { bytes, runs: direct, staged: false }
    }

    /// Cuts `tokens` into ranges whose buffers have at most `bytes`, or one page.
    pub fn stages(
        &self,
        tokens: Range<u32>,
        bytes: u64,
    ) -> impl Iterator<Item = Range<u32>> + use<> {
        self.pages.split(tokens, bytes)
    }

    /// The size of the buffer that stages `tokens`.
    pub fn buffer_bytes(&self, tokens: &Range<u32>) -> u64 {
        self.pages.buffer_bytes(tokens)
    }

    /// The runs that fill that buffer, for [`LoadJob::write_staged`](crate::job::LoadJob::write_staged).
    pub fn staging_runs(&self, tokens: &Range<u32>, remote: &[RemoteBlocks]) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        self.fetch.bind(
            &self.pages.group.whole_pages(tokens),
            self.remote_blocks(tokens, remote)?,
            self.pages.blocks(tokens),
            |copy| {
                copy.nest.for_each_run(copy.src, copy.dst, &mut |offset, local| {
                    runs.push((
                        copy.dst_region,
                        Run { region: copy.src_region, offset, len: copy.nest.run, local },
                    ));
                });
            },
        );
        Ok(merge_runs(runs))
    }

    pub(crate) fn staged_blocks(&self, tokens: &Range<u32>) -> Blocks<'static> {
        self.pages.blocks(tokens)
    }

    /// Checks what the peer says that it holds.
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
            &self.pages.group,
            &held.tokens,
            held.blocks.iter().map(|block| block.get()),
        )
        .map_err(|error| error.context(format_args!("the peer's group {}", self.source_group)))?;
        Ok(Blocks::Remote { first, ids: &held.blocks })
    }
}

/// A part on one of the peer's ranks.
#[derive(Clone, Copy)]
struct Holder<'a> {
    rank: RankId,
    layer: &'a Layer,
    group: &'a Group,
    part: &'a Part,
}

struct Choice<'a> {
    source: Holder<'a>,
    target: &'a Part,
    shards: Range<u32>,
}

/// How one local rank reads its whole cache from a peer. Only the planner makes one.
#[derive(Debug)]
pub struct PeerPlan {
    routes: Vec<Route>,
}

impl PeerPlan {
    /// Plans every rank of `decoder`, or says which field keeps it from pairing with `prefiller`.
    pub fn for_engine(prefiller: &CacheLayout, decoder: &CacheLayout) -> Result<Vec<Self>> {
        prefiller.check_same_model(decoder, SIDES)?;
        (0..)
            .zip(decoder.ranks())
            .map(|(index, rank)| Self::for_rank(prefiller, rank, index))
            .collect()
    }

    /// Plans one rank. Each shard is read once; where the peer has copies, `spread` picks one,
    /// so that readers with different values use different copies.
    pub fn for_rank(prefiller: &CacheLayout, local: &RankLayout, spread: usize) -> Result<Self> {
        let mut holders: HashMap<_, Vec<Holder<'_>>> = HashMap::new();
        for (rank, layout) in (0..).map(RankId::new).zip(prefiller.ranks()) {
            for (layer, group, part) in layout.parts() {
                holders.entry((&layer.name, &part.name)).or_default().push(Holder {
                    rank,
                    layer,
                    group,
                    part,
                });
            }
        }

        let mut choices: BTreeMap<_, Vec<Choice<'_>>> = BTreeMap::new();
        for (layer, group, target) in local.parts() {
            let holders = holders.get(&(&layer.name, &target.name)).map_or(&[][..], Vec::as_slice);
            let chosen = choose(holders, group, target, spread).map_err(|error| {
                error.context(format_args!("layer `{}`, part `{}`", layer.name, target.name))
            })?;
            for choice in chosen {
                choices
                    .entry((choice.source.rank, layer.group, choice.source.layer.group))
                    .or_default()
                    .push(choice);
            }
        }
        let routes =
            choices.into_iter().map(|((_, group, _), choices)| route(local, group, &choices));
        Ok(Self { routes: routes.collect::<Result<_>>()? })
    }

    /// Its routes, in order of the peer's ranks.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// How many loop nests it holds: a measure of its size.
    pub fn loop_nests(&self) -> usize {
        self.routes
            .iter()
            .map(|route| route.direct.len() + route.fetch.len() + route.unpack.len())
            .sum()
    }
}

/// Picks a holder for each shard of `target`.
fn choose<'a>(
    holders: &[Holder<'a>],
    group: &Group,
    target: &'a Part,
    spread: usize,
) -> Result<Vec<Choice<'a>>> {
    let first = holders.first().ok_or_else(|| {
        error!(Incompatible, "it is absent on {} and present on {}", SIDES[0], SIDES[1])
    })?;
    let copies_of = |shard: u32| -> Vec<_> {
        let usable = |holder: &&Holder<'_>| match (&holder.part.packing, &target.packing) {
            (Some(_), Some(_)) => holder.part.shards == target.shards,
            _ => holder.part.shards.contains(&shard),
        };
        holders.iter().filter(usable).collect()
    };
    // Another TP size also changes an opaque page's size, but the shards name the cause better.
    ensure!(
        target.packing.is_none() || !copies_of(target.shards.start).is_empty(),
        Incompatible,
        "an opaque page holds shards {:?} on {} and {:?} on {}",
        first.part.shards,
        SIDES[0],
        target.shards,
        SIDES[1]
    );
    check_same_content((first.group, first.part), (group, target), SIDES)?;
    let mut chosen = Vec::new();
    let mut next = target.shards.start;
    while next < target.shards.end {
        let copies = copies_of(next);
        ensure!(!copies.is_empty(), Incompatible, "no rank of {} holds shard {next}", SIDES[0]);
        let source = *copies[spread % copies.len()];
        let end = source.part.shards.end.min(target.shards.end);
        chosen.push(Choice { source, target, shards: next..end });
        next = end;
    }
    Ok(chosen)
}

fn route(local: &RankLayout, group: GroupId, choices: &[Choice<'_>]) -> Result<Route> {
    let source = choices[0].source;
    let selection = || choices.iter().map(|choice| (choice.source.part, choice.shards.clone()));
    let pages = Pages::new(source.group, source.group.kernel_block_size(), selection());
    let direct =
        choices.iter().map(|choice| (choice.source.part, choice.target, choice.shards.clone()));
    let packed = || choices.iter().zip(&pages.parts);
    Ok(Route {
        source_rank: source.rank,
        source_group: source.layer.group,
        shares: choices
            .iter()
            .map(|choice| Share {
                layer: choice.source.layer.name.clone(),
                part: choice.target.name.clone(),
                shards: choice.shards.clone(),
            })
            .collect(),
        direct: Moves::compile(source.group, direct)?,
        fetch: Moves::compile(
            source.group,
            packed().map(|(choice, page)| (choice.source.part, page, choice.shards.clone())),
        )?,
        unpack: Moves::compile(
            source.group,
            packed().map(|(choice, page)| (page, choice.target, choice.shards.clone())),
        )?,
        pages,
        layout: local.clone(),
        group,
    })
}
