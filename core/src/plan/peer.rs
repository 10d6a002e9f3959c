//! Pairs the parts of two engines, and picks who reads what from whom.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::{Fabric, Route};
use crate::geometry::{CacheLayout, Layer, Part, RankLayout, TokenShare, check_same_content};
use crate::{Error, Group, RankId, Result, Retention, ensure, error};

const SIDES: [&str; 2] = ["the prefiller", "the decoder"];

/// A part on one of the peer's ranks.
#[derive(Clone, Copy)]
pub(super) struct Holder<'a> {
    pub(super) rank: RankId,
    pub(super) layer: &'a Layer,
    pub(super) group: &'a Group,
    pub(super) part: &'a Part,
}

/// Some shards of a local part, and the peer's part that they are read from.
pub(super) struct Choice<'a> {
    pub(super) source: Holder<'a>,
    pub(super) target: &'a Part,
    /// The target's place among its rank's holdings.
    holding: usize,
    pub(super) shards: Range<u32>,
}

impl Choice<'_> {
    /// An opaque part has one row, whatever shards lie in it.
    pub(super) fn rows(&self) -> (usize, Range<u32>, TokenShare) {
        let first = self.target.shards.start;
        let rows = match self.target.packing {
            Some(_) => 0..1,
            None => self.shards.start - first..self.shards.end - first,
        };
        (self.holding, rows, self.source.part.tokens)
    }
}

/// The plan by which one local rank fills its cache from the ranks of another engine: a [`Route`]
/// for each of the peer's ranks and groups that it reads.
#[derive(Debug)]
pub struct PeerPlan {
    routes: Vec<Route>,
}

impl PeerPlan {
    /// Plans every rank of `decoder`, or says which field keeps it from pairing with `prefiller`.
    pub fn for_engine(
        prefiller: &CacheLayout,
        decoder: &CacheLayout,
        fabric: Fabric,
    ) -> Result<Vec<Self>> {
        prefiller.check_same_model(decoder, SIDES)?;
        prefiller.spec().check_hands_off_to(decoder.spec())?;
        let plan = |(index, rank)| {
            let plan = Self::for_rank(prefiller, rank, index, fabric)?;
            for route in &plan.routes {
                let source = &prefiller.spec().group_list()[route.source_group().index()];
                check_granules(source, &decoder.spec().group_list()[route.group().index()])?;
            }
            Ok(plan)
        };
        decoder.ranks().iter().enumerate().map(plan).collect()
    }

    /// Plans one rank. Each token of each shard is read once. If several of the peer's ranks hold
    /// it, `spread` picks one, so that readers with different values share the load among them.
    pub fn for_rank(
        prefiller: &CacheLayout,
        local: &RankLayout,
        spread: usize,
        fabric: Fabric,
    ) -> Result<Self> {
        let mut holders: HashMap<_, BTreeMap<TokenShare, Vec<Holder<'_>>>> = HashMap::new();
        for (rank, layout) in (0..).map(RankId::new).zip(prefiller.ranks()) {
            for (layer, group, part) in layout.parts() {
                let of_part = holders.entry((&layer.name, &part.name)).or_default();
                of_part.entry(part.tokens).or_default().push(Holder { rank, layer, group, part });
            }
        }

        let mut choices: BTreeMap<_, Vec<Choice<'_>>> = BTreeMap::new();
        for (holding, (layer, group, target)) in local.parts().enumerate() {
            let place = |error: Error| {
                error.context(format_args!("layer `{}`, part `{}`", layer.name, target.name))
            };
            let by_tokens = holders.get(&(&layer.name, &target.name)).ok_or_else(|| {
                place(error!(
                    Incompatible,
                    "it is absent on {} and present on {}", SIDES[0], SIDES[1]
                ))
            })?;
            for (_, holders) in by_tokens.iter().filter(|(tokens, _)| tokens.meets(target.tokens)) {
                for choice in choose(holders, group, (holding, target), spread).map_err(place)? {
                    choices
                        .entry((choice.source.rank, layer.group, choice.source.layer.group))
                        .or_default()
                        .push(choice);
                }
            }
        }
        let routes = choices
            .into_iter()
            .map(|((_, group, _), choices)| Route::new(local, group, &choices, fabric));
        Ok(Self { routes: routes.collect::<Result<_>>()? })
    }

    /// The routes, in order of the peer's ranks.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// The size of the plan, as the number of its strided copies for one token. It depends on the
    /// two layouts, and not on the size of either pool.
    pub fn loop_nests(&self) -> usize {
        self.routes.iter().map(Route::loop_nests).sum()
    }
}

/// Checks that a prefiller keeps all that the decoder asks of it. What a group needs starts at a
/// multiple of its granule, so a larger granule reaches further back.
fn check_granules(source: &Group, target: &Group) -> Result<()> {
    let (ours, theirs) = (source.granule(), target.granule());
    ensure!(
        target.retention() == Retention::Full || ours.is_multiple_of(theirs),
        Incompatible,
        "because of opaque pages, {} starts at a multiple of {ours} tokens on {} and of {theirs} on {}",
        target.retention(),
        SIDES[0],
        SIDES[1]
    );
    Ok(())
}

/// Picks one of `holders` for each shard of `target`. There is at least one, and all have the same
/// tokens.
fn choose<'a>(
    holders: &[Holder<'a>],
    group: &Group,
    (holding, target): (usize, &'a Part),
    spread: usize,
) -> Result<Vec<Choice<'a>>> {
    let first = &holders[0];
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
        chosen.push(Choice { source, target, holding, shards: next..end });
        next = end;
    }
    Ok(chosen)
}
