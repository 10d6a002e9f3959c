//! An opaque layer beside described ones.

use kvrelay_core::geometry::{Attention, CacheLayout, Latent, Layer, Placement, RankLayout};
use kvrelay_core::plan::{Fabric, Packing, PeerPlan};
use kvrelay_core::{CacheIdentity, CacheSpec, Dtype, Group, GroupId, Retention};
use pretty_assertions::assert_eq;

/// Two pipeline stages of `tp` ranks. The first has an attention layer in group 0, and the second
/// has an opaque indexer in the last group.
fn engine(groups: &[Group], tp: u32) -> CacheLayout {
    let cache = CacheSpec::new(CacheIdentity::new("m", Dtype::Bf16), groups).unwrap();
    let rank = |index: u32| {
        let mut layout = RankLayout::builder(&cache);
        let place = Placement::new(layout.region(1 << 20));
        layout.layer(if index < tp {
            let attention = Attention::new(4, 8, Dtype::Bf16).tensor_parallel(index, tp).unwrap();
            Layer::new("attention", GroupId::new(0), attention.parts(&groups[0], place).unwrap())
        } else {
            let (id, group) = cache.groups().last().unwrap();
            Layer::new("indexer", id, Latent::new(8).opaque_parts("packed", group, place).unwrap())
        });
        layout.build().unwrap()
    };
    CacheLayout::new(&cache, (0..2 * tp).map(rank).collect()).unwrap()
}

fn granules(layout: &CacheLayout) -> Vec<u32> {
    layout.spec().groups().map(|(_, group)| group.granule()).collect()
}

fn pair(prefiller: &CacheLayout, decoder: &CacheLayout) -> Result<(), String> {
    PeerPlan::for_engine(prefiller, decoder, Fabric::Stream).map(drop).map_err(|it| it.to_string())
}

#[test]
fn described_layers_pair_across_tp_and_block_sizes_beside_an_opaque_one() {
    let group = |block_size| Group::new(Retention::Full, block_size, 10);
    let (together, apart) = (engine(&[group(16)], 2), engine(&[group(8), group(16)], 4));
    assert_eq!((granules(&together), granules(&apart)), (vec![16], vec![1, 16]));
    assert_eq!((pair(&together, &apart), pair(&apart, &together)), (Ok(()), Ok(())));
    assert_eq!(
        pair(&together, &engine(&[group(32)], 2)).unwrap_err(),
        "layer `indexer`, part `latent`: the opaque page's block size is 16 on the prefiller and 32 on the decoder"
    );
    let error = Packing::new(&together.ranks()[2], GroupId::new(0), 24).unwrap_err();
    assert_eq!(
        error.to_string(),
        "a chunk of 24 tokens would split the cache's opaque pages of 16"
    );
}

#[test]
fn a_marked_group_leaves_the_others_as_in_the_first_release() {
    let group = Group::new(Retention::Full, 16, 10);
    assert_eq!(granules(&engine(&[group, group], 1)), [16, 16]);
    assert_eq!(granules(&engine(&[group, group.with_opaque_pages()], 1)), [1, 16]);
}

#[test]
fn a_window_starts_at_the_same_token_however_the_layers_are_grouped() {
    let group = |block_size| Group::new(Retention::Window(20), block_size, 10);
    let (together, apart) = (engine(&[group(16)], 1), engine(&[group(32), group(16)], 2));
    assert_eq!(granules(&apart), [16, 16]);
    assert!(apart.spec().needs(40).iter().all(|(_, tokens)| tokens == (16..40)));
    assert_eq!((pair(&together, &apart), pair(&apart, &together)), (Ok(()), Ok(())));

    // With blocks of 8, the first tokens of such a page may have been freed.
    let small = engine(&[group(8), group(16)], 1);
    assert_eq!(pair(&together, &small), Ok(()));
    assert_eq!(
        pair(&small, &together).unwrap_err(),
        "because of opaque pages, a window of 20 starts at a multiple of 1 tokens on the prefiller and of 16 on the decoder"
    );
}
