//! Which bytes of its pieces a load has written, whichever calls wrote them.

use std::collections::HashMap;
use std::ops::Range;

use crate::geometry::{Dim, RankLayout};
use crate::plan::RowSet;
use crate::{GroupId, TokenRanges};

/// The tokens that have been written to each set of rows. `None` stands for all rows of a group.
/// Two sets may overlap.
#[derive(Default)]
pub(super) struct Written(HashMap<(GroupId, Option<RowSet>), TokenRanges>);

impl Written {
    pub(super) fn add(&mut self, group: GroupId, rows: Option<RowSet>, tokens: Range<u32>) {
        self.0.entry((group, rows)).or_default().insert(tokens);
    }

    /// The bytes of `pieces` that have been written. A byte that was written twice counts once,
    /// so that a repeated write cannot make up for a missing one.
    pub(super) fn bytes(&self, layout: &RankLayout, pieces: &[(GroupId, Range<u32>)]) -> u64 {
        let by_row = self.by_row();
        let mut bytes = 0;
        for (holding, (layer, group, part)) in layout.parts().enumerate() {
            let stepping = part.stepping(group);
            let state_bytes = Dim::count(&part.channel) * part.dtype.bytes();
            let with_group = self.0.get(&(layer.group, None));
            for nth in 0..Dim::count(&part.shard) as u32 {
                let writes = by_row.get(&(holding, nth)).into_iter().flatten().copied();
                let writes = writes.chain(with_group);
                for (_, piece) in pieces.iter().filter(|(group, _)| *group == layer.group) {
                    let tokens = writes.clone().flat_map(|tokens| tokens.within(piece.clone()));
                    let states: TokenRanges =
                        tokens.map(|tokens| stepping.states(&tokens)).collect();
                    let count: usize = states.iter().map(|states| states.len()).sum();
                    bytes += state_bytes * count as u64;
                }
            }
        }
        bytes
    }

    /// The writes that did not fill a whole group, by holding and shard.
    fn by_row(&self) -> HashMap<(usize, u32), Vec<&TokenRanges>> {
        let mut by_row: HashMap<_, Vec<_>> = HashMap::new();
        for ((_, rows), tokens) in &self.0 {
            for (holding, shards) in rows.as_deref().unwrap_or_default() {
                for nth in shards.clone() {
                    by_row.entry((*holding, nth)).or_default().push(tokens);
                }
            }
        }
        by_row
    }
}
