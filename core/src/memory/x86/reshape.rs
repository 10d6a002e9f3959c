//! Reshapes a buffer into the cache at about the speed of a plain copy.
//!
//! A reshape visits its source in strides, and several times over: once for each head, or once for
//! K and once for V. Memory is slow when it is read like that. So this cuts all the copies into
//! *tiles* of a few KiB, and runs the tiles in the order of their sources. A prefetcher reads the
//! source straight through, a little ahead, and each tile finds its bytes in the processor's cache.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch, _mm_sfence};
use std::ops::Range;

use super::LINE_BYTES;
use super::stream::{MIN_LOAD_BYTES, stream_line, writes_whole_lines};
use crate::memory::StridedCopy;
use crate::memory::host::copy_through_caches;
use crate::plan::Nest;

/// A tile takes a copy's loops from the innermost outwards, until it has this many bytes.
const MIN_TILE_BYTES: u64 = 4 << 10;
const MAX_TILE_BYTES: u64 = 64 << 10;
/// A tile's source must fit in a core's own cache, beside what has been prefetched.
const MAX_TILE_SPAN: u64 = 128 << 10;
const PREFETCH_BYTES_AHEAD: u64 = 32 << 10;

/// What all the tiles of one copy have in common.
struct TileShape {
    /// The tile's runs. Its addresses mean nothing.
    copy: StridedCopy,
    src_span: u64,
    /// The runs are not whole lines, but together they fill whole lines with no gap. They are
    /// gathered in a scratch buffer, and streamed from there.
    gathered: bool,
}

struct Tile {
    src: u64,
    dst: u64,
    /// An index into the shapes.
    shape: usize,
}

/// Performs all of `copies` if they reshape a nearly gapless source into whole lines, and
/// otherwise returns `false` without copying anything.
///
/// # Safety
/// As for [`Device::copy`](crate::memory::Device::copy), on the host.
pub(in crate::memory) unsafe fn try_reshape(copies: &[StridedCopy]) -> bool {
    let bytes: u64 = copies.iter().map(|copy| copy.nest.bytes()).sum();
    if bytes < MIN_LOAD_BYTES {
        return false;
    }
    let Some((shapes, tiles)) = cut_into_tiles(copies) else { return false };
    let spans = source_spans(&shapes, &tiles);
    let prefetched: u64 = spans.iter().map(|span| span.end - span.start).sum();
    if prefetched > bytes + bytes / 4 {
        return false;
    }

    let mut prefetcher = Prefetcher { current: 0..0, rest: spans.into_iter() };
    for _ in 0..PREFETCH_BYTES_AHEAD / LINE_BYTES {
        prefetcher.advance();
    }
    let mut stream_run = |src: u64, dst: u64, bytes: u64| {
        for line in 0..bytes / LINE_BYTES {
            prefetcher.advance();
            // SAFETY: `dst` is a run of aligned lines of `copies`, and `src` has as many bytes.
            unsafe { stream_line(src + line * LINE_BYTES, dst + line * LINE_BYTES) };
        }
    };
    let gathered = shapes.iter().filter(|shape| shape.gathered);
    let scratch_bytes = gathered.map(|shape| shape.copy.nest.bytes()).max().unwrap_or(0);
    let mut scratch = vec![0u8; scratch_bytes as usize];
    let scratch = scratch.as_mut_ptr() as u64;
    for Tile { src, dst, shape } in tiles {
        let TileShape { copy: StridedCopy { nest, .. }, gathered, .. } = &shapes[shape];
        if *gathered {
            let gather = shapes[shape].copy.clone().between(src as usize, scratch as usize);
            // SAFETY: it reads runs of `copies`, and its destination spans at most the scratch.
            unsafe { copy_through_caches(&gather) };
            stream_run(scratch, dst, nest.bytes());
        } else {
            nest.for_each_run(src, dst, &mut |src, dst| stream_run(src, dst, nest.run));
        }
    }
    // SAFETY: every x86-64 has it. After it, the streamed stores are ordered like any other.
    unsafe { _mm_sfence() };
    true
}

/// The tiles in the order of their sources, or `None` if some copy does not suit this module.
fn cut_into_tiles(copies: &[StridedCopy]) -> Option<(Vec<TileShape>, Vec<Tile>)> {
    let (mut shapes, mut tiles) = (Vec::new(), Vec::new());
    for copy in copies {
        let (mut tile, mut outer) = (Nest::run(copy.nest.run), copy.nest.clone());
        while tile.bytes() < MIN_TILE_BYTES {
            tile.loops.insert(0, outer.loops.pop()?);
        }
        let (src_span, _) = tile.spans();
        if tile.loops.is_empty() || tile.bytes() > MAX_TILE_BYTES || src_span > MAX_TILE_SPAN {
            return None;
        }
        let gathered = !writes_whole_lines(copy.dst as u64, &copy.nest);
        outer.run = tile.bytes();
        if gathered && !(is_gapless(&tile) && writes_whole_lines(copy.dst as u64, &outer)) {
            return None;
        }
        let shape = shapes.len();
        outer.for_each_run(copy.src as u64, copy.dst as u64, &mut |src, dst| {
            tiles.push(Tile { src, dst, shape });
        });
        shapes.push(TileShape { copy: StridedCopy { nest: tile, ..*copy }, src_span, gathered });
    }
    tiles.sort_unstable_by_key(|tile| tile.src);
    Some((shapes, tiles))
}

/// Whether the runs of `nest` lie end to end in the destination.
fn is_gapless(nest: &Nest) -> bool {
    let mut filled = nest.run;
    for level in nest.loops.iter().rev() {
        if level.dst_stride != filled {
            return false;
        }
        filled *= level.count;
    }
    true
}

/// The addresses that the sorted `tiles` read, with neighbouring and overlapping spans joined.
fn source_spans(shapes: &[TileShape], tiles: &[Tile]) -> Vec<Range<u64>> {
    let mut spans = Vec::<Range<u64>>::new();
    for tile in tiles {
        let end = tile.src + shapes[tile.shape].src_span;
        match spans.last_mut() {
            Some(last) if tile.src <= last.end => last.end = last.end.max(end),
            _ => spans.push(tile.src..end),
        }
    }
    spans
}

/// Walks the source's spans a line at a time.
struct Prefetcher {
    current: Range<u64>,
    rest: std::vec::IntoIter<Range<u64>>,
}

impl Prefetcher {
    #[inline(always)]
    fn advance(&mut self) {
        if self.current.is_empty() {
            let Some(next) = self.rest.next() else { return };
            self.current = next;
        }
        // SAFETY: a prefetch of any address is harmless, and every x86-64 has it.
        unsafe { _mm_prefetch(self.current.start as *const i8, _MM_HINT_T1) };
        self.current.start += LINE_BYTES;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::RegionId;
    use crate::memory::HostBuffer;

    proptest! {
        #![proptest_config(crate::seeded_cases(64))]
        #[test]
        fn it_writes_what_plain_runs_would_or_nothing(
            element in prop::sample::select(&[1u64, 2, 4, 16][..]),
            (tokens, slots) in prop::sample::select(&[(32u64, 32u64), (16, 16), (31, 32)][..]),
            offset in prop::sample::select(&[0, 0, 64, 8][..]),
            with_values in prop::bool::weighted(0.8),
        ) {
            // From `[head][token][K, V]` to `[head]`, then K as `[dim][token]` and V as `[token]`.
            let (heads, row, plane) = (40, 256, slots * 256);
            let source = Vec::from_iter((0..heads * 2 * plane).map(|at| (at % 251 + 1) as u8));
            let mut found = HostBuffer::new(source.len() as u64 + 64).unwrap();
            let mut expected = vec![0; source.len() + 64];
            let keys = StridedCopy::new(RegionId::new(0), 0, offset, element)
                .repeated(tokens, 2 * row, element)
                .repeated(row / element, element, slots * element);
            let values = StridedCopy::new(RegionId::new(0), 256, offset + plane as usize, row)
                .repeated(tokens, 2 * row, row);
            let mut copies = vec![keys.repeated(heads, 2 * plane, 2 * plane)];
            if with_values {
                copies.push(values.repeated(heads, 2 * plane, 2 * plane));
            }
            let (from, to) = (source.as_ptr() as usize, found.as_ptr() as usize);
            let bound = copies.iter().map(|it| it.clone().between(from + it.src, to + it.dst));

            // SAFETY: the vector and the buffer span the copies.
            let copied = unsafe { try_reshape(&Vec::from_iter(bound)) };
            prop_assert_eq!(copied, with_values && tokens == slots && offset % 64 == 0);
            for StridedCopy { src, dst, nest, .. } in copies.iter().filter(|_| copied) {
                nest.for_each_run(*src as u64, *dst as u64, &mut |src, dst| {
                    let len = nest.run as usize;
                    expected[dst as usize..][..len].copy_from_slice(&source[src as usize..][..len]);
                });
            }
            prop_assert!(found.bytes_mut() == expected);
        }
    }
}
