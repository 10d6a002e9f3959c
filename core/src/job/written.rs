//! Which bytes of its pieces a load has written, whichever calls wrote them.

use std::collections::HashMap;
use std::ops::Range;

use crate::geometry::{Dim, RankLayout};
use crate::plan::RouteRows;
use crate::{GroupId, TokenRanges};

/// The rows that one write fills. Targets overlap: a group includes each of its rows.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Target {
    Group(GroupId),
    Route(RouteRows),
    /// A holding, and one of its shards.
    Row(usize, u32),
}

/// The tokens that have been written to each target.
#[derive(Default)]
pub(super) struct Written(HashMap<Target, TokenRanges>);

impl Written {
    pub(super) fn add(&mut self, target: Target, tokens: Range<u32>) {
        self.0.entry(target).or_default().insert(tokens);
    }

    /// The bytes of `pieces` that have been written. Each counts once, so a repeat hides no gap.
    pub(super) fn bytes(&self, layout: &RankLayout, pieces: &[(GroupId, Range<u32>)]) -> u64 {
        let by_row = self.by_row();
        let mut bytes = 0;
        for (holding, (layer, group, part)) in layout.parts().enumerate() {
            let stepping = part.stepping(group);
            let state_bytes = Dim::count(&part.channel) * part.dtype.bytes();
            let with_group = self.0.get(&Target::Group(layer.group));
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

    /// The writes to single rows and along routes, by holding and shard.
    fn by_row(&self) -> HashMap<(usize, u32), Vec<&TokenRanges>> {
        let mut by_row: HashMap<_, Vec<_>> = HashMap::new();
        for (target, tokens) in &self.0 {
            let mut add = |holding, nth| by_row.entry((holding, nth)).or_default().push(tokens);
            match target {
                Target::Group(_) => {}
                Target::Row(holding, nth) => add(*holding, *nth),
                Target::Route(rows) => {
                    for (holding, shards) in rows.iter() {
                        shards.clone().for_each(|nth| add(*holding, nth));
                    }
                }
            }
        }
        by_row
    }
}
