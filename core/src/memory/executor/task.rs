//! What a job gives to the executor.

use std::ops::Range;

use crate::memory::{Direction, StridedCopy};
use crate::plan::RowSet;
use crate::{GroupId, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CopyKind {
    Load,
    /// A load whose source is a buffer in the device's own memory.
    LoadWithin,
    Save,
    Zero,
}

impl CopyKind {
    pub(super) fn direction(self) -> Direction {
        match self {
            Self::Load | Self::LoadWithin | Self::Zero => Direction::ToCache,
            Self::Save => Direction::FromCache,
        }
    }
}

/// The copies of one call on a job, bound to addresses.
pub(crate) struct CopyTask {
    pub(crate) kind: CopyKind,
    /// The same for all tasks of one job, and different between jobs that are alive.
    pub(crate) job: usize,
    pub(crate) copies: Vec<StridedCopy>,
    /// For a load. Tasks of one job whose areas overlap run one after the other.
    pub(crate) area: Option<WriteArea>,
    /// For a save. A peer is waiting for the bytes, so the task goes ahead of other saves.
    pub(crate) serves_peer: bool,
}

impl CopyTask {
    pub(crate) fn bytes(&self) -> u64 {
        self.copies.iter().map(|copy| copy.nest.bytes()).sum()
    }

    /// Cuts every copy of more than `max_bytes` into smaller ones.
    pub(super) fn split(&mut self, max_bytes: u64) {
        for copy in std::mem::take(&mut self.copies) {
            split_copy(copy, max_bytes, &mut self.copies);
        }
    }
}

/// Cuts `copy` along its outermost loop, or along its run if it has no loop.
fn split_copy(copy: StridedCopy, max_bytes: u64, slices: &mut Vec<StridedCopy>) {
    let bytes = copy.nest.bytes();
    if bytes <= max_bytes {
        return slices.push(copy);
    }
    let outer = (!copy.loops().is_empty()).then_some(0);
    let count = outer.map_or(bytes, |outer| copy.loops()[outer].count);
    let step = (max_bytes / (bytes / count)).max(1);
    for start in (0..count).step_by(step as usize) {
        split_copy(copy.slice(outer, start..count.min(start + step)), max_bytes, slices);
    }
}

/// The submitter's side of a task that nobody blocks on.
pub(crate) trait Completion: Send {
    /// Whether to skip the copies that have not started. It is called under the executor's lock.
    fn is_cancelled(&self) -> bool;

    /// Called once, with no lock held, when the device no longer touches the task's bytes.
    fn complete(self: Box<Self>, result: Result<()>);
}

/// The part of the cache that a task writes, rounded out to whole blocks.
#[derive(Clone, Debug)]
pub(crate) struct WriteArea {
    pub(crate) group: GroupId,
    /// Positions in the group's block table.
    pub(crate) blocks: Range<u32>,
    /// `None` stands for all the group's rows.
    pub(crate) rows: Option<RowSet>,
}

impl WriteArea {
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let intersect = |a: &Range<u32>, b: &Range<u32>| a.start < b.end && b.start < a.end;
        if self.group != other.group || !intersect(&self.blocks, &other.blocks) {
            return false;
        }
        let (Some(ours), Some(theirs)) = (&self.rows, &other.rows) else { return true };
        ours.iter().any(|(holding, shards, _)| {
            let first = theirs.partition_point(|(other, ..)| other < holding);
            let mut of_holding = theirs[first..].iter().take_while(|(other, ..)| other == holding);
            of_holding.any(|(_, other, _)| intersect(shards, other))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::RegionId;
    use crate::geometry::TokenShare;
    use crate::memory::device::byte_moves;

    #[test]
    fn areas_overlap_only_if_they_share_a_row_of_a_block() {
        let area = |group, blocks, rows: Option<&[(usize, Range<u32>)]>| WriteArea {
            group: GroupId::new(group),
            blocks,
            rows: rows.map(|rows| {
                rows.iter()
                    .map(|(holding, shards)| (*holding, shards.clone(), TokenShare::ALL))
                    .collect()
            }),
        };
        let ours = area(0, 2..4, Some(&[(0, 0..2), (3, 1..2), (3, 4..6)]));
        for (theirs, overlaps) in [
            (area(0, 3..9, None), true),
            (area(0, 0..3, Some(&[(1, 0..9), (3, 5..7)])), true),
            (area(0, 0..9, Some(&[(0, 2..4), (1, 0..9), (3, 2..4)])), false),
            (area(0, 4..9, None), false),
            (area(1, 2..4, None), false),
        ] {
            assert_eq!([ours.overlaps(&theirs), theirs.overlaps(&ours)], [overlaps; 2]);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]
        #[test]
        fn slices_move_the_same_bytes_and_keep_to_their_size(
            run in 1..40u64,
            loops in prop::collection::vec((1..6u64, 1..300u64, 1..300u64), 0..4),
            max_bytes in 1..200u64,
        ) {
            let mut copy = StridedCopy::new(RegionId::new(0), 7, 1000, run);
            for (count, src_stride, dst_stride) in loops {
                copy = copy.repeated(count, src_stride, dst_stride);
            }
            let mut slices = Vec::new();
            split_copy(copy.clone(), max_bytes, &mut slices);
            prop_assert!(slices.iter().all(|slice| slice.nest.bytes() <= max_bytes));
            prop_assert_eq!(byte_moves(&slices), byte_moves(&[copy]));
        }
    }
}
