//! Non-temporal stores: they write whole lines past the processor's caches, so the processor need
//! not read each line before it overwrites it.

use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

use super::{LINE_BYTES, VECTORS_PER_LINE, prefetch};
use crate::memory::{Direction, StridedCopy};
use crate::plan::Nest;

/// A smaller load may still be in the processor's caches when the engine reads it.
pub(super) const MIN_LOAD_BYTES: u64 = 128 << 10;
/// A save's buffer is often read next, to be hashed or sent, so it is streamed only if it is large.
const MIN_SAVE_BYTES: u64 = 8 << 20;
/// A line is read this many lines after it is prefetched.
const LINES_AHEAD: usize = 32;

/// Whether every run of `nest`, with the first at `dst`, fills whole lines of the destination.
pub(super) fn writes_whole_lines(dst: u64, nest: &Nest) -> bool {
    let strides = nest.loops.iter().map(|level| level.dst_stride);
    strides.chain([dst, nest.run]).all(|bytes| bytes.is_multiple_of(LINE_BYTES))
}

/// Copies one line. Other threads see it only after a store fence.
///
/// # Safety
/// Both addresses are valid for a line, and `dst` is the start of one.
#[inline(always)]
pub(super) unsafe fn stream_line(src: u64, dst: u64) {
    for at in 0..VECTORS_PER_LINE {
        // SAFETY: every x86-64 has SSE2, and the caller vouches for the line.
        unsafe {
            let vector = _mm_loadu_si128((src as *const __m128i).add(at));
            _mm_stream_si128((dst as *mut __m128i).add(at), vector);
        }
    }
}

/// Performs all of `copies`, if they are many bytes and write whole lines only.
///
/// # Safety
/// As for [`Device::copy`](crate::memory::Device::copy), on the host.
pub(in crate::memory) unsafe fn try_stream(direction: Direction, copies: &[StridedCopy]) -> bool {
    let in_lines = |copy: &StridedCopy| writes_whole_lines(copy.dst as u64, &copy.nest);
    let bytes: u64 = copies.iter().map(|copy| copy.nest.bytes()).sum();
    let least = if direction == Direction::ToCache { MIN_LOAD_BYTES } else { MIN_SAVE_BYTES };
    if bytes < least || !copies.iter().all(in_lines) {
        return false;
    }

    // SAFETY: it is given lines of `copies` only, for which the caller vouches. They are aligned.
    let copy_line = |(src, dst): (u64, u64)| unsafe { stream_line(src, dst) };
    let (mut waiting, mut lines) = ([(0, 0); LINES_AHEAD], 0);
    for copy in copies {
        copy.nest.for_each_run(copy.src as u64, copy.dst as u64, &mut |src, dst| {
            for offset in (0..copy.nest.run / LINE_BYTES).map(|line| line * LINE_BYTES) {
                prefetch(src + offset);
                let slot = &mut waiting[lines % LINES_AHEAD];
                let earlier = std::mem::replace(slot, (src + offset, dst + offset));
                if lines >= LINES_AHEAD {
                    copy_line(earlier);
                }
                lines += 1;
            }
        });
    }
    for line in waiting.into_iter().take(lines) {
        copy_line(line);
    }
    // SAFETY: every x86-64 has it. After it, these stores are ordered like any other.
    unsafe { _mm_sfence() };
    true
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
            run in prop::sample::select(&[64u64, 96, 512, 4096][..]),
            (offset, src_gap, dst_gap) in (prop::sample::select(&[0, 64, 8][..]), 0..9u64, 0..3u64),
            bytes in MIN_LOAD_BYTES / 4..MIN_LOAD_BYTES * 2,
        ) {
            let (count, dst_stride) = (bytes / run, run + dst_gap * 32);
            let copy = StridedCopy::new(RegionId::new(0), 0, 0, run).repeated(count, run + src_gap, dst_stride);
            let (src_bytes, dst_bytes) = copy.spans();
            let half = (dst_bytes as usize + offset).next_multiple_of(64);
            let source = Vec::from_iter((0..=src_bytes).map(|at| (at % 251 + 1) as u8));
            let (mut found, mut expected) = (HostBuffer::new(2 * half as u64).unwrap(), vec![0; 2 * half]);
            let starts = [(0, offset), (1, half + offset)];
            let copies = starts.map(|(src, dst)| {
                copy.clone().between(source.as_ptr() as usize + src, found.as_ptr() as usize + dst)
            });

            // SAFETY: the vector and the buffer span both copies.
            let copied = unsafe { try_stream(Direction::ToCache, &copies) };
            let in_lines = run % 64 == 0 && dst_stride % 64 == 0 && offset % 64 == 0;
            prop_assert!(copied || !in_lines || 2 * count * run < MIN_LOAD_BYTES);
            for (src, dst) in starts.into_iter().filter(|_| copied) {
                copy.nest.for_each_run(src as u64, dst as u64, &mut |src, dst| {
                    let len = copy.nest.run as usize;
                    expected[dst as usize..][..len].copy_from_slice(&source[src as usize..][..len]);
                });
            }
            prop_assert!(found.bytes_mut() == expected);
        }
    }
}
