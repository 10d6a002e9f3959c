//! One request's tokens and blocks. The engine works out what each rule needs by itself, so that
//! it checks kvrelay's hit rule too.

use std::ops::Range;

use kvrelay::{BlockId, BlockTables, Coverage, GroupId, Retention, Snapshot};

use super::control::PromptSpec;
use super::pool::Pool;
use super::rank::{Span, Work};
use super::shape::CacheShape;
use super::tokens::TokenHashes;

/// The block table of one request in one cache group.
#[derive(Debug)]
struct Table {
    rule: Retention,
    /// Indexed by logical block. A recurrent group has none.
    blocks: Vec<Option<BlockId>>,
    /// The running state of a recurrent group.
    state: Option<BlockId>,
    /// The first token that holds real KV. A load may begin in the middle of a block.
    valid_from: u32,
    /// The first block that the sliding window has not left.
    first_live: usize,
    /// The blocks before this one are in the prefix cache, or never will be.
    cached: usize,
}

impl Table {
    fn new(rule: Retention) -> Self {
        Self { rule, blocks: Vec::new(), state: None, valid_from: 0, first_live: 0, cached: 0 }
    }

    /// The tokens that the token at `position` attends to, apart from itself.
    fn attended(&self, position: u32) -> Range<u32> {
        match self.rule {
            Retention::Window(window) => (position + 1).saturating_sub(window)..position,
            Retention::Recurrent => position.saturating_sub(1)..position,
            _ => 0..position,
        }
    }

    fn is_recurrent(&self) -> bool {
        self.rule == Retention::Recurrent
    }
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
            tables: shape.rules.iter().copied().map(Table::new).collect(),
            position: 0,
            snapshots: Vec::new(),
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
                    end - if table.is_recurrent() { 1 } else { self.block_size }..end,
                );
            }
        }
        coverage
    }

    /// The longest hit up to `limit` that the prefix cache gives by itself.
    pub(super) fn local_hit(&self, local: &Coverage, limit: u32) -> u32 {
        let ends = (0..=limit / self.block_size).rev().map(|blocks| blocks * self.block_size);
        let served = |tokens: &u32| {
            (0..).zip(&self.tables).all(|(group, table)| {
                let attended = table.attended(*tokens);
                attended.is_empty()
                    || (tokens.is_multiple_of(self.block_size)
                        && local.group(GroupId::new(group)).contains(&attended))
            })
        };
        [limit].into_iter().chain(ends).find(served).unwrap_or(0)
    }

    /// How many blocks the request holds.
    pub(super) fn blocks_held(&self) -> usize {
        let held = |table: &Table| {
            table.blocks.len() - table.first_live + usize::from(table.state.is_some())
        };
        self.tables.iter().map(held).sum::<usize>() + self.snapshots.len()
    }

    /// Checks of all the KV that the request's next token would attend to.
    pub(super) fn audit(&self) -> impl Iterator<Item = Work> {
        self.tables.iter().enumerate().map(|(group, table)| {
            let tokens = table.attended(self.position);
            let blocks = self
                .places(&tokens)
                .filter_map(|place| self.block(GroupId::new(group as u32), place));
            Work::VerifyKept(self.span(group, tokens, blocks.map(BlockId::get).collect()))
        })
    }

    /// Takes the blocks for resuming after `tokens`: cached ones where it can, and fresh ones for
    /// the load. Returns false and holds nothing, unless a first step up to `step_end` fits too.
    pub(super) fn admit(
        &mut self,
        shape: &CacheShape,
        pool: &mut Pool,
        tokens: u32,
        step_end: u32,
    ) -> bool {
        self.position = tokens;
        let mut fresh = Vec::new();
        for group in 0..self.tables.len() {
            let places = self.places(&self.tables[group].attended(tokens));
            let recurrent = self.tables[group].is_recurrent();
            if !recurrent {
                let table = &mut self.tables[group];
                (table.first_live, table.cached) = (places.start as usize, places.start as usize);
                table.blocks = vec![None; places.end as usize];
                // A window of one token needs no earlier KV, so nothing before `tokens` is loaded.
                table.valid_from = if places.is_empty() { tokens } else { 0 };
            }
            for place in places {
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
        let for_load =
            fresh.iter().filter(|(group, _)| !self.tables[*group].is_recurrent()).count();
        if for_load + self.blocks_to_reach(step_end) > pool.free() {
            self.release(pool);
            return false;
        }
        for (group, place) in fresh {
            if let Some(block) = pool.allocate() {
                self.take_fresh(shape, group, place, block);
            }
        }
        true
    }

    fn take_shared(&mut self, group: usize, place: u32, block: BlockId) {
        let tokens = self.attended_in(group, place);
        if self.tables[group].is_recurrent() {
            self.snapshots.push((group, self.position, block));
        } else {
            self.tables[group].blocks[place as usize] = Some(block);
        }
        self.checks.push(Work::VerifyKept(self.span(group, tokens, vec![block.get()])));
    }

    fn take_fresh(&mut self, shape: &CacheShape, group: usize, place: u32, block: BlockId) {
        let (tokens, size) = (self.attended_in(group, place), self.block_size);
        self.checks.push(Work::VerifyLoaded(self.span(group, tokens.clone(), vec![block.get()])));
        let table = &mut self.tables[group];
        if table.is_recurrent() {
            table.state = Some(block);
            return;
        }
        table.blocks[place as usize] = Some(block);
        let (mut head, tail) = (tokens.start - place * size, tokens.end - place * size);
        if head > 0 {
            table.valid_from = tokens.start;
        }
        if shape.is_opaque(table.rule) {
            head -= head % shape.kernel_block;
        }
        let unloaded = [0..head, tail..size].into_iter().filter(|slots| !slots.is_empty());
        self.checks.extend(unloaded.map(|slots| Work::VerifyZero {
            group,
            block: block.get(),
            slots,
        }));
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
        let more = |table: &Table| match table.is_recurrent() {
            true => usize::from(table.state.is_none()) + self.boundaries(end).count(),
            false => (self.position / self.block_size..end.div_ceil(self.block_size))
                .filter(|place| *place as usize >= table.blocks.len())
                .count(),
        };
        self.tables.iter().map(more).sum()
    }

    /// Allocates for a step up to `end` and lists its work. Returns the snapshots that it takes.
    pub(super) fn advance(
        &mut self,
        pool: &mut Pool,
        end: u32,
        work: &mut Vec<Work>,
    ) -> Vec<Snapshot> {
        let mut taken = Vec::new();
        for group in 0..self.tables.len() {
            if self.tables[group].is_recurrent() {
                let running = self.tables[group].state.or_else(|| pool.allocate());
                self.tables[group].state = running;
                let snapshots: Vec<_> = self
                    .boundaries(end)
                    .filter_map(|position| Some((position, pool.allocate()?)))
                    .collect();
                for (position, block) in
                    snapshots.iter().copied().chain(running.map(|block| (end, block)))
                {
                    work.push(Work::Compute(self.span(
                        group,
                        position - 1..position,
                        vec![block.get()],
                    )));
                }
                taken.extend(snapshots.iter().map(|(position, block)| {
                    Snapshot::new(GroupId::new(group as u32), *block, *position)
                }));
                self.snapshots.extend(
                    snapshots.into_iter().map(|(position, block)| (group, position, block)),
                );
            } else {
                let places = self.places(&(self.position..end));
                let blocks = &mut self.tables[group].blocks;
                blocks.resize(blocks.len().max(places.start as usize), None);
                blocks.resize_with(blocks.len().max(places.end as usize), || pool.allocate());
                let blocks = blocks[places.start as usize..places.end as usize]
                    .iter()
                    .flatten()
                    .map(|block| block.get())
                    .collect();
                work.push(Work::Compute(self.span(group, self.position..end, blocks)));
            }
        }
        self.position = end;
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
        let size = self.block_size;
        let mut tables = std::mem::take(&mut self.tables);
        for (group, table) in
            tables.iter_mut().enumerate().filter(|(_, table)| !table.is_recurrent())
        {
            let whole = (self.position / size) as usize;
            for place in (table.cached..whole)
                .filter(|place| prefix_caching && *place as u32 * size >= table.valid_from)
            {
                if let Some(block) = table.blocks[place] {
                    pool.cache(block, (group, self.tokens.kv_hash((place as u32 + 1) * size)));
                }
            }
            let first_live = (table.attended(self.position).start / size) as usize;
            for block in
                table.blocks[table.first_live..first_live].iter_mut().filter_map(Option::take)
            {
                pool.release(block);
            }
            (table.cached, table.first_live) = (whole, first_live);
        }
        self.tables = tables;
    }

    /// The running recurrent states, which are final once the request finishes.
    pub(super) fn final_states(&self) -> Vec<Snapshot> {
        let states = (0..).zip(&self.tables).filter_map(|(group, table)| {
            Some(Snapshot::new(GroupId::new(group), table.state?, self.position))
        });
        states.collect()
    }

    /// Frees every block, tail first.
    pub(super) fn release(&mut self, pool: &mut Pool) {
        for table in &mut self.tables {
            let old = std::mem::replace(table, Table::new(table.rule));
            for block in old.blocks.into_iter().rev().flatten().chain(old.state) {
                pool.release(block);
            }
        }
        for (_, _, block) in self.snapshots.drain(..) {
            pool.release(block);
        }
        self.checks.clear();
        self.position = 0;
    }

    /// The logical block boundaries at which a step up to `end` takes snapshots.
    fn boundaries(&self, end: u32) -> impl Iterator<Item = u32> + use<> {
        let (size, sparse) = (self.block_size, self.sparse_snapshots);
        let reached = (self.position / size + 1..=end / size).map(move |blocks| blocks * size);
        reached.filter(move |boundary| !sparse || *boundary == end)
    }

    fn places(&self, tokens: &Range<u32>) -> Range<u32> {
        if tokens.is_empty() {
            0..0
        } else {
            tokens.start / self.block_size..tokens.end.div_ceil(self.block_size)
        }
    }

    fn attended_in(&self, group: usize, place: u32) -> Range<u32> {
        let attended = self.tables[group].attended(self.position);
        attended.start.max(place * self.block_size)..attended.end.min((place + 1) * self.block_size)
    }

    fn span(&self, group: usize, tokens: Range<u32>, blocks: Vec<u32>) -> Span {
        Span {
            group,
            first_token: tokens.start,
            hashes: tokens.map(|token| self.tokens.kv_hash(token + 1)).collect(),
            blocks,
        }
    }
}
