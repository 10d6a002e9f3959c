//! Squeezes the gaps out of a page while keeping its order, so that copies to it have long runs.

use std::cmp::Reverse;

use crate::geometry::{Axis, Dim, Part};

/// A part's dims that have no new stride yet, widest first, by axis and place on the axis.
struct Pending<'a> {
    part: &'a mut Part,
    dims: Vec<(Axis, usize, Dim)>,
    /// Where the part began before it was moved.
    origin: (u32, u64),
}

impl Pending<'_> {
    fn end(&self) -> u64 {
        self.dims.iter().fold(self.origin.1 + self.part.dtype.bytes(), |end, (_, _, dim)| {
            end.saturating_add((dim.extent - 1).saturating_mul(dim.stride))
        })
    }
}

/// Rewrites the offsets and strides of `parts` so that they fill one page with no gap, and
/// returns its size. Parts that interleave, as K and V do in a cell, stay interleaved.
pub(super) fn compact<'a>(parts: impl IntoIterator<Item = &'a mut Part>) -> u64 {
    let mut pending = Vec::new();
    for part in parts {
        let mut dims = Vec::new();
        for axis in [Axis::Token, Axis::Shard, Axis::Channel] {
            let list = part.dims_mut(axis);
            list.retain(|dim| dim.extent > 1);
            dims.extend(list.iter().enumerate().map(|(place, dim)| (axis, place, *dim)));
        }
        dims.sort_by_key(|(_, _, dim)| Reverse(dim.stride));
        pending.push(Pending { origin: (part.region.get(), part.offset), part, dims });
    }
    pending.sort_by_key(|each| each.origin);
    place_all(&mut pending, 0)
}

/// Places the parts from `start` on, a cluster of interleaving ones at a time. Returns their size.
fn place_all(mut parts: &mut [Pending<'_>], start: u64) -> u64 {
    let mut size = 0;
    while let Some(first) = parts.first() {
        let (region, mut end, mut len) = (first.origin.0, first.end(), 1);
        while let Some(next) =
            parts.get(len).filter(|next| next.origin.0 == region && next.origin.1 < end)
        {
            end = end.max(next.end());
            len += 1;
        }
        let (cluster, rest) = parts.split_at_mut(len);
        size += place_cluster(cluster, start + size);
        parts = rest;
    }
    size
}

fn place_cluster(cluster: &mut [Pending<'_>], start: u64) -> u64 {
    let widest = |each: &Pending<'_>| each.dims.first().map(|(_, _, dim)| *dim);
    match (widest(&cluster[0]), &mut *cluster) {
        (None, [only]) => {
            only.part.offset = start;
            only.part.dtype.bytes()
        }
        (Some(shared), cluster) if cluster.iter().all(|each| widest(each) == Some(shared)) => {
            let outer: Vec<_> = cluster.iter_mut().map(|each| each.dims.remove(0)).collect();
            let stride = place_all(cluster, start);
            for (each, (axis, place, _)) in cluster.iter_mut().zip(outer) {
                each.part.dims_mut(axis)[place].stride = stride;
            }
            stride * shared.extent
        }
        (_, cluster) => {
            cluster.chunks_mut(1).fold(0, |size, alone| size + place_cluster(alone, start + size))
        }
    }
}
