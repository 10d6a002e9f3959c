//! An engine with no model. It serves one request at a time, always in the same blocks.

use kvrelay::geometry::Attention;
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::*;
use kvrelay_offload as _;

const CONFIG: &str = r#"{"kv_connector": "OffloadingConnector",
                         "kv_connector_extra_config": {"cpu_bytes_to_use": 1e7}}"#;

/// An allocator with one reference count for the whole pool: the number of block tables and pins
/// that use it. A real engine keeps a count for each block.
struct WholePoolAllocator(u32);

impl BlockManager for WholePoolAllocator {
    fn allocate(&mut self, _: RequestId, _: &[u32], _: &Hit) -> bool {
        let free = self.0 == 0;
        self.0 += u32::from(free);
        free
    }
    fn block(&self, _: RequestId, _: GroupId, place: u32) -> Option<BlockId> {
        Some(BlockId::new(place))
    }
    fn free(&mut self, _: RequestId) {
        self.0 -= 1;
    }
    fn pin(&mut self, _: Pin) {
        self.0 += 1;
    }
    fn unpin(&mut self, _: Pin) {
        self.0 -= 1;
    }
}

fn main() -> Result<()> {
    let group = Group::new(Retention::Full, 16, 100);
    let cache = CacheSpec::new(CacheIdentity::new("no-model", Dtype::Bf16), [group])?;
    let layout = Attention::new(2, 64, Dtype::Bf16).layout(&cache, 4)?;
    let pool = HostBuffer::new(layout.regions()[0])?;
    // SAFETY: `pool` is the one region, and no block is given out while any is pinned.
    let memory = unsafe { RankMemory::new(layout, Host, &[pool.as_ptr()], pool) }?;
    let mut relay =
        Relay::new(&Stack::from_json(CONFIG, &cache)?, &cache, memory, WholePoolAllocator(0))?;

    for name in ["first", "second"] {
        let request = relay.add_request(name, Prompt::new([7; 300]), Default::default())?;
        let resume = loop {
            match relay.admit(&request)? {
                Admission::Ready(tokens) => break tokens,
                Admission::Pending | Admission::NoRoom => relay.poll(),
                Admission::Failed(error) => return Err(error),
            }
        };
        println!("{name}: the model computes tokens {resume}..300");
        relay.computed(&request, 300, &[])?;
        let _farewell = relay.finish(request, FinishReason::Completed, &[])?;
    }
    Ok(())
}
