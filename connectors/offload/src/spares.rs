use std::collections::BTreeMap;

use kvrelay_core::memory::CopyBuffer;
use parking_lot::Mutex;

/// The buffers of evicted chunks, by size. They are used again because the page faults of a new
/// buffer cost several times as much as the copy that fills it.
///
/// The spare buffers and those in use together never exceed the peak of those in use, so spares
/// need no budget of their own.
#[derive(Default)]
pub(crate) struct Spares(Mutex<BTreeMap<usize, Vec<CopyBuffer>>>);

impl Spares {
    pub(crate) fn keep(&self, buffer: CopyBuffer) {
        self.0.lock().entry(buffer.len()).or_default().push(buffer);
    }

    /// A buffer of `bytes`. If there is none, frees as many bytes of other sizes to make room for
    /// a new one. The engine's thread calls `keep`, so they are freed with the lock released.
    pub(crate) fn take(&self, bytes: usize) -> Option<CopyBuffer> {
        let spare = self.pop(bytes);
        let mut freed = 0;
        while spare.is_none() && freed < bytes {
            let largest = *self.0.lock().last_key_value()?.0;
            freed += self.pop(largest)?.len();
        }
        spare
    }

    fn pop(&self, bytes: usize) -> Option<CopyBuffer> {
        let mut by_size = self.0.lock();
        let of_size = by_size.get_mut(&bytes)?;
        let buffer = of_size.pop();
        if of_size.is_empty() {
            by_size.remove(&bytes);
        }
        buffer
    }
}
