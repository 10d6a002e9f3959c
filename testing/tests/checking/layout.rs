//! `check_layout` passes the right description of an engine's cache, and names what a wrong one misplaces.

#![allow(unsafe_code)]

use std::sync::Arc;

use kvrelay::geometry::{Axis, Layer, Part, RankLayout};
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::{CacheIdentity, CacheSpec, Dtype, Group, GroupId, Retention};
use kvrelay_testing::checking::{Slot, check_layout};

// The engine keeps `[layer][k or v][block][head][token][channel]`. Equal extents let any two axes be swapped.
const N: u64 = 4;
const STRIDES: [u64; 4] = [2 * N * N * N, 2 * N, 2 * N * N, 2];
const PART_BYTES: u64 = N * STRIDES[0];

/// The strides of the block, token, shard and channel axes, and the order of the four parts in memory.
fn check(
    [block, token, shard, channel]: [u64; 4],
    places: [u64; 4],
    reads_a_token_late: bool,
) -> Result<(), String> {
    let group = Group::new(Retention::Full, N as u32, N as u32);
    let cache = CacheSpec::new(CacheIdentity::new("m", Dtype::Bf16), [group]).unwrap();
    let mut layout = RankLayout::builder(&cache);
    let region = layout.region(4 * PART_BYTES);
    for (layer, places) in places.chunks(2).enumerate() {
        let parts = ["k", "v"].into_iter().zip(places).map(|(name, place)| {
            Part::new(name, Dtype::Bf16, region, place * PART_BYTES, block)
                .shards(0..N as u32, N as u32)
                .axis(Axis::Token, N, token)
                .axis(Axis::Shard, N, shard)
                .axis(Axis::Channel, N, channel)
        });
        layout.layer(Layer::new(layer.to_string(), GroupId::new(0), Vec::from_iter(parts)));
    }
    let pool = Arc::new(HostBuffer::new(4 * PART_BYTES).unwrap());
    // SAFETY: the buffer has the region's size, and no worker gets it.
    let memory =
        unsafe { RankMemory::new(layout.build().unwrap(), Host, &[pool.as_ptr()], pool.clone()) }
            .unwrap();

    let head_at = |slot: Slot<'_>, token: u32, head: usize| {
        let part = 2 * slot.layer.parse::<u64>().unwrap() + u64::from(slot.part == "v");
        let offset = part * PART_BYTES
            + u64::from(slot.block) * STRIDES[0]
            + u64::from(token) * STRIDES[1]
            + head as u64 * STRIDES[2];
        pool.as_ptr().wrapping_add(offset as usize)
    };
    let write = |slot: Slot<'_>, bytes: &[u8]| {
        for (head, row) in bytes.chunks(2 * N as usize).enumerate() {
            // SAFETY: the row is in the pool.
            unsafe { head_at(slot, slot.token, head).copy_from(row.as_ptr(), row.len()) };
        }
    };
    let read = |slot: Slot<'_>, bytes: &mut [u8]| {
        let token = (slot.token + u32::from(reads_a_token_late)) % N as u32;
        for (head, row) in bytes.chunks_mut(2 * N as usize).enumerate() {
            // SAFETY: the row is in the pool.
            unsafe { head_at(slot, token, head).copy_to(row.as_mut_ptr(), row.len()) };
        }
    };
    check_layout(&memory, write, read).map_err(|error| error.to_string())
}

#[test]
fn any_two_swapped_axes_are_named() {
    assert_eq!(check(STRIDES, [0, 1, 2, 3], false), Ok(()));
    let axes = ["block", "token", "shard", "channel"];
    for (outer, inner) in [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)] {
        let mut strides = STRIDES;
        strides.swap(outer, inner);
        let error = check(strides, [0, 1, 2, 3], false).unwrap_err();
        assert!(
            error.ends_with(&format!("the {} and {} axes", axes[inner], axes[outer])),
            "{error}"
        );
    }
}

#[test]
fn swapped_parts_swapped_layers_and_a_wrong_read_are_found() {
    let first = "at block 0, token 0, shard 0, channel 0";
    for (places, reads_late, expected) in [
        (
            [0, 1, 3, 2],
            false,
            format!(
                "layer `1`: where the description has `k` {first}, the engine has written `v` {first}. 384 of 384"
            ),
        ),
        (
            [2, 3, 0, 1],
            false,
            format!(
                "layer `0`: where the description has `k` {first}, the engine has written no element"
            ),
        ),
        (
            [0, 1, 2, 3],
            true,
            format!(
                "where the engine reads `k` {first}, the description has `k` at block 0, token 1"
            ),
        ),
    ] {
        let error = check(STRIDES, places, reads_late).unwrap_err();
        assert!(error.contains(&expected), "{error}");
    }
}
