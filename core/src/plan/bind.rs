//! Binds compiled moves to a range of tokens and the blocks that hold them.

use std::ops::Range;

use super::moves::{Move, Side};
use super::{Loop, Moves, Nest};
use crate::geometry::{Common, Dim, Stepping};
use crate::{BlockId, RegionId, RemoteBlockId};

/// The blocks of one side of a copy, from position `first` of the block table on. Whoever makes
/// one has checked that the blocks span the tokens and that their ids lie in the pool.
#[derive(Clone, Copy)]
pub(crate) enum Blocks<'a> {
    Local {
        first: u32,
        ids: &'a [BlockId],
    },
    Remote {
        first: u32,
        ids: &'a [RemoteBlockId],
    },
    /// The pages of a buffer, end to end.
    Packed {
        first: u32,
    },
    /// A buffer of rows, which is one block that begins at `first_token`.
    Rows {
        first_token: u32,
    },
    /// Made-up blocks of which no two are adjacent, for estimating the worst number of runs.
    Scattered,
}

impl Blocks<'_> {
    /// The block at position `place` in the table. A recurrent state has one block, and no position.
    fn at(self, place: Option<u64>) -> u64 {
        let index = |first: u32| place.map_or(0, |place| place - u64::from(first));
        match self {
            Self::Local { first, ids } => ids[index(first) as usize].get().into(),
            Self::Remote { first, ids } => ids[index(first) as usize].get().into(),
            Self::Packed { first } => index(first),
            Self::Rows { .. } => 0,
            Self::Scattered => index(0) % 2 * 2,
        }
    }
}

/// A strided copy between two regions, by offset.
pub(crate) struct Bound<'a> {
    pub(crate) src_region: RegionId,
    pub(crate) src: u64,
    pub(crate) dst_region: RegionId,
    pub(crate) dst: u64,
    pub(crate) nest: &'a Nest,
}

/// States that are evenly spaced on both sides, such as one block's, and their repeats in adjacent
/// blocks. A batch becomes one strided copy.
#[derive(Clone, Copy)]
struct Batch {
    src: u64,
    dst: u64,
    states: u64,
    repeat: Loop,
}

impl Side {
    /// The offset of the state at this side's local position `state`, and how many evenly spaced
    /// states start there.
    fn locate(&self, stepping: Stepping, state: u64, blocks: Blocks<'_>) -> (u64, u64) {
        let first = match blocks {
            Blocks::Rows { first_token } => {
                self.states.local(stepping.states(&(first_token..first_token + 1)).start)
            }
            _ => 0,
        };
        let state = (stepping != Stepping::Recurrent).then(|| state - u64::from(first));
        let per_block = Dim::count(&self.token);
        let within = state.unwrap_or(0) % per_block;
        let offset = blocks.at(state.map(|state| state / per_block)) * self.block_stride
            + Dim::offset(&self.token, within);
        (offset, self.token.last().map_or(1, |inner| inner.extent - within % inner.extent))
    }

    fn state_stride(&self) -> u64 {
        self.token.last().map_or(0, |inner| inner.stride)
    }
}

impl Move {
    /// Adds the next states to `batch` if they continue it in neighbouring blocks.
    fn extend(&self, batch: &mut Batch, next: &Batch) -> bool {
        let Loop { count, src_stride, dst_stride } = batch.repeat;
        let last = (batch.src + (count - 1) * src_stride, batch.dst + (count - 1) * dst_stride);
        let (Some(src_step), Some(dst_step)) =
            (next.src.checked_sub(last.0), next.dst.checked_sub(last.1))
        else {
            return false;
        };
        let continues = next.states == batch.states
            && src_step <= self.shape.src.block_stride
            && dst_step <= self.shape.dst.block_stride
            && (count == 1 || (src_step, dst_step) == (src_stride, dst_stride));
        if continues {
            batch.repeat = Loop { count: count + 1, src_stride: src_step, dst_stride: dst_step };
        }
        continues
    }

    fn bind(
        &self,
        tokens: &Range<u32>,
        src_blocks: Blocks<'_>,
        dst_blocks: Blocks<'_>,
        emit: &mut impl FnMut(Bound<'_>),
    ) {
        let shape = &self.shape;
        let [src_step, dst_step] = shape.src.states.steps(shape.dst.states);
        // Most batches are one whole block, so the last nest usually serves again.
        let mut last: Option<(u64, Loop, Nest)> = None;
        let mut flush = |batch: Batch| {
            last.take_if(|(states, repeat, _)| (*states, *repeat) != (batch.states, batch.repeat));
            let (_, _, nest) = last.get_or_insert_with(|| {
                let states = Loop {
                    count: batch.states,
                    src_stride: shape.src.state_stride().saturating_mul(src_step),
                    dst_stride: shape.dst.state_stride().saturating_mul(dst_step),
                };
                (batch.states, batch.repeat, shape.nest.repeated([states, batch.repeat]))
            });
            let (src, dst) = (self.src_offset + batch.src, self.dst_offset + batch.dst);
            emit(Bound {
                src_region: shape.src.region,
                src,
                dst_region: shape.dst.region,
                dst,
                nest,
            });
        };

        let states = shape.stepping.states(tokens);
        let mut open: Option<Batch> = None;
        for Common { first, count } in shape.src.states.common(shape.dst.states, &states) {
            let mut done = 0;
            while done < count {
                let ((src, src_room), (dst, dst_room)) = (
                    shape.src.locate(shape.stepping, first[0] + done * src_step, src_blocks),
                    shape.dst.locate(shape.stepping, first[1] + done * dst_step, dst_blocks),
                );
                let room = src_room.div_ceil(src_step).min(dst_room.div_ceil(dst_step));
                let once = Loop { count: 1, src_stride: 0, dst_stride: 0 };
                let next = Batch { src, dst, states: room.min(count - done), repeat: once };
                done += next.states;
                if !open.as_mut().is_some_and(|batch| self.extend(batch, &next))
                    && let Some(full) = open.replace(next)
                {
                    flush(full);
                }
            }
        }
        if let Some(batch) = open {
            flush(batch);
        }
    }
}

impl Moves {
    /// The runs that `tokens` take from scattered blocks.
    pub(super) fn runs(&self, tokens: &Range<u32>, dst: Blocks<'_>) -> u64 {
        let mut runs = 0u64;
        self.bind(tokens, Blocks::Scattered, dst, |copy| {
            runs = runs.saturating_add(copy.nest.runs())
        });
        runs
    }

    /// Calls `emit` with the strided copies that move `tokens`.
    pub(crate) fn bind(
        &self,
        tokens: &Range<u32>,
        src: Blocks<'_>,
        dst: Blocks<'_>,
        mut emit: impl FnMut(Bound<'_>),
    ) {
        for each in &self.0 {
            each.bind(tokens, src, dst, &mut emit);
        }
    }
}
