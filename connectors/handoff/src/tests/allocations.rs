//! Counts what a thread allocates.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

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

/// What `work` gives, and the bytes that it asks for on this thread, freed or not.
pub(super) fn measure<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = BYTES.get();
    (work(), BYTES.get().wrapping_sub(before))
}
