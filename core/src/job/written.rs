//! Which bytes of its pieces a load has written, whichever calls wrote them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::geometry::{Dim, RankLayout, Stepping, TokenShare};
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
        let (mut bytes, mut counts) = (0, Counts::default());
        for (holding, (layer, group, part)) in layout.parts().enumerate() {
            let stepping = part.stepping(group);
            let state_bytes = Dim::count(&part.channel) * part.dtype.bytes();
            let with_group = self.0.get(&(layer.group, None)).map(|it| (TokenShare::ALL, it));
            for nth in 0..Dim::count(&part.shard) as u32 {
                let writes = by_row.get(&(holding, nth)).into_iter().flatten().copied();
                let writes = writes.chain(with_group);
                for (_, piece) in pieces.iter().filter(|(group, _)| *group == layer.group) {
                    let mut states = BTreeMap::<_, TokenRanges>::new();
                    for (source, tokens) in writes.clone() {
                        for tokens in tokens.within(piece.clone()) {
                            states.entry(source).or_default().insert(stepping.states(&tokens));
                        }
                    }
                    bytes += state_bytes * counts.distinct(stepping, part.tokens, &states);
                }
            }
        }
        bytes
    }

    /// The writes that did not fill a whole group, by holding and shard.
    fn by_row(&self) -> HashMap<(usize, u32), Vec<(TokenShare, &TokenRanges)>> {
        let mut by_row: HashMap<_, Vec<_>> = HashMap::new();
        for ((_, rows), tokens) in &self.0 {
            for (holding, shards, source) in rows.as_deref().unwrap_or_default() {
                for nth in shards.clone() {
                    by_row.entry((*holding, nth)).or_default().push((*source, tokens));
                }
            }
        }
        by_row
    }
}

/// Remembers how many states two shares have in common. Counting them can take a step for each
/// state, and most rows have the same answer.
#[derive(Default)]
struct Counts(HashMap<(Stepping, [TokenShare; 2], Range<u32>), u64>);

impl Counts {
    /// How many of its `own` states a rank has got. `written` has the ranges of states that were
    /// copied from each source.
    ///
    /// Sources that divide the tokens alike have no state in common. Where sources that divide them
    /// differently have served the same range, only the first division counts, so that no state
    /// counts twice.
    fn distinct(
        &mut self,
        stepping: Stepping,
        own: TokenShare,
        written: &BTreeMap<TokenShare, TokenRanges>,
    ) -> u64 {
        let division = |share: &TokenShare| (share.ranks(), share.interleave());
        let mut count = 0;
        for (source, states) in written {
            let mut states = states.clone();
            let earlier =
                written.iter().take_while(|(other, _)| division(other) < division(source));
            for counted in earlier.flat_map(|(_, states)| states.iter()) {
                states.remove(counted);
            }
            for states in states.iter() {
                let (shares, key) = ([*source, own], states.clone());
                let known = self.0.entry((stepping, shares, key));
                count += *known.or_insert_with(|| stepping.count_of(&states, shares));
            }
        }
        count
    }
}
