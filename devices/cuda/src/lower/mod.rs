//! From strided copies to what a copy engine can do. It touches no memory and calls no driver.
//!
//! Long runs in pinned memory move directly. All else goes through a bounce buffer that holds the
//! bytes in the GPU's order, so the GPU sees long runs and the host does the reshaping. Either way
//! the GPU reads and writes the copies' own bytes and no others, since their neighbours may be
//! another job's or the engine's.

#[cfg(test)]
mod tests;
mod tile;

use kvrelay_core::RegionId;
use kvrelay_core::memory::{Direction, StridedCopy};
pub(crate) use tile::{Ends, Level, orient, walk};
use tile::{ONCE, Tile};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The address of the bounce buffer's two halves, and the size of one.
    bounce: u64,
    half_bytes: u64,
    /// The largest tile. It is far smaller than a half, so that the tiles of a page's heads can be
    /// joined.
    tile_bytes: u64,
    max_pitch: u64,
    /// The shortest run that moves directly. For a shorter one, the copy engine's cost per transfer
    /// is more than the cost of going through the bounce buffer.
    shortest_direct_run: u64,
}

impl Limits {
    pub(crate) fn new(bounce: usize, half_bytes: u64, max_pitch: u64) -> Self {
        let (bounce, tile_bytes) = (bounce as u64, half_bytes / 32);
        Self { bounce, half_bytes, tile_bytes, max_pitch, shortest_direct_run: 4096 }
    }

    fn is_pitch(&self, stride: u64, width: u64) -> bool {
        (width..=self.max_pitch).contains(&stride)
    }
}

/// `height` rows of `width` bytes, between the GPU and pinned memory. With more than one row, each
/// pitch is at least the width and at most the GPU's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transfer {
    pub(crate) gpu: u64,
    pub(crate) host: u64,
    pub(crate) width: u64,
    pub(crate) height: u64,
    pub(crate) gpu_pitch: u64,
    pub(crate) host_pitch: u64,
}

impl Transfer {
    fn new(gpu: u64, host: u64, width: u64, rows: Level) -> Self {
        let dense = rows.gpu == width && rows.host == width;
        let (width, rows) = if dense { (width * rows.count, ONCE) } else { (width, rows) };
        Self { gpu, host, width, height: rows.count, gpu_pitch: rows.gpu, host_pitch: rows.host }
    }

    /// The same bytes as a strided copy, whose region means nothing.
    pub(crate) fn as_copy(&self, direction: Direction) -> StridedCopy {
        let (src, dst) = orient(direction, (self.gpu as usize, self.host as usize));
        let (src_stride, dst_stride) = orient(direction, (self.gpu_pitch, self.host_pitch));
        StridedCopy::new(RegionId::new(0), src, dst, self.width).repeated(
            self.height,
            src_stride,
            dst_stride,
        )
    }

    /// The two addresses of each row.
    pub(crate) fn rows(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..self.height)
            .map(|row| (self.gpu + row * self.gpu_pitch, self.host + row * self.host_pitch))
    }
}

/// One filling of a half of the bounce buffer. Rounds alternate between the halves.
#[derive(Debug, Default)]
pub(crate) struct Round {
    /// Between the GPU and the half.
    pub(crate) transfers: Vec<Transfer>,
    /// Between the half and the caller's memory.
    pub(crate) reshapes: Vec<StridedCopy>,
    /// How much of the half it fills.
    pub(crate) bytes: u64,
    last_region: Option<RegionId>,
}

#[derive(Debug)]
pub(crate) struct Lowered {
    pub(crate) direct: Vec<Transfer>,
    pub(crate) rounds: Vec<Round>,
}

/// `is_pinned` says whether a host range, given as an address and a length, is pinned memory.
pub(crate) fn lower<'a>(
    direction: Direction,
    copies: impl IntoIterator<Item = &'a StridedCopy>,
    is_pinned: impl Fn(usize, u64) -> bool,
    limits: &Limits,
) -> Lowered {
    let (mut direct, mut staged) = (Vec::new(), Vec::new());
    for copy in copies.into_iter().map(|copy| Ends::of(direction, copy)).filter(|copy| copy.run > 0)
    {
        if copy.run >= limits.shortest_direct_run && is_pinned(copy.host as usize, copy.host_span) {
            add_direct(copy, limits, &mut direct);
        } else {
            staged.push(copy);
        }
    }
    let mut tiles = Vec::new();
    staged.iter().for_each(|copy| copy.cut(limits, &mut tiles));
    tiles.sort_by_key(|tile| (tile.region, tile.gpu));
    Lowered { direct, rounds: stage(direction, &tiles, limits) }
}

/// Makes 2D transfers whose rows are the copy's longest loop with strides that are valid pitches.
fn add_direct(mut copy: Ends, limits: &Limits, direct: &mut Vec<Transfer>) {
    let usable = copy.levels.iter().enumerate().filter(|(_, level)| {
        limits.is_pitch(level.gpu, copy.run) && limits.is_pitch(level.host, copy.run)
    });
    let place = usable.max_by_key(|(_, level)| level.count).map(|(place, _)| place);
    let rows = place.map_or(ONCE, |place| copy.levels.remove(place));
    walk(&copy.levels, copy.gpu, copy.host, &mut |gpu, host| {
        direct.push(Transfer::new(gpu, host, copy.run, rows));
    });
}

/// `tiles` are in the order of their addresses on the GPU.
fn stage(direction: Direction, mut tiles: &[Tile<'_>], limits: &Limits) -> Vec<Round> {
    let (mut rounds, mut round) = (Vec::new(), Round::default());
    while let Some(first) = tiles.first() {
        let (joined, width) = side_by_side(tiles, limits);
        let bytes = width * first.rows.count;
        if round.bytes + bytes > limits.half_bytes {
            rounds.push(std::mem::take(&mut round));
        }
        let start = limits.bounce + rounds.len() as u64 % 2 * limits.half_bytes + round.bytes;
        let reshapes = tiles[..joined].iter();
        round.reshapes.extend(
            reshapes.map(|tile| reshape(direction, tile, start + tile.gpu - first.gpu, width)),
        );
        let rows = Level { host: width, ..first.rows };
        round.add(first.region, Transfer::new(first.gpu, start, width, rows));
        tiles = &tiles[joined..];
    }
    rounds.extend((round.bytes > 0).then_some(round));
    rounds
}

/// Tiles that lie side by side on the GPU, as K and V of a head do, can move as one transfer with
/// wider rows. Returns how many of the first tiles can, and the width of their joined rows.
fn side_by_side(tiles: &[Tile<'_>], limits: &Limits) -> (usize, u64) {
    let (first, Level { count, gpu: pitch, .. }) = (&tiles[0], tiles[0].rows);
    let widest = pitch.min(limits.half_bytes / count);
    let (mut joined, mut width) = (1, first.width);
    while let Some(next) = tiles.get(joined)
        && (next.region, next.gpu) == (first.region, first.gpu + width)
        && (next.rows.count, next.rows.gpu) == (count, pitch)
        && width + next.width <= widest
    {
        (joined, width) = (joined + 1, width + next.width);
    }
    (joined, width)
}

/// The host's copy for a tile that the bounce buffer holds at `start`, in rows `pitch` apart.
fn reshape(direction: Direction, tile: &Tile<'_>, start: u64, pitch: u64) -> StridedCopy {
    let (src, dst) = orient(direction, (start as usize, tile.host as usize));
    let levels = tile.inner.iter().copied().chain([Level { gpu: pitch, ..tile.rows }]);
    levels.fold(StridedCopy::new(tile.region, src, dst, tile.run), |copy, level| {
        let (src_stride, dst_stride) = orient(direction, (level.gpu, level.host));
        copy.repeated(level.count, src_stride, dst_stride)
    })
}

impl Round {
    /// Joins runs that touch, unless they lie in two allocations, which one call may not span.
    fn add(&mut self, region: RegionId, next: Transfer) {
        self.bytes += next.width * next.height;
        let same_region = self.last_region.replace(region) == Some(region);
        match self.transfers.last_mut().filter(|_| same_region && next.height == 1) {
            Some(last) if last.height == 1 && last.gpu + last.width == next.gpu => {
                last.width += next.width
            }
            _ => self.transfers.push(next),
        }
    }
}
