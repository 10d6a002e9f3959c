//! What a test can choose about a request, and what it can do to the engine between batches.

use kvrelay::{Prompt, Result, TransferParams};

use super::sequence::Sequence;
use super::tokens::TokenHashes;
use super::{CacheShape, Engine, RequestOutcome, Stage};

/// A prompt, with everything else that its KV depends on.
#[derive(Clone, Debug, Default)]
pub struct PromptSpec {
    /// The prompt's tokens.
    pub tokens: Vec<u32>,
    /// Appends this many tokens of the model's own answer, as the next turn of a conversation does.
    pub answered: u32,
    /// The request's `cache_salt`.
    pub salt: Option<String>,
    /// The name of a LoRA adapter.
    pub adapter: Option<String>,
    /// The first token of an image or other media item, and the item's digest.
    pub media: Option<(u32, u64)>,
}

/// What a conversation's next prompt adds to the last one.
#[derive(Clone, Debug)]
pub struct Turn {
    /// How many tokens of the model's own answer it repeats.
    pub answered: u32,
    /// The tokens that follow those.
    pub tokens: Vec<u32>,
}

impl PromptSpec {
    /// The prompt after `turns` of a conversation with the model of `shape`.
    #[must_use]
    pub fn continued(self, shape: &CacheShape, turns: impl IntoIterator<Item = Turn>) -> Self {
        let mut text = TokenHashes::new(shape, self);
        for turn in turns {
            for _ in 0..turn.answered {
                text.sample();
            }
            turn.tokens.into_iter().for_each(|token| text.push(token));
        }
        text.prompt().clone()
    }

    pub(super) fn to_prompt(&self) -> Prompt {
        let mut prompt = Prompt::new(&self.tokens);
        if let Some(salt) = &self.salt {
            prompt = prompt.salt(salt);
        }
        if let Some(adapter) = &self.adapter {
            prompt = prompt.adapter(adapter);
        }
        if let Some((at, digest)) = self.media {
            prompt = prompt.media(at, digest.to_be_bytes());
        }
        prompt
    }
}

/// Where a request waits until the test lets it go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueuePoint {
    /// It has been added to the driver, and not looked up.
    BeforeLookup,
    /// It has been looked up. It keeps its hit, unless the engine has a prefix cache, which could
    /// change meanwhile.
    AfterLookup,
}

/// How the engine treats one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestOptions {
    /// Where the request waits, if anywhere.
    pub queue: Option<QueuePoint>,
    /// How many times the engine looks the request up and drops the hit, before it takes one.
    pub hits_refused: u32,
    /// Takes at most this many tokens of the hit.
    pub max_hit: Option<u32>,
    /// Tokens that each step drafts and then rejects.
    pub rejected_drafts: u32,
}

/// A request to [add](Engine::add).
#[derive(Debug)]
pub struct NewRequest {
    /// The caller's number for the request, which its events carry.
    pub id: u64,
    /// The request id that the driver sees. It need not be unique.
    pub name: String,
    /// What to prefill.
    pub prompt: PromptSpec,
    /// How many tokens to generate.
    pub output_tokens: u32,
    /// The request's `kv_transfer_params`.
    pub params: TransferParams,
    /// Aborts the request after this many loads and steps, or at its end if that comes first.
    pub abort_after: Option<u32>,
    /// How the engine treats it.
    pub options: RequestOptions,
}

/// How far a live request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RequestState {
    /// It has no blocks yet.
    Waiting,
    /// It is queued with a hit of this many tokens.
    Offered(u32),
    /// It waits for its load.
    Loading,
    /// It is being computed.
    Running,
}

impl Engine {
    /// The engine's cache.
    pub fn shape(&self) -> &CacheShape {
        &self.shape
    }

    /// How far request `id` has come, or `None` if it has ended.
    pub fn request_state(&self, id: u64) -> Option<RequestState> {
        let active = &self.active[&self.key_of(id)?];
        Some(match (active.stage, &active.offered) {
            (Stage::Waiting, Some(hit)) => RequestState::Offered(hit.tokens()),
            (Stage::Waiting, None) => RequestState::Waiting,
            (Stage::Loading(_), _) => RequestState::Loading,
            (Stage::Running, _) => RequestState::Running,
        })
    }

    /// Changes where a request waits. `None` lets it go on.
    pub fn set_queue(&mut self, id: u64, queue: Option<QueuePoint>) {
        for active in self.active.values_mut().filter(|active| active.id == id) {
            active.options.queue = queue;
        }
    }

    /// Aborts a request, unless it has ended.
    pub fn abort(&mut self, id: u64) {
        if let Some(key) = self.key_of(id) {
            self.finish(key, RequestOutcome::Aborted);
        }
    }

    /// Frees a request's blocks and has it start over, unless it has ended.
    pub fn preempt(&mut self, id: u64) -> Result<()> {
        self.key_of(id).map_or(Ok(()), |key| self.start_over(key))
    }

    /// Forgets every cached block, so that the next hit must come from a connector.
    pub fn empty_prefix_cache(&mut self) {
        self.pool.forget_cached();
    }

    /// Loads other weights. Every request starts over, and the prefix cache is emptied.
    pub fn change_weights(&mut self, version: u32) -> Result<()> {
        self.shape.weights = version;
        for key in self.active.keys().copied().collect::<Vec<_>>() {
            self.start_over(key)?;
        }
        for active in self.active.values_mut() {
            active.sequence = Sequence::new(&self.shape, active.sequence.prompt().clone());
        }
        self.pool.forget_cached();
        self.scheduler.reset(self.shape.spec()?.identity().clone());
        Ok(())
    }

    /// Loads other weights under the same version, as an engine does that cannot name them.
    pub fn update_weights_in_place(&mut self) -> Result<()> {
        self.shape.unnamed_updates += 1;
        self.change_weights(self.shape.weights)
    }

    /// Whether there is a reason to schedule a batch. A caller that steps only then shows that the
    /// driver's `has_pending_work` is enough to make progress.
    pub fn must_step(&self) -> bool {
        self.has_requests()
            || self.scheduler.has_pending_work()
            || !self.checks.is_empty()
            || self.pool.has_poison()
    }

    /// How many loads failed midway and were resumed from their whole blocks.
    pub fn short_loads(&self) -> u64 {
        self.short_loads
    }

    /// How often a request lost its blocks and started over.
    pub fn preemptions(&self) -> u64 {
        self.counts.preemptions
    }

    /// Blocks that a request or a pin holds now.
    pub fn blocks_in_use(&self) -> usize {
        self.pool.in_use()
    }

    fn key_of(&self, id: u64) -> Option<u64> {
        self.active.iter().find(|(_, active)| active.id == id).map(|(key, _)| *key)
    }
}
