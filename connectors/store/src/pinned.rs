//! Pinned (page-locked) buffers that a load reads into, and from which a GPU copies directly.

use std::ops::Range;
use std::sync::{Arc, Weak};

use kvrelay_core::memory::{HostBuffer, Pools};
use kvrelay_core::warn_limited;
use parking_lot::Mutex;

/// The longest usual read, and room to align it for `O_DIRECT`.
const BUFFER_BYTES: usize = (512 + 12) << 10;
/// A shorter read would waste most of a buffer.
const MIN_READ_BYTES: usize = 64 << 10;
/// What one load can need: a batch that the GPU copies, one that waits, and one that is being read.
const RESERVED_BUFFERS: usize = 400;
/// For the four loads that a rank runs at once.
const MAX_BUFFERS: usize = 4 * RESERVED_BUFFERS;

/// The buffers of one rank.
#[derive(Debug)]
pub(crate) struct PinnedBuffers {
    pools: Pools,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    idle: Vec<HostBuffer>,
    /// Those that are idle or lent.
    count: usize,
}

/// A lent buffer. As bytes, it is the part that [`keep`](Self::keep) has chosen.
pub(crate) struct PinnedBuffer {
    /// `None` only while this is dropped.
    memory: Option<HostBuffer>,
    kept: Range<usize>,
    /// Leads nowhere for a buffer of an unusual size, which goes back to the device.
    lender: Weak<PinnedBuffers>,
}

impl PinnedBuffers {
    pub(crate) fn new(pools: Pools) -> Arc<Self> {
        Arc::new(Self { pools, state: Mutex::default() })
    }

    /// Pins enough for one load, in the background.
    pub(crate) fn reserve(self: &Arc<Self>) {
        let weak = Arc::downgrade(self);
        let pin_next = move || {
            let buffers = weak.upgrade()?;
            let buffer = buffers.pin_another(RESERVED_BUFFERS)?;
            buffers.state.lock().idle.push(buffer);
            Some(())
        };
        let thread = std::thread::Builder::new().name("kvrelay-pin".to_owned());
        if let Err(cause) = thread.spawn(move || while pin_next().is_some() {}) {
            warn_limited!(%cause, "cannot start a thread to pin memory");
        }
    }

    /// A buffer of at least `bytes`, or `None` if the read is short or no memory can be pinned. This may
    /// wait for the GPU.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize) -> Option<PinnedBuffer> {
        if bytes > BUFFER_BYTES {
            return Some(PinnedBuffer::new(self.pools.pinned_buffer(bytes as u64)?, Weak::new()));
        }
        self.take_idle(bytes).or_else(|| {
            let memory = if bytes < MIN_READ_BYTES { None } else { self.pin_another(MAX_BUFFERS) };
            Some(PinnedBuffer::new(memory?, Arc::downgrade(self)))
        })
    }

    /// Like [`take`](Self::take), but never waits.
    pub(crate) fn take_idle(self: &Arc<Self>, bytes: usize) -> Option<PinnedBuffer> {
        let fits = (MIN_READ_BYTES..=BUFFER_BYTES).contains(&bytes);
        let memory = self.state.lock().idle.pop_if(|_| fits)?;
        Some(PinnedBuffer::new(memory, Arc::downgrade(self)))
    }

    fn pin_another(&self, most: usize) -> Option<HostBuffer> {
        let has_room = self.state.lock().count < most;
        let buffer = has_room.then(|| self.pools.pinned_buffer(BUFFER_BYTES as u64))??;
        self.state.lock().count += 1;
        Some(buffer)
    }
}

impl PinnedBuffer {
    fn new(memory: HostBuffer, lender: Weak<PinnedBuffers>) -> Self {
        Self { memory: Some(memory), kept: 0..0, lender }
    }

    /// All the buffer, to be filled.
    pub(crate) fn room(&mut self) -> &mut [u8] {
        self.memory.as_mut().map_or(&mut [], HostBuffer::bytes_mut)
    }

    /// Says which part of the [room](Self::room) is the answer.
    pub(crate) fn keep(mut self, kept: Range<usize>) -> Arc<Self> {
        self.kept = kept;
        Arc::new(self)
    }
}

impl AsRef<[u8]> for PinnedBuffer {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory.as_ref()[self.kept.clone()])
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        if let Some(lender) = self.lender.upgrade() {
            lender.state.lock().idle.extend(self.memory.take());
        }
    }
}
