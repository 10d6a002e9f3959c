//! Proves each fast path on the GPU at hand, since no test of ours runs on that GPU and its driver.
//!
//! A path moves a pattern in both directions, and must leave the bytes that the host's own copy leaves.
//! It is also timed against the path that it would replace.

#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use kvrelay_core::memory::Direction::{self, FromCache, ToCache};
use kvrelay_core::memory::{Device, DeviceBuffer, Host, HostBuffer, StridedCopy};
use kvrelay_core::{RegionId, Result};

use crate::copy_stream::{CopyStream, Paths};
use crate::fast_path::Verdict;
use crate::kernel::Kernel;
use crate::lower::orient;

const PAGE: u64 = 8 << 10;
const PAGES: u64 = 512;
/// The size of each buffer of a [`Trial`]. The GPU's has a gap after each page.
pub(crate) const TRIAL_BYTES: u64 = 2 * PAGE * PAGES;
/// Each time is the best of this many.
const REPEATS: usize = 3;

/// A stream, and two buffers of [`TRIAL_BYTES`]. The host's is pinned.
pub(crate) struct Trial<'a> {
    pub(crate) stream: &'a mut CopyStream,
    pub(crate) gpu: DeviceBuffer,
    pub(crate) host: HostBuffer,
}

/// A copy at offsets into the two buffers, as if it were a load.
type Pattern = Vec<StridedCopy>;

impl Trial<'_> {
    /// `fast` turns a path on, and `replaced` has the paths that a load and a save take without it.
    pub(crate) fn verdict<'a>(
        mut self,
        fast: impl Fn(Paths<'a>) -> Paths<'a>,
        replaced: [Paths<'a>; 2],
    ) -> Result<Verdict> {
        let pages = Pattern::from_iter((0..PAGES).map(page));
        let mut speeds = [0.0; 2];
        for ((speed, direction), replaced) in
            speeds.iter_mut().zip([ToCache, FromCache]).zip(replaced)
        {
            let fast = fast(replaced);
            for pattern in [&pages, &reshapes()] {
                if !self.is_right(direction, pattern, Paths { any_shape: true, ..fast })? {
                    return Ok(Verdict::Wrong);
                }
            }
            let before = self.time(direction, &pages, replaced)?;
            *speed = before.div_duration_f64(self.time(direction, &pages, fast)?);
        }
        if let Some(kernel) = fast(replaced[0]).kernel
            && !self.is_right_within(kernel)?
        {
            return Ok(Verdict::Wrong);
        }
        Ok(Verdict::Right { load: speeds[0], save: speeds[1] })
    }

    /// Compares all of both buffers, so a write to a gap shows too.
    fn is_right(
        &mut self,
        direction: Direction,
        pattern: &Pattern,
        paths: Paths<'_>,
    ) -> Result<bool> {
        let whole = vec![StridedCopy::new(RegionId::new(0), 0, 0, TRIAL_BYTES)];
        let (mut right_gpu, mut right_host) = (noise(1), noise(2));
        self.host.bytes_mut().copy_from_slice(&right_gpu);
        self.copy(ToCache, &whole, Paths::default())?;
        self.host.bytes_mut().copy_from_slice(&right_host);

        self.copy(direction, pattern, paths)?;
        let copies = bind(direction, pattern, right_gpu.as_mut_ptr(), right_host.as_mut_ptr());
        // SAFETY: the pattern lies within the two vectors.
        unsafe { Host.copy(direction, &copies) }?;

        let is_host_right = self.host.bytes_mut() == right_host;
        self.copy(FromCache, &whole, Paths::default())?;
        Ok(is_host_right && self.host.bytes_mut() == right_gpu)
    }

    /// Reshapes from the second half of the GPU's buffer into the first.
    fn is_right_within(&mut self, kernel: &Kernel) -> Result<bool> {
        let whole = vec![StridedCopy::new(RegionId::new(0), 0, 0, TRIAL_BYTES)];
        let within = |base: *mut u8| {
            bind(ToCache, &reshapes(), base, base.wrapping_add(TRIAL_BYTES as usize / 2))
        };
        let mut right = noise(3);
        self.host.bytes_mut().copy_from_slice(&right);
        self.copy(ToCache, &whole, Paths::default())?;
        // SAFETY: the pattern lies within one half of the GPU's buffer, and of the vector.
        unsafe {
            self.stream.copy_within(&within(self.gpu.as_ptr()), kernel)?;
            Host.copy(ToCache, &within(right.as_mut_ptr()))?;
        }
        self.copy(FromCache, &whole, Paths::default())?;
        Ok(self.host.bytes_mut() == right)
    }

    fn time(
        &mut self,
        direction: Direction,
        pattern: &Pattern,
        paths: Paths<'_>,
    ) -> Result<Duration> {
        (0..REPEATS).try_fold(Duration::MAX, |best, _| {
            let started = Instant::now();
            self.copy(direction, pattern, paths)?;
            Ok(best.min(started.elapsed()))
        })
    }

    fn copy(&mut self, direction: Direction, pattern: &Pattern, paths: Paths<'_>) -> Result<()> {
        let copies = bind(direction, pattern, self.gpu.as_ptr(), self.host.as_ptr());
        // SAFETY: the pattern lies within the two buffers, which are ours.
        unsafe { self.stream.copy(direction, &copies, |_, _| true, paths) }
    }
}

/// Pages lie in order on the host, and are scattered on the GPU.
fn page(number: u64) -> StridedCopy {
    let on_gpu = 2 * PAGE * (number * 37 % PAGES);
    StridedCopy::new(RegionId::new(0), (number * PAGE) as usize, on_gpu as usize, PAGE)
}

/// For each width that the kernel has, a nest with all its levels and several tiles, the last of them odd.
fn reshapes() -> Pattern {
    let reversal = |width: u64| {
        let (run, start, counts) = (3 * width, (width << 17) as usize, [5, 7, 11, 17]);
        (0..counts.len()).fold(StridedCopy::new(RegionId::new(0), start, start, run), |copy, at| {
            let stride = |inner: &[u64]| run * inner.iter().product::<u64>();
            copy.repeated(counts[at], stride(&counts[..at]), stride(&counts[at + 1..]))
        })
    };
    [1, 2, 4, 8, 16].map(reversal).into()
}

fn bind(direction: Direction, pattern: &Pattern, gpu: *mut u8, host: *mut u8) -> Vec<StridedCopy> {
    let bind_one = |load: &StridedCopy| {
        let (src, dst) = orient(direction, (gpu as usize + load.dst(), host as usize + load.src()));
        let run = StridedCopy::new(load.region(), src, dst, load.run_bytes());
        load.loops().iter().fold(run, |copy, level| {
            let (src_stride, dst_stride) = orient(direction, (level.dst_stride, level.src_stride));
            copy.repeated(level.count, src_stride, dst_stride)
        })
    };
    pattern.iter().map(bind_one).collect()
}

fn noise(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; TRIAL_BYTES as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
