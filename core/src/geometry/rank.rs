use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::overlap::{Footprint, OverlapSearch};
use super::{Part, StateBytes, TokenShare};
use crate::cache::check_groups;
use crate::{CacheSpec, Error, Group, GroupId, RegionId, Result, ensure, error};

const MAX_PARTS: usize = 4096;
pub(super) const MAX_REGION_BYTES: u64 = 1 << 48;

/// One layer of the model on one rank: its name, its cache group and its [`Part`]s. Two engines
/// match their layers by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub(crate) name: String,
    pub(crate) group: GroupId,
    pub(crate) parts: Vec<Part>,
}

impl Layer {
    /// The layer `name`, which uses the block table of `group`.
    pub fn new(name: impl Into<String>, group: GroupId, parts: impl Into<Vec<Part>>) -> Self {
        Self { name: name.into(), group, parts: parts.into() }
    }
}

/// Collects the regions and layers of a [`RankLayout`], which [`build`](Self::build) then checks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankLayoutBuilder {
    groups: Vec<Group>,
    regions: Vec<u64>,
    layers: Vec<Layer>,
}

impl RankLayoutBuilder {
    /// Adds a region, which is one allocation of `bytes` bytes, and returns the id that parts use
    /// for it.
    pub fn region(&mut self, bytes: u64) -> RegionId {
        self.regions.push(bytes);
        RegionId::new(self.regions.len() as u32 - 1)
    }

    /// Adds a layer that this rank holds.
    pub fn layer(&mut self, layer: Layer) -> &mut Self {
        self.layers.push(layer);
        self
    }

    /// Says which of the ranks that [divide the tokens](Group::with_context_parallel) this one is.
    /// The default is 0. It has no effect on groups that are not divided.
    pub fn context_rank(&mut self, rank: u32) -> &mut Self {
        for group in &mut self.groups {
            *group = group.on_context_rank(rank);
        }
        self
    }

    /// Checks that every part stays inside its region, and that no two parts share a byte. There is
    /// one exception: different groups of one pool may use the same bytes for the same block id.
    pub fn build(mut self) -> Result<RankLayout> {
        check_groups(&self.groups)?;
        if let Some(size) = self.regions.iter().find(|size| !(1..=MAX_REGION_BYTES).contains(size))
        {
            return Err(error!(
                Config,
                "a region has {size} bytes, outside 1 to {MAX_REGION_BYTES}"
            ));
        }
        self.check_names()?;
        self.check_parts()?;

        let mut state_bytes = vec![StateBytes::default(); self.groups.len()];
        for Layer { group: id, parts, .. } in &mut self.layers {
            let group = &self.groups[id.index()];
            for part in parts {
                part.tokens = group.token_share();
                state_bytes[id.index()].add(part.stepping(group), part.state_bytes());
            }
        }
        Ok(RankLayout(Arc::new(Checked { description: self, state_bytes })))
    }

    fn check_names(&self) -> Result<()> {
        let parts: usize = self.layers.iter().map(|layer| layer.parts.len()).sum();
        ensure!(
            parts <= MAX_PARTS,
            Config,
            "the rank has {parts} parts, and the most is {MAX_PARTS}"
        );
        let mut layers = HashSet::new();
        for Layer { name, group, parts } in &self.layers {
            ensure!(layers.insert(name), Config, "layer `{name}` is described twice");
            ensure!(
                group.index() < self.groups.len(),
                Config,
                "layer `{name}` is in group {group}, and the cache has {} groups",
                self.groups.len()
            );
            let distinct = parts.iter().map(|part| &part.name).collect::<HashSet<_>>().len();
            ensure!(
                distinct > 0 && distinct == parts.len(),
                Config,
                "layer `{name}` has {} parts with {distinct} names",
                parts.len()
            );
        }
        Ok(())
    }

    fn check_parts(&self) -> Result<()> {
        let mut search = OverlapSearch::new();
        let mut checked: Vec<(&Layer, &Part, Footprint)> = Vec::new();
        for layer in &self.layers {
            let group = &self.groups[layer.group.index()];
            for part in &layer.parts {
                let place = |error: Error| {
                    error.context(format_args!("layer `{}`, part `{}`", layer.name, part.name))
                };
                part.check(group, &self.regions).map_err(place)?;
                let footprint = Footprint::new(part, group).map_err(place)?;
                for (other_layer, other, other_footprint) in
                    checked.iter().filter(|(_, other, _)| other.region == part.region)
                {
                    let other_group = &self.groups[other_layer.group.index()];
                    let overlaid =
                        other_layer.group != layer.group && other_group.pool() == group.pool();
                    if overlaid && group.num_blocks() == 1 && other_group.num_blocks() == 1 {
                        continue;
                    }
                    if let Some(byte) =
                        search.shared_byte(&footprint, other_footprint, overlaid).map_err(place)?
                    {
                        return Err(place(error!(
                            Config,
                            "it overlaps layer `{}`, part `{}` at byte {byte} of region {}",
                            other_layer.name,
                            other.name,
                            part.region
                        )));
                    }
                }
                checked.push((layer, part, footprint));
            }
        }
        Ok(())
    }
}

#[derive(Debug, PartialEq, Eq)]
struct Checked {
    description: RankLayoutBuilder,
    /// Indexed by group.
    state_bytes: Vec<StateBytes>,
}

/// The memory layout of one rank's cache: the sizes of its regions, and where each [`Layer`] is in
/// them. It has no addresses, so it can be sent to the scheduler or to a peer.
///
/// Clones are cheap. Deserialising a layout checks it again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "RankLayoutBuilder", into = "RankLayoutBuilder")]
pub struct RankLayout(Arc<Checked>);

impl RankLayout {
    /// Starts the description of one rank of `cache`.
    pub fn builder(cache: &CacheSpec) -> RankLayoutBuilder {
        RankLayoutBuilder {
            groups: cache.group_list().iter().map(Group::as_declared).collect(),
            regions: Vec::new(),
            layers: Vec::new(),
        }
    }

    /// The size of each region in bytes, indexed by [`RegionId`].
    pub fn regions(&self) -> &[u64] {
        &self.0.description.regions
    }

    /// All the cache's groups, including any in which this rank has no layer.
    pub fn groups(&self) -> &[Group] {
        &self.0.description.groups
    }

    /// The bytes that this rank holds for `tokens` of `group`, without padding.
    pub fn bytes(&self, group: GroupId, tokens: &Range<u32>) -> u64 {
        let shares = [self.token_share(group), TokenShare::ALL];
        self.0.state_bytes.get(group.index()).map_or(0, |bytes| bytes.of(tokens, shares))
    }

    /// The tokens of `group` that this rank has.
    pub fn token_share(&self, group: GroupId) -> TokenShare {
        self.groups().get(group.index()).map(Group::token_share).unwrap_or_default()
    }

    pub(crate) fn group(&self, id: GroupId) -> Result<&Group> {
        self.groups().get(id.index()).ok_or_else(|| {
            error!(Misuse, "there is no group {id}: the cache has {}", self.groups().len())
        })
    }

    /// Every part, with its layer and its group.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (&Layer, &Group, &Part)> {
        self.0.description.layers.iter().flat_map(|layer| {
            let group = &self.groups()[layer.group.index()];
            layer.parts.iter().map(move |part| (layer, group, part))
        })
    }

    /// Like `==`, but without comparing the contents if one layout is a clone of the other.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self == other
    }
}

impl TryFrom<RankLayoutBuilder> for RankLayout {
    type Error = Error;

    fn try_from(description: RankLayoutBuilder) -> Result<Self> {
        description.build()
    }
}

impl From<RankLayout> for RankLayoutBuilder {
    fn from(layout: RankLayout) -> Self {
        layout.0.description.clone()
    }
}
