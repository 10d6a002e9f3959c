//! Prefetches for the checksums, which are the first to read a shared-memory segment's bytes.
#![allow(unsafe_code)]

/// Prefetches the first lines of each page, in as many bytes after `bytes`. The processor's own
/// prefetching stops at the end of a page, and a segment on tmpfs has small pages.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn pages_after(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        const PAGE_BYTES: usize = 4096;
        let start = bytes.as_ptr_range().end.addr().next_multiple_of(PAGE_BYTES);
        for page in (start..start + bytes.len()).step_by(PAGE_BYTES) {
            for line in [0, 64, 128, 192] {
                // SAFETY: a prefetch of any address is harmless, and every x86-64 has it.
                unsafe { _mm_prefetch((page + line) as *const i8, _MM_HINT_T1) };
            }
        }
    }
}
