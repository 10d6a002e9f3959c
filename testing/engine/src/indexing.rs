//! The engine's own way to find a value in its cache. It uses nothing of kvrelay's geometry, so
//! that a mistake there cannot hide behind the same mistake here.

use super::pool_layout::PlacedLayer;
use super::shape::{CONV_ELEMENT, CacheShape, Content, LocalHeads, TEMPORAL_ELEMENT};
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
}

impl Row {
    fn dense(tensor: u64, head: u64, start: u64, len: u64) -> Self {
        Self { tensor, head, start, len, piece: len, step: len }
    }

    fn scattered(self, piece: u64, step: u64) -> Self {
        Self { piece, step, ..self }
    }
}

/// Visits the rows that `layer` has for the token at `slot` of the logical `block`.
pub(super) fn for_each_row(
    shape: &CacheShape,
    layer: &PlacedLayer,
    block: u32,
    slot: u32,
    mut visit: impl FnMut(Row),
) {
    let block_start = layer.offset + u64::from(block) * layer.block_stride;
    let page = block_start + u64::from(slot / shape.kernel_block) * layer.kernel_stride;
    let token = u64::from(slot % shape.kernel_block);
    match &layer.layer.content {
        Content::Attention { heads, element } => {
            for head in heads.held.clone() {
                for row in attention_rows(shape, layer, (heads, *element), page, head, token) {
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
        Content::State { conv, rows, temporal } => {
            state_rows(shape.config.conv_layout, block_start, (conv, *rows, temporal), visit)
        }
    }
}

fn attention_rows(
    shape: &CacheShape,
    layer: &PlacedLayer,
    (heads, element): (&LocalHeads, u64),
    page: u64,
    head: u64,
    token: u64,
) -> [Row; 2] {
    let (local, tokens, len) =
        (head - heads.held.start, u64::from(shape.kernel_block), heads.width * element);
    let (k, v) = (|start| Row::dense(0, head, start, len), |start| Row::dense(1, head, start, len));
    let head_start = page + local * layer.head_stride.unwrap_or(tokens * 2 * len);
    match shape.config.layout {
        Layout::Lbhnc | Layout::Lhbnc | Layout::Blhnc | Layout::Bhlnc => {
            [k(head_start + token * 2 * len), v(head_start + token * 2 * len + len)]
        }
        Layout::Lbnhc | Layout::Blnhc => {
            let cell = page + (token * heads.count() + local) * 2 * len;
            [k(cell), v(cell + len)]
        }
        Layout::KTransposed => [
            k(head_start + token * element).scattered(element, tokens * element),
            v(head_start + (tokens + token) * len),
        ],
        Layout::KInterleaved => [
            k(page + local * tokens * len + token * 16).scattered(16, tokens * 16),
            v(page + (heads.count() + local) * tokens * len + token * element)
                .scattered(element, tokens * element),
        ],
    }
}

fn state_rows(
    layout: ConvLayout,
    start: u64,
    (conv, rows, temporal): (&[LocalHeads; 3], u64, &LocalHeads),
    mut visit: impl FnMut(Row),
) {
    let channels: u64 = conv.iter().map(LocalHeads::elements).sum();
    let mut channel = 0;
    for (projection, heads) in (0..).zip(conv) {
        for head in heads.held.clone() {
            for row in 0..rows {
                let at = |element| {
                    Row::dense(
                        1 + projection * rows + row,
                        head,
                        start + element * CONV_ELEMENT,
                        heads.width * CONV_ELEMENT,
                    )
                };
                visit(match layout {
                    ConvLayout::Sd => at(row * channels + channel),
                    ConvLayout::Ds => {
                        at(channel * rows + row).scattered(CONV_ELEMENT, rows * CONV_ELEMENT)
                    }
                });
            }
            channel += heads.width;
        }
    }
    let len = temporal.width * TEMPORAL_ELEMENT;
    for (local, head) in (0..).zip(temporal.held.clone()) {
        visit(Row::dense(0, head, start + channels * rows * CONV_ELEMENT + local * len, len));
    }
}
