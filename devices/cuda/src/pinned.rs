//! Pinned host memory, cut from slabs that are kept. Pinning is slow, and freeing pinned memory
//! can wait for the whole GPU.

#![allow(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvrelay_core::memory::HostBuffer;
use kvrelay_core::{Error, Result, error};
use parking_lot::Mutex;

use crate::driver::{Context, Pinned, Registration};
use crate::numa;

/// A slab's size is a multiple of the buffer size that it is made for, and at most this.
const SLAB_BYTES: usize = 64 << 20;
/// A larger buffer, such as a part of a tier's reservation, gets a slab of exactly its size.
const MAX_SHARING_BYTES: usize = 8 << 20;
const ALIGNMENT: usize = 256;

pub(crate) struct Arena {
    context: Arc<Context>,
    state: Mutex<State>,
    warned: AtomicBool,
}

#[derive(Default)]
struct State {
    /// The slabs, by address.
    slabs: BTreeMap<usize, Pinned>,
    /// The start and the end of each free range. None spans two slabs.
    free: BTreeMap<usize, usize>,
    /// The start and the end of each range that is pinned: the slabs, and memory that connectors have mapped.
    pinned: BTreeMap<usize, usize>,
}

impl State {
    /// Cuts a buffer from the smallest free range that fits it.
    fn cut(&mut self, bytes: usize) -> Option<usize> {
        let fitting = self.free.iter().filter(|(start, end)| *end - *start >= bytes);
        let (&start, &end) = fitting.min_by_key(|(start, end)| *end - *start)?;
        self.free.remove(&start);
        if start + bytes < end {
            self.free.insert(start + bytes, end);
        }
        Some(start)
    }

    fn give_back(&mut self, Range { mut start, mut end }: Range<usize>) {
        if !self.slabs.contains_key(&end) {
            end = self.free.remove(&end).unwrap_or(end);
        }
        if let Some((&before, &its_end)) = self.free.range(..start).next_back()
            && its_end == start
            && !self.slabs.contains_key(&start)
        {
            start = before;
        }
        self.free.insert(start, end);
    }

    fn remove_empty_slabs(&mut self) -> Vec<Pinned> {
        let free = &mut self.free;
        let empty = self.slabs.extract_if(.., |start, slab| {
            free.get(start) == Some(&(start + slab.bytes)) && free.remove(start).is_some()
        });
        let empty = Vec::from_iter(empty.map(|(_, slab)| slab));
        for slab in &empty {
            self.pinned.remove(&slab.address);
        }
        empty
    }
}

/// Owns one buffer's range, and returns the range to the arena when dropped.
struct Loan(Arc<Arena>, Range<usize>);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.state.lock().give_back(self.1.clone());
    }
}

/// Keeps a connector's own memory pinned, and known to the arena as such.
struct Foreign {
    arena: Arc<Arena>,
    address: usize,
    _registration: Registration,
}

impl Drop for Foreign {
    fn drop(&mut self) {
        self.arena.state.lock().pinned.remove(&self.address);
    }
}

impl Arena {
    pub(crate) fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, state: Mutex::default(), warned: AtomicBool::new(false) })
    }

    pub(crate) fn take(self: &Arc<Self>, bytes: u64) -> Result<HostBuffer> {
        let rounded = usize::try_from(bytes.max(1))
            .ok()
            .and_then(|bytes| bytes.checked_next_multiple_of(ALIGNMENT))
            .ok_or_else(|| error!(Unavailable, "cannot pin {bytes} bytes of host memory"))?;
        let found = self.state.lock().cut(rounded);
        let start = found.map_or_else(|| self.grow(rounded), Ok)?;
        let loan = Loan(self.clone(), start..start + rounded);
        // SAFETY: the range is pages that the driver has mapped, in a slab that stays while any of
        // it is lent. Nobody else has it until the loan is dropped.
        Ok(unsafe { HostBuffer::from_raw(start, bytes, loan) })
    }

    pub(crate) fn take_if_possible(self: &Arc<Self>, bytes: u64) -> Option<HostBuffer> {
        self.take(bytes).inspect_err(|error| self.warn_once(error)).ok()
    }

    /// # Safety
    /// As for [`Registration::new`].
    pub(crate) unsafe fn pin(
        self: &Arc<Self>,
        address: usize,
        bytes: usize,
    ) -> Option<Box<dyn Any + Send + Sync>> {
        // SAFETY: our caller's promise is the one that it needs.
        let registration = unsafe { Registration::new(&self.context, address, bytes) };
        let registration = registration.inspect_err(|error| self.warn_once(error)).ok()?;
        self.state.lock().pinned.insert(address, address + bytes);
        Some(Box::new(Foreign { arena: self.clone(), address, _registration: registration }))
    }

    /// Whether the `bytes` at `address` lie in one pinned range.
    pub(crate) fn holds(&self, address: usize, bytes: u64) -> bool {
        let state = self.state.lock();
        let range = state.pinned.range(..=address).next_back();
        range.is_some_and(|(_, end)| address as u64 + bytes <= *end as u64)
    }

    fn warn_once(&self, error: &Error) {
        if !self.warned.swap(true, Ordering::Relaxed) {
            kvrelay_core::warn_limited!(%error, "no more memory can be pinned, so some copies will be slower");
        }
    }

    /// Adds a slab and takes its first `bytes`. The driver is slow here, so no lock is held.
    fn grow(&self, bytes: usize) -> Result<usize> {
        // The unused slabs are too small for this buffer, and keeping them would let the arena
        // outgrow its users.
        let empty = self.state.lock().remove_empty_slabs();
        drop(empty);
        let size = if bytes > MAX_SHARING_BYTES { bytes } else { SLAB_BYTES / bytes * bytes };
        let slab = numa::on_node(self.context.numa_node, || Pinned::new(&self.context, size))?;
        let (start, end) = (slab.address, slab.address + slab.bytes);
        let mut state = self.state.lock();
        state.slabs.insert(start, slab);
        state.pinned.insert(start, end);
        if start + bytes < end {
            state.free.insert(start + bytes, end);
        }
        Ok(start)
    }
}
