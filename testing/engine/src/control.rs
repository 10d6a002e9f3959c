//! What a test can choose about a request, and do to it between batches.

use kvrelay::{Prompt, Result, TransferParams};

use super::sequence::Sequence;
use super::{Engine, Fate, Stage};

/// All of a request that its KV depends on.
#[derive(Clone, Debug, Default)]
pub struct Words {
    pub tokens: Vec<u32>,
    /// So many tokens follow them that are the model's own answer.
    pub answered: u32,
    pub salt: Option<String>,
    pub adapter: Option<String>,
    /// Its first token, and a digest.
    pub media: Option<(u32, u64)>,
}

impl Words {
    pub(super) fn prompt(&self) -> Prompt {
        let prompt = self.salt.iter().fold(Prompt::new(&self.tokens), Prompt::salt);
        let prompt = self.adapter.iter().fold(prompt, Prompt::adapter);
        self.media
            .iter()
            .fold(prompt, |prompt, (at, digest)| prompt.media(*at, digest.to_be_bytes()))
    }
}

/// Where a request waits until it is let go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    BeforeLookup,
    /// It keeps its hit, unless the engine has a prefix cache that could change meanwhile.
    AfterLookup,
}

/// How the engine treats one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handling {
    pub queue: Option<Queue>,
    /// Hits that are looked up and turned down before the one that is taken.
    pub hits_refused: u32,
    pub max_hit: Option<u32>,
    /// Tokens that each step drafts and then rejects.
    pub rejected_drafts: u32,
}

#[derive(Debug)]
pub struct Order {
    pub id: u64,
    pub name: String,
    pub words: Words,
    pub output_tokens: u32,
    pub params: TransferParams,
    pub abort_after: Option<u32>,
    pub handling: Handling,
}

/// How far a live request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Waiting,
    /// It is queued with a hit of so many tokens.
    Offered(u32),
    Loading,
    Running,
}

impl Engine {
    pub fn standing(&self, id: u64) -> Option<Standing> {
        let active = &self.active[&self.key_of(id)?];
        Some(match (active.stage, &active.offered) {
            (Stage::Waiting, Some(hit)) => Standing::Offered(hit.tokens()),
            (Stage::Waiting, None) => Standing::Waiting,
            (Stage::Loading(_), _) => Standing::Loading,
            (Stage::Running, _) => Standing::Running,
        })
    }

    pub fn set_queue(&mut self, id: u64, queue: Option<Queue>) {
        for active in self.active.values_mut().filter(|active| active.id == id) {
            active.handling.queue = queue;
        }
    }

    pub fn abort(&mut self, id: u64) {
        self.key_of(id).into_iter().for_each(|key| self.finish(key, Fate::Aborted));
    }

    pub fn preempt(&mut self, id: u64) -> Result<()> {
        self.key_of(id).map_or(Ok(()), |key| self.start_over(key))
    }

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
            active.sequence = Sequence::new(&self.shape, active.sequence.words().clone());
        }
        self.pool.forget_cached();
        self.scheduler.reset(self.shape.spec()?.identity().clone());
        Ok(())
    }

    /// Whether an engine that steps only when it must would step.
    pub fn must_step(&self) -> bool {
        self.has_requests()
            || self.scheduler.has_pending_work()
            || !self.checks.is_empty()
            || self.pool.has_poison()
    }

    pub fn short_loads(&self) -> u64 {
        self.short_loads
    }

    pub fn preemptions(&self) -> u64 {
        self.tally.preemptions
    }

    pub fn blocks_in_use(&self) -> usize {
        self.pool.in_use()
    }

    fn key_of(&self, id: u64) -> Option<u64> {
        self.active.iter().find(|(_, active)| active.id == id).map(|(key, _)| *key)
    }
}
