//! Proves each fast path on the GPU at hand, since no test of ours runs on that GPU and its driver.
//!
//! A path moves a pattern in both directions, and must leave the bytes that the host's own copy leaves.
//! It is also timed against the path that it would replace.

#![allow(unsafe_code)]

use std::fmt;
use std::time::{Duration, Instant};

use kvrelay_core::memory::Direction::{self, FromCache, ToCache};
use kvrelay_core::memory::{Device, DeviceBuffer, Host, HostBuffer, StridedCopy};
use kvrelay_core::{Error, RegionId, Result};

use crate::copy_stream::{CopyStream, Paths};
use crate::lower::orient;

const PAGE: u64 = 8 << 10;
const PAGES: u64 = 512;
/// The size of each buffer of a [`Trial`]. The GPU's has a gap after each page.
pub(crate) const TRIAL_BYTES: u64 = 2 * PAGE * PAGES;
/// Each time is the best of this many.
const REPEATS: usize = 3;
/// A path stays on while it takes at most this much longer, so that noise does not turn it off.
const NOISE: f64 = 1.2;

/// What the check at start-up has found of a fast path. See [`Cuda::fast_paths`](crate::Cuda::fast_paths).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// The path is right, and is so many times as fast as the one that it replaces.
    Right(f64),
    /// The path has left wrong bytes.
    Wrong,
    /// The path or its check could not run.
    Failed(Error),
}

impl Verdict {
    pub(crate) fn allows_use(&self, even_if_slower: bool) -> bool {
        matches!(self, Self::Right(speed) if even_if_slower || speed * NOISE >= 1.0)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Right(speed) => write!(f, "right, at {speed:.2} times the speed without it"),
            Self::Wrong => write!(f, "it has copied wrong bytes"),
            Self::Failed(error) => write!(f, "it could not be checked: {error}"),
        }
    }
}

/// A stream, and two buffers of [`TRIAL_BYTES`]. The host's is pinned.
pub(crate) struct Trial<'a> {
    pub(crate) stream: &'a mut CopyStream,
    pub(crate) gpu: DeviceBuffer,
    pub(crate) host: HostBuffer,
}

/// A copy at offsets into the two buffers, as if it were a load.
type Pattern = Vec<StridedCopy>;

impl Trial<'_> {
    pub(crate) fn verdict(mut self, fast: Paths<'_>, replaced: Paths<'_>) -> Result<Verdict> {
        let pages = Pattern::from_iter((0..PAGES).map(|number| page(number, PAGE)));
        // Pages with 4 rows, which are transposed in runs of each width that the kernel has.
        let reshapes = (0..8).map(|number| {
            let (run, rows) = (1 << number, 4);
            page(number, run).repeated(rows, PAGE / rows, run).repeated(
                PAGE / rows / run,
                run,
                rows * run,
            )
        });
        for pattern in [&pages, &reshapes.collect()] {
            for direction in [ToCache, FromCache] {
                if !self.is_right(direction, pattern, fast)? {
                    return Ok(Verdict::Wrong);
                }
            }
        }
        let (fast, replaced) = (self.time(&pages, fast)?, self.time(&pages, replaced)?);
        Ok(Verdict::Right(replaced.div_duration_f64(fast)))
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

    /// The time of a load and a save.
    fn time(&mut self, pattern: &Pattern, paths: Paths<'_>) -> Result<Duration> {
        (0..REPEATS).try_fold(Duration::MAX, |best, _| {
            let started = Instant::now();
            self.copy(ToCache, pattern, paths)?;
            self.copy(FromCache, pattern, paths)?;
            Ok(best.min(started.elapsed()))
        })
    }

    fn copy(&mut self, direction: Direction, pattern: &Pattern, paths: Paths<'_>) -> Result<()> {
        let copies = bind(direction, pattern, self.gpu.as_ptr(), self.host.as_ptr());
        // SAFETY: the pattern lies within the two buffers, which are ours.
        unsafe { self.stream.copy(direction, &copies, |_, _| true, paths) }
    }
}

/// The first run of a page. Pages lie in order on the host, and are scattered on the GPU.
fn page(number: u64, run: u64) -> StridedCopy {
    let on_gpu = 2 * PAGE * (number * 37 % PAGES);
    StridedCopy::new(RegionId::new(0), (number * PAGE) as usize, on_gpu as usize, run)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_right_path_is_used_and_a_slower_one_only_on_request() {
        let uses = |verdict: Verdict| {
            [false, true].map(|even_if_slower| verdict.allows_use(even_if_slower))
        };
        assert_eq!(
            [5.0, 0.9, 0.5].map(Verdict::Right).map(uses),
            [[true; 2], [true; 2], [false, true]]
        );
        assert_eq!(uses(Verdict::Wrong), [false; 2]);
    }
}
