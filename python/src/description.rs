//! A cache as `kvrelay/engine/_cache.py` describes it, in JSON.

use std::collections::BTreeMap;

use kvrelay::geometry::{self, Axis, RankLayout};
use kvrelay::{CacheIdentity, CacheSpec, Dtype, GroupId, RegionId, Result, Retention};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Cache {
    model: String,
    weights_version: String,
    dtype: Dtype,
    digests: BTreeMap<String, String>,
    /// The drafter's name, lookahead and holdback.
    #[serde(default)]
    drafter: Option<(String, u16, u16)>,
    resume_step: u32,
    groups: Vec<Group>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    retention: Retention,
    num_blocks: u32,
    pool: u32,
    /// The tokens that one rank keeps of a block.
    block_size: u32,
    kernel_block_size: u32,
    dcp: u32,
    interleave: u32,
    /// Set for recurrent groups, and for every group of a legacy description with opaque pages.
    opaque: bool,
}

impl Cache {
    pub(crate) fn is_opaque(&self) -> bool {
        self.groups.iter().any(|group| group.opaque && group.retention != Retention::Recurrent)
    }

    pub(crate) fn has_digest(&self, name: &str) -> bool {
        self.digests.contains_key(name)
    }

    /// The identity, with those of its digests whose names are `wanted`.
    pub(crate) fn identity(&self, wanted: impl Fn(&str) -> bool) -> CacheIdentity {
        let mut identity =
            CacheIdentity::new(&self.model, self.dtype).weights_version(&self.weights_version);
        if let Some((name, lookahead, holdback)) = &self.drafter {
            identity = identity.drafter(name, *lookahead, *holdback);
        }
        let digests = self.digests.iter().filter(|(name, _)| wanted(name));
        digests.fold(identity, |identity, (name, digest)| identity.digest(name, digest))
    }

    pub(crate) fn spec(&self) -> Result<CacheSpec> {
        let groups = self.groups.iter().map(Group::build);
        CacheSpec::new(self.identity(|_| true), Vec::from_iter(groups))?
            .resuming_at_multiples_of(self.resume_step)
            .map(CacheSpec::with_prefix_cache)
    }
}

impl Group {
    fn build(&self) -> kvrelay::Group {
        let group = kvrelay::Group::new(self.retention, self.block_size, self.num_blocks)
            .in_pool(self.pool)
            .with_kernel_blocks(self.kernel_block_size)
            .with_context_parallel(self.dcp, self.interleave);
        if self.opaque { group.with_opaque_pages() } else { group }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rank {
    pub(crate) cache: Cache,
    dcp_rank: u32,
    /// The address and size of each.
    pub(crate) regions: Vec<(usize, u64)>,
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Layer {
    name: String,
    group: u32,
    parts: Vec<Part>,
}

/// Extents and strides, most significant first.
type Splits = Vec<(u64, u64)>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Part {
    name: String,
    dtype: Dtype,
    region: u32,
    offset: u64,
    block_stride: u64,
    /// The shards that this rank holds, and those of the whole model.
    shards: (u32, u32, u32),
    packing: Option<String>,
    tokens_per_state: u32,
    token: Splits,
    shard: Splits,
    channel: Splits,
}

impl Rank {
    pub(crate) fn layout(&self, cache: &CacheSpec) -> Result<RankLayout> {
        let mut layout = RankLayout::builder(cache);
        layout.context_rank(self.dcp_rank);
        for (_, size) in &self.regions {
            layout.region(*size);
        }
        for layer in &self.layers {
            let parts = Vec::from_iter(layer.parts.iter().map(Part::build));
            layout.layer(geometry::Layer::new(&layer.name, GroupId::new(layer.group), parts));
        }
        layout.build()
    }
}

impl Part {
    fn build(&self) -> geometry::Part {
        let (region, (first, end, total)) = (RegionId::new(self.region), self.shards);
        let mut part =
            geometry::Part::new(&self.name, self.dtype, region, self.offset, self.block_stride)
                .shards(first..end, total)
                .tokens_per_state(self.tokens_per_state);
        let axes = [
            (Axis::Token, &self.token),
            (Axis::Shard, &self.shard),
            (Axis::Channel, &self.channel),
        ];
        for (axis, splits) in axes {
            for (extent, stride) in splits {
                part = part.axis(axis, *extent, *stride);
            }
        }
        match &self.packing {
            Some(packing) => part.opaque(packing),
            None => part,
        }
    }
}
