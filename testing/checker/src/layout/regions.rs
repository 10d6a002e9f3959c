//! A copy of a rank's whole cache in host memory.

#![allow(unsafe_code)]

use std::ops::Range;

use kvrelay::memory::{Direction, RankMemory, StridedCopy};
use kvrelay::{RegionId, Result};
use kvrelay_core::driver::{self, PartIndex};

pub(super) struct Regions(Vec<Vec<u8>>);

impl Regions {
    pub(super) fn zeroed(memory: &RankMemory) -> Self {
        Self(memory.layout().regions().iter().map(|bytes| vec![0; *bytes as usize]).collect())
    }

    pub(super) fn read_from(memory: &RankMemory) -> Result<Self> {
        let mut regions = Self::zeroed(memory);
        regions.copy(memory, Direction::FromCache).map(|()| regions)
    }

    pub(super) fn write_to(mut self, memory: &RankMemory) -> Result<()> {
        self.copy(memory, Direction::ToCache)
    }

    pub(super) fn element(&self, part: &PartIndex<'_>, at: [u64; 4]) -> &[u8] {
        &self.0[part.region.index()][bytes_of(part, at)]
    }

    pub(super) fn element_mut(&mut self, part: &PartIndex<'_>, at: [u64; 4]) -> &mut [u8] {
        &mut self.0[part.region.index()][bytes_of(part, at)]
    }

    fn copy(&mut self, memory: &RankMemory, direction: Direction) -> Result<()> {
        let pools = memory.pools();
        let copies = (0..).zip(pools.regions()).zip(&mut self.0).map(|((id, (cache, _)), ours)| {
            let host = ours.as_mut_ptr() as usize;
            let (src, dst) =
                if direction == Direction::ToCache { (host, cache) } else { (cache, host) };
            StridedCopy::new(RegionId::new(id), src, dst, ours.len() as u64)
        });
        // SAFETY: each copy is one whole region and our buffer of that size. Whoever registered the memory
        // has promised that it is valid, and no job runs on memory that is being checked.
        unsafe { driver::device(memory).copy(direction, &Vec::from_iter(copies)) }
    }
}

fn bytes_of(part: &PartIndex<'_>, at: [u64; 4]) -> Range<usize> {
    let start = part.offset(at) as usize;
    start..start + part.element_bytes as usize
}
