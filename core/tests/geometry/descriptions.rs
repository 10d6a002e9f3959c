//! A description that could make a copy go astray is refused, with the field and both values.

use kvrelay_core::geometry::{
    Attention, Axis, CacheLayout, Layer, Part, Placement, RankLayout, Recurrent, shard_range,
};
use kvrelay_core::plan::{Fabric, PeerPlan, RemoteBlocks};
use kvrelay_core::{
    CacheIdentity, CacheSpec, Dtype, Group, GroupId, RegionId, RemoteBlockId, Result, Retention,
};
use pretty_assertions::assert_eq;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::{Engine, LLAMA};

const REGION: RegionId = RegionId::new(0);

/// Ten blocks of four tokens in a region of 1,000 bytes. Group 1 shares group 0's pool; group 2 does not.
fn describe(parts: Vec<(u32, Part)>) -> Result<RankLayout> {
    let group = Group::new(Retention::Full, 4, 10);
    let mut layout = RankLayout::builder(&CacheSpec::new(
        CacheIdentity::new("m", Dtype::U8),
        [group, group, group.in_pool(1)],
    )?);
    layout.region(1000);
    for (index, (group, part)) in parts.into_iter().enumerate() {
        layout.layer(Layer::new(index.to_string(), GroupId::new(group), [part]));
    }
    layout.build()
}

/// 32 bytes in each block.
fn page(offset: u64, block_stride: u64) -> Part {
    Part::new("p", Dtype::U8, REGION, offset, block_stride).axis(Axis::Token, 4, 8).axis(
        Axis::Channel,
        8,
        1,
    )
}

#[test]
fn groups_of_one_pool_may_overlay_each_other_block_for_block() {
    let layout = describe(vec![(0, page(0, 64)), (0, page(32, 64)), (1, page(16, 64))]).unwrap();
    assert_eq!([0, 1, 2].map(|group| layout.bytes(GroupId::new(group), &(0..4))), [64, 32, 0]);
}

#[test]
fn bad_descriptions_are_refused() {
    for (parts, message) in [
        (
            vec![(0, page(0, 64)), (0, page(31, 64))],
            "layer `1`, part `p`: it overlaps layer `0`, part `p` at byte 31 of region 0",
        ),
        (
            vec![(0, page(0, 64)), (1, page(40, 64))],
            "layer `1`, part `p`: it overlaps layer `0`, part `p` at byte 64 of region 0",
        ),
        (
            vec![(0, page(0, 64)), (2, page(0, 64))],
            "layer `1`, part `p`: it overlaps layer `0`, part `p` at byte 0 of region 0",
        ),
        (
            vec![(0, page(0, 31))],
            "layer `0`, part `p`: it overlaps itself: a stride of 31 steps over 32 bytes",
        ),
        (
            vec![(0, page(393, 64))],
            "layer `0`, part `p`: it ends at byte 1001, and region 0 has 1000 bytes",
        ),
        (
            vec![(0, page(u64::MAX, u64::MAX))],
            "layer `0`, part `p`: it ends at byte 184467440737095516182, and region 0 has 1000 bytes",
        ),
        (
            vec![(0, page(0, 64).axis(Axis::Token, 2, 500))],
            "layer `0`, part `p`: its token axis has extent 8, and a block holds 4",
        ),
        (
            vec![(0, page(0, 64).axis(Axis::Shard, 0, 1))],
            "layer `0`, part `p`: an axis has extent 0, and needs at least 1",
        ),
        (
            vec![(0, page(0, 64).shards(2..3, 2))],
            "layer `0`, part `p`: it holds shards 2..3, and the model has 2",
        ),
        (
            vec![(0, page(0, 64).shards(0..2, 2))],
            "layer `0`, part `p`: its shard axis has extent 1, and must have 2",
        ),
        (
            vec![(0, page(0, 64).tokens_per_state(3))],
            "layer `0`, part `p`: tokens_per_state 3 does not divide the kernel block size 4",
        ),
        (
            vec![(0, page(0, 64).tokens_per_state(0))],
            "layer `0`, part `p`: tokens_per_state 0 does not divide the kernel block size 4",
        ),
        (vec![(3, page(0, 64))], "layer `0` is in group 3, and the cache has 3 groups"),
    ] {
        assert_eq!(describe(parts).unwrap_err().to_string(), message);
    }
}

#[test]
fn heads_are_split_or_replicated_or_refused() {
    let held =
        |heads, tp| (0..tp).map(|rank| shard_range(heads, rank, tp)).collect::<Result<Vec<_>>>();
    assert_eq!(held(8, 2), Ok(vec![0..4, 4..8]));
    assert_eq!(held(2, 4), Ok(vec![0..1, 0..1, 1..2, 1..2]));
    assert_eq!(held(8, 3).unwrap_err().to_string(), "8 heads do not divide over tp 3");
}

#[test]
fn an_engine_must_hold_every_head() {
    let whole = Engine { tp: 2, layers: 1, ..LLAMA }.layout();
    let error = CacheLayout::new(whole.spec(), whole.ranks()[..1].to_vec()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "layer `layers.0`, part `k`: the ranks hold shards [0..4], and the model has 8"
    );
}

#[test]
fn builders_given_absurd_sizes_lead_to_an_error() {
    let (huge, place) = (u32::MAX, Placement::new(REGION));
    let attention = Attention::new(huge, huge, Dtype::F32)
        .parts(&Group::new(Retention::Full, 4, 10), place)
        .unwrap();
    let state = Recurrent::mamba2(huge, huge, huge, huge, huge).parts(place);
    for part in attention.into_iter().chain(state) {
        assert!(describe(vec![(0, part)]).is_err());
    }
}

fn numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Number(_) => vec![value],
        Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(numbers).collect(),
        _ => Vec::new(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(40731), failure_persistence: None, ..ProptestConfig::default() })]
    #[test]
    fn a_peer_s_description_with_changed_numbers_is_refused_or_stays_in_its_pool(
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![0..70u64, (0..64u32).prop_map(|bits| 1 << bits), (0..64u32).prop_map(|bits| u64::MAX >> bits)]), 1..4),
    ) {
        let ours = Engine { layers: 2, heads: 2, head_dim: 4, block_size: 4, num_blocks: 8, ..LLAMA }.layout();
        let mut description = serde_json::to_value(&ours).unwrap();
        for (place, number) in changes {
            **place.get_mut(&mut numbers(&mut description)) = number.into();
        }
        let Ok(theirs) = serde_json::from_value::<CacheLayout>(description) else { return Ok(()) };
        let Ok(plan) = PeerPlan::for_rank(&theirs, &ours.ranks()[0], 0, Fabric::Descriptors) else { return Ok(()) };
        let last = RemoteBlockId::new(theirs.ranks()[0].groups()[0].num_blocks() - 1);
        for route in plan.routes() {
            for run in route.staging_runs(&(0..3), &[RemoteBlocks::new(crate::GROUP, 0..3, vec![last])]).unwrap() {
                prop_assert!(run.offset + run.len <= theirs.ranks()[0].regions()[run.region.index()]);
                prop_assert!(run.local + run.len <= route.buffer_bytes(&(0..3)));
            }
        }
    }
}

#[test]
fn a_plain_model_is_described_in_one_call() {
    let by_hand = Engine { layers: 3, ..LLAMA }.layout();
    let (cache, attention) = (by_hand.spec(), Attention::new(8, 128, Dtype::Bf16));
    assert_eq!(attention.layout(cache, 3).unwrap(), by_hand.ranks()[0]);

    let group = Group::new(Retention::Full, 4, 10);
    let hybrid = CacheSpec::new(cache.identity().clone(), [group, group]).unwrap();
    let error = attention.layout(&hybrid, 3).unwrap_err().to_string();
    assert_eq!(error, "the cache has 2 groups; with more than one, describe each layer");
}
