//! One request's tokens and blocks.

use std::ops::Range;

use kvrelay::{BlockId, BlockTables, Coverage, GroupId, Hit, Retention, Snapshot};

use super::control::PromptSpec;
use super::draft_states::DraftStates;
use super::pool::Pool;
use super::rank::Work;
use super::shape::CacheShape;
use super::table::Table;
use super::tokens::TokenHashes;
use super::values::Span;
use crate::mix::mix;

/// The drafts that a step has accepted, and the snapshots that it took among them.
#[derive(Debug, Default)]
pub(super) struct AcceptedDrafts {
    pub(super) tokens: Vec<u32>,
    pub(super) snapshots: Vec<Snapshot>,
}

/// The tokens and block tables of one request.
#[derive(Debug)]
pub(super) struct Sequence {
    block_size: u32,
    tokens: TokenHashes,
    sparse_snapshots: bool,
    tables: Vec<Table>,
    /// How many tokens have KV, once the current step is done.
    pub(super) position: u32,
    /// Blocks with recurrent-state snapshots, held until the step ends: group, position and block.
    snapshots: Vec<(usize, u32, BlockId)>,
    /// Blocks with the states of drafts that were not picked, held until the step ends.
    unpicked_states: Vec<BlockId>,
    /// Checks of the KV that the request resumes from. They run once its load has ended.
    pub(super) checks: Vec<Work>,
}

impl BlockTables for Sequence {
    fn block(&self, group: GroupId, place: u32) -> Option<BlockId> {
        let table = self.tables.get(group.index())?;
        table.state.or_else(|| *table.blocks.get(place as usize)?)
    }
}

impl Sequence {
    pub(super) fn new(shape: &CacheShape, prompt: PromptSpec) -> Self {
        Self {
            block_size: shape.logical_block,
            tokens: TokenHashes::new(shape, prompt),
            sparse_snapshots: shape.sparse_snapshots,
            tables: shape
                .groups
                .iter()
                .map(|group| Table::new(group.rule, shape.logical_block))
                .collect(),
            position: 0,
            snapshots: Vec::new(),
            unpicked_states: Vec::new(),
            checks: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> u32 {
        self.tokens.len()
    }

    pub(super) fn prompt(&self) -> &PromptSpec {
        self.tokens.prompt()
    }

    pub(super) fn sample(&mut self) -> u32 {
        self.tokens.sample()
    }

    /// The tokens of this request that the prefix cache has.
    pub(super) fn local_coverage(&self, pool: &Pool) -> Coverage {
        let mut coverage = Coverage::new();
        for (group, table) in self.tables.iter().enumerate() {
            let ends = (1..=self.len() / self.block_size).map(|blocks| blocks * self.block_size);
            for end in ends.filter(|end| pool.cached((group, self.tokens.kv_hash(*end))).is_some())
            {
                coverage.insert(
                    GroupId::new(group as u32),
                    end - if table.has_state() { 1 } else { self.block_size }..end,
                );
            }
        }
        coverage
    }

    /// The longest hit up to `limit` that the prefix cache gives by itself.
    pub(super) fn local_hit(&self, local: &Coverage, limit: u32) -> u32 {
        let served = |tokens: &u32| {
            (0..).zip(&self.tables).all(|(group, table)| {
                table.attended(*tokens).all(|attended| {
                    // The block that the request writes next cannot be shared.
                    attended.end <= tokens / self.block_size * self.block_size
                        && local.group(GroupId::new(group)).contains(&attended)
                })
            })
        };
        // Only full attention rules out a hit within a block. Chunked attention, for one, needs
        // nothing at the start of a chunk.
        let has_full = self.tables.iter().any(|table| table.rule == Retention::Full);
        let step = if has_full { self.block_size } else { 1 };
        (0..=limit / step).rev().map(|steps| steps * step).find(served).unwrap_or(0)
    }

    /// How many blocks the request holds.
    pub(super) fn blocks_held(&self) -> usize {
        let in_tables: usize = self.tables.iter().map(Table::blocks_held).sum();
        in_tables + self.snapshots.len() + self.unpicked_states.len()
    }

    /// Checks of all the KV that the request's next token would attend to.
    pub(super) fn audit(&self) -> impl Iterator<Item = Work> {
        self.tables.iter().enumerate().flat_map(move |(group, table)| {
            table.attended(self.position).map(move |tokens| {
                let blocks = table
                    .places(&tokens)
                    .filter_map(|place| self.block(GroupId::new(group as u32), place));
                Work::VerifyKept(self.span(group, tokens, blocks.map(BlockId::get).collect()))
            })
        })
    }

    /// Takes the blocks for resuming after `hit`: cached ones where it can, and fresh ones for the
    /// load. Unless a first step up to `step_end` fits too, it holds nothing, and returns how many
    /// blocks the pool lacks.
    pub(super) fn admit(
        &mut self,
        shape: &CacheShape,
        pool: &mut Pool,
        hit: &Hit,
        step_end: u32,
    ) -> Result<(), usize> {
        let tokens = hit.tokens();
        self.position = tokens;
        let mut fresh = Vec::new();
        for group in 0..self.tables.len() {
            for place in self.tables[group].resume(tokens) {
                let end = (place + 1) * self.block_size;
                match (end <= tokens)
                    .then(|| pool.cached((group, self.tokens.kv_hash(end))))
                    .flatten()
                {
                    Some(block) => {
                        pool.retain(block);
                        self.take_shared(group, place, block);
                    }
                    None => fresh.push((group, place)),
                }
            }
        }
        // A loaded state goes into the running block, which `blocks_to_reach` counts.
        let for_load = fresh.iter().filter(|(group, _)| !self.tables[*group].has_state()).count();
        let needed = for_load + self.blocks_to_reach(step_end);
        let Some(mut spare) = pool.free().checked_sub(needed) else {
            let lacking = needed - pool.free();
            self.release(pool);
            return Err(lacking);
        };
        for (group, earlier) in hit.for_prefix_cache().iter() {
            let places = self.tables[group.index()].load_earlier(earlier, &mut spare);
            fresh.extend(places.map(|place| (group.index(), place)));
        }
        for (group, place) in fresh {
            if let Some(block) = pool.allocate() {
                self.take_fresh(shape, group, place, block);
            }
        }
        Ok(())
    }

    fn take_shared(&mut self, group: usize, place: u32, block: BlockId) {
        if self.tables[group].has_state() {
            self.snapshots.push((group, self.position, block));
        } else {
            self.tables[group].blocks[place as usize] = Some(block);
        }
        for tokens in self.tables[group].attended_in(self.position, place) {
            self.checks.push(Work::VerifyKept(self.span(group, tokens, vec![block.get()])));
        }
    }

    fn take_fresh(&mut self, shape: &CacheShape, group: usize, place: u32, block: BlockId) {
        let loaded: Vec<_> = self.tables[group].resumed_with(place).collect();
        for tokens in &loaded {
            let span = self.span(group, tokens.clone(), vec![block.get()]);
            self.checks.push(Work::VerifyLoaded(span));
        }
        let table = &mut self.tables[group];
        if table.has_state() {
            table.state = Some(block);
            return;
        }
        table.blocks[place as usize] = Some(block);

        // The driver zeroes the slots around the loaded ones. Beside an opaque layer, a load has
        // whole kernel blocks, apart from the last.
        let page = if shape.is_opaque(group) { shape.kernel_block } else { 1 };
        let (first, size) = (place * self.block_size, self.block_size);
        let starts = loaded.iter().map(|tokens| (tokens.start - first) / page * page).chain([size]);
        let end =
            |tokens: &Range<u32>| tokens.end.next_multiple_of(page).min(self.position) - first;
        let ends = [0].into_iter().chain(loaded.iter().map(end));
        let gaps = ends.zip(starts).map(|(end, next)| end..next).filter(|slots| !slots.is_empty());
        self.checks.extend(gaps.map(|slots| Work::VerifyZero { group, block: block.get(), slots }));
    }

    /// Whether a short load may end after `tokens`: at a whole block before the hit's end.
    pub(super) fn can_resume_after(&self, tokens: u32) -> bool {
        tokens < self.position && tokens.is_multiple_of(self.block_size)
    }

    /// Goes on after a short load. The later blocks stay in the table, and are computed in place.
    pub(super) fn resume_after(&mut self, tokens: u32) {
        self.position = tokens;
        self.checks.retain(|check| match check {
            Work::VerifyLoaded(span) => span.first_token < tokens,
            Work::VerifyKept(_) => true,
            _ => false,
        });
    }

    /// How many more blocks a step up to `end` takes.
    pub(super) fn blocks_to_reach(&self, end: u32) -> usize {
        let more = |table: &Table| match table.has_state() {
            true => usize::from(table.state.is_none()) + self.boundaries(table, end).count(),
            false => (self.position / self.block_size..end.div_ceil(self.block_size))
                .filter(|place| *place as usize >= table.blocks.len())
                .count(),
        };
        self.tables.iter().map(more).sum()
    }

    /// The most blocks that [`verify_drafts`](Self::verify_drafts) takes.
    pub(super) fn blocks_for_drafts(&self, drafts: u32) -> usize {
        let recurrent = self.tables.iter().filter(|table| table.takes_snapshots()).count();
        // With sparse snapshots, any draft may be the one that ends the step on a boundary.
        let each = drafts as usize + usize::from(self.sparse_snapshots);
        self.blocks_to_reach(self.position + drafts) + recurrent * each
    }

    /// Allocates for a step up to `end` and lists its work. Returns the snapshots that it takes.
    pub(super) fn advance(
        &mut self,
        pool: &mut Pool,
        end: u32,
        work: &mut Vec<Work>,
    ) -> Vec<Snapshot> {
        let snapshots = self.take_snapshots(pool, end, work);
        for group in 0..self.tables.len() {
            let table = &mut self.tables[group];
            let (tokens, blocks) = if table.has_state() {
                table.state = table.state.or_else(|| pool.allocate());
                (end - 1..end, table.state.iter().map(|block| block.get()).collect())
            } else {
                (self.position..end, table.allocate(pool, &(self.position..end)))
            };
            work.push(Work::Compute(self.span(group, tokens, blocks)));
        }
        self.position = end;
        snapshots
    }

    /// Adds `drafts` tokens to the step that has just reached the request's last token. Each
    /// draft gets KV and a recurrent state, and the request moves past those that are accepted.
    pub(super) fn verify_drafts(
        &mut self,
        pool: &mut Pool,
        drafts: u32,
        work: &mut Vec<Work>,
    ) -> AcceptedDrafts {
        let mut tokens = Vec::new();
        while tokens.len() < drafts as usize && self.tokens.next_is_guessed() {
            tokens.push(self.tokens.sample());
        }
        let (start, end) = (self.position, self.len());
        let snapshots = self.take_snapshots(pool, end, work);
        for group in 0..self.tables.len() {
            let table = &mut self.tables[group];
            if !table.has_state() {
                let blocks = table.allocate(pool, &(start..start + drafts));
                let accepted = blocks.clone();
                work.push(Work::Compute(self.wrong_span(group, start..start + drafts, blocks)));
                work.push(Work::Compute(self.span(group, start..end, accepted)));
            } else if table.takes_snapshots() {
                work.push(self.draft_states(pool, group, drafts));
            } else {
                let ring = table.state.iter().map(|block| block.get()).collect();
                work.push(Work::Compute(self.span(group, end - 1..end, ring)));
            }
        }
        self.position = end;
        AcceptedDrafts { tokens, snapshots }
    }

    /// Gives each draft a block for its state, and makes the accepted one's the running block.
    fn draft_states(&mut self, pool: &mut Pool, group: usize, drafts: u32) -> Work {
        let running = self.tables[group].state.into_iter();
        let mut blocks: Vec<_> =
            running.chain((0..drafts).filter_map(|_| pool.allocate())).collect();
        let state = |(position, block): (u32, &BlockId)| match position <= self.len() {
            true => self.span(group, position - 1..position, vec![block.get()]),
            false => self.wrong_span(group, position - 1..position, vec![block.get()]),
        };
        let states = (self.position..).zip(&blocks).map(state).collect();
        let accepted = (self.len() - self.position) as usize;
        self.tables[group].state = Some(blocks.remove(accepted));
        self.unpicked_states.append(&mut blocks);
        Work::ComputeDraftStates(DraftStates { states, accepted })
    }

    fn take_snapshots(&mut self, pool: &mut Pool, end: u32, work: &mut Vec<Work>) -> Vec<Snapshot> {
        let mut taken = Vec::new();
        for group in 0..self.tables.len() {
            for position in self.boundaries(&self.tables[group], end) {
                let Some(block) = pool.allocate() else { break };
                work.push(Work::Compute(self.span(
                    group,
                    position - 1..position,
                    vec![block.get()],
                )));
                taken.push(Snapshot::new(GroupId::new(group as u32), block, position));
                self.snapshots.push((group, position, block));
            }
        }
        taken
    }

    /// After a step: caches full blocks, and frees snapshots and the blocks that a window has left.
    pub(super) fn settle(&mut self, pool: &mut Pool, prefix_caching: bool) {
        for (group, position, block) in std::mem::take(&mut self.snapshots).into_iter().rev() {
            if prefix_caching {
                pool.cache(block, (group, self.tokens.kv_hash(position)));
            }
            pool.release(block);
        }
        for block in self.unpicked_states.drain(..) {
            pool.release(block);
        }
        for (group, table) in self.tables.iter_mut().enumerate().filter(|(_, it)| !it.has_state()) {
            if prefix_caching {
                for (place, block) in table.take_full_blocks(self.position) {
                    pool.cache(block, (group, self.tokens.kv_hash((place + 1) * self.block_size)));
                }
            }
            for block in table.take_passed_blocks(self.position) {
                pool.release(block);
            }
        }
    }

    /// The running recurrent states and rings, which are final once the request finishes.
    pub(super) fn final_states(&self) -> Vec<Snapshot> {
        let states = (0..).zip(&self.tables).filter_map(|(group, table)| {
            Some(Snapshot::new(GroupId::new(group), table.state?, self.position))
        });
        states.collect()
    }

    /// Frees every block, tail first.
    pub(super) fn release(&mut self, pool: &mut Pool) {
        let snapshots = self.snapshots.drain(..).map(|(_, _, block)| block);
        let in_tables = self.tables.iter_mut().flat_map(Table::clear);
        for block in in_tables.chain(snapshots).chain(self.unpicked_states.drain(..)) {
            pool.release(block);
        }
        self.checks.clear();
        self.position = 0;
    }

    /// The logical block boundaries at which a step up to `end` takes snapshots of `table`'s state.
    fn boundaries(&self, table: &Table, end: u32) -> impl Iterator<Item = u32> + use<> {
        let (size, sparse) = (self.block_size, self.sparse_snapshots);
        let last = if table.takes_snapshots() { end / size } else { 0 };
        let reached = (self.position / size + 1..=last).map(move |blocks| blocks * size);
        reached.filter(move |boundary| !sparse || *boundary == end)
    }

    fn span(&self, group: usize, tokens: Range<u32>, blocks: Vec<u32>) -> Span {
        let hashes = (tokens.start..=tokens.end).map(|token| self.tokens.hash(token + 1));
        Span { group, first_token: tokens.start, hashes: hashes.collect(), blocks }
    }

    /// The span of rejected drafts, whose KV is that of no prefix of the request.
    fn wrong_span(&self, group: usize, tokens: Range<u32>, blocks: Vec<u32>) -> Span {
        let so_far = self.tokens.hash(self.position);
        let hashes = (tokens.start..=tokens.end).map(|token| mix(!so_far ^ u64::from(token)));
        Span { group, first_token: tokens.start, hashes: hashes.collect(), blocks }
    }
}
