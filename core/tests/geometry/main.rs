//! Descriptions and plans, through the public API. The bytes that plans move are also checked
//! against the reference engine, in the command's tests.

mod context_parallel;
mod descriptions;
mod opaque_layers;
mod plans;

use kvrelay_core::geometry::{Attention, CacheLayout, Layer, PageOrder, Placement, RankLayout};
use kvrelay_core::{CacheIdentity, CacheSpec, Dtype, Group, GroupId, Retention};

const GROUP: GroupId = GroupId::new(0);

/// An engine whose layers are all alike, one after another in one allocation.
#[derive(Clone, Copy)]
struct Engine {
    model: &'static str,
    dtype: Dtype,
    retention: Retention,
    layers: u64,
    heads: u32,
    head_dim: u32,
    tp: u32,
    block_size: u32,
    num_blocks: u32,
    order: PageOrder,
}

const LLAMA: Engine = Engine {
    model: "llama",
    dtype: Dtype::Bf16,
    retention: Retention::Full,
    layers: 80,
    heads: 8,
    head_dim: 128,
    tp: 1,
    block_size: 16,
    num_blocks: 1000,
    order: PageOrder::HeadMajor,
};

impl Engine {
    fn layout(self) -> CacheLayout {
        let group = Group::new(self.retention, self.block_size, self.num_blocks);
        let cache = CacheSpec::new(CacheIdentity::new(self.model, self.dtype), [group]).unwrap();
        let rank = |rank| {
            let attention = Attention::new(self.heads, self.head_dim, self.dtype)
                .tensor_parallel(rank, self.tp)
                .unwrap()
                .order(self.order);
            let layer_bytes = attention.page_bytes(&group) * u64::from(self.num_blocks);
            let mut layout = RankLayout::builder(&cache);
            let region = layout.region(self.layers * layer_bytes);
            for layer in 0..self.layers {
                let parts = attention
                    .parts(&group, Placement::new(region).offset(layer * layer_bytes))
                    .unwrap();
                layout.layer(Layer::new(format!("layers.{layer}"), GROUP, parts));
            }
            layout.build().unwrap()
        };
        CacheLayout::new(&cache, (0..self.tp).map(rank).collect()).unwrap()
    }
}
