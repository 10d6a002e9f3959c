//! From strided copies to the arguments of the kernel in `copy.cu`. It touches no memory and calls no
//! driver.

use kvrelay_core::memory::{Direction, StridedCopy};

use crate::lower::{Ends, Level, orient, walk};

const MOST_LEVELS: usize = 5;
/// A launch's shapes are among its parameters, which may have 4 KiB.
const MOST_SHAPES: usize = 32;
/// The widest load and store of one thread.
const WIDEST_UNIT: u64 = 16;
/// A warp takes one tile at a time, so small tiles spread the work evenly.
const TILE_BYTES: u64 = 16 << 10;

/// A loop nest that moves units of `width` bytes. Level 0 is the innermost, and is the run itself.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Shape {
    src_strides: [u64; MOST_LEVELS],
    dst_strides: [u64; MOST_LEVELS],
    counts: [u32; MOST_LEVELS],
    levels: u32,
    width: u64,
}

/// The work of one warp: `count` units of the nest at `src` and `dst`, from its unit `first` on.
#[repr(C, align(16))]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tile {
    src: u64,
    dst: u64,
    first: u32,
    count: u32,
    /// An index into the launch's shapes.
    shape: u64,
}

/// The kernel's one parameter.
#[repr(C)]
pub(crate) struct Parameters {
    tiles: u64,
    tile_count: u64,
    shapes: [Shape; MOST_SHAPES],
}

const _: () = assert!(size_of::<Tile>() == 32 && size_of::<Parameters>() == 16 + 112 * MOST_SHAPES);

#[derive(Debug, Default)]
pub(crate) struct Launch {
    shapes: Vec<Shape>,
    pub(crate) tiles: Vec<Tile>,
}

impl Launch {
    /// `table` is the address at which the kernel finds a copy of the tiles.
    pub(crate) fn parameters(&self, table: u64) -> Parameters {
        let mut shapes = [Shape::default(); MOST_SHAPES];
        shapes[..self.shapes.len()].copy_from_slice(&self.shapes);
        Parameters { tiles: table, tile_count: self.tiles.len() as u64, shapes }
    }

    /// The index of `shape`, unless it is new and the launch has no room for it.
    fn index_of(&mut self, shape: &Shape) -> Option<usize> {
        self.shapes.iter().rposition(|known| known == shape).or_else(|| {
            (self.shapes.len() < MOST_SHAPES).then(|| {
                self.shapes.push(*shape);
                self.shapes.len() - 1
            })
        })
    }
}

/// The launches that perform `copies`, each with at most `most_tiles`. Every run is shorter than 4 GiB.
pub(crate) fn plan<'a>(
    direction: Direction,
    copies: impl IntoIterator<Item = &'a StridedCopy>,
    most_tiles: usize,
) -> Vec<Launch> {
    let (mut launches, mut launch) = (Vec::new(), Launch::default());
    for mut copy in copies.into_iter().map(|copy| Ends::of(direction, copy)) {
        if copy.run == 0 {
            continue;
        }
        // Neighbouring threads then touch neighbouring bytes of the host, which PCIe needs for its speed.
        copy.levels.sort_unstable_by_key(|level| level.host);
        let (shape, units, outer) = split(direction, &copy);
        let step = (TILE_BYTES / shape.width) as u32;
        walk(outer, copy.gpu, copy.host, &mut |gpu, host| {
            let (src, dst) = orient(direction, (gpu, host));
            for first in (0..units).step_by(step as usize) {
                let index = (launch.tiles.len() < most_tiles).then(|| launch.index_of(&shape));
                let index = index.flatten().unwrap_or_else(|| {
                    let next = Launch { shapes: vec![shape], tiles: Vec::new() };
                    launches.push(std::mem::replace(&mut launch, next));
                    0
                });
                let count = step.min(units - first);
                launch.tiles.push(Tile { src, dst, first, count, shape: index as u64 });
            }
        });
    }
    launches.extend((!launch.tiles.is_empty()).then_some(launch));
    launches
}

/// The shape of as many inner levels as the kernel can take, its number of units, and the outer levels.
fn split(direction: Direction, copy: &Ends) -> (Shape, u32, &[Level]) {
    let strides = copy.levels.iter().flat_map(|level| [level.gpu, level.host]);
    let all_bits = strides.fold(copy.gpu | copy.host | copy.run | WIDEST_UNIT, |all, it| all | it);
    let width = 1 << all_bits.trailing_zeros();
    let run = Level { count: copy.run / width, gpu: width, host: width };
    let (mut shape, mut units) = (Shape { width, ..Shape::default() }, 1u32);
    for (at, level) in [&run].into_iter().chain(&copy.levels).take(MOST_LEVELS).enumerate() {
        let count = u32::try_from(level.count).ok();
        let Some((count, all)) = count.and_then(|count| Some((count, units.checked_mul(count)?)))
        else {
            break;
        };
        (shape.src_strides[at], shape.dst_strides[at]) = orient(direction, (level.gpu, level.host));
        (shape.counts[at], shape.levels, units) = (count, shape.levels + 1, all);
    }
    (shape, units, &copy.levels[shape.levels as usize - 1..])
}
