//! Saves and leases: the jobs that read a request's KV once it is final.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use kvrelay_core::connector::{JobResult, SchedulerConnector};
use kvrelay_core::driver::{self, FinishAnswer, SourcedSave};
use kvrelay_core::job::Piece;
use kvrelay_core::{Coverage, GroupId, Result, Retention, TransferParams, ensure, error};

use super::blocks::{BlockFinder, BlockTables, Snapshot, coverage_of};
use super::holds::{Hold, PoolShare};
use super::jobs::{EndedJob, NewJob, Purpose};
use super::leases::Leases;
use super::request::RequestState;
use super::results::FinishReason;
use super::shared::Shared;
use crate::messages::{JobId, JobKind};

/// The largest share of the pool that a prefill pins for blocks that only help the decoder's prefix
/// cache. The engine has not counted on those pins, and a small pool would stall on them.
const MOST_FOR_PREFIX_CACHE: f64 = 0.125;

/// What can be read of a request during one call of the engine.
struct Readable<'a> {
    coverage: Coverage,
    snapshots: Vec<Piece>,
    tables: &'a dyn BlockTables,
    /// The request has finished, so the engine writes to none of its blocks any more.
    sealed: bool,
}

impl<'a> Readable<'a> {
    /// An engine that is about to compute from `position` still has all that it needs there.
    fn at(
        position: u32,
        snapshots: Vec<Piece>,
        tables: &'a dyn BlockTables,
        request: &RequestState,
        shared: &Shared,
    ) -> Self {
        let mut coverage = request.attempt.filled.clone();
        // An engine may report only some decoding steps, and has then freed more of a window since
        // `position`. In a prefill or a step of one token, a missing block is the engine's mistake.
        let may_have_moved_on = request.attempt.position > request.view.prompt_len()
            && request.attempt.position != position + 1;
        for (id, group) in shared.cache.groups() {
            let (size, mut first) = (group.block_size(), group.needs(position).start);
            if shared.cache.has_prefix_cache() {
                first = first / size * size;
            }
            let slides = !group.is_recurrent() && group.retention() != Retention::Full;
            while slides
                && may_have_moved_on
                && first < request.attempt.position
                && tables.block(id, first / size).is_none()
            {
                first = (first / size + 1) * size;
            }
            coverage.remove(id, group.sinks(position).end..first);
        }
        coverage.extend(coverage_of(&snapshots));
        coverage.extend(coverage_of(&request.attempt.kept_for_handoff));
        Self { coverage, snapshots, tables, sealed: false }
    }

    fn pieces(
        &self,
        wanted: &Coverage,
        request: &RequestState,
        shared: &Shared,
    ) -> Result<Vec<Piece>> {
        let known = [&request.attempt.kept_for_handoff[..], &self.snapshots];
        BlockFinder { cache: &shared.cache, known, tables: self.tables }.pieces(wanted)
    }
}

struct RunningSave {
    hold: Hold,
    began: Instant,
}

#[derive(Default)]
pub(super) struct Saves {
    saves: BTreeMap<JobId, RunningSave>,
    pub(super) leases: Leases,
}

impl Saves {
    /// Records that the request's first `tokens` tokens and the `snapshots` are final after the
    /// step being scheduled, and starts the saves that connectors then ask for.
    pub(super) fn computed(
        &mut self,
        tokens: u32,
        tables: &dyn BlockTables,
        snapshots: &[Snapshot],
        request: &mut RequestState,
        shared: &mut Shared,
    ) -> Result<()> {
        let attention = shared.cache.groups().filter(|(_, group)| !group.is_recurrent());
        let filled =
            Vec::from_iter(attention.map(|(id, _)| (id, request.attempt.position..tokens)));
        self.declare(tokens, filled, tables, snapshots, request, shared)
    }

    /// As [`computed`](Self::computed), if only `filled` has been added to the request's blocks.
    pub(super) fn declare(
        &mut self,
        tokens: u32,
        filled: impl IntoIterator<Item = (GroupId, Range<u32>)>,
        tables: &dyn BlockTables,
        snapshots: &[Snapshot],
        request: &mut RequestState,
        shared: &mut Shared,
    ) -> Result<()> {
        let (id, before, len) = (request.view.id(), request.attempt.position, request.len());
        ensure!(
            request.attempt.running,
            Misuse,
            "request {id} is computed before its load has started and ended"
        );
        ensure!(
            (before..=len).contains(&tokens),
            Misuse,
            "{tokens} tokens are declared final, and must be from {before} to the request's {len}"
        );
        let snapshots = snapshots.iter().map(|snapshot| snapshot.piece(&shared.cache, tokens));
        let snapshots = snapshots.collect::<Result<_>>()?;

        request.count_run(shared);
        let attempt = &mut request.attempt;
        attempt.filled.extend(filled);
        (attempt.position, attempt.final_after) = (tokens, shared.jobs.step_id());
        if attempt.stale {
            return Ok(());
        }
        let readable = Readable::at(before, snapshots, tables, request, shared);
        keep_for_handoff(&readable, request, shared);
        let savable = request.limits.savable(&readable.coverage);
        let root = &mut shared.connectors.root;
        let handoff = request.handoff.map(|point| point.resume);
        let saves =
            root.computed(&request.view, &driver::progress(before..tokens, &savable, handoff));
        self.start_all(SourcedSave::all(root.source, saves), &readable, request, shared);
        Ok(())
    }

    /// Tells the connectors that a request has finished, and starts their last saves and leases.
    /// `blocks` are its tables and final recurrent states, unless its handle was dropped.
    pub(super) fn request_finished(
        &mut self,
        reason: FinishReason,
        blocks: Option<(&dyn BlockTables, &[Snapshot])>,
        request: &mut RequestState,
        shared: &mut Shared,
    ) -> Option<TransferParams> {
        let attempt = &request.attempt;
        let readable = match blocks.filter(|_| attempt.running && !attempt.stale) {
            Some((tables, states)) => {
                let mut pieces = Vec::new();
                for state in states {
                    match state.piece(&shared.cache, attempt.position) {
                        Ok(piece) => pieces.push(piece),
                        Err(error) => {
                            kvrelay_core::error_limited!(%error, "a final state is ignored")
                        }
                    }
                }
                Readable {
                    sealed: true,
                    ..Readable::at(attempt.position, pieces, tables, request, shared)
                }
            }
            None => Readable {
                coverage: Coverage::new(),
                snapshots: Vec::new(),
                tables: &(),
                sealed: true,
            },
        };
        let handoff = request.handoff.map(|point| point.resume).filter(|resume| {
            reason == FinishReason::Completed
                && shared.accepts_jobs()
                && readable.coverage.covers(&shared.cache.needs(*resume))
        });
        let ran_to_its_end = reason == FinishReason::Completed
            && shared.accepts_jobs()
            && !readable.coverage.is_empty();
        let end = ran_to_its_end.then(|| {
            let step = shared.cache.resume_step();
            request.attempt.position.min(request.view.tokens_with_keys()) / step * step
        });
        // A lease needs the whole prompt, whatever the request's `max_offload_tokens`.
        let savable = request.limits.savable(&readable.coverage);
        let available = if handoff.is_some() { &readable.coverage } else { &*savable };
        let root = &mut shared.connectors.root;
        let answer = root.request_finished(&request.view, &driver::finish(available, handoff, end));
        let FinishAnswer { saves, params } = FinishAnswer::new(root.source, answer);
        self.start_all(saves, &readable, request, shared);
        if reason == FinishReason::Completed && params.is_empty() {
            count_missed_handoff(request, shared);
        }
        (!params.is_empty()).then_some(params)
    }

    /// Tries the saves that were waiting for the budget, then the `new` ones.
    fn start_all(
        &mut self,
        new: Vec<SourcedSave>,
        readable: &Readable<'_>,
        request: &mut RequestState,
        shared: &mut Shared,
    ) {
        // A try takes time for each block of the save. So once a waiting save finds the budget
        // full, those behind it are left for a later call, if there will be one.
        let mut budget_is_full = false;
        for save in std::mem::take(&mut request.attempt.waiting_saves) {
            if budget_is_full && readable.coverage.covers(&save.coverage) {
                request.attempt.waiting_saves.push(save);
                continue;
            }
            let could_fit = PoolShare::of(&shared.cache, &save.coverage) <= budget(shared);
            if let Some(waiting) = self.try_start(save, readable, request, shared) {
                request.attempt.waiting_saves.push(waiting);
                budget_is_full |= could_fit && !readable.sealed;
            }
        }
        for save in new {
            let waiting = self.try_start(save, readable, request, shared);
            request.attempt.waiting_saves.extend(waiting);
        }
    }

    /// Starts a save or drops it. A save that has to wait for the budget is given back.
    fn try_start(
        &mut self,
        save: SourcedSave,
        readable: &Readable<'_>,
        request: &RequestState,
        shared: &mut Shared,
    ) -> Option<SourcedSave> {
        let pieces = match check_save(&save, readable, request, shared) {
            Ok(pieces) => pieces,
            Err(error) => {
                shared.connectors.drop_saves(&request.view, [save], &error.to_string());
                return None;
            }
        };
        let budget = budget(shared);
        let hold = match save.lease {
            Some(_) => Some(shared.holds.acquire(&pieces)),
            None => shared.holds.acquire_for_save(&shared.cache, &pieces, budget),
        };
        let Some(hold) = hold else { return Some(save) };
        let job = NewJob {
            purpose: match save.lease {
                Some(terms) if terms.on_decoder => Purpose::DecoderLease,
                Some(_) => Purpose::Lease,
                None => Purpose::Save,
            },
            kind: JobKind::Save { sealed: readable.sealed },
            source: save.source,
            request: request.view.id(),
            request_name: request.view.name(),
            after: request.attempt.final_after,
            pieces,
            task: save.task,
        };
        let job = shared.jobs.start(job, &shared.metrics);
        if let Some(lease) = save.lease {
            let unfinished = (!readable.sealed).then(|| request.view.id());
            self.leases.add(job, save.source, lease, hold, unfinished, shared);
        } else {
            self.saves.insert(job, RunningSave { hold, began: shared.clock.now() });
        }
        None
    }

    /// Unpins the job's blocks, and tells its connector.
    pub(super) fn job_ended(&mut self, job: EndedJob, shared: &mut Shared) {
        if let Some(save) = self.saves.remove(&job.id) {
            shared.holds.release_save(&shared.cache, save.hold);
        }
        self.leases.job_ended(job.id, shared);
        let result = job.failure.map_or(JobResult::Done, |failure| failure.job_result());
        shared.connectors.job_ended(job.source, job.request, result, job.memo);
    }

    /// Whether a running save began less than `save_wait_s` ago.
    pub(super) fn has_recent_save(&self, shared: &Shared) -> bool {
        self.saves.last_key_value().is_some_and(|(_, newest)| {
            shared.clock.now().saturating_duration_since(newest.began) < shared.settings.save_wait
        })
    }
}

fn budget(shared: &Shared) -> PoolShare {
    PoolShare::fraction(shared.settings.save_hold_fraction)
}

/// The blocks that a save would read, or why the save cannot run.
fn check_save(
    save: &SourcedSave,
    readable: &Readable<'_>,
    request: &RequestState,
    shared: &Shared,
) -> Result<Vec<Piece>> {
    ensure!(shared.accepts_jobs(), Stopped, "the engine starts no jobs now");
    ensure!(
        shared.connectors.is_in_service(save.source),
        Unavailable,
        "its connector is out of service"
    );
    ensure!(
        readable.coverage.covers(&save.coverage),
        Unavailable,
        "what it would read is not in the request's blocks"
    );
    ensure!(
        save.lease.is_some() || request.limits.allow_saving(&save.coverage),
        Stopped,
        "it reaches past the request's max_offload_tokens"
    );
    readable.pieces(&save.coverage, request, shared)
}

/// Pins the window and state blocks that the decoder will need. The decoder resumes a token or
/// more before the prompt's end, and the prefiller frees some of those blocks before it finishes.
fn keep_for_handoff(readable: &Readable<'_>, request: &mut RequestState, shared: &mut Shared) {
    let Some(point) = request.handoff else { return };
    let mut needs = shared.cache.needs(point.resume);
    let earlier = driver::for_any_decoder(&shared.cache, point.resume);
    if PoolShare::of(&shared.cache, &earlier) <= PoolShare::fraction(MOST_FOR_PREFIX_CACHE) {
        needs.extend(earlier.iter());
    }
    let mut wanted = Coverage::new();
    for (id, needed) in needs.iter() {
        if shared.cache.group(id).is_some_and(|group| group.retention() != Retention::Full) {
            wanted.extend(readable.coverage.group(id).within(needed).map(|tokens| (id, tokens)));
        }
    }
    wanted.subtract(&coverage_of(&request.attempt.kept_for_handoff).collect());
    match readable.pieces(&wanted, request, shared) {
        Ok(pieces) => {
            shared.holds.extend(&mut request.attempt.handoff_hold, &pieces);
            request.attempt.kept_for_handoff.extend(pieces);
        }
        Err(error) => {
            kvrelay_core::error_limited!(%error, "the blocks that a decoder will need are gone")
        }
    }
}

fn count_missed_handoff(request: &RequestState, shared: &mut Shared) {
    let view = &request.view;
    let reason = match view.params().flag(TransferParams::DO_REMOTE_DECODE) {
        Ok(false) => return,
        // The decoder computes so short a prompt itself.
        Ok(true) if driver::handoff_point(&shared.cache, view.prompt_len()).is_none() => return,
        Ok(true) if request.handoff.is_none() => {
            error!(Unavailable, "no connector in the stack hands off")
        }
        Ok(true) => {
            error!(Unavailable, "what the decoder needs was not there when the request finished")
        }
        Err(malformed) => malformed,
    };
    shared.metrics.handoffs_missed.increment();
    kvrelay_core::warn_limited!(request = view.name(), operation = "lease", %reason, "a request asked to be handed off and was not");
}
