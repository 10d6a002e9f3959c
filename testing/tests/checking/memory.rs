//! The sloppy engine's cache: a full-attention group and a window, each with a pool of its own.

#![allow(unsafe_code)]

use std::sync::Arc;

use kvrelay::geometry::{Attention, Layer, Placement, RankLayout};
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::{BlockId, CacheIdentity, CacheSpec, Dtype, Group, Retention};

pub(crate) const BLOCK: u32 = 4;
pub(crate) const BLOCKS: u32 = 64;
/// One head of one channel, for K and V.
const TOKEN_BYTES: u32 = 4;
const POOL_BYTES: u32 = BLOCKS * BLOCK * TOKEN_BYTES;

pub(crate) fn cache() -> CacheSpec {
    let full = Group::new(Retention::Full, BLOCK, BLOCKS);
    let window = Group::new(Retention::Window(6), BLOCK, BLOCKS).in_pool(1);
    CacheSpec::new(CacheIdentity::new("sloppy", Dtype::Bf16), [full, window]).unwrap()
}

pub(crate) struct Memory {
    buffer: Arc<HostBuffer>,
    writes: u32,
}

impl Memory {
    pub(crate) fn register() -> (Self, RankMemory) {
        let (cache, buffer) =
            (cache(), Arc::new(HostBuffer::new((2 * POOL_BYTES).into()).unwrap()));
        let mut layout = RankLayout::builder(&cache);
        let region = layout.region(buffer.size());
        for (id, group) in cache.groups() {
            let place = Placement::new(region).offset((id.get() * POOL_BYTES).into());
            let parts = Attention::new(1, 1, Dtype::Bf16).parts(group, place).unwrap();
            layout.layer(Layer::new(format!("layers.{id}"), id, parts));
        }
        let (layout, bases) = (layout.build().unwrap(), [buffer.as_ptr()]);
        // SAFETY: the buffer is the one region. The flaws break the other duties, but the engine
        // and the checker share one thread, so that spoils bytes and races with nothing.
        let registered = unsafe { RankMemory::new(layout, Host, &bases, buffer.clone()) };
        (Self { buffer, writes: 0 }, registered.unwrap())
    }

    /// No two writes give the same bytes, as with kernels that are not reproducible.
    pub(crate) fn write(&mut self, group: usize, block: BlockId, token: u32) {
        let at = group as u32 * POOL_BYTES + (block.get() * BLOCK + token % BLOCK) * TOKEN_BYTES;
        assert!(u64::from(at) < self.buffer.size());
        self.writes += 1;
        // SAFETY: the token lies in the buffer, and no other thread has it.
        unsafe { self.buffer.as_ptr().add(at as usize).cast::<u32>().write(self.writes) };
    }
}
