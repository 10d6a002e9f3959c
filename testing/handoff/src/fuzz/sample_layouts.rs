//! Valid layouts of small engines, in pairs that can hand off.

use kvrelay_core::geometry::{
    Attention, CacheLayout, ConvOrder, Latent, Layer, PageOrder, Placement, RankLayout, Recurrent,
};
use kvrelay_core::{CacheSpec, Dtype, Group, GroupId, Result, Retention};

use crate::lab::SMALL;

const BLOCKS: u32 = 32;

fn engine(
    groups: &[Group],
    ranks: u32,
    rank: impl Fn(&CacheSpec, u32) -> Result<RankLayout>,
) -> CacheLayout {
    let cache = CacheSpec::new(SMALL.describe().0.identity().clone(), groups).unwrap();
    let ranks = (0..ranks).map(|index| rank(&cache, index).unwrap()).collect();
    CacheLayout::new(&cache, ranks).unwrap()
}

/// The model of the lab's engines. With no `order`, its pages are opaque.
pub(super) fn dense(tp: u32, block_size: u32, order: Option<PageOrder>) -> CacheLayout {
    let group = Group::new(Retention::Full, block_size, BLOCKS);
    let group = if order.is_some() { group } else { group.with_opaque_pages() };
    engine(&[group], tp, |cache, rank| {
        let attention = Attention::new(2, SMALL.head_dim, SMALL.dtype).tensor_parallel(rank, tp)?;
        let mut layout = RankLayout::builder(cache);
        let place = Placement::new(layout.region(u64::from(BLOCKS) * attention.page_bytes(&group)));
        let parts = match order {
            Some(order) => attention.order(order).parts(&group, place)?,
            None => attention.opaque_parts("packed", &group, place),
        };
        layout.layer(Layer::new("layers.0", GroupId::new(0), parts));
        layout.build()
    })
}

/// A window of compressed latents in kernel blocks, overlaid by a recurrent state.
fn hybrid(tp: u32, kernel_block: u32, order: ConvOrder) -> CacheLayout {
    const PAGE_BYTES: u64 = 256;
    let window = Group::new(Retention::Window(24), 16, BLOCKS).with_kernel_blocks(kernel_block);
    let state = Group::new(Retention::Recurrent, 16, BLOCKS);
    engine(&[window, state], tp, |cache, rank| {
        let mut layout = RankLayout::builder(cache);
        let region = layout.region(u64::from(BLOCKS) * PAGE_BYTES);
        let place = Placement::new(region).block_stride(PAGE_BYTES);
        let latent = Latent::new(12).tokens_per_state(2).parts(&window, place)?;
        let mamba = Recurrent::mamba2(2, 2, 2, 1, 3).dtypes(Dtype::F16, Dtype::F32).order(order);
        layout.layer(Layer::new("a", GroupId::new(0), latent));
        layout.layer(Layer::new(
            "b",
            GroupId::new(1),
            mamba.tensor_parallel(rank, tp)?.parts(place),
        ));
        layout.build()
    })
}

/// Layouts of prefillers that a [`SMALL`] decoder can load from.
pub(super) fn prefillers() -> [CacheLayout; 4] {
    [
        dense(1, 16, Some(PageOrder::TokenMajor)),
        dense(2, 8, Some(PageOrder::HeadMajor)),
        dense(1, 32, Some(PageOrder::KTransposed)),
        dense(2, 16, Some(PageOrder::KInterleaved)),
    ]
}

pub(super) fn pairs() -> Vec<[CacheLayout; 2]> {
    let [a, b, c, d] = prefillers();
    vec![
        [a.clone(), b.clone()],
        [b, c.clone()],
        [c, d.clone()],
        [d, a.clone()],
        [dense(4, 12, Some(PageOrder::HeadMajor)), a],
        [dense(1, 16, None), dense(1, 16, None)],
        [hybrid(1, 4, ConvOrder::RowMajor), hybrid(2, 16, ConvOrder::ChannelMajor)],
        [hybrid(2, 8, ConvOrder::ChannelMajor), hybrid(1, 4, ConvOrder::RowMajor)],
    ]
}
