//! The copy kernel's own source, run on the host, and the checks of the fast paths at start-up.

use fastrand::Rng;
use kvrelay_core::memory::Direction::{self, ToCache};
use kvrelay_core::memory::{Device, StridedCopy};
use kvrelay_cuda::{Cuda, Verdict};

use crate::{Driver, MIB, assert_like_the_host, draw, run};

/// `count` pages that lie in order on the host, and are scattered on the GPU.
fn pages(count: usize, bytes: usize) -> impl Fn(Direction, *mut u8, *mut u8) -> Vec<StridedCopy> {
    move |direction, gpu, host| {
        let page = |number: usize| {
            let (gpu, host) = (
                gpu.wrapping_add(number * 7919 % count * bytes),
                host.wrapping_add(number * bytes),
            );
            let (src, dst) = if direction == ToCache { (host, gpu) } else { (gpu, host) };
            run(src, dst, bytes as u64)
        };
        (0..count).map(page).collect()
    }
}

#[test]
fn the_kernel_does_what_the_host_does_for_random_plans() {
    let driver = Driver::of_version(13000);
    let (cuda, mut launches) = (driver.open(|cuda| cuda), 0);
    for seed in 0..5000 {
        let rng = &mut Rng::with_seed(seed);
        let unit = [1, 2, 4, 8, 16, 64][rng.usize(..6)];
        let drawn = draw::copies(rng, unit);
        let copies = |direction, gpu, host| drawn.at(direction, gpu, host);
        // The last thousand are zeroed or not pinned, so the kernel moves the bounce buffer's rows.
        let kind = if seed < 4000 { (seed % 2, true) } else { (seed, seed % 3 == 2) };
        assert_like_the_host(&cuda, rng, kind, [drawn.gpu_bytes, drawn.host_bytes], copies);
        // Through the bounce buffer, a call waits at least twice.
        let counts = [c"runs", c"rows", c"batches_13", c"waits"].map(|name| driver.get(name));
        let at_zero = drawn.at(ToCache, std::ptr::null_mut(), std::ptr::null_mut());
        let has_long_run = at_zero.iter().any(|copy| copy.run_bytes() >= 32 << 10);
        assert!(seed >= 4000 || has_long_run || counts == [0, 0, 0, 1], "seed {seed}: {counts:?}");
        launches += driver.get(c"launches");
        driver.clear();
    }
    assert!(launches > 4500, "{launches}");
}

#[test]
fn the_kernel_is_loaded_checked_and_run_while_the_engine_captures_a_graph() {
    let driver = Driver::of_version(13000);
    driver.set(c"capturing", 7);
    let cuda = driver.open(|cuda| cuda);
    driver.set(c"capturing", 7);
    assert_like_the_host(&cuda, &mut Rng::with_seed(0), (0, true), [MIB; 2], pages(128, 8 << 10));
    assert_eq!(driver.get(c"launches"), 1);
}

#[test]
fn more_loops_shapes_and_tiles_than_one_launch_takes_arrive_whole() {
    let driver = Driver::of_version(13000);
    let (cuda, rng) = (driver.open(|cuda| cuda), &mut Rng::with_seed(0));
    // Reverses the order of seven axes of 3.
    let deep = |_, gpu, host| {
        let axis =
            |copy: StridedCopy, nth| copy.repeated(3, 2 * 3u64.pow(nth), 2 * 3u64.pow(6 - nth));
        vec![(0..7).fold(run(host, gpu, 2), axis)]
    };
    assert_like_the_host(&cuda, rng, (0, true), [MIB; 2], deep);
    assert_eq!(driver.get(c"launches"), 1);

    let of_every_length = |_, gpu: *mut u8, host: *mut u8| {
        let at = |base: *mut u8, bytes: usize| base.wrapping_add(100 * bytes);
        (1..=70).map(|bytes| run(at(host, bytes), at(gpu, bytes), bytes as u64)).collect()
    };
    assert_like_the_host(&cuda, rng, (0, true), [MIB; 2], of_every_length);
    assert_eq!(driver.get(c"launches"), 1 + 3);

    assert_like_the_host(&cuda, rng, (1, true), [70_000 * 16; 2], pages(70_000, 16));
    assert_eq!(driver.get(c"launches"), 1 + 3 + 3);
}

#[test]
fn a_batch_of_small_pages_takes_one_launch_and_one_wait_and_pins_nothing() {
    let driver = Driver::of_version(13000);
    let cuda = driver.open(|cuda| cuda);
    let (gpu, host) = (cuda.allocate(32 * MIB).unwrap(), cuda.pinned_buffer(32 * MIB).unwrap());
    let (copies, pinned) =
        (pages(4096, 8 << 10)(ToCache, gpu.as_ptr(), host.as_ptr()), driver.get(c"pinned"));
    driver.clear();
    // SAFETY: the pages lie in the two buffers.
    unsafe { cuda.copy(ToCache, &copies) }.unwrap();
    assert_eq!(
        [c"launches", c"waits", c"calls", c"pinned"].map(|name| driver.get(name)),
        [1, 1, 7, pinned]
    );
}

#[test]
fn a_path_that_is_wrong_or_slow_or_missing_is_turned_off_and_copies_stay_right() {
    type Expected = fn(&Verdict) -> bool;
    let is_wrong: Expected = |it| matches!(it, Verdict::Wrong);
    let faults: [(_, _, _, Expected); 4] = [
        (c"batch_loses_a_run", "batches", c"batches_13", is_wrong),
        (c"kernel_loses_a_tile", "kernel", c"launches", is_wrong),
        (c"kernel_does_not_load", "kernel", c"launches", |it| {
            it.to_string().contains("cuModuleLoadData")
        }),
        (
            c"launch_ms",
            "kernel",
            c"launches",
            |it| matches!(it, Verdict::Right { load, .. } if *load < 1.0),
        ),
    ];
    for (fault, name, calls, is_expected) in faults {
        let driver = Driver::of_version(13000);
        driver.set(fault, 300);
        let (cuda, rng) = (Cuda::new(0).unwrap(), &mut Rng::with_seed(0));
        let cuda = if fault == c"launch_ms" { cuda } else { cuda.keeping_slower_paths() };
        let pool = cuda.allocate(1).unwrap();
        cuda.check_region(pool.as_ptr() as usize, 1).unwrap();

        driver.set(calls, 0);
        for (operation, page) in
            (0..6).flat_map(|operation| [(operation, 8 << 10), (operation, 64 << 10)])
        {
            let bytes = [10 * page as u64; 2];
            assert_like_the_host(&cuda, rng, (operation, operation < 3), bytes, pages(10, page));
        }
        let path = cuda.fast_paths().into_iter().find(|path| path.name == name).unwrap();
        assert!(
            !path.on_for_loads && !path.on_for_saves && is_expected(&path.verdict),
            "{fault:?}: {path:?}"
        );
        assert_eq!(driver.get(calls), 0, "{fault:?}");
    }
}

#[test]
fn a_path_that_is_turned_off_beforehand_is_never_tried() {
    let driver = Driver::of_version(13000);
    let cuda = Cuda::new(0).unwrap().without_batches().without_kernel();
    assert_like_the_host(&cuda, &mut Rng::with_seed(0), (0, true), [MIB; 2], pages(128, 8 << 10));
    assert!(cuda.fast_paths().is_empty());
    assert_eq!([c"batches_13", c"launches", c"modules"].map(|name| driver.get(name)), [0; 3]);
}
