//! Faster ways, on x86-64, for copies whose short runs defeat the processor's own prefetching.

#![allow(unsafe_code)]

mod reshape;
mod stream;

use std::arch::x86_64::{
    __m128i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_setzero_si128, _mm_storeu_si128,
    _mm_unpackhi_epi8, _mm_unpackhi_epi16, _mm_unpackhi_epi32, _mm_unpacklo_epi8,
    _mm_unpacklo_epi16, _mm_unpacklo_epi32,
};
use std::ptr;

pub(super) use reshape::try_reshape;
pub(super) use stream::try_stream;

use super::StridedCopy;
use crate::plan::{Loop, Nest};

const VECTOR_BYTES: u64 = 16;
const LINE_BYTES: u64 = 64;
const VECTORS_PER_LINE: usize = (LINE_BYTES / VECTOR_BYTES) as usize;
const RUNS_AHEAD: usize = 8;

/// Performs `copy` and returns `true`, if there is a faster way for runs of its size.
///
/// # Safety
/// As for [`Device::copy`](super::Device::copy), on the host.
pub(super) unsafe fn try_copy(copy: &StridedCopy) -> bool {
    // SAFETY: our caller's promise is the one that each needs.
    unsafe {
        match copy.nest.run {
            1 => try_transpose::<16>(copy),
            2 => try_transpose::<8>(copy),
            4 => try_transpose::<4>(copy),
            128..=2048 if !copy.nest.loops.is_empty() => {
                copy_prefetching(copy);
                true
            }
            _ => false,
        }
    }
}

#[inline(always)]
fn prefetch(address: u64) {
    // SAFETY: a prefetch of any address is harmless, and every x86-64 has it.
    unsafe { _mm_prefetch(address as *const i8, _MM_HINT_T0) };
}

/// Prefetches each run's lines, and copies the run a few runs later.
///
/// # Safety
/// As for [`try_copy`].
unsafe fn copy_prefetching(copy: &StridedCopy) {
    let len = copy.nest.run;
    // SAFETY: it is given runs of `copy` only, for which the caller vouches.
    let copy_run = |(src, dst): (u64, u64)| unsafe {
        ptr::copy_nonoverlapping(src as *const u8, dst as *mut u8, len as usize)
    };
    let (mut waiting, mut runs) = ([None; RUNS_AHEAD], 0);
    copy.nest.for_each_run(copy.src as u64, copy.dst as u64, &mut |src, dst| {
        for line in 0..len.div_ceil(LINE_BYTES) {
            prefetch(src + line * LINE_BYTES);
            prefetch(dst + line * LINE_BYTES);
        }
        if let Some(earlier) = waiting[runs % RUNS_AHEAD].replace((src, dst)) {
            copy_run(earlier);
        }
        runs += 1;
    });
    for run in waiting.into_iter().flatten() {
        copy_run(run);
    }
}

/// Performs a copy of single elements, `N` to a vector, if it transposes at least one square.
///
/// # Safety
/// As for [`try_copy`].
unsafe fn try_transpose<const N: usize>(copy: &StridedCopy) -> bool {
    let Nest { run, loops } = &copy.nest;
    let dense = |stride: fn(&Loop) -> u64| {
        loops.iter().position(|level| stride(level) == *run && level.count >= N as u64)
    };
    let (read, written) = match (dense(|it| it.src_stride), dense(|it| it.dst_stride)) {
        (Some(read), Some(written)) if read != written => (read, written),
        _ => return false,
    };
    let others = loops.iter().enumerate().filter(|(at, _)| ![read, written].contains(at));
    let planes = Nest { run: *run, loops: others.map(|(_, level)| *level).collect() };
    // SAFETY: the two loops from each plane's start are runs of `copy`.
    let copy_plane = |at, next| unsafe { transpose::<N>(at, next, loops[read], loops[written]) };
    let mut waiting = None;
    planes.for_each_run(copy.src as u64, copy.dst as u64, &mut |src, dst| {
        if let Some(plane) = waiting.replace((src, dst)) {
            copy_plane(plane, (src, dst));
        }
    });
    if let Some(last) = waiting {
        copy_plane(last, last);
    }
    true
}

/// Copies the plane at `src` and `dst`, and prefetches the `next`. `read` is dense in the source,
/// and `written` in the destination. Each has at least `N` steps.
///
/// # Safety
/// Every element of the plane is valid on both sides, and the sides do not overlap.
unsafe fn transpose<const N: usize>(
    (src, dst): (u64, u64),
    next: (u64, u64),
    read: Loop,
    written: Loop,
) {
    // The last square moves back over its neighbour, and writes the same values there again.
    let start = |square: u64, level: Loop| (square * N as u64).min(level.count - N as u64);
    // The squares that share a line take turns to prefetch it.
    let share =
        |square: u64, at: usize| square % VECTORS_PER_LINE as u64 + (at * VECTORS_PER_LINE) as u64;
    for row in 0..written.count.div_ceil(N as u64) {
        for column in 0..read.count.div_ceil(N as u64) {
            let (down, across) = (start(row, written), start(column, read));
            let from = down * written.src_stride + across * read.src_stride;
            let to = down * written.dst_stride + across * read.dst_stride;
            for at in 0..N / VECTORS_PER_LINE {
                prefetch(next.0 + from + share(column, at) * written.src_stride);
                prefetch(next.1 + to + share(row, at) * read.dst_stride);
            }
            // SAFETY: each vector is `N` neighbouring elements of the plane.
            unsafe {
                transpose_square::<N>((src + from, written.src_stride), (dst + to, read.dst_stride))
            };
        }
    }
}

/// Transposes `N` by `N` elements, by interleaving the first `N / 2` vectors with the last, log₂ `N`
/// times over.
///
/// # Safety
/// Each side is the address and the stride of `N` valid vectors.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops unroll in every build")]
unsafe fn transpose_square<const N: usize>(src: (u64, u64), dst: (u64, u64)) {
    // SAFETY: every x86-64 has SSE2, and the caller vouches for the vectors.
    unsafe {
        let mut square = [_mm_setzero_si128(); N];
        for at in 0..N {
            square[at] = _mm_loadu_si128((src.0 + at as u64 * src.1) as *const __m128i);
        }
        for _ in 0..const { N.ilog2() } {
            let halves = square;
            for at in 0..N / 2 {
                let (a, b) = (halves[at], halves[at + N / 2]);
                (square[2 * at], square[2 * at + 1]) = match N {
                    16 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                    8 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                    _ => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                };
            }
        }
        for at in 0..N {
            _mm_storeu_si128((dst.0 + at as u64 * dst.1) as *mut __m128i, square[at]);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::RegionId;

    proptest! {
        #![proptest_config(crate::seeded_cases(256))]
        #[test]
        fn it_writes_what_plain_runs_would_and_nothing_else(
            run in prop::sample::select(&[1u64, 2, 4, 200][..]),
            (rows, columns, planes) in (2..40u64, 2..40u64, 1..4u64),
            (src_gap, dst_gap) in (0..5u64, 0..5u64),
        ) {
            let (src_row, dst_column) = (columns * run + src_gap, rows * run + dst_gap);
            let nest = Nest::run(run).repeated([
                Loop { count: rows, src_stride: src_row, dst_stride: run },
                Loop { count: columns, src_stride: run, dst_stride: dst_column },
                Loop { count: planes, src_stride: rows * src_row + 1, dst_stride: columns * dst_column + 1 },
            ]);
            let (src_bytes, dst_bytes) = nest.spans();
            let source = Vec::from_iter((0..src_bytes).map(|at| (at % 251 + 1) as u8));
            let (mut found, mut expected) = (vec![0; dst_bytes as usize], vec![0; dst_bytes as usize]);
            let mut copy = StridedCopy::new(RegionId::new(0), source.as_ptr() as usize, found.as_mut_ptr() as usize, run);
            copy.nest = nest.clone();

            // SAFETY: the two vectors span the copy.
            let copied = unsafe { try_copy(&copy) };
            prop_assert_eq!(copied, rows.min(columns) * run >= VECTOR_BYTES);
            if copied {
                nest.for_each_run(0, 0, &mut |src, dst| {
                    expected[dst as usize..][..run as usize].copy_from_slice(&source[src as usize..][..run as usize]);
                });
            }
            prop_assert!(found == expected);
        }
    }
}
