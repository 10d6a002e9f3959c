//! The engine's own way to find a value in its cache. It uses nothing of kvrelay's geometry, so
//! that a mistake there cannot hide behind the same mistake here.

use super::content::{Content, LocalHeads, State};
use super::pool_layout::PlacedLayer;
use super::shape::CacheShape;
use crate::config::{ConvLayout, Layout};

/// The values of one head for one token: `len` bytes, in pieces of `piece` that lie `step` apart.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    /// Which tensor of the layer, and which head of the whole model.
    pub(super) tensor: u64,
    pub(super) head: u64,
    pub(super) start: u64,
    pub(super) len: u64,
    pub(super) piece: u64,
    pub(super) step: u64,
    /// In a conv state, the bytes from here to the same values of the next row.
    pub(super) next_conv_row: Option<u64>,
}

impl Row {
    fn dense(tensor: u64, head: u64, start: u64, len: u64) -> Self {
        Self { tensor, head, start, len, piece: len, step: len, next_conv_row: None }
    }

    fn scattered(self, piece: u64, step: u64) -> Self {
        Self { piece, step, ..self }
    }

    pub(super) fn conv_rows_later(self, rows: u64) -> Self {
        Self { start: self.start + rows * self.next_conv_row.unwrap_or(0), ..self }
    }
}

/// Visits the rows that `layer` has for the token at `slot` of the logical `block`. It has
/// none if context parallelism puts the token on another rank.
pub(super) fn for_each_row(
    shape: &CacheShape,
    layer: &PlacedLayer,
    block: u32,
    slot: u32,
    mut visit: impl FnMut(Row),
) {
    let Some(slot) = slot_on_rank(shape, layer, slot) else { return };
    let block_start = layer.offset + u64::from(block) * layer.block_stride;
    let page = block_start + u64::from(slot / shape.kernel_block) * layer.kernel_stride;
    let token = u64::from(slot % shape.kernel_block);
    match &layer.layer.content {
        Content::Attention { heads, value_width, element } => {
            for head in heads.held.clone() {
                for row in
                    attention_rows(shape, layer, (heads, *value_width, *element), page, head, token)
                {
                    visit(row);
                }
            }
        }
        // A compressed state is written with its last token.
        Content::Latent { state_bytes, tokens_per_state, .. }
            if (token + 1).is_multiple_of(*tokens_per_state) =>
        {
            visit(Row::dense(0, 0, page + token / tokens_per_state * state_bytes, *state_bytes));
        }
        Content::Latent { .. } => {}
        Content::State(state) => state_rows(shape.config.conv_layout, block_start, state, visit),
        Content::Ring { bytes } => visit(Row::dense(0, 0, block_start, *bytes)),
    }
}

/// A logical block's tokens are dealt to the ranks in turn, `cp_interleave` at a time, and each
/// rank packs its own tokens densely.
fn slot_on_rank(shape: &CacheShape, layer: &PlacedLayer, slot: u32) -> Option<u32> {
    let (ranks, run) = (shape.groups[layer.layer.group].dcp, shape.config.cp_interleave.get_u32());
    let turn = slot / run;
    (turn % ranks == layer.layer.dcp_rank).then_some(turn / ranks * run + slot % run)
}

fn attention_rows(
    shape: &CacheShape,
    layer: &PlacedLayer,
    (heads, value_width, element): (&LocalHeads, u64, u64),
    page: u64,
    head: u64,
    token: u64,
) -> [Row; 2] {
    let (local, tokens) = (head - heads.held.start, u64::from(shape.kernel_block));
    let (k_len, v_len) = (heads.width * element, value_width * element);
    let (k, v) = (|at| Row::dense(0, head, at, k_len), |at| Row::dense(1, head, at, v_len));
    let cell = |at| [k(at), v(at + k_len)];
    let head_start = page + local * layer.head_stride.unwrap_or(tokens * (k_len + v_len));
    match shape.config.layout {
        Layout::Lbhnc | Layout::Lhbnc | Layout::Blhnc | Layout::Bhlnc => {
            cell(head_start + token * (k_len + v_len))
        }
        Layout::Lbnhc | Layout::Blnhc => {
            cell(page + (token * heads.count() + local) * (k_len + v_len))
        }
        Layout::KTransposed => [
            k(head_start + token * element).scattered(element, tokens * element),
            v(head_start + tokens * k_len + token * v_len),
        ],
        Layout::KInterleaved => [
            k(page + local * tokens * k_len + token * 16).scattered(16, tokens * 16),
            v(page + (heads.count() * k_len + local * v_len) * tokens + token * element)
                .scattered(element, tokens * element),
        ],
    }
}

fn state_rows(layout: ConvLayout, start: u64, state: &State, mut visit: impl FnMut(Row)) {
    let State { conv, rows, speculative_rows, temporal, conv_element: element, temporal_element } =
        state;
    let (next_row, next_channel) = match layout {
        ConvLayout::Sd => (state.conv_channels() * element, *element),
        ConvLayout::Ds => (*element, (rows + speculative_rows) * element),
    };
    let mut channel = 0;
    for (projection, heads) in (0..).zip(conv) {
        for head in heads.held.clone() {
            for row in 0..*rows {
                let (tensor, len) = (1 + projection * rows + row, heads.width * element);
                let at = start + row * next_row + channel * next_channel;
                let row =
                    Row { next_conv_row: Some(next_row), ..Row::dense(tensor, head, at, len) };
                visit(match layout {
                    ConvLayout::Sd => row,
                    ConvLayout::Ds => row.scattered(*element, next_channel),
                });
            }
            channel += heads.width;
        }
    }
    let len = temporal.width * temporal_element;
    for (local, head) in (0..).zip(temporal.held.clone()) {
        visit(Row::dense(0, head, start + state.conv_bytes() + local * len, len));
    }
}
