//! The drivers for an engine that has one scheduler on each rank.

mod blocks;
mod leader;

use std::hash::{DefaultHasher, Hash, Hasher};

use kvrelay_core::{
    BlockId, CacheIdentity, CacheSpec, Error, Prompt, RankId, Result, TransferParams, ensure, error,
};
use leader::{Decisions, Leader, NewRequest};
use serde::{Deserialize, Serialize};

use crate::{Hello, Report, Scheduler, Stack, Step, Worker};

/// Names a lookup and its load, or a save or a handoff. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TransferId(u64);

/// What has become of a [`Replica`]'s call. Every rank gets the same outcomes in the same round.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Outcome {
    /// The lookup has ended, and the request could resume after this many tokens. The count includes
    /// the engine's own hit. Now [`load`](Replica::load) or [`release`](Replica::release).
    Hit(u32),
    /// The load's blocks have their KV on every rank.
    Loaded,
    /// The load's blocks hold nothing of use, and no rank writes to them any more.
    LoadFailed(Error),
    /// No rank reads the save's blocks any more. A tier may have declined or failed to keep them.
    SaveEnded,
    /// The save's tokens or blocks were wrong, and nothing has read them.
    SaveRefused(Error),
}

/// What one [`Replica`] sends to all ranks in one round, in any serde format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoundMessage {
    /// A hash of the rank's calls so far.
    calls: u64,
    report: Option<Report>,
    /// Only from rank 0.
    decisions: Option<Decisions>,
}

/// One rank's handle in an engine that repeats its scheduler on each rank, as SGLang and mistral.rs
/// do. Such schedulers must take the same decisions, so the ranks must agree on every hit.
///
/// Every rank makes the same calls in the same order, with the same block ids. Only rank 0 asks the
/// connectors, and the others learn its answers in *rounds*. While
/// [`has_pending_work`](Self::has_pending_work), each turn of the engine's loop all-gathers the ranks'
/// [`begin_round`](Self::begin_round) messages, and gives them to [`end_round`](Self::end_round).
///
/// There are no pins: the engine keeps a load's or a save's blocks until its [`Outcome`]. Blocks are
/// given as one list for each group, which **ends with the block of the last token** and may start
/// anywhere. For example, a window group lists only its last blocks, and a recurrent group lists the
/// one block with the state after that token.
///
/// A replica serves tiers, and handoffs in pull mode.
#[derive(Debug)]
pub struct Replica {
    // Declared first, so that the scheduler connectors are dropped before the worker's.
    leader: Option<Leader>,
    worker: Worker,
    ranks: usize,
    last_id: u64,
    calls: DefaultHasher,
    has_pending_work: bool,
}

impl Replica {
    /// Takes this rank's `worker`, and the [hello](Worker::hello) of every rank. Only rank 0 starts the
    /// scheduler connectors, so tell the other ranks if this fails there.
    pub fn new(
        stack: &Stack,
        cache: &CacheSpec,
        worker: Worker,
        hellos: Vec<Hello>,
    ) -> Result<Self> {
        ensure!(
            stack.connector().capabilities().decoder_lease().is_none(),
            Config,
            "an engine with a scheduler on each rank does not support bidirectional_kv_xfer"
        );
        let (ranks, leads) = (hellos.len(), worker.hello().rank == RankId::new(0));
        let cache = &kvrelay_core::driver::keeping_partial_windows(cache);
        let scheduler =
            leads.then(|| Scheduler::builder(stack, cache).build(hellos)).transpose()?;
        let leader = scheduler.map(Leader::new);
        Ok(Self {
            leader,
            worker,
            ranks,
            last_id: 0,
            calls: DefaultHasher::new(),
            has_pending_work: false,
        })
    }

    /// Looks for a hit of at most `at_most` tokens. The engine's own cache has the first
    /// `local_tokens`, and must keep them until the load has ended. `name` is for logs. On a decoder,
    /// `params` are the prefiller's: look up even a prompt that is cached whole, so that its lease ends.
    ///
    /// With [a prefix cache](CacheSpec::with_prefix_cache), a load fills the first block of each window
    /// from that block's start.
    pub fn lookup(
        &mut self,
        name: &str,
        prompt: Prompt,
        params: TransferParams,
        local_tokens: u32,
        at_most: u32,
    ) -> TransferId {
        let id = self.next_id();
        self.call(("lookup", prompt.tokens().len(), local_tokens, at_most), |leader| {
            leader.lookup(id, NewRequest { name, prompt, params }, local_tokens, at_most);
        });
        id
    }

    /// Loads a [hit](Outcome::Hit) into fresh `blocks`, for the tokens after the engine's own hit.
    pub fn load(&mut self, id: TransferId, blocks: &[Vec<BlockId>]) {
        self.call(("load", id, blocks), |leader| leader.load(id, blocks));
    }

    /// Gives up a lookup or its hit, which then has no further outcome. A load is cancelled, and
    /// still gets its outcome.
    pub fn release(&mut self, id: TransferId) {
        self.call(("release", id), |leader| leader.release(id));
    }

    /// Offers the tiers the first `tokens` tokens of `prompt` and `generated`, which are final in `blocks`.
    /// Tiers skip what they have, so a request may be offered again as it grows.
    pub fn save(
        &mut self,
        name: &str,
        prompt: Prompt,
        generated: &[u32],
        tokens: u32,
        blocks: &[Vec<BlockId>],
    ) -> TransferId {
        let id = self.next_id();
        self.call(("save", tokens, blocks), |leader| {
            let request = NewRequest { name, prompt, params: TransferParams::default() };
            leader.save(id, request, generated, tokens, blocks);
        });
        id
    }

    /// Like [`save`](Self::save), for a finished prefill whose `params` ask for a handoff. `tokens` must
    /// reach to where a decoder resumes, which is before the prompt's last token. To hand off less, cut the prompt.
    ///
    /// Rank 0 gets the params for the decoder. The [`Outcome::SaveEnded`] comes when the lease has ended.
    pub fn hand_off(
        &mut self,
        name: &str,
        prompt: Prompt,
        params: TransferParams,
        tokens: u32,
        blocks: &[Vec<BlockId>],
    ) -> (TransferId, Option<TransferParams>) {
        let (id, request) = (self.next_id(), NewRequest { name, prompt, params });
        let on_rank_0 = |leader: &mut Leader| leader.save(id, request, &[], tokens, blocks);
        (id, self.call(("hand_off", tokens, blocks), on_rank_0).flatten())
    }

    /// As [`Scheduler::reset`]. Rank 0's identity counts.
    pub fn reset(&mut self, identity: CacheIdentity) {
        self.call("reset", |leader| leader.scheduler.reset(identity));
    }

    /// Whether a round is due. Every rank gets the same answer, so idle ranks can skip the all-gather.
    pub fn has_pending_work(&self) -> bool {
        self.has_pending_work
    }

    /// This rank's message to all ranks. Make no other call before [`end_round`](Self::end_round).
    #[must_use = "every rank must get it"]
    pub fn begin_round(&mut self) -> RoundMessage {
        RoundMessage {
            calls: self.calls.finish(),
            report: self.worker.take_report(),
            decisions: self.leader.as_mut().map(Leader::decide),
        }
    }

    /// Takes every rank's message, in the order of the ranks. If the ranks' calls have differed, this
    /// fails on all of them, and no copy starts any more.
    ///
    /// Copies start when `wait` has returned, on another thread. It must wait for the work that the
    /// device has been given so far, as in [`Worker::end_step_after`]. On a CPU, pass `|| Ok(())`.
    pub fn end_round(
        &mut self,
        mut messages: Vec<RoundMessage>,
        wait: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<Vec<(TransferId, Outcome)>> {
        let (count, ranks) = (messages.len(), self.ranks);
        let decisions = messages.first_mut().and_then(|first| first.decisions.take());
        let Some(decisions) = decisions.filter(|_| count == ranks) else {
            return Err(error!(
                Misuse,
                "a round takes the messages of all {ranks} ranks, with rank 0's first, and has {count}"
            ));
        };
        if let Some(rank) = messages.iter().position(|it| it.calls != messages[0].calls) {
            return Err(error!(
                Misuse,
                "rank {rank} has made other calls than rank 0, or has given other blocks"
            ));
        }
        if let Some(leader) = &mut self.leader {
            let reports = messages.into_iter().filter_map(|message| message.report);
            reports.for_each(|report| leader.scheduler.handle_report(report));
        }
        if !decisions.steps.iter().all(Step::is_empty) {
            // A load starts once the step before its own has ended, and so after `wait` too.
            let [with_saves, with_loads] = decisions.steps;
            let fence = self.worker.begin_step(with_saves);
            self.worker.end_step_after(fence, wait);
            let fence = self.worker.begin_step(with_loads);
            self.worker.end_step_after(fence, || Ok(()));
        }
        self.has_pending_work = decisions.has_pending_work;
        Ok(decisions.outcomes)
    }

    /// The scheduler, for its counts and health. Only rank 0 has one.
    pub fn scheduler(&self) -> Option<&Scheduler> {
        self.leader.as_ref().map(|leader| &leader.scheduler)
    }

    fn next_id(&mut self) -> TransferId {
        self.last_id += 1;
        TransferId(self.last_id)
    }

    fn call<T>(
        &mut self,
        summary: impl Hash,
        on_rank_0: impl FnOnce(&mut Leader) -> T,
    ) -> Option<T> {
        summary.hash(&mut self.calls);
        self.has_pending_work = true;
        self.leader.as_mut().map(on_rank_0)
    }
}
