//! The reference engine: a paged LLM engine without the arithmetic, which checks every byte that a
//! connector moves.
//!
//! In the place of KV it writes a hash of the tokens so far, the layer and the head. So it knows
//! what each loaded byte must be. It does no I/O itself. Its caller runs this loop:
//!
//! [`Engine::schedule`] makes a [`Batch`], every [`Rank`] executes the batch, and
//! [`Engine::complete`] moves the requests on.
//!
//! This crate is a part of `kvrelay-testing`. Depend on that crate, whose paths are the stable
//! ones.

mod config;
mod content;
mod control;
mod draft_states;
mod groups;
mod indexing;
mod memory;
mod mix;
mod pool;
mod pool_layout;
mod rank;
mod scheduling;
mod sequence;
mod shape;
mod table;
mod tokens;
mod values;

use std::collections::BTreeMap;

pub use control::{NewRequest, PromptSpec, QueuePoint, RequestOptions, RequestState, Turn};
use kvrelay::registry::Registry;
use kvrelay::{
    FinishReason, Health, Hello, Hit, LoadId, MultiConnector, Pins, Request, Result, Scheduler,
    Stack, Stats, TransferParams, Usage,
};
use pool::Pool;
use rank::Work;
pub use rank::{Batch, DeadMemory, Rank, Verification};
use sequence::{AcceptedDrafts, Sequence};
use serde::{Deserialize, Serialize};
pub use shape::{CacheShape, PoolDemand};

pub use config::{EngineConfig, Side, TCP_CONNECTOR, is_handoff};
pub use mix::mix;

/// Builds an engine's stack. With no `kv_transfer_config` it has no connector.
pub fn build_stack(shape: &CacheShape, side: Side, registry: &Registry) -> Result<Stack> {
    match shape.config.kv_transfer_config.clone() {
        config if config.is_null() => Ok(Stack::new(MultiConnector::default())),
        config => Stack::from_config(
            &config.at(format!("{side}.kv_transfer_config")),
            registry,
            &shape.spec()?,
        ),
    }
}

/// How a request ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RequestOutcome {
    /// It ran to its end. A prefiller returns `kv_transfer_params` for the decoder.
    Completed(Option<TransferParams>),
    /// The test aborted it.
    Aborted,
    /// It ended with this error.
    Failed(String),
}

/// Something that has happened to a request. See [`Engine::take_request_events`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RequestEvent {
    /// It has run its first step, after a hit of this many tokens.
    Resumed(u32),
    /// It has sampled its first token.
    FirstToken,
    /// It has left the engine.
    Ended(RequestOutcome),
}

/// Everything that an engine and its driver have counted so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EngineCounts {
    /// Prompt tokens by source as the engine counted them, to compare with the driver's count.
    pub usage: Usage,
    /// What the ranks' checks of their bytes have found.
    pub verification: Verification,
    /// How often a request lost its blocks and started over.
    pub preemptions: u64,
    /// Draft tokens that were accepted.
    pub drafts_accepted: u64,
    /// Draft tokens that were rejected after their KV had been written.
    pub drafts_rejected: u64,
    /// Blocks that a request or a pin holds now.
    pub blocks_in_use: u64,
    /// The driver's counters.
    pub stats: Stats,
    /// The connectors' status and counters.
    pub health: Health,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Waiting,
    Loading(LoadId),
    Running,
}

/// A request that has not ended.
struct Active {
    id: u64,
    request: Request,
    sequence: Sequence,
    stage: Stage,
    prompt_len: u32,
    output_tokens: u32,
    abort_after: Option<u32>,
    options: RequestOptions,
    /// It is to be handed off.
    is_prefill: bool,
    /// The hit that the request keeps while it is queued after its lookup.
    offered: Option<Hit>,
    /// What the current step has accepted, and its snapshots whose keys cover the token that it will
    /// sample. The driver is told once the step has run, which is when a real engine knows.
    accepted: AcceptedDrafts,
    /// How many tokens of the hit came from the prefix cache. `None` once the request is counted,
    /// so that a preempted request is counted only once.
    uncounted_local: Option<u32>,
}

/// The engine's scheduler: its requests, its block pool and its prefix cache.
pub struct Engine {
    /// kvrelay's driver. The caller hands it the ranks' reports.
    pub scheduler: Scheduler,
    shape: CacheShape,
    pool: Pool,
    /// Keyed by order of arrival.
    active: BTreeMap<u64, Active>,
    arrivals: u64,
    in_batch: Vec<u64>,
    /// Checks that the next batch runs before anything else.
    checks: Vec<Work>,
    /// No batch has run since the free blocks were audited.
    audited: bool,
    /// A prefill leases each chunk as it is computed.
    pub is_push: bool,
    /// Whether admission leaves half of the pool for saves. It does when the engine sized the pool
    /// itself, so that no save is dropped.
    reserves_for_saves: bool,
    events: Vec<(u64, RequestEvent)>,
    counts: EngineCounts,
    short_loads: u64,
}

impl Engine {
    /// Starts an engine from the `hellos` of all its ranks.
    pub fn new(shape: &CacheShape, stack: &Stack, hellos: Vec<Hello>) -> Result<Self> {
        let spec = shape.spec()?;
        let mut builder = Scheduler::builder(stack, &spec)
            .default_failure_policy(shape.failure_policy)
            .accept_hits_up_to_stop();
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
            is_push: shape.config.push_connector().is_some(),
            reserves_for_saves: shape.config.num_blocks.is_none(),
            events: Vec::new(),
            counts: EngineCounts::default(),
            short_loads: 0,
        })
    }

    /// Queues a request.
    pub fn add(&mut self, new_request: NewRequest) -> Result<()> {
        let NewRequest { id, name, prompt, output_tokens, params, abort_after, options } =
            new_request;
        let sequence = Sequence::new(&self.shape, prompt);
        let is_prefill = params.flag(TransferParams::DO_REMOTE_DECODE) == Ok(true);
        let request = self.scheduler.add_request(name, sequence.prompt().to_prompt(), params)?;
        self.arrivals += 1;
        let active = Active {
            id,
            request,
            prompt_len: sequence.len(),
            sequence,
            stage: Stage::Waiting,
            output_tokens,
            abort_after,
            options,
            is_prefill,
            offered: None,
            accepted: AcceptedDrafts::default(),
            uncounted_local: Some(0),
        };
        self.active.insert(self.arrivals, active);
        Ok(())
    }

    /// Ends the last batch: records what the ranks found, samples tokens and finishes requests.
    pub fn complete(&mut self, verification: Verification) -> Result<()> {
        self.counts.verification.add(verification);
        for key in std::mem::take(&mut self.in_batch) {
            let Some(active) = self.active.get_mut(&key) else { continue };
            let AcceptedDrafts { mut tokens, snapshots } = std::mem::take(&mut active.accepted);
            let has_news = !(tokens.is_empty() && snapshots.is_empty());
            let reached_target = active.sequence.position >= active.target();
            let generated = active.sequence.len() - active.prompt_len + 1;
            let samples = reached_target && active.request.stop_at() == active.prompt_len;
            let Active { request, sequence, .. } = active;
            tokens.extend(samples.then(|| sequence.sample()));
            self.scheduler.append_tokens(request, &tokens)?;
            if has_news {
                let pins =
                    self.scheduler.computed(request, sequence.position, sequence, &snapshots)?;
                pin(&mut self.pool, pins);
            }
            sequence.settle(&mut self.pool, self.shape.config.prefix_caching);
            if !reached_target {
                continue;
            }
            if generated == 1 {
                self.events.push((active.id, RequestEvent::FirstToken));
            }
            if generated >= active.output_tokens || !samples {
                let outcome = if active.abort_after.is_some() {
                    RequestOutcome::Aborted
                } else {
                    RequestOutcome::Completed(None)
                };
                self.finish(key, outcome);
            }
        }
        Ok(())
    }

    /// With `audit` set, has the next batch check that no free block was written to. Returns
    /// whether any check is waiting for a batch.
    pub fn audit_free_blocks(&mut self) -> bool {
        if self.shape.config.audit && !std::mem::replace(&mut self.audited, true) {
            self.checks.extend(self.pool.audit_all());
        }
        !self.checks.is_empty()
    }

    /// Call this when nothing has moved for too long. If admission reserves room for saves, this
    /// stops that. If not, this fails every request.
    pub fn give_up_waiting(&mut self) {
        if !std::mem::take(&mut self.reserves_for_saves) {
            let keys: Vec<_> = self.active.keys().copied().collect();
            for key in keys {
                self.finish(
                    key,
                    RequestOutcome::Failed("nothing has moved for stall_seconds".to_owned()),
                );
            }
        }
    }

    /// What has happened since the last call, with the id of each request.
    pub fn take_request_events(&mut self) -> Vec<(u64, RequestEvent)> {
        std::mem::take(&mut self.events)
    }

    /// Whether any request has yet to end.
    pub fn has_requests(&self) -> bool {
        !self.active.is_empty()
    }

    /// The counts so far.
    pub fn counts(&self) -> EngineCounts {
        EngineCounts {
            blocks_in_use: self.pool.in_use() as u64,
            stats: self.scheduler.stats(),
            health: self.scheduler.health(),
            ..self.counts.clone()
        }
    }

    fn finish(&mut self, key: u64, outcome: RequestOutcome) {
        let Some(Active { id, request, mut sequence, stage, .. }) = self.active.remove(&key) else {
            return;
        };
        let ending = if matches!(outcome, RequestOutcome::Completed(_)) {
            FinishReason::Completed
        } else {
            FinishReason::Aborted
        };
        if stage == Stage::Running && self.shape.config.audit {
            self.checks.extend(sequence.audit());
        }
        let states = if stage == Stage::Running { sequence.final_states() } else { Vec::new() };
        let finished = self.scheduler.request_finished(request, ending, &sequence, &states);
        pin(&mut self.pool, finished.pins);
        sequence.release(&mut self.pool);
        let outcome = if ending == FinishReason::Completed {
            RequestOutcome::Completed(finished.kv_transfer_params)
        } else {
            outcome
        };
        self.events.push((id, RequestEvent::Ended(outcome)));
    }
}

impl Active {
    /// The position at which the request next samples a token, or is handed off.
    fn target(&self) -> u32 {
        if self.request.stop_at() < self.prompt_len {
            self.request.stop_at()
        } else {
            self.sequence.len()
        }
    }
}

fn pin(pool: &mut Pool, pins: Pins) {
    for pin in pins {
        pool.retain(pin.block);
    }
}

/// What a router in push mode gives a decoder, for the prefiller at `endpoint`, which is `host:port`.
pub fn push_params(endpoint: &str, transfer_id: &str) -> TransferParams {
    let (host, port) = endpoint.rsplit_once(':').unwrap_or_default();
    TransferParams::default()
        .with_flag(TransferParams::DO_REMOTE_PREFILL, true)
        .with_text(TransferParams::TRANSFER_ID, transfer_id)
        .with_text("remote_host", host)
        .with_number("remote_port", port.parse().unwrap_or(0))
}
