//! What becomes final, and the saves and leases that read it.

use kvrelay_core::connector::{Finish, JobResult, Progress, Save, SchedulerConnector};
use kvrelay_core::job::Piece;
use kvrelay_core::{Coverage, RequestId, Result, Retention, TransferParams, ensure, error};

use super::blocks::{BlockFinder, coverage_of};
use super::holds::{Hold, PoolShare};
use super::ledger::Purpose;
use super::request::{Phase, Tracked};
use super::{BlockTables, Deadline, Pins, Request, Scheduler, Snapshot, Usage};
use crate::messages::{JobId, JobKind, JobSpec};

/// Why a request has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It ran to its end. Only such a request is handed off.
    Completed,
    /// It was aborted, or it failed.
    Aborted,
}

/// What [`Scheduler::request_finished`] leaves the engine with.
#[derive(Debug, Default)]
#[must_use = "the engine must put the pins on before it frees the request's blocks"]
#[non_exhaustive]
pub struct Farewell {
    /// The blocks that are still needed.
    pub pins: Pins,
    /// What to return to the router, after a prefill that is handed off.
    pub kv_transfer_params: Option<TransferParams>,
    /// Where its prompt came from, unless it never ran.
    pub usage: Option<Usage>,
}

/// What can be read of a request during one call.
struct Readable<'a> {
    coverage: Coverage,
    snapshots: Vec<Piece>,
    tables: &'a dyn BlockTables,
}

impl Scheduler {
    /// Declares that after the step being scheduled, the request's first `tokens` tokens and the
    /// `snapshots` are final. Drafts are not final until they are accepted.
    ///
    /// Call it before freeing the blocks that a window leaves in this step.
    pub fn computed(
        &mut self,
        request: &Request,
        tokens: u32,
        tables: &dyn BlockTables,
        snapshots: &[Snapshot],
    ) -> Result<Pins> {
        self.with_request(request, |this, tracked| {
            let (before, len) = (tracked.attempt.position, tracked.len());
            ensure!(tracked.attempt.phase == Phase::Running, Misuse, "request {} is computed before its load has started and ended", request.id());
            ensure!((before..=len).contains(&tokens), Misuse, "{tokens} tokens are declared final, and must be from {before} to the request's {len}");
            let snapshots = snapshots.iter().map(|snapshot| snapshot.piece(&this.cache, tokens)).collect::<Result<_>>()?;

            this.count_first_run(tracked);
            let attempt = &mut tracked.attempt;
            attempt.filled.extend(this.cache.groups().filter(|(_, group)| !group.is_recurrent()).map(|(id, _)| (id, before..tokens)));
            (attempt.position, attempt.final_after) = (tokens, this.next_step.id);
            if !attempt.stale {
                let readable = this.readable(tracked, before, snapshots, tables);
                this.keep_for_handoff(tracked, &readable);
                let savable = tracked.limits.savable(&readable.coverage);
                let progress = Progress::new(before..tokens, savable.as_ref().unwrap_or(&readable.coverage));
                let saves = this.root.computed(&tracked.view, &progress);
                this.start_saves(tracked, saves, &readable);
            }
            Ok(this.holds.take_pins())
        })
    }

    /// Ends a request, in whatever state it is. `states` are its running recurrent states, which
    /// are final now. Put the pins on, then free its blocks as usual.
    pub fn request_finished(
        &mut self,
        request: Request,
        ending: Ending,
        tables: &dyn BlockTables,
        states: &[Snapshot],
    ) -> Farewell {
        // Another scheduler's handle is dropped here, which aborts its request over there.
        if let Err(error) = self.tracked(&request) {
            kvrelay_core::error_limited!(%error, "a request could not be finished");
            return Farewell::default();
        }
        let id = request.id();
        request.defuse();
        self.finish(id, ending, Some((tables, states)))
    }

    pub(super) fn finish_dropped(&mut self, id: RequestId) {
        let _no_pins = self.finish(id, Ending::Aborted, None);
        self.aborted.push(id);
    }

    fn finish(
        &mut self,
        id: RequestId,
        ending: Ending,
        blocks: Option<(&dyn BlockTables, &[Snapshot])>,
    ) -> Farewell {
        let Some(mut tracked) = self.requests.remove(&id) else { return Farewell::default() };
        tracked.finishing = true;
        let _entered = tracked.span.clone().entered();
        let attempt = &tracked.attempt;
        let readable = match blocks.filter(|_| attempt.phase == Phase::Running && !attempt.stale) {
            Some((tables, states)) => {
                let check = |state: &Snapshot| {
                    state.piece(&self.cache, attempt.position).inspect_err(
                        |error| kvrelay_core::error_limited!(%error, "a final state is ignored"),
                    )
                };
                self.readable(
                    &tracked,
                    attempt.position,
                    states.iter().flat_map(check).collect(),
                    tables,
                )
            }
            None => Readable { coverage: Coverage::new(), snapshots: Vec::new(), tables: &() },
        };
        let ready = |resume: &u32| {
            ending == Ending::Completed
                && self.accepts_jobs()
                && readable.coverage.covers(&self.cache.needs(*resume))
        };
        let handoff = tracked.handoff.map(|point| point.resume).filter(ready);

        let savable = tracked.limits.savable(&readable.coverage).filter(|_| handoff.is_none());
        let finish = Finish::new(savable.as_ref().unwrap_or(&readable.coverage), handoff);
        let parting = self.root.request_finished(&tracked.view, &finish);
        self.start_saves(&mut tracked, parting.saves, &readable);
        self.end_attempt(&mut tracked, "the request has finished");
        if ending == Ending::Completed && parting.params.is_empty() {
            self.count_missed_handoff(&tracked);
        }
        Farewell {
            pins: self.holds.take_pins(),
            kv_transfer_params: Some(parting.params).filter(|params| !params.is_empty()),
            usage: tracked.usage,
        }
    }

    /// An engine that is about to compute from `position` still has all that it needs there.
    fn readable<'a>(
        &self,
        tracked: &Tracked,
        position: u32,
        snapshots: Vec<Piece>,
        tables: &'a dyn BlockTables,
    ) -> Readable<'a> {
        let mut coverage = tracked.attempt.filled.clone();
        for (id, group) in self.cache.groups() {
            coverage.remove(id, 0..group.needs(position).start);
        }
        coverage.extend(coverage_of(&snapshots).chain(coverage_of(&tracked.attempt.kept)));
        Readable { coverage, snapshots, tables }
    }

    fn find_blocks(
        &self,
        tracked: &Tracked,
        readable: &Readable<'_>,
        wanted: &Coverage,
    ) -> Result<Vec<Piece>> {
        BlockFinder {
            cache: &self.cache,
            known: [&tracked.attempt.kept, &readable.snapshots],
            tables: readable.tables,
        }
        .pieces(wanted)
    }

    /// The decoder resumes a token or more back, where a window reaches blocks that this engine
    /// frees before the request finishes.
    fn keep_for_handoff(&mut self, tracked: &mut Tracked, readable: &Readable<'_>) {
        let Some(point) = tracked.handoff else { return };
        let fleeting =
            self.cache.groups().filter(|(_, group)| group.retention() != Retention::Full);
        let mut wanted: Coverage = fleeting
            .flat_map(|(id, group)| {
                readable
                    .coverage
                    .group(id)
                    .within(group.needs(point.resume))
                    .map(move |tokens| (id, tokens))
            })
            .collect();
        wanted.subtract(&coverage_of(&tracked.attempt.kept).collect());
        match self.find_blocks(tracked, readable, &wanted) {
            Ok(pieces) => {
                self.holds.extend(&mut tracked.attempt.kept_hold, &pieces);
                tracked.attempt.kept.extend(pieces);
            }
            Err(error) => {
                kvrelay_core::error_limited!(%error, "the blocks that a decoder will need are gone")
            }
        }
    }

    /// Tries the saves that were waiting, then the `new` ones. A try costs time in the save's
    /// blocks, so those that wait behind one that finds no room get theirs in a later call.
    fn start_saves(&mut self, tracked: &mut Tracked, new: Vec<Save>, readable: &Readable<'_>) {
        let mut blocked = false;
        for save in std::mem::take(&mut tracked.attempt.waiting_saves) {
            if blocked && readable.coverage.covers(&save.coverage) {
                tracked.attempt.waiting_saves.push(save);
                continue;
            }
            let could_fit = PoolShare::of(&self.cache, &save.coverage) <= self.save_budget();
            let waits = self.try_save(tracked, save, readable);
            blocked |= waits && could_fit && !tracked.finishing;
        }
        let root = self.root.source;
        for save in new {
            self.try_save(tracked, save.of_child(root), readable);
        }
    }

    fn save_budget(&self) -> PoolShare {
        PoolShare::fraction(self.settings.save_hold_fraction)
    }

    /// Starts a save, drops it, or leaves it waiting for the budget. Returns whether it waits.
    fn try_save(&mut self, tracked: &mut Tracked, save: Save, readable: &Readable<'_>) -> bool {
        match self.admit(tracked, &save, readable) {
            Ok(Some((pieces, hold))) => self.launch_save(tracked, save, pieces, hold),
            Ok(None) => {
                tracked.attempt.waiting_saves.push(save);
                return true;
            }
            Err(error) => self.drop_save(tracked.view.id(), save, &error.to_string()),
        }
        false
    }

    /// The blocks of a save with their hold, or `None` if it must wait for the budget.
    fn admit(
        &mut self,
        tracked: &Tracked,
        save: &Save,
        readable: &Readable<'_>,
    ) -> Result<Option<(Vec<Piece>, Hold)>> {
        ensure!(self.accepts_jobs(), Stopped, "the engine starts no jobs now");
        ensure!(
            !save.source.is_some_and(|source| self.broken.contains(&source)),
            Unavailable,
            "its connector is out of service"
        );
        ensure!(
            readable.coverage.covers(&save.coverage),
            Unavailable,
            "what it would read is not in the request's blocks"
        );
        ensure!(
            save.lease.is_some() || tracked.limits.allow_saving(&save.coverage),
            Stopped,
            "it reaches past the request's max_offload_tokens"
        );
        let pieces = self.find_blocks(tracked, readable, &save.coverage)?;
        let hold = match save.lease {
            Some(_) => Some(self.holds.take(&pieces)),
            None => self.holds.take_for_save(&self.cache, &pieces, self.save_budget()),
        };
        Ok(hold.map(|hold| (pieces, hold)))
    }

    fn launch_save(&mut self, tracked: &Tracked, save: Save, pieces: Vec<Piece>, hold: Hold) {
        let id = JobId(self.new_id());
        let purpose = match save.lease {
            Some((lease, life)) => Purpose::Lease {
                hold,
                lease,
                deadline: self.set_deadline(life, Deadline::Lease(id)),
            },
            None => Purpose::Save { hold },
        };
        let spec = JobSpec {
            id,
            kind: JobKind::Save { sealed: tracked.finishing },
            source: save.source.unwrap_or(self.root.source),
            request: tracked.view.name().to_owned(),
            after: tracked.attempt.final_after,
            pieces,
            payload: save.task.payload,
        };
        self.launch(spec, tracked.view.id(), purpose, save.task.memo);
    }

    pub(super) fn drop_save(&mut self, request: RequestId, save: Save, why: &str) {
        let source = save.source.unwrap_or(self.root.source);
        self.stats.saves_dropped += 1;
        self.hub.link(source).count("saves_dropped", 1);
        tracing::debug!(%request, connector = self.name(source), why, "a save is dropped");
        self.tell_outcome(source, request, JobResult::Discarded, save.task.memo);
    }

    fn count_missed_handoff(&mut self, tracked: &Tracked) {
        let reason = match tracked.view.params().flag(TransferParams::DO_REMOTE_DECODE) {
            Ok(false) => return,
            Ok(true) if self.cache.handoff_point(tracked.view.prompt_len()).is_none() => return,
            Ok(true) if tracked.handoff.is_none() => {
                error!(Unavailable, "no connector in the stack hands off")
            }
            Ok(true) => error!(
                Unavailable,
                "what the decoder needs was not there when the request finished"
            ),
            Err(malformed) => malformed,
        };
        self.stats.handoffs_missed += 1;
        self.meters.handoffs_missed.increment(1);
        kvrelay_core::warn_limited!(request = tracked.view.name(), %reason, "a request asked to be handed off and was not");
    }
}
