//! Checks that two parts share no byte, in time that does not grow with the pool.
//!
//! A part's bytes form nested loops, such as blocks, then heads, then tokens. The search takes the
//! outermost loop of the two parts, finds which of its iterations overlap the other part's span,
//! and recurses into those alone.

use super::{Dim, Part};
use crate::{Group, Result, ensure, error};

/// The most search steps for one rank's layout, which may come from a peer. Real layouts take a few
/// steps for each pair of parts.
const STEP_BUDGET: u64 = 50_000_000;

/// One loop of a [`Footprint`].
#[derive(Clone, Copy)]
struct Level {
    extent: i64,
    stride: i64,
    /// The span of one iteration: the bytes from its first element to the end of its last.
    inner: i64,
    is_block: bool,
}

/// The bytes that a part occupies in all blocks, as nested loops with the largest stride first.
pub(super) struct Footprint {
    offset: i64,
    element: i64,
    levels: Vec<Level>,
}

impl Footprint {
    /// Fails if the part overlaps itself. It must have passed its bounds check.
    pub(super) fn new(part: &Part, group: &Group) -> Result<Self> {
        let blocks = Dim { extent: group.num_blocks().into(), stride: part.block_stride };
        let mut dims: Vec<_> =
            part.dims().map(|dim| (dim, false)).chain([(blocks, true)]).collect();
        dims.retain(|(dim, _)| dim.extent > 1);
        dims.sort_by_key(|(dim, _)| dim.stride);

        let element = part.dtype.bytes() as i64;
        let (mut levels, mut inner) = (Vec::new(), element);
        for (dim, is_block) in dims {
            let (extent, stride) = (dim.extent as i64, dim.stride as i64);
            ensure!(
                stride >= inner,
                Config,
                "it overlaps itself: a stride of {stride} steps over {inner} bytes"
            );
            levels.push(Level { extent, stride, inner, is_block });
            inner += (extent - 1) * stride;
        }
        levels.reverse();
        Ok(Self { offset: part.offset as i64, element, levels })
    }

    fn view(&self) -> View<'_> {
        View { offset: self.offset, element: self.element, levels: &self.levels }
    }
}

/// What remains of a [`Footprint`] once the indices of its outer loops are fixed.
#[derive(Clone, Copy)]
struct View<'a> {
    offset: i64,
    element: i64,
    levels: &'a [Level],
}

impl View<'_> {
    fn end(self) -> i64 {
        self.offset
            + self
                .levels
                .first()
                .map_or(self.element, |top| (top.extent - 1) * top.stride + top.inner)
    }

    /// The view of iteration `index` of the outermost loop.
    fn step(self, index: i64) -> Self {
        Self {
            offset: self.offset + index * self.levels[0].stride,
            levels: &self.levels[1..],
            ..self
        }
    }

    /// The first and last iteration of the outermost loop whose bytes overlap `other`'s span. They
    /// are not clamped to the loop's extent.
    fn steps_into(self, other: Self) -> (i64, i64) {
        let top = self.levels[0];
        (
            (other.offset - self.offset - top.inner).div_euclid(top.stride) + 1,
            (other.end() - self.offset - 1).div_euclid(top.stride),
        )
    }
}

pub(super) struct OverlapSearch {
    steps_left: u64,
}

impl OverlapSearch {
    pub(super) fn new() -> Self {
        Self { steps_left: STEP_BUDGET }
    }

    /// The offset of a byte that is in both parts, if there is one. With `overlaid`, a byte that
    /// both have under the same block id does not count.
    pub(super) fn shared_byte(
        &mut self,
        a: &Footprint,
        b: &Footprint,
        overlaid: bool,
    ) -> Result<Option<i64>> {
        self.search(a.view(), b.view(), overlaid)
    }

    fn search(&mut self, a: View<'_>, b: View<'_>, overlaid: bool) -> Result<Option<i64>> {
        self.steps_left = self
            .steps_left
            .checked_sub(1)
            .ok_or_else(|| error!(Config, "the parts interleave too finely to be shown apart"))?;
        if a.end() <= b.offset || b.end() <= a.offset {
            return Ok(None);
        }
        let stride = |view: View<'_>| view.levels.first().map_or(0, |top| top.stride);
        let (a, b) = if stride(a) >= stride(b) { (a, b) } else { (b, a) };
        let Some(top) = a.levels.first() else { return Ok(Some(a.offset.max(b.offset))) };

        // If both outermost loops have the same stride, only the difference of their indices
        // matters. So fix `b` at index 0 and let `a`'s index go negative, which avoids trying every
        // block of the pool.
        let same_stride = b.levels.first().filter(|other| other.stride == top.stride);
        let (other, lowest) = same_stride.map_or((b, 0), |level| (b.step(0), 1 - level.extent));
        let same_block_allowed =
            overlaid && top.is_block && same_stride.is_some_and(|level| level.is_block);
        let (first, last) = a.steps_into(other);
        for index in (first.max(lowest)..=last.min(top.extent - 1))
            .filter(|index| *index != 0 || !same_block_allowed)
        {
            if let Some(byte) = self.search(a.step(index), other, overlaid)? {
                return Ok(Some(byte - index.min(0) * top.stride));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;
    use crate::geometry::Axis;
    use crate::{Dtype, RegionId, Retention};

    fn any_part() -> impl Strategy<Value = Part> {
        (0..24u64, 1..4u64, 1..3u64, 0..3usize, 0..3usize).prop_map(
            |(offset, channels, step, block, token)| {
                Part::new("p", Dtype::U8, RegionId::new(0), offset, [12, 16, 48][block])
                    .axis(Axis::Token, 2, [6, 8, 144][token])
                    .axis(Axis::Channel, channels, step)
            },
        )
    }

    fn bytes(part: &Part) -> HashSet<i64> {
        let dims: Vec<_> =
            part.dims().chain([Dim { extent: 3, stride: part.block_stride }]).collect();
        (0..Dim::count(&dims))
            .map(|index| (part.offset + Dim::offset(&dims, index)) as i64)
            .collect()
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2048))]
        #[test]
        fn it_agrees_with_listing_every_byte(a in any_part(), b in any_part()) {
            let group = Group::new(Retention::Full, 2, 3);
            if let (Ok(first), Ok(second)) = (Footprint::new(&a, &group), Footprint::new(&b, &group)) {
                match OverlapSearch::new().shared_byte(&first, &second, false).unwrap() {
                    Some(byte) => prop_assert!(bytes(&a).contains(&byte) && bytes(&b).contains(&byte)),
                    None => prop_assert!(bytes(&a).is_disjoint(&bytes(&b))),
                }
            }
        }
    }
}
