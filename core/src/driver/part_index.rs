//! Where a layout puts each element, for a check of the layout itself.

use crate::RegionId;
use crate::geometry::{Dim, Part, RankLayout};

/// One part of one layer, indexed element by element.
#[derive(Clone, Copy, Debug)]
pub struct PartIndex<'a> {
    /// The layer's name.
    pub layer: &'a str,
    /// The part's name.
    pub name: &'a str,
    /// The region that holds the part.
    pub region: RegionId,
    /// The bytes of an element.
    pub element_bytes: u64,
    /// How many blocks, tokens, shards and channels the rank has.
    pub extents: [u64; 4],
    part: &'a Part,
}

impl<'a> PartIndex<'a> {
    /// The parts of `layout` that are not opaque.
    pub fn all(layout: &'a RankLayout) -> Vec<Self> {
        let index = layout.parts().filter(|(_, _, part)| part.packing.is_none()).map(
            |(layer, group, part)| {
                let blocks = group.num_blocks().into();
                Self {
                    layer: &layer.name,
                    name: &part.name,
                    region: part.region,
                    element_bytes: part.dtype.bytes(),
                    extents: [
                        blocks,
                        Dim::count(&part.token),
                        Dim::count(&part.shard),
                        Dim::count(&part.channel),
                    ],
                    part,
                }
            },
        );
        index.collect()
    }

    /// The offset of an element in the region.
    pub fn offset(&self, [block, token, shard, channel]: [u64; 4]) -> u64 {
        let part = self.part;
        part.offset
            + block * part.block_stride
            + Dim::offset(&part.token, token)
            + Dim::offset(&part.shard, shard)
            + Dim::offset(&part.channel, channel)
    }
}
