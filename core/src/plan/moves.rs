//! Compiles pairs of parts into a few *moves*: loop nests that copy one state, which is usually
//! one token's KV. The `bind` module later applies them to a range of tokens and its blocks.

use std::collections::HashMap;
use std::ops::Range;

use super::{Loop, Nest};
use crate::geometry::{Dim, Part, RankLayout, StateBytes, Stepping, TokenShare};
use crate::{Group, GroupId, RegionId, Result, ensure};

/// If two sides split an axis in ways that do not nest, such as 2 x 3 and 3 x 2, the axis takes
/// several [`Stretch`]es. Real layouts take one.
const MAX_STRETCHES: usize = 4096;

/// The strides by which the source or the destination of a move finds a state.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Side {
    pub(super) region: RegionId,
    pub(super) block_stride: u64,
    pub(super) token: Vec<Dim>,
    /// The states that `token` counts.
    pub(super) states: TokenShare,
}

impl Side {
    fn of(part: &Part, stepping: Stepping) -> Self {
        Self {
            region: part.region,
            block_stride: part.block_stride,
            token: Dim::simplify(&part.token),
            states: stepping.share(part.tokens),
        }
    }
}

/// All of a move but its offsets. Moves of one shape can be fused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub(super) stepping: Stepping,
    pub(super) src: Side,
    pub(super) dst: Side,
    /// The copy of one state.
    pub(super) nest: Nest,
}

#[derive(Clone, Debug)]
pub(super) struct Move {
    pub(super) shape: Shape,
    pub(super) src_offset: u64,
    pub(super) dst_offset: u64,
}

/// The copies from one group of one layout to one group of another.
#[derive(Clone, Debug, Default)]
pub(crate) struct Moves(pub(super) Vec<Move>);

impl Moves {
    /// Copies the given shards between each two parts, which must hold the same content. Only the
    /// tokens that both parts have are copied.
    pub(crate) fn compile<'a>(
        group: &Group,
        pairs: impl IntoIterator<Item = (&'a Part, &'a Part, Range<u32>)>,
    ) -> Result<Self> {
        let mut moves = Vec::new();
        for (src, dst, shards) in pairs {
            add_pair(&mut moves, src, dst, src.stepping(group), shards)?;
        }
        loop {
            let before = moves.len();
            moves = fuse(moves);
            if moves.len() == before {
                return Ok(Self(moves));
            }
        }
    }

    /// The copy of a group onto itself, which serves to list the group's bytes.
    pub(crate) fn identity(layout: &RankLayout, group: GroupId) -> Result<Self> {
        let parts = layout.parts().filter(|(layer, ..)| layer.group == group);
        Self::compile(
            layout.group(group)?,
            parts.map(|(_, _, part)| (part, part, part.shards.clone())),
        )
    }

    /// Leaves out the parts whose pages are opaque.
    pub(crate) fn without_opaque(&self) -> Self {
        Self(
            self.0
                .iter()
                .filter(|each| !matches!(each.shape.stepping, Stepping::Pages(_)))
                .cloned()
                .collect(),
        )
    }

    pub(crate) fn state_bytes(&self) -> StateBytes {
        let mut bytes = StateBytes::default();
        for each in &self.0 {
            bytes.add(each.shape.stepping, each.shape.nest.bytes());
        }
        bytes
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

fn add_pair(
    moves: &mut Vec<Move>,
    src: &Part,
    dst: &Part,
    stepping: Stepping,
    shards: Range<u32>,
) -> Result<()> {
    let first = |part: &Part| u64::from(shards.start - part.shards.start);
    let shard_count = if src.packing.is_some() { 1 } else { shards.len() as u64 };
    let shards = refine((&src.shard, first(src)), (&dst.shard, first(dst)), shard_count)?;
    let channels = refine((&src.channel, 0), (&dst.channel, 0), Dim::count(&src.channel))?;
    ensure!(
        shards.len() * channels.len() <= MAX_STRETCHES,
        Incompatible,
        "part `{}` is split too differently on the two sides",
        src.name
    );
    for shard in &shards {
        for channel in &channels {
            let nest = Nest::run(src.dtype.bytes())
                .repeated(shard.loops.iter().chain(&channel.loops).copied());
            moves.push(Move {
                shape: Shape {
                    stepping,
                    src: Side::of(src, stepping),
                    dst: Side::of(dst, stepping),
                    nest,
                },
                src_offset: src.offset + shard.src + channel.src,
                dst_offset: dst.offset + shard.dst + channel.dst,
            });
        }
    }
    Ok(())
}

/// Indices of one axis that a single nest of loops walks on both sides.
struct Stretch {
    src: u64,
    dst: u64,
    loops: Vec<Loop>,
}

/// Walks `count` indices of an axis that the two sides split differently, each from its own start.
fn refine(src: (&[Dim], u64), dst: (&[Dim], u64), count: u64) -> Result<Vec<Stretch>> {
    let (src_dims, dst_dims) = (Dim::simplify(src.0), Dim::simplify(dst.0));
    let mut stretches = Vec::new();
    let mut done = 0;
    while done < count {
        ensure!(
            stretches.len() < MAX_STRETCHES,
            Incompatible,
            "an axis is split as {src_dims:?} on the source and {dst_dims:?} on the destination, which do not nest"
        );
        let (src_index, dst_index) = (src.1 + done, dst.1 + done);
        let mut loops = Vec::new();
        let mut covered = 1;
        while let (Some(src_room), Some(dst_room)) =
            (room(&src_dims, src_index, covered), room(&dst_dims, dst_index, covered))
        {
            let steps = src_room.extent.min(dst_room.extent).min((count - done) / covered);
            if steps < 2 {
                break;
            }
            loops.push(Loop {
                count: steps,
                src_stride: src_room.stride,
                dst_stride: dst_room.stride,
            });
            covered *= steps;
        }
        stretches.push(Stretch {
            src: Dim::offset(&src_dims, src_index),
            dst: Dim::offset(&dst_dims, dst_index),
            loops,
        });
        done += covered;
    }
    Ok(stretches)
}

/// How many tiles of `tile` indices follow `index` at an even stride, if the tiles are all alike.
fn room(dims: &[Dim], index: u64, tile: u64) -> Option<Dim> {
    let mut inner = 1;
    for dim in dims.iter().rev() {
        let whole = inner * dim.extent;
        if tile < whole {
            let aligned = tile.is_multiple_of(inner) && index.is_multiple_of(inner);
            return aligned.then(|| Dim {
                extent: (whole - index % whole) / tile,
                stride: dim.stride * (tile / inner),
            });
        }
        inner = whole;
    }
    None
}

/// Turns moves of one shape at even distances into one move with another loop. That is what
/// joins K with V, and then layer with layer.
fn fuse(moves: Vec<Move>) -> Vec<Move> {
    let mut places = HashMap::new();
    let mut alike: Vec<Vec<Move>> = Vec::new();
    for each in moves {
        let place = *places.entry(each.shape.clone()).or_insert(alike.len());
        if place == alike.len() {
            alike.push(Vec::new());
        }
        alike[place].push(each);
    }

    let distance = |pair: &[Move]| {
        pair[1]
            .src_offset
            .checked_sub(pair[0].src_offset)
            .zip(pair[1].dst_offset.checked_sub(pair[0].dst_offset))
    };
    let mut fused = Vec::new();
    for moves in &alike {
        let mut rest = &moves[..];
        while let Some(first) = rest.first() {
            let mut first = first.clone();
            let mut count = 1;
            if let Some(step @ (src_stride, dst_stride)) = rest.windows(2).next().and_then(distance)
            {
                count += rest.windows(2).take_while(|pair| distance(pair) == Some(step)).count();
                first.shape.nest = first.shape.nest.repeated([Loop {
                    count: count as u64,
                    src_stride,
                    dst_stride,
                }]);
            }
            fused.push(first);
            rest = &rest[count..];
        }
    }
    fused
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_axis() -> impl Strategy<Value = Vec<Dim>> {
        prop::collection::vec(
            (1..7u64, 1..50u64).prop_map(|(extent, stride)| Dim { extent, stride }),
            1..4,
        )
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2048))]
        #[test]
        fn refining_visits_each_index_once(src in any_axis(), dst in any_axis(), starts in (0..9u64, 0..9u64)) {
            let (src_start, dst_start) = (starts.0 % Dim::count(&src), starts.1 % Dim::count(&dst));
            let count = (Dim::count(&src) - src_start).min(Dim::count(&dst) - dst_start);
            let mut visited = Vec::new();
            for stretch in refine((&src, src_start), (&dst, dst_start), count).unwrap() {
                let nest = Nest { run: 1, loops: stretch.loops.into_iter().rev().collect() };
                nest.for_each_run(stretch.src, stretch.dst, &mut |src, dst| visited.push((src, dst)));
            }
            let expected: Vec<_> = (0..count).map(|index| (Dim::offset(&src, src_start + index), Dim::offset(&dst, dst_start + index))).collect();
            prop_assert_eq!(visited, expected);
        }
    }
}
