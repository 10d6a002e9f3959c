use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::{Dim, Part, RankLayout, Stepping};
use crate::{CacheIdentity, CacheSpec, Error, Group, Result, TokenRanges, ensure, error};

pub(super) const MAX_RANKS: usize = 1024;

/// The serialised form of a [`CacheLayout`]. It may come from a peer, so deserialising checks it.
#[derive(Clone, Serialize, Deserialize)]
struct Unchecked {
    identity: CacheIdentity,
    resume_step: u32,
    ranks: Vec<RankLayout>,
}

/// The memory layout of a whole engine's cache: its [`CacheSpec`], and the [`RankLayout`] of every
/// rank. The ranks have been checked against each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked", into = "Unchecked")]
pub struct CacheLayout {
    spec: CacheSpec,
    ranks: Vec<RankLayout>,
}

impl CacheLayout {
    /// Checks that the ranks agree on the groups and the parts, and that together they have every
    /// shard and token of each part.
    ///
    /// The identity and the resume step come from `cache`. The groups come from `ranks`, because a
    /// pool may have grown since `cache` was made.
    pub fn new(cache: &CacheSpec, ranks: Vec<RankLayout>) -> Result<Self> {
        let identity = cache.identity().clone();
        let Self { spec, ranks } =
            Self::check(Unchecked { identity, resume_step: cache.resume_step(), ranks })?;
        // Peers need not know of the prefix cache, so it is not among the serialised fields.
        Ok(Self { spec: spec.with_options_of(cache), ranks })
    }

    fn check(Unchecked { identity, resume_step, ranks }: Unchecked) -> Result<Self> {
        ensure!(
            (1..=MAX_RANKS).contains(&ranks.len()),
            Config,
            "the engine has {} ranks, outside 1 to {MAX_RANKS}",
            ranks.len()
        );
        let mut spec =
            CacheSpec::new(identity, ranks[0].groups())?.resuming_at_multiples_of(resume_step)?;
        let (mut parts, mut opaque) = (BTreeMap::new(), BTreeSet::new());
        for (index, rank) in ranks.iter().enumerate() {
            ensure!(
                rank.groups().iter().map(Group::as_declared).eq(spec.group_list().iter().copied()),
                Config,
                "the groups are {:?} on rank 0 and {:?} on rank {index}",
                spec.group_list(),
                rank.groups()
            );
            let this_rank = format!("rank {index}");
            for (layer, group, part) in rank.parts() {
                let (first_group, first, held) = parts
                    .entry((&layer.name, &part.name))
                    .or_insert((layer.group, part, BTreeMap::<_, TokenRanges>::new()));
                let sides = ["an earlier rank", &this_rank];
                same("the group", *first_group, layer.group, sides)
                    .and_then(|()| check_same_content((group, first), (group, part), sides))
                    .map_err(|error| {
                        error.context(format_args!("layer `{}`, part `{}`", layer.name, part.name))
                    })?;
                held.entry(part.tokens.rank()).or_default().insert(part.shards.clone());
                // A marked group has its granule already. It leaves other groups' granules as the
                // first release did, because they are part of the names of stored objects.
                if part.packing.is_some() && group.granule() == 1 {
                    opaque.insert(layer.group);
                }
            }
        }
        ensure!(!parts.is_empty(), Config, "the cache has 0 layers, and needs at least 1");
        for ((layer, name), (_, part, held)) in parts {
            check_complete(part, held)
                .map_err(|error| error.context(format_args!("layer `{layer}`, part `{name}`")))?;
        }
        spec.set_granules(&opaque)?;
        Ok(Self { spec, ranks })
    }

    /// The identity and the groups.
    pub fn spec(&self) -> &CacheSpec {
        &self.spec
    }

    /// The ranks, in order of their ids.
    pub fn ranks(&self) -> &[RankLayout] {
        &self.ranks
    }

    /// A copy of this layout with another identity, as after the weights have changed.
    #[must_use]
    pub fn with_identity(&self, identity: CacheIdentity) -> Self {
        Self { spec: self.spec.with_identity(identity), ranks: self.ranks.clone() }
    }

    /// Checks that `other` caches the same model in the same dtype, with the same layers and parts.
    /// `sides` names the two engines in the error.
    pub(crate) fn check_same_model(&self, other: &Self, sides: [&str; 2]) -> Result<()> {
        let (ours, theirs) = (self.spec.identity(), other.spec.identity());
        same("the model", format!("`{}`", ours.model), format!("`{}`", theirs.model), sides)?;
        same("the dtype", ours.dtype, theirs.dtype, sides)?;
        same(
            "the weights version",
            format!("`{}`", ours.weights_version),
            format!("`{}`", theirs.weights_version),
            sides,
        )?;
        ours.digests.check_agrees(&theirs.digests, sides)?;
        same("the drafter", format!("`{}`", ours.drafter), format!("`{}`", theirs.drafter), sides)?;
        same("the drafter's lookahead", ours.lookahead, theirs.lookahead, sides)?;
        same("the drafter's holdback", ours.holdback, theirs.holdback, sides)?;

        let (ours, theirs) = (self.part_names(), other.part_names());
        for (has, lacks, [here, there]) in
            [(&ours, &theirs, sides), (&theirs, &ours, [sides[1], sides[0]])]
        {
            if let Some((layer, part)) = has.iter().find(|name| lacks.binary_search(name).is_err())
            {
                return Err(error!(
                    Incompatible,
                    "layer `{layer}`, part `{part}` is present on {here} and absent on {there}"
                ));
            }
        }
        Ok(())
    }

    fn part_names(&self) -> Vec<(&str, &str)> {
        let parts = self.ranks.iter().flat_map(RankLayout::parts);
        let mut names: Vec<_> =
            parts.map(|(layer, _, part)| (layer.name.as_str(), part.name.as_str())).collect();
        names.sort_unstable();
        names.dedup();
        names
    }
}

impl TryFrom<Unchecked> for CacheLayout {
    type Error = Error;

    fn try_from(unchecked: Unchecked) -> Result<Self> {
        Self::check(unchecked)
    }
}

impl From<CacheLayout> for Unchecked {
    fn from(layout: CacheLayout) -> Self {
        Self {
            identity: layout.spec.identity().clone(),
            resume_step: layout.spec.resume_step(),
            ranks: layout.ranks,
        }
    }
}

/// Checks that each context rank has every shard of `part`. `held` has the shards by context rank.
fn check_complete(part: &Part, mut held: BTreeMap<u32, TokenRanges>) -> Result<()> {
    let (dcp, total) = (part.tokens.ranks(), part.total_shards);
    for rank in 0..dcp {
        let shards = held.remove(&rank).unwrap_or_default();
        ensure!(
            shards.contains(&(0..total)),
            Config,
            "the ranks{} hold shards {:?}, and the model has {total}",
            if dcp == 1 { String::new() } else { format!(" with context rank {rank}") },
            shards.iter().collect::<Vec<_>>()
        );
    }
    Ok(())
}

/// Fails unless the two values of `field` are equal. `sides` names their owners in the error.
fn same<T: PartialEq + Display>(field: &str, first: T, second: T, sides: [&str; 2]) -> Result<()> {
    ensure!(
        first == second,
        Incompatible,
        "{field} is {first} on {} and {second} on {}",
        sides[0],
        sides[1]
    );
    Ok(())
}

/// Checks that two parts hold the same values, however each lays them out.
pub(crate) fn check_same_content(
    (a_group, a): (&Group, &Part),
    (b_group, b): (&Group, &Part),
    sides: [&str; 2],
) -> Result<()> {
    same("the retention", a_group.retention(), b_group.retention(), sides)?;
    if a.packing != b.packing {
        let describe = |part: &Part| {
            part.packing.as_ref().map_or("described".to_owned(), |name| format!("opaque `{name}`"))
        };
        same("the page packing", describe(a), describe(b), sides)?;
    }
    same("the dtype", a.dtype, b.dtype, sides)?;
    same("the number of heads (shards)", a.total_shards, b.total_shards, sides)?;
    if let (Stepping::Pages(first), Stepping::Pages(second)) =
        (a.stepping(a_group), b.stepping(b_group))
    {
        same("the opaque page's block size", first, second, sides)?;
    }
    let size = if a.packing.is_some() {
        "the opaque page's size"
    } else {
        "the head size (channels in a shard)"
    };
    same(size, Dim::count(&a.channel), Dim::count(&b.channel), sides)?;
    if let (Stepping::Tokens(first), Stepping::Tokens(second)) =
        (a.stepping(a_group), b.stepping(b_group))
    {
        same("tokens_per_state", first, second, sides)?;
    }
    Ok(())
}
