//! Counts the bytes that a thread allocates, to show that bad input is refused before memory is
//! spent on it.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

/// A test program that calls [`measure`] must make this its `#[global_allocator]`.
pub struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.set(BYTES.get().wrapping_add(layout.size()));
        // SAFETY: our caller has the same duties.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got it from the system.
        unsafe { System.dealloc(address, layout) }
    }
}

/// Returns the result of `work`, and the bytes that it allocated on this thread, freed or not.
pub fn measure<T>(work: impl FnOnce() -> T) -> (T, usize) {
    drop(std::hint::black_box(Box::new(0_u8)));
    let before = BYTES.get();
    assert_ne!(before, 0, "`Counting` is not the global allocator");
    (work(), BYTES.get().wrapping_sub(before))
}
