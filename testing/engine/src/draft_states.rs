//! How a rank keeps recurrent state while it verifies drafts, as vLLM does.
//!
//! A state cannot be rewound, so the step keeps one for each number of drafts that could be
//! accepted. Each temporal state has a block of its own. The conv states overlap in the running
//! block: the one after `n` drafts starts at row `n`.

use serde::{Deserialize, Serialize};

use super::memory::PoolMemory;
use super::pool_layout::PoolLayout;
use super::shape::CacheShape;
use super::values::{Span, for_each_value};

/// The states of one group in a step with drafts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct DraftStates {
    /// The state after no draft, which is in the running block, and then after each draft.
    pub(super) states: Vec<Span>,
    pub(super) accepted: usize,
}

impl DraftStates {
    /// Writes the states, and then picks the accepted one: its conv rows move to the start of the
    /// block with its temporal state. That block is the running one from then on.
    pub(super) fn compute(&self, shape: &CacheShape, layout: &PoolLayout, memory: &mut PoolMemory) {
        let mut conv_rows = vec![Vec::new(); self.states.len()];
        for (state, rows) in self.states.iter().zip(&mut conv_rows) {
            for_each_value(shape, layout, state, |_, row, value| match row.next_conv_row {
                Some(_) => rows.push((row, value.to_vec())),
                None => row.write(memory, value),
            });
        }
        let running = conv_rows[0].iter().map(|(row, _)| row.conv_rows_later(self.accepted as u64));
        let moves = running.zip(&conv_rows[self.accepted]);
        for (from, (_, value)) in moves.clone() {
            from.write(memory, value);
        }
        for (from, (to, _)) in moves {
            let value = from.read(memory);
            to.write(memory, &value);
        }
    }
}
