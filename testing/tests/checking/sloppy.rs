//! A small engine of two ranks that serves a fixed workload, rightly unless it is given a flaw.

use std::time::Duration;

use kvrelay::{
    BlockId, Coverage, Fence, FinishReason, GroupId, LoadId, LoadResult, ManualClock, Pins, Prompt,
    RankId, Report, Request, Scheduler, Stack, Step, Worker,
};

use crate::memory::{BLOCK, BLOCKS, Memory, cache};

/// Each request's first step, name, text, prompt tokens and output tokens. `long` keeps the engine
/// busy, `again` and `aborted` load what `first` computed, and `after` takes what `aborted` frees.
const WORKLOAD: [(u32, &str, u32, usize, usize); 6] = [
    (0, "long", 1, 10, 60),
    (1, "first", 2, 13, 3),
    (4, "second", 3, 14, 3),
    (16, "again", 2, 13, 3),
    (36, "aborted", 2, 13, 3),
    (37, "after", 4, 9, 3),
];
/// The step in which a one-time flaw happens.
const ONCE: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Quirk {
    // Flaws.
    IgnoresPins,
    IgnoresLoadPins,
    SharesAStrangersBlock,
    RepeatsABlock,
    WritesToLoadingBlocks,
    EndsTheFenceFirst,
    RewritesTheLastToken,
    ScribblesOnAnOldBlock,
    SlidesTheWindowFirst,
    LosesAStep,
    SwapsTwoSteps,
    LosesAReport,
    DropsAHandle,
    ForgetsARequest,
    StopsWithTheLastRequest,
    ComputesWhileLoading,
    // Habits that break no rule.
    EndsTheFenceAStepLater,
    DelaysAndRepeatsReports,
    RepeatsSteps,
    PreemptsOften,
    Resets,
    DrainsAndMovesMemory,
    DrainsAtOnce,
    LeapsInTime,
    KeepsSomePromptsPrivate,
}

struct Active {
    name: &'static str,
    request: Request,
    tables: Vec<Vec<Option<BlockId>>>,
    /// None until it is admitted.
    position: Option<u32>,
    load: Option<LoadId>,
    len: u32,
    last_len: u32,
}

struct Rank {
    worker: Worker,
    memory: Memory,
    fence: Option<Fence>,
}

pub(crate) struct Engine {
    pub(crate) scheduler: Scheduler,
    quirk: Option<Quirk>,
    clock: ManualClock,
    ranks: Vec<Rank>,
    /// By group, then by block.
    references: [[i32; BLOCKS as usize]; 2],
    active: Vec<Active>,
    steps: u32,
    /// The step's forward pass: a group, a block and a token each.
    writes: Vec<(usize, BlockId, u32)>,
    held_step: Option<Step>,
    late_reports: Vec<Report>,
}

impl Engine {
    /// Starts the engine, with a clock that stands still.
    pub(crate) fn new(stack: Stack, quirk: Option<Quirk>) -> Self {
        let clock = ManualClock::default();
        let stack = stack.with_clock(clock.clone());
        let rank = |id| {
            let (memory, registered) = Memory::register();
            let worker = Worker::new(&stack, &cache(), RankId::new(id), registered).unwrap();
            Rank { worker, memory, fence: None }
        };
        let ranks = vec![rank(0), rank(1)];
        let hellos = ranks.iter().map(|rank| rank.worker.hello()).collect();
        Self {
            scheduler: Scheduler::builder(&stack, &cache()).build(hellos).unwrap(),
            quirk,
            clock,
            ranks,
            references: [[0; BLOCKS as usize]; 2],
            active: Vec::new(),
            steps: 0,
            writes: Vec::new(),
            held_step: None,
            late_reports: Vec::new(),
        }
    }

    /// Serves the workload, and waits a bounded number of steps for what is pending.
    pub(crate) fn serve(&mut self) {
        while self.steps == 0 || !self.active.is_empty() {
            assert!(self.steps < 1000, "the engine hangs");
            self.step();
        }
        if !self.has(Quirk::StopsWithTheLastRequest) {
            self.settle();
        }
    }

    /// Serves one more request, of one step.
    pub(crate) fn serve_another(&mut self, text: u32) {
        self.add("another", text, 2, 1);
        self.step();
    }

    pub(crate) fn blocks_in_use(&self) -> usize {
        self.references.iter().flatten().filter(|count| **count != 0).count()
    }

    fn has(&self, quirk: Quirk) -> bool {
        self.quirk == Some(quirk)
    }

    fn settle(&mut self) {
        for _ in 0..50 {
            self.collect();
            if self.scheduler.has_pending_work() {
                self.execute();
            }
        }
    }

    fn step(&mut self) {
        self.collect();
        self.interrupt();
        for (first_step, name, text, prompt, output) in WORKLOAD {
            if first_step == self.steps {
                self.add(name, text, prompt, output);
            }
        }
        for mut active in std::mem::take(&mut self.active) {
            if active.name == "aborted" && active.position.is_some() {
                self.finish(active, FinishReason::Aborted);
                continue;
            }
            self.schedule(&mut active);
            self.active.push(active);
        }
        self.execute();
        for mut active in std::mem::take(&mut self.active) {
            if active.load.is_none() && active.position == Some(active.len) {
                self.slide(&mut active);
                if active.len == active.last_len {
                    self.finish(active, FinishReason::Completed);
                    continue;
                }
                self.scheduler.append_tokens(&active.request, &[self.steps]).unwrap();
                active.len += 1;
            }
            self.active.push(active);
        }
        self.steps += 1;
    }

    fn add(&mut self, name: &'static str, text: u32, prompt: usize, output: usize) {
        let tokens = Prompt::new(vec![text; prompt]);
        let private = self.has(Quirk::KeepsSomePromptsPrivate) && text.is_multiple_of(2);
        let params = kvrelay::TransferParams::from_json(if private {
            r#"{"max_offload_tokens": 0}"#
        } else {
            "{}"
        });
        self.active.push(Active {
            name,
            request: self.scheduler.add_request(name, tokens, params).unwrap(),
            tables: vec![Vec::new(); 2],
            position: None,
            load: None,
            len: prompt as u32,
            last_len: (prompt + output - 1) as u32,
        });
    }

    fn interrupt(&mut self) {
        match (self.quirk, self.steps) {
            (Some(Quirk::PreemptsOften), step) if step % 7 == 6 => self.preempt_all(),
            (Some(Quirk::Resets), 17 | ONCE) => {
                self.scheduler.reset(cache().identity().clone().weights_version("new"));
            }
            (Some(Quirk::DrainsAtOnce), 17) => self.scheduler.drain(Duration::ZERO),
            (Some(Quirk::DrainsAtOnce), ONCE) => self.scheduler.resume(),
            (Some(Quirk::DrainsAndMovesMemory), ONCE) => {
                self.preempt_all();
                self.scheduler.drain(Duration::from_secs(1));
                self.settle();
                let attach = |rank: &mut Rank| {
                    let registered;
                    (rank.memory, registered) = Memory::register();
                    rank.worker.attach(registered).unwrap()
                };
                self.scheduler.attach(self.ranks.iter_mut().map(attach).collect()).unwrap();
                self.scheduler.resume();
            }
            (Some(Quirk::LeapsInTime), _) => self.clock.advance(Duration::from_secs(86_400)),
            _ => {}
        }
    }

    fn preempt_all(&mut self) {
        for mut active in std::mem::take(&mut self.active) {
            self.scheduler.preempt(&active.request).unwrap();
            self.free(&mut active);
            self.active.push(active);
        }
    }

    fn collect(&mut self) {
        let finished = self.scheduler.get_finished();
        for mut active in std::mem::take(&mut self.active) {
            let verdict = finished.loads.iter().find(|verdict| Some(verdict.load) == active.load);
            match verdict.map(|verdict| &verdict.result) {
                Some(LoadResult::Complete(_)) => active.load = None,
                Some(_) => self.free(&mut active),
                None => {}
            }
            self.active.push(active);
        }
        if !self.has(Quirk::IgnoresPins) {
            for pin in finished.unpins {
                let count = &mut self.references[pin.group.index()][pin.block.index()];
                *count = (*count - 1).max(0);
            }
        }
    }

    fn pin(&mut self, pins: Pins) {
        if !self.has(Quirk::IgnoresPins) {
            pins.iter().for_each(|pin| self.references[pin.group.index()][pin.block.index()] += 1);
        }
    }

    fn schedule(&mut self, active: &mut Active) {
        let position = active.position.unwrap_or_else(|| self.admit(active));
        if active.load.is_some() {
            if self.has(Quirk::WritesToLoadingBlocks) {
                self.writes.push((0, active.tables[0][1].unwrap(), 0));
            }
            if self.has(Quirk::ComputesWhileLoading) {
                let _swallowed =
                    self.scheduler.computed(&active.request, active.len, &active.tables, &[]);
            }
            return;
        }
        let rewrites = self.has(Quirk::RewritesTheLastToken) && active.name == "long";
        for group in 0..2 {
            for token in position.saturating_sub(rewrites.into())..active.len {
                let block = self.block_for(active, group, token);
                self.writes.push((group, block, token));
            }
        }
        if self.has(Quirk::ScribblesOnAnOldBlock) && self.steps == ONCE {
            self.writes.push((0, active.tables[0][0].unwrap(), 0));
        }
        active.position = Some(active.len);
        if self.has(Quirk::SlidesTheWindowFirst) {
            self.slide(active);
        }
        let pins = self.scheduler.computed(&active.request, active.len, &active.tables, &[]);
        self.pin(pins.unwrap());
    }

    fn admit(&mut self, active: &mut Active) -> u32 {
        let hit = self.scheduler.lookup(&active.request, &Coverage::new()).unwrap().unwrap();
        for (group, tokens) in hit.missing().iter() {
            for token in tokens {
                self.block_for(active, group.index(), token);
            }
        }
        let tokens = hit.tokens();
        let started = self.scheduler.start_load(&active.request, hit, &active.tables).unwrap();
        if !(self.has(Quirk::IgnoresLoadPins) && active.name == "aborted") {
            self.pin(started.pins);
        }
        (active.position, active.load) = (Some(tokens), started.load);
        tokens
    }

    /// Takes the lowest free block, so that a block that is freed is soon reused.
    fn block_for(&mut self, active: &mut Active, group: usize, token: u32) -> BlockId {
        let (table, place) = (&mut active.tables[group], (token / BLOCK) as usize);
        table.resize(table.len().max(place + 1), None);
        let wrong = match (self.quirk, active.name, group, place) {
            (Some(Quirk::SharesAStrangersBlock), "after", 0, 0) => Some(BlockId::new(0)),
            (Some(Quirk::RepeatsABlock), "after", 0, 1) => table[0],
            _ => None,
        };
        let references = &mut self.references[group];
        *table[place].get_or_insert_with(|| {
            let free = references.iter().position(|count| *count == 0).unwrap();
            let block = wrong.unwrap_or(BlockId::new(free as u32));
            references[block.index()] += 1;
            block
        })
    }

    fn slide(&mut self, active: &mut Active) {
        let first = cache().group(GroupId::new(1)).unwrap().needs(active.len).start / BLOCK;
        for block in active.tables[1][..first as usize].iter_mut().filter_map(Option::take) {
            self.references[1][block.index()] -= 1;
        }
    }

    fn free(&mut self, active: &mut Active) {
        for (references, table) in self.references.iter_mut().zip(&mut active.tables) {
            table.drain(..).flatten().for_each(|block| references[block.index()] -= 1);
        }
        (active.position, active.load) = (None, None);
    }

    fn finish(&mut self, mut active: Active, ending: FinishReason) {
        // Nothing is allocated before the pins are on.
        let tables = active.tables.clone();
        self.free(&mut active);
        match (self.quirk, active.name) {
            (Some(Quirk::DropsAHandle), "second") => drop(active.request),
            (Some(Quirk::ForgetsARequest), "second") => std::mem::forget(active.request),
            _ => {
                let ended = self.scheduler.request_finished(active.request, ending, &tables, &[]);
                self.pin(ended.pins);
            }
        }
    }

    /// Rank 0 gets every step and report right.
    fn execute(&mut self) {
        let (step, writes) = (self.scheduler.build_step(), std::mem::take(&mut self.writes));
        let mut reports = std::mem::take(&mut self.late_reports);
        for (id, rank) in self.ranks.iter_mut().enumerate() {
            let quirk = self.quirk.filter(|_| id == 1);
            let steps = match (quirk, self.steps) {
                (Some(Quirk::LosesAStep), ONCE) => vec![],
                (Some(Quirk::SwapsTwoSteps), ONCE) => {
                    self.held_step = Some(step.clone());
                    vec![]
                }
                (Some(Quirk::SwapsTwoSteps), _) => {
                    [step.clone()].into_iter().chain(self.held_step.take()).collect()
                }
                (Some(Quirk::RepeatsSteps), _) => vec![step.clone(); 2],
                _ => vec![step.clone()],
            };
            let mut fences: Vec<_> =
                steps.into_iter().map(|step| rank.worker.begin_step(step)).collect();
            if quirk == Some(Quirk::EndsTheFenceFirst) {
                fences.drain(..).for_each(|fence| rank.worker.end_step(fence));
            }
            writes.iter().for_each(|&(group, block, token)| rank.memory.write(group, block, token));
            if quirk == Some(Quirk::EndsTheFenceAStepLater) {
                fences = Vec::from_iter(std::mem::replace(&mut rank.fence, fences.pop()));
            }
            fences.into_iter().for_each(|fence| rank.worker.end_step(fence));

            let report = rank.worker.take_report();
            match (quirk, self.steps) {
                (Some(Quirk::LosesAReport), ONCE) => {}
                (Some(Quirk::DelaysAndRepeatsReports), _) => {
                    self.late_reports.extend(report.iter().chain(&report).cloned());
                }
                _ => reports.extend(report),
            }
        }
        reports.into_iter().for_each(|report| self.scheduler.handle_report(report));
    }
}
