//! Cuts a strided copy into tiles: parts whose bytes on the GPU are evenly spaced rows.

use kvrelay_core::RegionId;
use kvrelay_core::memory::{Direction, StridedCopy};

use super::Limits;

/// A loop, with its strides on the GPU and on the host.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    pub(crate) count: u64,
    pub(crate) gpu: u64,
    pub(crate) host: u64,
}

pub(super) const ONCE: Level = Level { count: 1, gpu: 0, host: 0 };

/// A strided copy in terms of its GPU end and its host end, whichever of them is the source.
pub(crate) struct Ends {
    pub(crate) region: RegionId,
    pub(crate) gpu: u64,
    pub(crate) host: u64,
    pub(crate) host_span: u64,
    pub(crate) run: u64,
    /// Sorted by their stride on the GPU, the shortest first.
    pub(crate) levels: Vec<Level>,
}

/// `rows.count` rows of `width` bytes on the GPU. The loops of `inner` fill a row with runs.
pub(super) struct Tile<'a> {
    pub(super) region: RegionId,
    pub(super) gpu: u64,
    pub(super) host: u64,
    pub(super) run: u64,
    pub(super) inner: &'a [Level],
    pub(super) width: u64,
    pub(super) rows: Level,
}

/// Turns a (source, destination) pair into a (GPU, host) pair, or the other way round.
pub(crate) fn orient<T>(direction: Direction, (src, dst): (T, T)) -> (T, T) {
    match direction {
        Direction::FromCache => (src, dst),
        Direction::ToCache => (dst, src),
    }
}

/// Calls `visit` with the two addresses of each iteration of `levels`.
pub(crate) fn walk(levels: &[Level], gpu: u64, host: u64, visit: &mut impl FnMut(u64, u64)) {
    let Some((outer, inner)) = levels.split_last() else { return visit(gpu, host) };
    for turn in 0..outer.count {
        walk(inner, gpu + turn * outer.gpu, host + turn * outer.host, visit);
    }
}

impl Ends {
    pub(crate) fn of(direction: Direction, copy: &StridedCopy) -> Self {
        let (gpu, host) = orient(direction, (copy.src() as u64, copy.dst() as u64));
        let levels = copy.loops().iter().map(|level| {
            let (gpu, host) = orient(direction, (level.src_stride, level.dst_stride));
            Level { count: level.count, gpu, host }
        });
        let mut levels: Vec<_> = levels.collect();
        levels.sort_unstable_by_key(|level| level.gpu);
        let (_, host_span) = orient(direction, copy.spans());
        Self { region: copy.region(), gpu, host, host_span, run: copy.run_bytes(), levels }
    }

    /// Adds the copy's tiles, none of which has more than `limits.tile_bytes`.
    pub(super) fn cut<'a>(&'a self, limits: &Limits, tiles: &mut Vec<Tile<'a>>) {
        let (region, most) = (self.region, limits.tile_bytes);
        if self.run > most {
            return walk(&self.levels, self.gpu, self.host, &mut |gpu, host| {
                tiles.extend((0..self.run).step_by(most as usize).map(|start| {
                    let (gpu, host, run) = (gpu + start, host + start, most.min(self.run - start));
                    Tile { region, gpu, host, run, inner: &[], width: run, rows: ONCE }
                }));
            });
        }

        let (mut width, mut depth) = (self.run, 0);
        while let Some(level) = self.levels.get(depth)
            && level.gpu == width
            && level.count <= most / width
        {
            (width, depth) = (width * level.count, depth + 1);
        }
        let (inner, rest) = self.levels.split_at(depth);
        let (rows, outer) = match rest {
            [rows, outer @ ..] if limits.is_pitch(rows.gpu, width) => (*rows, outer),
            _ => (ONCE, rest),
        };
        let height = most / width;
        walk(outer, self.gpu, self.host, &mut |gpu, host| {
            tiles.extend((0..rows.count).step_by(height as usize).map(|first| {
                let (gpu, host) = (gpu + first * rows.gpu, host + first * rows.host);
                let count = height.min(rows.count - first);
                let rows = if count == 1 { ONCE } else { Level { count, ..rows } };
                Tile { region, gpu, host, run: self.run, inner, width, rows }
            }));
        });
    }
}
