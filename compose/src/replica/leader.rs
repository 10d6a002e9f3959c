//! Rank 0's part of a replica, which turns the engine's calls into the scheduler's.
//!
//! No call returns an error, since the other ranks could not take the same branch. Errors become outcomes.

use std::collections::BTreeMap;
use std::mem::take;

use kvrelay_core::{
    BlockId, CacheSpec, Coverage, Error, Prompt, RequestId, Result, TransferParams, ensure, error,
};
use serde::{Deserialize, Serialize};

use super::blocks::LastBlocks;
use super::{Outcome, TransferId};
use crate::scheduler::from_block_starts;
use crate::{FinishReason, Hit, LoadResult, Request, Scheduler, Step};

/// What rank 0 tells all ranks in one round.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Decisions {
    pub(super) steps: [Step; 2],
    pub(super) outcomes: Vec<(TransferId, Outcome)>,
    pub(super) has_pending_work: bool,
}

pub(super) struct NewRequest<'a> {
    pub(super) name: &'a str,
    pub(super) prompt: Prompt,
    pub(super) params: TransferParams,
}

#[derive(Debug)]
struct Lookup {
    /// The engine's id of the request, for the log.
    name: String,
    request: Request,
    local_tokens: u32,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    Asking {
        at_most: u32,
    },
    Answered(Hit),
    ToLoad(Hit, Vec<Vec<BlockId>>),
    /// With the tokens that the load must fill.
    Loading(Coverage),
}

#[derive(Debug)]
pub(super) struct Leader {
    lookups: BTreeMap<TransferId, Lookup>,
    /// Each is told once its request, if it has one, has no job left.
    outcomes: Vec<(TransferId, Outcome, Option<RequestId>)>,
    pub(super) scheduler: Scheduler,
}

impl Leader {
    pub(super) fn new(scheduler: Scheduler) -> Self {
        Self { lookups: BTreeMap::new(), outcomes: Vec::new(), scheduler }
    }

    pub(super) fn lookup(
        &mut self,
        id: TransferId,
        NewRequest { name, prompt, params }: NewRequest<'_>,
        local_tokens: u32,
        at_most: u32,
    ) {
        match self.scheduler.add_request(name, prompt, params) {
            Ok(request) => {
                let stage = Stage::Asking { at_most };
                self.lookups
                    .insert(id, Lookup { name: name.to_owned(), request, local_tokens, stage });
            }
            Err(error) => self.miss(id, name, local_tokens, &error),
        }
    }

    pub(super) fn load(&mut self, id: TransferId, blocks: &[Vec<BlockId>]) {
        match self.lookups.remove(&id) {
            Some(Lookup { name, request, local_tokens, stage: Stage::Answered(hit) }) => {
                let stage = Stage::ToLoad(hit, blocks.to_vec());
                self.lookups.insert(id, Lookup { name, request, local_tokens, stage });
            }
            other => {
                let failure = Outcome::LoadFailed(error!(Misuse, "there is no hit to load"));
                let request = other.map(|lookup| self.finish(lookup));
                self.outcomes.push((id, failure, request));
            }
        }
    }

    pub(super) fn release(&mut self, id: TransferId) {
        let Some(lookup) = self.lookups.remove(&id) else { return };
        let is_load = matches!(lookup.stage, Stage::ToLoad(..) | Stage::Loading(_));
        let request = self.finish(lookup);
        if is_load {
            let failure = Outcome::LoadFailed(error!(Stopped, "the load was released"));
            self.outcomes.push((id, failure, Some(request)));
        }
    }

    pub(super) fn save(
        &mut self,
        id: TransferId,
        NewRequest { name, prompt, params }: NewRequest<'_>,
        generated: &[u32],
        tokens: u32,
        blocks: &[Vec<BlockId>],
    ) -> Option<TransferParams> {
        let start = || -> Result<_> {
            let blocks = LastBlocks::new(self.scheduler.cache(), tokens, blocks)?;
            let (filled, states) = blocks.contents(self.scheduler.cache(), tokens);
            let request = self.scheduler.add_request(name, prompt, params)?;
            self.scheduler.append_tokens(&request, generated)?;
            self.scheduler.save_cached(&request, tokens, filled, &blocks, &states)?;
            // The engine keeps the blocks, so the pins are of no use.
            let (id, reason) = (request.id(), FinishReason::Completed);
            Ok((id, self.scheduler.request_finished(request, reason, &blocks, &states)))
        };
        match start() {
            Ok((request, finished)) => {
                self.outcomes.push((id, Outcome::SaveEnded, Some(request)));
                finished.kv_transfer_params
            }
            Err(error) => {
                kvrelay_core::error_limited!(request = name, %error, "a save is refused");
                self.outcomes.push((id, Outcome::SaveRefused(error), None));
                None
            }
        }
    }

    pub(super) fn decide(&mut self) -> Decisions {
        let verdicts = self.scheduler.get_finished().loads;
        let mut results =
            BTreeMap::from_iter(verdicts.into_iter().map(|it| (it.request, it.result)));
        let with_saves = self.scheduler.build_step();
        for (id, lookup) in take(&mut self.lookups) {
            let result = results.remove(&lookup.request.id());
            self.advance(id, lookup, result);
        }
        let with_loads = self.scheduler.build_step();

        let busy = self.scheduler.requests_with_jobs();
        let told = self.outcomes.extract_if(.., |(.., it)| it.is_none_or(|it| !busy.contains(&it)));
        let outcomes = told.map(|(id, outcome, _)| (id, outcome)).collect();
        let has_pending_work = self.scheduler.has_pending_work()
            || !self.outcomes.is_empty()
            || self.lookups.values().any(|lookup| !matches!(lookup.stage, Stage::Answered(_)));
        Decisions { steps: [with_saves, with_loads], outcomes, has_pending_work }
    }

    /// Takes a lookup as far as it can go. `result` is that of its load, if the load has just ended.
    fn advance(&mut self, id: TransferId, lookup: Lookup, result: Option<LoadResult>) {
        let Lookup { name, request, local_tokens, stage } = lookup;
        // The next stage, or else the load's outcome.
        let next = match (stage, result) {
            (Stage::Asking { at_most }, _) => match self.ask(&request, local_tokens, at_most) {
                Ok(None) => Ok(Stage::Asking { at_most }),
                Ok(Some(hit)) => {
                    self.outcomes.push((id, Outcome::Hit(hit.tokens().max(local_tokens)), None));
                    Ok(Stage::Answered(hit))
                }
                Err(error) => return self.miss(id, &name, local_tokens, &error),
            },
            (Stage::ToLoad(hit, blocks), _) => {
                let wanted = whole_blocks(self.scheduler.cache(), &hit.missing());
                let blocks = LastBlocks::new(self.scheduler.cache(), hit.tokens(), &blocks);
                match blocks.and_then(|it| self.scheduler.start_load(&request, hit, &it)) {
                    Ok(started) if started.load.is_some() => Ok(Stage::Loading(wanted)),
                    Ok(_) => Err(Outcome::Loaded),
                    Err(error) => Err(Outcome::LoadFailed(error)),
                }
            }
            (Stage::Loading(_), Some(LoadResult::Failed(error, _))) => {
                Err(Outcome::LoadFailed(error))
            }
            (Stage::Loading(wanted), Some(_)) => {
                let checked = self.check_filled(&request, &wanted);
                Err(checked.map_or_else(Outcome::LoadFailed, |()| Outcome::Loaded))
            }
            (waiting, _) => Ok(waiting),
        };
        match next {
            Ok(stage) => {
                drop(self.lookups.insert(id, Lookup { name, request, local_tokens, stage }))
            }
            Err(outcome) => {
                let request = self.finish_request(request, local_tokens);
                self.outcomes.push((id, outcome, Some(request)));
            }
        }
    }

    fn ask(&mut self, request: &Request, local_tokens: u32, at_most: u32) -> Result<Option<Hit>> {
        let cache = self.scheduler.cache();
        let local = whole_blocks(cache, &cache.needs(local_tokens));
        let Some(hit) = self.scheduler.lookup(request, &local)? else { return Ok(None) };
        let mut hit = hit.at_most(at_most);
        loop {
            let mut loaded = hit.missing();
            let wanted = whole_blocks(self.scheduler.cache(), &loaded);
            loaded.extend(hit.for_prefix_cache().iter());
            if loaded.covers(&wanted) {
                return Ok(Some(hit));
            }
            let shorter = hit.tokens() - 1;
            hit = hit.at_most(shorter);
        }
    }

    /// To the scheduler a load is complete without the tokens before a window.
    fn check_filled(&mut self, request: &Request, wanted: &Coverage) -> Result<()> {
        let filled = self.scheduler.filled(request)?;
        let has = |(id, tokens)| {
            self.scheduler.cache().group(id).is_some_and(|group| group.is_recurrent())
                || filled.group(id).contains(&tokens)
        };
        ensure!(wanted.iter().all(has), Unavailable, "a window's first block has arrived in part");
        Ok(())
    }

    fn miss(&mut self, id: TransferId, name: &str, local_tokens: u32, error: &Error) {
        kvrelay_core::error_limited!(request = name, operation = "lookup", %error, "a lookup is refused");
        self.outcomes.push((id, Outcome::Hit(local_tokens), None));
    }

    fn finish(&mut self, lookup: Lookup) -> RequestId {
        self.finish_request(lookup.request, lookup.local_tokens)
    }

    fn finish_request(&mut self, request: Request, local_tokens: u32) -> RequestId {
        let id = request.id();
        self.scheduler.finish_lookup(request, local_tokens);
        id
    }
}

/// `tokens` from the start of each first block, if the engine caches whole blocks.
fn whole_blocks(cache: &CacheSpec, tokens: &Coverage) -> Coverage {
    if cache.has_prefix_cache() { from_block_starts(cache, tokens) } else { tokens.clone() }
}
