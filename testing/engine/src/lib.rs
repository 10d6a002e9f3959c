//! The reference engine. It does no I/O: [`Engine`] makes batches and [`Rank`]s execute them.

#![allow(missing_docs)]

mod config;
mod control;
mod indexing;
mod memory;
mod mix;
mod pool;
mod pool_layout;
mod rank;
mod scheduling;
mod sequence;
mod shape;
mod tokens;

use std::collections::BTreeMap;

pub use control::{Handling, Order, Queue, Standing, Words};
use kvrelay::registry::Registry;
use kvrelay::{
    Ending, Health, Hello, Hit, LoadId, MultiConnector, Pins, Request, Result, Scheduler, Stack,
    Stats, TransferParams, Usage,
};
use pool::Pool;
use rank::Work;
pub use rank::{Batch, Findings, Rank, Remains};
use sequence::Sequence;
use serde::{Deserialize, Serialize};
pub use shape::{Demand, Shape};

pub use config::{EngineConfig, Side, TCP_CONNECTOR, is_handoff};
pub use mix::mix;

/// Builds an engine's stack. With no `kv_transfer_config` it has no connector.
pub fn build_stack(shape: &Shape, side: Side, registry: &Registry) -> Result<Stack> {
    match shape.config.kv_transfer_config.clone() {
        config if config.is_null() => Ok(Stack::new(MultiConnector::default())),
        config => Stack::from_config(
            &config.at(format!("{side}.kv_transfer_config")),
            registry,
            &shape.spec()?,
        ),
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fate {
    Completed(Option<TransferParams>),
    Aborted,
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Progress {
    /// It first runs, after a hit of so many tokens.
    Resumed(u32),
    FirstToken,
    Ended(Fate),
}

/// All that an engine has counted so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// The engine's own count, to hold against the driver's.
    pub usage: Usage,
    pub findings: Findings,
    pub preemptions: u64,
    pub blocks_in_use: u64,
    pub stats: Stats,
    pub health: Health,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Waiting,
    Loading(LoadId),
    Running,
}

struct Active {
    id: u64,
    request: Request,
    sequence: Sequence,
    stage: Stage,
    prompt_len: u32,
    output_tokens: u32,
    abort_after: Option<u32>,
    handling: Handling,
    /// The hit that it is queued with.
    offered: Option<Hit>,
    /// The tokens of its hit that the engine's own cache gave, until it has been counted.
    uncounted_local: Option<u32>,
}

pub struct Engine {
    pub scheduler: Scheduler,
    shape: Shape,
    pool: Pool,
    /// By arrival.
    active: BTreeMap<u64, Active>,
    arrivals: u64,
    in_batch: Vec<u64>,
    /// What the next batch checks before anything else.
    checks: Vec<Work>,
    /// No batch has run since the free blocks were audited.
    audited: bool,
    /// Admission leaves room for saves, as a pool of the default size promises.
    spares_saves: bool,
    progress: Vec<(u64, Progress)>,
    tally: Tally,
    short_loads: u64,
}

impl Engine {
    pub fn new(shape: &Shape, stack: &Stack, hellos: Vec<Hello>) -> Result<Self> {
        let spec = shape.spec()?;
        let mut builder =
            Scheduler::builder(stack, &spec).default_failure_policy(shape.failure_policy);
        if shape.config.short_loads && spec.single_group().is_ok() {
            builder = builder.accept_short_loads();
        }
        if !shape.config.kv_events_config.is_null() {
            builder = builder.events(Default::default());
        }
        Ok(Self {
            scheduler: builder.build(hellos)?,
            shape: shape.clone(),
            pool: Pool::new(shape.num_blocks, shape.config.audit),
            active: BTreeMap::new(),
            arrivals: 0,
            in_batch: Vec::new(),
            checks: Vec::new(),
            audited: true,
            spares_saves: shape.config.num_blocks.is_none(),
            progress: Vec::new(),
            tally: Tally::default(),
            short_loads: 0,
        })
    }

    pub fn add(&mut self, order: Order) -> Result<()> {
        let Order { id, name, words, output_tokens, params, abort_after, handling } = order;
        let sequence = Sequence::new(&self.shape, words);
        let request = self.scheduler.add_request(name, sequence.words().prompt(), params)?;
        self.arrivals += 1;
        let active = Active {
            id,
            request,
            prompt_len: sequence.len(),
            sequence,
            stage: Stage::Waiting,
            output_tokens,
            abort_after,
            handling,
            offered: None,
            uncounted_local: Some(0),
        };
        self.active.insert(self.arrivals, active);
        Ok(())
    }

    /// Takes in what the ranks found in the last batch, and moves its requests on.
    pub fn complete(&mut self, findings: Findings) -> Result<()> {
        self.tally.findings.add(findings);
        for key in std::mem::take(&mut self.in_batch) {
            let Some(active) = self.active.get_mut(&key) else { continue };
            active.sequence.settle(&mut self.pool, self.shape.config.prefix_caching);
            if active.sequence.position < active.target() {
                continue;
            }
            let generated = active.sequence.len() - active.prompt_len + 1;
            if generated == 1 {
                self.progress.push((active.id, Progress::FirstToken));
            }
            if generated < active.output_tokens && active.request.stop_at() == active.prompt_len {
                self.scheduler.append_tokens(&active.request, &[active.sequence.sample()])?;
            } else {
                let fate = if active.abort_after.is_some() {
                    Fate::Aborted
                } else {
                    Fate::Completed(None)
                };
                self.finish(key, fate);
            }
        }
        Ok(())
    }

    /// In an audit, has the next batch check the free blocks. Says whether there is one to run.
    pub fn audit_free_blocks(&mut self) -> bool {
        if self.shape.config.audit && !std::mem::replace(&mut self.audited, true) {
            self.checks.extend(self.pool.audit_all());
        }
        !self.checks.is_empty()
    }

    /// When nothing has moved for too long: stops waiting for saves, or else fails every request.
    pub fn unstick(&mut self) {
        if !std::mem::take(&mut self.spares_saves) {
            let keys: Vec<_> = self.active.keys().copied().collect();
            keys.into_iter().for_each(|key| {
                self.finish(key, Fate::Failed("nothing has moved for stall_seconds".to_owned()))
            });
        }
    }

    pub fn take_progress(&mut self) -> Vec<(u64, Progress)> {
        std::mem::take(&mut self.progress)
    }

    pub fn has_requests(&self) -> bool {
        !self.active.is_empty()
    }

    pub fn tally(&self) -> Tally {
        Tally {
            blocks_in_use: self.pool.in_use() as u64,
            stats: self.scheduler.stats(),
            health: self.scheduler.health(),
            ..self.tally.clone()
        }
    }

    fn finish(&mut self, key: u64, fate: Fate) {
        let Some(Active { id, request, mut sequence, stage, .. }) = self.active.remove(&key) else {
            return;
        };
        let ending =
            if matches!(fate, Fate::Completed(_)) { Ending::Completed } else { Ending::Aborted };
        if stage == Stage::Running && self.shape.config.audit {
            self.checks.extend(sequence.audit());
        }
        let states = if stage == Stage::Running { sequence.final_states() } else { Vec::new() };
        let farewell = self.scheduler.request_finished(request, ending, &sequence, &states);
        pin(&mut self.pool, farewell.pins);
        sequence.release(&mut self.pool);
        let fate = if ending == Ending::Completed {
            Fate::Completed(farewell.kv_transfer_params)
        } else {
            fate
        };
        self.progress.push((id, Progress::Ended(fate)));
    }
}

impl Active {
    /// The position at which it next samples a token, or is handed off.
    fn target(&self) -> u32 {
        if self.request.stop_at() < self.prompt_len {
            self.request.stop_at()
        } else {
            self.sequence.len()
        }
    }
}

fn pin(pool: &mut Pool, pins: Pins) {
    pins.into_iter().for_each(|pin| pool.retain(pin.block));
}
