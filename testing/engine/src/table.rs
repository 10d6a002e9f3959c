//! One request's block table in one cache group. The engine works out what each retention rule
//! needs by itself, so that it checks kvrelay's hit rule too.

use std::ops::Range;

use kvrelay::{BlockId, Retention, TokenRanges};

use super::pool::Pool;

#[derive(Debug)]
pub(super) struct Table {
    pub(super) rule: Retention,
    block_size: u32,
    /// Indexed by logical block. A recurrent group and a ring have none.
    pub(super) blocks: Vec<Option<BlockId>>,
    /// The running state of a recurrent group, or a ring.
    pub(super) state: Option<BlockId>,
    /// Where the request resumed.
    resumed_at: u32,
    /// The tokens before that which have KV: those attended to there, and those loaded for the
    /// prefix cache.
    resumed_with: TokenRanges,
    /// The blocks from the end of the sinks up to this one are freed.
    first_live: u32,
    /// The blocks before this one are in the prefix cache, or never will be.
    cached: u32,
}

impl Table {
    pub(super) fn new(rule: Retention, block_size: u32) -> Self {
        let (blocks, state) = (Vec::new(), None);
        Self {
            rule,
            block_size,
            blocks,
            state,
            resumed_at: 0,
            resumed_with: TokenRanges::default(),
            first_live: 0,
            cached: 0,
        }
    }

    /// Whether the group keeps one block that each step overwrites.
    pub(super) fn has_state(&self) -> bool {
        matches!(self.rule, Retention::Recurrent | Retention::Ring(_))
    }

    /// Whether the group's state is copied aside at block boundaries. A ring never is.
    pub(super) fn takes_snapshots(&self) -> bool {
        self.rule == Retention::Recurrent
    }

    /// The tokens that the token at `position` attends to, apart from itself: one range, or the
    /// sinks and a window with a gap between them. A state is written as its last token.
    pub(super) fn attended(&self, position: u32) -> impl Iterator<Item = Range<u32>> + use<> {
        let (sinks, start) = (self.sinks(), self.first_recent(position));
        let ranges = if start <= sinks { [0..0, 0..position] } else { [0..sinks, start..position] };
        ranges.into_iter().filter(|tokens| !tokens.is_empty())
    }

    /// The [`attended`](Self::attended) tokens that lie in the block at `place`.
    pub(super) fn attended_in(
        &self,
        position: u32,
        place: u32,
    ) -> impl Iterator<Item = Range<u32>> + use<> {
        let (start, end) = (place * self.block_size, (place + 1) * self.block_size);
        let within = move |tokens: Range<u32>| tokens.start.max(start)..tokens.end.min(end);
        self.attended(position).map(within).filter(|tokens| !tokens.is_empty())
    }

    /// The places of the blocks that hold `tokens`.
    pub(super) fn places(&self, tokens: &Range<u32>) -> Range<u32> {
        if tokens.is_empty() {
            0..0
        } else {
            tokens.start / self.block_size..tokens.end.div_ceil(self.block_size)
        }
    }

    /// Starts the table for resuming after `tokens`. Returns the places that need a block for that.
    pub(super) fn resume(&mut self, tokens: u32) -> Vec<u32> {
        let mut places: Vec<_> = self.attended(tokens).flat_map(|run| self.places(&run)).collect();
        places.dedup();
        self.resumed_with = self.attended(tokens).collect();
        if !self.has_state() {
            self.blocks = vec![None; places.last().map_or(0, |last| *last as usize + 1)];
            self.resumed_at = tokens;
            self.first_live = self.first_recent(tokens) / self.block_size;
        }
        places
    }

    /// Has the load fill `earlier` too, as far back as `spare` blocks reach. Returns the places that
    /// then need a block as well.
    pub(super) fn load_earlier(&mut self, earlier: Range<u32>, spare: &mut usize) -> Range<u32> {
        let places = self.places(&earlier);
        let end = places.end.min(self.first_live).max(places.start);
        let start = places.start.max(self.sinks().div_ceil(self.block_size)).min(end);
        let taken = ((end - start) as usize).min(*spare) as u32;
        *spare -= taken as usize;
        let first =
            if taken == end - start { earlier.start } else { (end - taken) * self.block_size };
        self.resumed_with.insert(first..earlier.end);
        self.first_live = self.first_live.min(end - taken);
        end - taken..end
    }

    /// The tokens in the block at `place` that had KV when the request resumed.
    pub(super) fn resumed_with(&self, place: u32) -> impl Iterator<Item = Range<u32>> {
        self.resumed_with.within(place * self.block_size..(place + 1) * self.block_size)
    }

    /// Gives a block to each place of `tokens` that has none. Returns the blocks of those places.
    pub(super) fn allocate(&mut self, pool: &mut Pool, tokens: &Range<u32>) -> Vec<u32> {
        let (places, blocks) = (self.places(tokens), &mut self.blocks);
        let (start, end) = (places.start as usize, places.end as usize);
        blocks.resize(blocks.len().max(start), None);
        blocks.resize_with(blocks.len().max(end), || pool.allocate());
        blocks[start..end].iter().flatten().map(|block| block.get()).collect()
    }

    pub(super) fn blocks_held(&self) -> usize {
        let sinks = self.sinks().div_ceil(self.block_size).min(self.first_live);
        let recent = self.blocks.len().saturating_sub(self.first_live as usize);
        sinks as usize + recent + usize::from(self.state.is_some())
    }

    /// The blocks that have become full by `position` since the last call, with their places. A
    /// block that a load has filled only in part is left out.
    pub(super) fn take_full_blocks(&mut self, position: u32) -> Vec<(u32, BlockId)> {
        let whole = position / self.block_size;
        let places = std::mem::replace(&mut self.cached, whole)..whole;
        let is_full = |(place, _): &(u32, BlockId)| {
            let earlier = self.resumed_at.saturating_sub(place * self.block_size);
            let loaded = self.resumed_with(*place).map(|run| run.end - run.start);
            loaded.sum::<u32>() == earlier.min(self.block_size)
        };
        let blocks = places.filter_map(|place| Some((place, (*self.blocks.get(place as usize)?)?)));
        blocks.filter(is_full).collect()
    }

    /// Takes out the blocks that no token from `position` on attends to.
    pub(super) fn take_passed_blocks(&mut self, position: u32) -> Vec<BlockId> {
        let first_live = self.first_recent(position) / self.block_size;
        let after_sinks = self.sinks().div_ceil(self.block_size);
        let passed =
            std::mem::replace(&mut self.first_live, first_live).max(after_sinks)..first_live;
        passed.filter_map(|place| self.blocks.get_mut(place as usize)?.take()).collect()
    }

    /// Empties the table. Returns its blocks, tail first.
    pub(super) fn clear(&mut self) -> impl Iterator<Item = BlockId> + use<> {
        let old = std::mem::replace(self, Self::new(self.rule, self.block_size));
        old.blocks.into_iter().rev().flatten().chain(old.state)
    }

    fn sinks(&self) -> u32 {
        if let Retention::SinkWindow { sinks, .. } = self.rule { sinks } else { 0 }
    }

    /// The first token after the sinks that the token at `position` attends to.
    fn first_recent(&self, position: u32) -> u32 {
        match self.rule {
            Retention::Window(window) | Retention::SinkWindow { window, .. } => {
                (position + 1).saturating_sub(window)
            }
            Retention::ChunkedLocal(chunk) => position - position % chunk,
            Retention::Ring(period) if position.is_multiple_of(period) => position,
            Retention::Ring(_) | Retention::Recurrent => position.saturating_sub(1),
            _ => 0,
        }
    }
}
