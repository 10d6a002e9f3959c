//! The real device code against a STAND-IN for the driver. No GPU takes part.

#![allow(unsafe_code)]

mod build;
mod draw;
mod engine;
mod fast_paths;
mod handoffs;
mod tiers;

use std::ffi::{CStr, c_char};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvrelay_core::RegionId;
use kvrelay_core::memory::Direction::{FromCache, ToCache};
use kvrelay_core::memory::{Device, DeviceBuffer, Host, HostBuffer, StridedCopy};
use kvrelay_cuda::Cuda;
use libloading::Library;
use parking_lot::{Mutex, MutexGuard};

const MIB: u64 = 1 << 20;
/// What the stand-in adds to the host's address of a GPU's memory.
const FAR: usize = 1 << 54;

/// For what happens on a thread of the product's own. The limit only turns a hang into a failure.
#[track_caller]
fn wait_until(mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(300), "it has not happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The stand-in has one state, so tests take turns. Each must leave nothing behind.
struct Driver(MutexGuard<'static, Library>);

impl Driver {
    fn of_version(version: usize) -> Self {
        // SAFETY: it is our own library. From now on it answers to the name `libcuda.so`.
        static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| unsafe {
            Mutex::new(Library::new(build::folder().join("libcuda.so")).unwrap())
        });
        let driver = Self(LIBRARY.lock());
        driver.set(c"version", version);
        driver.clear();
        driver
    }

    /// Ends every fault, and sets every count to 0.
    fn clear(&self) {
        self.function::<extern "C" fn() -> u32>("stand_in_clear")();
    }

    /// GPU 0 after the checks of its fast paths, which are not counted. Times on the stand-in mean nothing.
    fn open(&self, choose_paths: fn(Cuda) -> Cuda) -> Cuda {
        let cuda = choose_paths(Cuda::new(0).unwrap().keeping_slower_paths());
        assert!(
            cuda.fast_paths().iter().all(|path| path.on_for_loads && path.on_for_saves),
            "{:?}",
            cuda.fast_paths()
        );
        self.clear();
        cuda
    }

    fn function<T: Copy>(&self, name: &str) -> T {
        // SAFETY: each caller gives the type that `libcuda.rs` has, and the library stays loaded.
        unsafe { *self.0.get(name.as_bytes()).unwrap() }
    }

    fn set(&self, name: &CStr, value: usize) {
        self.function::<extern "C" fn(*const c_char, usize) -> u32>("stand_in_set")(
            name.as_ptr(),
            value,
        );
    }

    fn get(&self, name: &CStr) -> usize {
        let get = self.function::<extern "C" fn(*const c_char, &mut usize) -> u32>("stand_in_get");
        let mut value = 0;
        get(name.as_ptr(), &mut value);
        value
    }

    /// A stream or an event of the engine's.
    fn create(&self, function: &str) -> usize {
        let mut handle = 0;
        assert_eq!(
            self.function::<extern "C" fn(&mut usize, u32) -> u32>(function)(&mut handle, 1),
            0
        );
        handle
    }

    fn destroy(&self, function: &str, handle: usize) {
        assert_eq!(self.function::<extern "C" fn(usize) -> u32>(function)(handle), 0);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // A connector's threads end after their engine.
            wait_until(|| self.get(c"handles") == 0);
            assert_eq!([c"queued", c"thread_changed"].map(|name| self.get(name)), [0; 2]);
        }
    }
}

/// The stand-in's memory, behind the back of the code under test.
fn peek(gpu: &mut DeviceBuffer) -> &mut [u8] {
    let address = gpu.as_ptr() as usize - FAR;
    // SAFETY: that is where the stand-in keeps it, and it copies only while a call waits.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, gpu.size() as usize) }
}

fn host_buffer(cuda: &Cuda, pinned: bool, bytes: u64) -> HostBuffer {
    if pinned { cuda.pinned_buffer(bytes).unwrap() } else { HostBuffer::new(bytes).unwrap() }
}

fn run(src: *mut u8, dst: *mut u8, bytes: u64) -> StridedCopy {
    StridedCopy::new(RegionId::new(0), src as usize, dst as usize, bytes)
}

/// Loads, saves or zeroes both on `cuda` and on the host, and compares all of both ends.
fn assert_like_the_host(
    cuda: &Cuda,
    rng: &mut Rng,
    (operation, pinned): (u64, bool),
    [gpu_bytes, host_bytes]: [u64; 2],
    copies: impl Fn(kvrelay_core::memory::Direction, *mut u8, *mut u8) -> Vec<StridedCopy>,
) {
    let (mut gpu, mut host) =
        (cuda.allocate(gpu_bytes).unwrap(), host_buffer(cuda, pinned, host_bytes));
    rng.fill(peek(&mut gpu));
    rng.fill(host.bytes_mut());
    let (mut right_gpu, mut right_host) = (peek(&mut gpu).to_vec(), host.bytes_mut().to_vec());
    // SAFETY: the copies lie in the two buffers.
    let perform = |device: &dyn Device, gpu, host| unsafe {
        match operation % 3 {
            0 => device.copy(ToCache, &copies(ToCache, gpu, host)).unwrap(),
            1 => device.copy(FromCache, &copies(FromCache, gpu, host)).unwrap(),
            _ => device.zero(&copies(ToCache, gpu, host)).unwrap(),
        }
    };
    perform(&Host, right_gpu.as_mut_ptr(), right_host.as_mut_ptr());
    perform(cuda, gpu.as_ptr(), host.as_ptr());
    assert!(peek(&mut gpu) == right_gpu && host.bytes_mut() == right_host, "operation {operation}");
}

#[test]
fn random_copies_do_what_the_host_does_with_each_version_of_the_driver() {
    for (version, batches, used) in [
        (12000, true, [false, false]),
        (12080, true, [true, false]),
        (13000, true, [false, true]),
        (13000, false, [false, false]),
    ] {
        let driver = Driver::of_version(version);
        let plain = |cuda: Cuda| cuda.without_kernel().without_batches();
        let cuda = driver.open(if batches { Cuda::without_kernel } else { plain });
        for seed in 0..300 {
            let (rng, unit) = (&mut Rng::with_seed(seed), [1, 512][seed as usize / 6 % 2]);
            let drawn = draw::copies(rng, unit);
            let sizes = [drawn.gpu_bytes, drawn.host_bytes];
            let copies = |direction, gpu, host| drawn.at(direction, gpu, host);
            assert_like_the_host(&cuda, rng, (seed, seed % 2 == 0), sizes, copies);
        }
        assert_eq!([c"batches_12", c"batches_13"].map(|name| driver.get(name) > 0), used);
        assert!(driver.get(c"rows") > 0 && driver.get(c"runs") > 0);
    }
}

#[test]
fn a_copy_of_many_bounce_buffers_arrives_whole_while_the_engine_captures_a_graph() {
    let driver = Driver::of_version(13000);
    driver.set(c"capturing", 7);
    let (cuda, rng) = (Cuda::new(0).unwrap(), &mut Rng::with_seed(0));
    for operation in 0..3 {
        assert_like_the_host(
            &cuda,
            rng,
            (operation, false),
            [21 * MIB; 2],
            |direction, gpu, host| {
                let (src, dst) = if direction == ToCache { (host, gpu) } else { (gpu, host) };
                vec![run(src, dst, 21 * MIB - 1)]
            },
        );
    }
}

#[test]
fn without_the_kernel_scattered_pages_take_a_call_for_each_thousand() {
    let driver = Driver::of_version(13000);
    let (cuda, rng) = (driver.open(Cuda::without_kernel), &mut Rng::with_seed(0));
    assert_like_the_host(&cuda, rng, (0, true), [3000 * 4096; 2], |_, gpu, host| {
        let at = |base: *mut u8, page: usize| base.wrapping_add(page * 4096);
        (0..3000).map(|page| run(at(host, page), at(gpu, page * 7 % 3000), 4096)).collect()
    });
    assert_eq!([c"batches_13", c"rows", c"runs"].map(|name| driver.get(name)), [3, 0, 0]);
}

#[test]
fn a_failed_copy_names_its_cause_and_leaves_nothing_queued() {
    let driver = Driver::of_version(12000);
    let cuda = driver.open(|cuda| cuda);
    let (gpu, host) = (cuda.allocate(13 * MIB).unwrap(), HostBuffer::new(13 * MIB).unwrap());
    let (gpu, host) = (gpu.as_ptr(), host.as_ptr());
    for (direction, src, dst) in [(ToCache, host, gpu), (FromCache, gpu, host)] {
        // SAFETY: the run is the whole of both buffers.
        let copy = || unsafe { cuda.copy(direction, &[run(src, dst, 13 * MIB)]) };
        driver.set(c"failing_call", 2);
        let error = copy().unwrap_err().to_string();
        assert!(error.contains("Async_v2 failed with CUDA_ERROR_OUT_OF_MEMORY"), "{error}");
        assert_eq!(driver.get(c"queued"), 0);
        copy().unwrap();
    }
}

#[test]
fn a_marker_waits_for_the_work_before_it_and_for_no_later_work() {
    let driver = Driver::of_version(13000);
    let cuda = Cuda::new(0).unwrap();
    let _engine = cuda.enter().unwrap();
    let (mut gpu, mut ones) = (cuda.allocate(2).unwrap(), cuda.pinned_buffer(1).unwrap());
    ones.bytes_mut().fill(1);
    let own = driver.create("cuStreamCreate");
    let write = driver
        .function::<extern "C" fn(usize, *mut u8, usize, usize) -> u32>("cuMemcpyHtoDAsync_v2");
    let record = driver.function::<extern "C" fn(usize, usize) -> u32>("cuEventRecord");
    for (stream, by_event) in [(0, false), (own, false), (own, true)] {
        peek(&mut gpu).fill(0);
        let event = driver.create("cuEventCreate");
        write(gpu.as_ptr() as usize, ones.as_ptr(), 1, stream);
        record(event, stream);
        // SAFETY: both handles are live.
        let marker =
            unsafe { if by_event { cuda.mark_event(event) } else { cuda.mark_stream(stream) } };
        write(gpu.as_ptr() as usize + 1, ones.as_ptr(), 1, stream);
        record(event, stream);
        driver.destroy("cuEventDestroy_v2", event);

        assert_eq!(peek(&mut gpu), [0, 0]);
        std::thread::spawn(|| marker?.wait()).join().unwrap().unwrap();
        assert_eq!(peek(&mut gpu), [1, 0]);
        // SAFETY: the stream is live.
        unsafe { cuda.mark_stream(stream) }.unwrap().wait().unwrap();
    }
    driver.set(c"capturing", own);
    // SAFETY: the stream is live, and a null event is allowed.
    let [capturing, null] = unsafe { [cuda.mark_stream(own), cuda.mark_event(0)] };
    assert!(capturing.unwrap_err().to_string().contains("captured into a graph"));
    assert!(null.unwrap_err().to_string().contains("record the event first"));
    driver.destroy("cuStreamDestroy_v2", own);
}

#[test]
fn a_gpu_that_is_not_there_and_memory_that_is_not_its_own_are_refused() {
    let _driver = Driver::of_version(13000);
    assert_eq!(Cuda::new(2).unwrap_err().to_string(), "there is no GPU 2: this process sees 2");
    let (first, second) = (Cuda::new(0).unwrap(), Cuda::new(1).unwrap());
    let (gpu, pinned) = (first.allocate(64).unwrap(), first.pinned_buffer(64).unwrap());
    first.check_region(gpu.as_ptr() as usize, 64).unwrap();
    for (cuda, base, bytes, cause) in [
        (&first, gpu.as_ptr(), 65, "no GPU, and the device is GPU 0"),
        (&first, pinned.as_ptr(), 64, "no GPU, and the device is GPU 0"),
        (&second, gpu.as_ptr(), 64, "GPU 0, and the device is GPU 1"),
    ] {
        let error = cuda.check_region(base as usize, bytes).unwrap_err().to_string();
        assert!(error.ends_with(cause), "{error}");
    }
    assert!(first.allocate(1 << 40).unwrap_err().to_string().contains("OUT_OF_MEMORY"));
    assert!(first.pinned_buffer(1 << 40).is_none() && first.pinned_buffer(u64::MAX).is_none());
}

#[test]
fn pinned_buffers_never_overlap_and_their_memory_is_used_again() {
    let driver = Driver::of_version(13000);
    let (cuda, rng) = (Cuda::new(0).unwrap(), &mut Rng::with_seed(0));
    let (mut live, mut most_live, mut most_pinned) = (Vec::<HostBuffer>::new(), 0, 0);
    for _ in 0..5000 {
        if live.len() == 100 {
            live.swap_remove(rng.usize(..100));
        }
        let new = cuda.pinned_buffer([20 * MIB, 5 * MIB, rng.u64(..MIB)][rng.usize(..3)]).unwrap();
        let end = |buffer: &HostBuffer| buffer.as_ptr().wrapping_add(buffer.size() as usize);
        assert!(live.iter().all(|old| end(old) <= new.as_ptr() || end(&new) <= old.as_ptr()));
        live.push(new);
        most_live = most_live.max(live.iter().map(HostBuffer::size).sum());
        most_pinned = most_pinned.max(driver.get(c"pinned") as u64);
    }
    assert!(most_pinned < most_live + most_live / 4, "{most_pinned} pinned for {most_live}");
    live.clear();
    let _larger_than_any_slab = cuda.pinned_buffer(100 * MIB).unwrap();
    assert_eq!(driver.get(c"pinned") as u64, (64 + 100) * MIB, "only the copy stream's slab stays");
}
