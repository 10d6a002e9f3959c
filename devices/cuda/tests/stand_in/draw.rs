//! Random strided copies: a few tensors, each laid out in two orders with gaps, and cut into parts
//! that interleave.

use fastrand::Rng;
use kvrelay_core::RegionId;
use kvrelay_core::memory::{Direction, StridedCopy};

pub(crate) struct Drawn {
    pub(crate) gpu_bytes: u64,
    pub(crate) host_bytes: u64,
    /// Where each region ends on the GPU. They touch.
    ends: Vec<u64>,
    parts: Vec<Part>,
}

/// Each pair is for the GPU and for the host.
#[derive(Clone)]
struct Part {
    region: u32,
    offsets: [u64; 2],
    run: u64,
    axes: Vec<(u64, [u64; 2])>,
}

/// Runs are multiples of `unit` bytes.
pub(crate) fn copies(rng: &mut Rng, unit: u64) -> Drawn {
    let (mut sizes, mut ends, mut parts) = ([0, 0], Vec::new(), Vec::new());
    // A gap of single bytes takes the alignment from all that follows it.
    let gap_unit = if rng.bool() { 1 } else { unit };
    for region in 0..rng.u32(1..4) {
        let run = unit * [1, 2, 3, 8, 40][rng.usize(..5)];
        let count = |rng: &mut Rng| if rng.u8(..8) == 0 { 20 } else { rng.u64(1..6) };
        let mut axes: Vec<_> = (0..rng.usize(..4)).map(|_| (count(rng), [0, 0])).collect();
        let offsets = sizes;
        for (side, size) in sizes.iter_mut().enumerate() {
            let mut stride = run;
            rng.shuffle(&mut axes);
            for (count, strides) in &mut axes {
                strides[side] =
                    stride + if rng.u8(..4) == 0 { gap_unit * rng.u64(1..9) } else { 0 };
                stride = strides[side] * *count;
            }
            *size += stride;
        }
        ends.push(sizes[0]);
        let mut pieces = vec![Part { region, offsets, run, axes }];
        for _ in 0..rng.usize(..3) {
            let axis = rng.usize(..4);
            pieces = pieces.into_iter().flat_map(|part| part.split(axis)).collect();
        }
        parts.extend(pieces.into_iter().filter(|_| rng.u8(..8) > 0));
    }
    rng.shuffle(&mut parts);
    Drawn { gpu_bytes: sizes[0], host_bytes: sizes[1], ends, parts }
}

impl Part {
    /// A part for each step along `axis`, if it has that axis.
    fn split(mut self, axis: usize) -> Vec<Self> {
        let (count, strides) =
            if axis < self.axes.len() { self.axes.remove(axis) } else { (1, [0, 0]) };
        let offsets = |step| [0, 1].map(|side| self.offsets[side] + step * strides[side]);
        (0..count).map(|step| Self { offsets: offsets(step), ..self.clone() }).collect()
    }
}

impl Drawn {
    pub(crate) fn at(&self, direction: Direction, gpu: *mut u8, host: *mut u8) -> Vec<StridedCopy> {
        let (src, dst) = if direction == Direction::FromCache { (0, 1) } else { (1, 0) };
        let bind = |part: &Part| {
            let at = |side: usize| [gpu, host][side] as usize + part.offsets[side] as usize;
            let run = StridedCopy::new(RegionId::new(part.region), at(src), at(dst), part.run);
            part.axes.iter().fold(run, |copy, (count, by)| copy.repeated(*count, by[src], by[dst]))
        };
        self.parts.iter().map(bind).collect()
    }

    #[allow(dead_code, reason = "only the tests of lowering see each transfer")]
    pub(crate) fn region_of(&self, offset: u64) -> usize {
        self.ends.partition_point(|end| *end <= offset)
    }
}
