//! The step loop: continuous batching, chunked prefill and preemption.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::cache::PagedCache;
use crate::kv::{Admission, Handle, Kv, table_id};
use crate::llama::Chunk;
use crate::{Ended, Event, Llama, Request};

/// The most tokens in one forward pass.
const STEP_TOKENS: usize = 256;

/// The size of the KV cache, and the config of its connectors.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Tokens in a block of the cache
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..))]
    pub block_size: u32,
    /// Blocks in the cache
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    pub num_blocks: u32,
    /// The connectors, as for vLLM
    #[arg(long, value_name = "JSON")]
    pub kv_transfer_config: Option<String>,
}

struct Sequence {
    id: u64,
    handle: Handle,
    tokens: Vec<u32>,
    /// How many of `tokens` have their KV in the cache.
    computed: usize,
    max_len: usize,
}

/// Serves many requests at once. Call [`step`](Self::step) until it [is idle](Self::is_idle).
pub struct Engine {
    model: Arc<Llama>,
    cache: PagedCache,
    pub(crate) kv: Kv,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    events: Vec<Event>,
    ran: bool,
    preemptions: u64,
}

impl Engine {
    /// Allocates the cache and starts the connectors. kvrelay calls `waker`, from any thread, when
    /// a [sleeping](Self::max_sleep) engine should step again.
    pub fn new(
        model: Arc<Llama>,
        options: &Options,
        waker: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let cache = PagedCache::new(model.config(), options)?;
        Ok(Self {
            kv: Kv::start(&model, &cache, options, waker)?,
            model,
            cache,
            waiting: VecDeque::new(),
            running: Vec::new(),
            events: Vec::new(),
            ran: false,
            preemptions: 0,
        })
    }

    /// Queues a request. If the request can never run, the next step reports its end, with the
    /// reason.
    pub fn add(&mut self, request: Request) {
        match self.check(&request).and_then(|()| self.kv.add(&request)) {
            Ok(handle) => self.waiting.push_back(Sequence {
                id: request.id,
                handle,
                computed: 0,
                max_len: request.prompt.len() + request.max_tokens,
                tokens: request.prompt,
            }),
            Err(error) => {
                self.kv.reject(&request);
                let ended = Ended { error: Some(error.to_string()), ..Ended::default() };
                self.events.push(Event::End { id: request.id, ended });
            }
        }
    }

    /// Ends the request `id`, if it has not ended.
    pub fn abort(&mut self, id: u64) -> Result<()> {
        let named = |sequence: &Sequence| sequence.id == id;
        let sequence = match self.running.iter().position(named) {
            Some(place) => Some(self.running.remove(place)),
            None => self.waiting.iter().position(named).and_then(|at| self.waiting.remove(at)),
        };
        sequence.map_or(Ok(()), |sequence| self.finish(sequence, Some("aborted".to_owned())))
    }

    /// Runs at most one forward pass, and returns what has happened since the last step.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        // A new request must not take the blocks that a running request is waiting for.
        if self.grow_running()? {
            self.admit_waiting()?;
        }
        self.kv.poll();
        self.run_batch()?;
        Ok(mem::take(&mut self.events))
    }

    /// How long to wait for the waker or a new request before the next step.
    pub fn max_sleep(&self) -> Duration {
        if self.ran { Duration::ZERO } else { self.kv.max_sleep() }
    }

    /// Whether any request has yet to report its end.
    pub fn has_requests(&self) -> bool {
        !(self.waiting.is_empty() && self.running.is_empty() && self.events.is_empty())
    }

    /// Whether the engine has no request, and no transfer is running.
    pub fn is_idle(&self) -> bool {
        !self.has_requests() && !self.kv.has_pending_work()
    }

    /// Starts no more transfers, and stops those that still run after `within`.
    pub fn drain(&mut self, within: Duration) {
        self.kv.drain(within);
    }

    /// How many times a request has been preempted to make room for an older one.
    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    /// The number of blocks that requests use or transfers have pinned.
    pub fn blocks_in_use(&self) -> usize {
        self.kv.pool().blocks_in_use()
    }

    fn check(&self, request: &Request) -> Result<()> {
        let config = self.model.config();
        let len = request.prompt.len().saturating_add(request.max_tokens);
        let (positions, room) = (config.max_position_embeddings, self.kv.pool().capacity());
        let mut live = self.waiting.iter().chain(&self.running);
        ensure!(live.all(|other| other.id != request.id), "the id {} is in use", request.id);
        ensure!(request.max_tokens > 0, "max_tokens is 0, and must be at least 1");
        ensure!(len <= positions, "it may reach {len} tokens, and the model takes {positions}");
        ensure!(len <= room, "it may reach {len} tokens, and the cache holds {room}");
        let (highest, known) = (request.prompt.iter().max().unwrap_or(&0), config.vocab_size);
        ensure!((*highest as usize) < known, "it has token {highest}, and the model has {known}");
        Ok(())
    }

    /// Allocates room for each running request's next token, and preempts the youngest requests if
    /// blocks run out. Returns false if it is better to wait for a transfer to unpin some.
    fn grow_running(&mut self) -> Result<bool> {
        let mut place = 0;
        while let Some(sequence) = self.running.get(place) {
            if self.kv.pool_mut().grow(table_id(&sequence.handle), sequence.tokens.len()) {
                place += 1;
            } else if self.kv.frees_expected() {
                return Ok(false);
            } else if let Some(youngest) = self.running.pop() {
                self.kv.preempt(&youngest.handle)?;
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
        Ok(true)
    }

    /// Tries to admit every waiting request, and does not stop at the first that has no room. A
    /// later one may have finished its load, and already have its blocks.
    fn admit_waiting(&mut self) -> Result<()> {
        for sequence in mem::take(&mut self.waiting) {
            match self.kv.admit(&sequence.handle)? {
                Admission::Ready(tokens) => {
                    self.running.push(Sequence { computed: tokens as usize, ..sequence });
                }
                Admission::Pending | Admission::NoRoom => self.waiting.push_back(sequence),
                Admission::Failed(error) => self.finish(sequence, Some(error.to_string()))?,
            }
        }
        Ok(())
    }

    fn run_batch(&mut self) -> Result<()> {
        let (pool, mut budget) = (self.kv.pool(), STEP_TOKENS);
        let (mut batch, mut counts) = (Vec::new(), Vec::new());
        for Sequence { handle, tokens, computed, .. } in &self.running {
            let id = table_id(handle);
            let wanted = if pool.has_room(id, tokens.len()) { tokens.len() - computed } else { 0 };
            let count = wanted.min(budget);
            budget -= count;
            counts.push(count);
            if count > 0 {
                let tokens = &tokens[*computed..][..count];
                batch.push(Chunk { tokens, start: *computed, table: pool.table(id) });
            }
        }
        self.ran = !batch.is_empty();
        if !self.ran {
            return Ok(());
        }

        let mut logits = self.model.forward(&batch, &self.cache)?.into_iter();
        for (sequence, count) in mem::take(&mut self.running).into_iter().zip(counts) {
            match (count > 0).then(|| logits.next()).flatten() {
                Some(logits) => self.advance(sequence, count, &logits)?,
                None => self.running.push(sequence),
            }
        }
        Ok(())
    }

    fn advance(&mut self, mut sequence: Sequence, count: usize, logits: &[f32]) -> Result<()> {
        sequence.computed += count;
        let sample = (sequence.computed == sequence.tokens.len()).then(|| likeliest(logits));
        let token = sample.map(|(token, _)| token);
        self.kv.computed(&sequence.handle, sequence.computed, token)?;
        let computed = &sequence.tokens[..sequence.computed];
        self.kv.pool_mut().publish(table_id(&sequence.handle), computed);

        if let Some((token, logprob)) = sample {
            sequence.tokens.push(token);
            self.events.push(Event::Token { id: sequence.id, token, logprob });
        }
        let eos = self.model.config().eos_token_id;
        if token == Some(eos) || sequence.tokens.len() == sequence.max_len {
            return self.finish(sequence, None);
        }
        self.running.push(sequence);
        Ok(())
    }

    fn finish(&mut self, sequence: Sequence, error: Option<String>) -> Result<()> {
        let ended = self.kv.finish(sequence.handle, error)?;
        self.events.push(Event::End { id: sequence.id, ended });
        Ok(())
    }
}

/// The token with the highest logit, and its log-probability.
fn likeliest(logits: &[f32]) -> (u32, f32) {
    let higher = |best: (u32, f32), next: (u32, f32)| if next.1 > best.1 { next } else { best };
    let (token, top) = (0..).zip(logits.iter().copied()).fold((0, f32::NEG_INFINITY), higher);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
    (token, -total.ln() as f32)
}
