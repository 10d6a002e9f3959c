//! Times the shapes of copy that connectors make, against one plain copy of as many bytes.

#![allow(unsafe_code)]

use std::time::Instant;

use kvrelay::memory::Direction::{self, FromCache, ToCache};
use kvrelay::memory::{Device, DeviceBuffer, Host, HostBuffer, StridedCopy};
use kvrelay::{RegionId, Result, error};
use kvrelay_cuda::Cuda;
use serde::Serialize;

/// Each copy is timed this many times, and the best time counts.
const REPEATS: usize = 5;
/// 16 tokens of 8 heads, each with 256 bytes of K and of V.
const PAGE: u64 = 64 << 10;

/// One way to copy a buffer: as pages that lie in order on the host, and are scattered on the GPU.
#[derive(Clone, Copy)]
struct CopyPattern {
    name: &'static str,
    /// The bytes of a page. With `None`, the whole buffer is one page.
    page: Option<u64>,
    /// Transposes each page: its number of rows, and the bytes of each run in a row.
    transposed: Option<(u64, u64)>,
    pinned: bool,
    batches: bool,
    kernel: bool,
}

const PAGES: CopyPattern = CopyPattern {
    name: "pages of 64 KiB (offload)",
    page: Some(PAGE),
    transposed: None,
    pinned: true,
    batches: true,
    kernel: true,
};

const PATTERNS: [CopyPattern; 10] = [
    CopyPattern { name: "one pinned copy", page: None, ..PAGES },
    PAGES,
    CopyPattern { name: "the same, without batches", batches: false, ..PAGES },
    CopyPattern { name: "pages of 8 KiB", page: Some(8 << 10), ..PAGES },
    CopyPattern {
        name: "the same, without the kernel",
        page: Some(8 << 10),
        kernel: false,
        ..PAGES
    },
    CopyPattern { name: "pages of 4 KiB", page: Some(4 << 10), ..PAGES },
    CopyPattern {
        name: "pages of 64 KiB, reshaped in runs of 256 B",
        transposed: Some((16, 256)),
        ..PAGES
    },
    CopyPattern { name: "pages of 64 KiB, not pinned", pinned: false, ..PAGES },
    CopyPattern {
        name: "the same, reshaped in runs of 256 B (store)",
        pinned: false,
        transposed: Some((16, 256)),
        ..PAGES
    },
    CopyPattern {
        name: "transposed in runs of 2 B (conv state)",
        transposed: Some((4, 2)),
        ..PAGES
    },
];

#[derive(Serialize)]
pub(super) struct Bandwidth {
    pub(super) name: &'static str,
    pub(super) load: Speed,
    pub(super) save: Speed,
    pub(super) bytes_wrong: u64,
}

#[derive(Serialize)]
pub(super) struct Speed {
    pub(super) gb_per_s: f64,
    /// Relative to one contiguous copy of pinned memory.
    pub(super) ratio: f64,
}

impl CopyPattern {
    fn copies(&self, direction: Direction, gpu: *mut u8, host: &HostBuffer) -> Vec<StridedCopy> {
        let turn = |host, gpu| if direction == ToCache { (host, gpu) } else { (gpu, host) };
        let page = self.page.unwrap_or(host.size());
        let mut places: Vec<_> = (0..host.size() / page).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut places);
        let copy = |(index, place): (u64, u64)| {
            let (src, dst) = turn(host.as_ptr() as u64 + index * page, gpu as u64 + place * page);
            let run = |bytes| StridedCopy::new(RegionId::new(0), src as usize, dst as usize, bytes);
            let Some((rows, bytes)) = self.transposed else { return run(page) };
            let (down, across) = (turn(page / rows, bytes), turn(bytes, rows * bytes));
            run(bytes).repeated(rows, down.0, down.1).repeated(
                page / rows / bytes,
                across.0,
                across.1,
            )
        };
        (0..).zip(places).map(copy).collect()
    }
}

/// `bytes` is a multiple of every page.
pub(super) fn measure(cuda: &Cuda, bytes: u64) -> Result<Vec<Bandwidth>> {
    let pinned = cuda.pinned_buffer(bytes);
    let mut pinned = pinned.ok_or_else(|| error!(Unavailable, "cannot pin {bytes} bytes"))?;
    let (gpu, mut pageable) = (cuda.allocate(bytes)?, HostBuffer::new(bytes)?);
    let (mut rows, mut baseline) = (Vec::new(), None);
    for (seed, pattern) in (0..).zip(PATTERNS) {
        let cuda = cuda.clone().keeping_slower_paths();
        let cuda = if pattern.batches { cuda } else { cuda.without_batches() };
        let cuda = if pattern.kernel { cuda } else { cuda.without_kernel() };
        let host = if pattern.pinned { &mut pinned } else { &mut pageable };
        let (speeds, bytes_wrong) = load_and_save(&cuda, pattern, seed, &gpu, host)?;
        let baseline = *baseline.get_or_insert(speeds);
        let [load, save] =
            [0, 1].map(|way| Speed { gb_per_s: speeds[way], ratio: speeds[way] / baseline[way] });
        rows.push(Bandwidth { name: pattern.name, load, save, bytes_wrong });
    }
    Ok(rows)
}

/// The GB/s of a load and of a save, and the bytes that they left wrong.
fn load_and_save(
    cuda: &Cuda,
    pattern: CopyPattern,
    seed: u64,
    gpu: &DeviceBuffer,
    host: &mut HostBuffer,
) -> Result<([f64; 2], u64)> {
    let time = |direction, host: &mut HostBuffer| {
        let copies = pattern.copies(direction, gpu.as_ptr(), host);
        (0..REPEATS).try_fold(0.0, |best: f64, _| {
            let started = Instant::now();
            // SAFETY: the copies lie in the two buffers, which are ours.
            unsafe { cuda.copy(direction, &copies) }?;
            Result::<_>::Ok(best.max(host.size() as f64 / started.elapsed().as_secs_f64() / 1e9))
        })
    };
    let differences = |a: &[u8], b: &[u8]| a.iter().zip(b).filter(|(a, b)| a != b).count() as u64;
    fastrand::Rng::with_seed(seed).fill(host.bytes_mut());
    let load = time(ToCache, host)?;

    // A load and a save could be wrong alike, so the GPU's bytes are checked by a plain copy.
    let (mut right, mut found) = (HostBuffer::new(host.size())?, HostBuffer::new(host.size())?);
    // SAFETY: the copies lie in the buffers, which are ours and of one size.
    unsafe {
        Host.copy(ToCache, &pattern.copies(ToCache, right.as_ptr(), host))?;
        cuda.copy(FromCache, &PATTERNS[0].copies(FromCache, gpu.as_ptr(), &found))?;
    }
    let wrong = differences(right.bytes_mut(), found.bytes_mut());

    right.bytes_mut().copy_from_slice(host.bytes_mut());
    host.bytes_mut().fill(0);
    let save = time(FromCache, host)?;
    Ok(([load, save], wrong + differences(right.bytes_mut(), host.bytes_mut())))
}
