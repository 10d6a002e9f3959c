//! Makes one batch: first come, first served, with chunked prefill and preemption.

use std::time::Duration;

use kvrelay::{Coverage, FailurePolicy, Hit, LoadResult, Result, Snapshot, Verdict, error};

use super::rank::Work;
use super::{Active, Batch, Engine, QueuePoint, RequestEvent, RequestOutcome, Stage, pin};

/// A batch that is being filled.
struct PendingBatch {
    batch: Batch,
    tokens_left: u32,
}

impl Engine {
    /// The next batch, unless there is nothing to do. Every rank must execute it before
    /// [`complete`](Self::complete) and any other call.
    pub fn schedule(&mut self) -> Result<Option<Batch>> {
        let due = self.requests_where(|active| active.abort_after == Some(0));
        for key in due {
            self.finish(key, RequestOutcome::Aborted);
        }
        self.take_finished()?;

        let mut pending = PendingBatch {
            batch: Batch::default(),
            tokens_left: self.shape.config.max_step_tokens.get_u32(),
        };
        let mut has_room = true;
        for key in self.requests_where(|active| active.stage == Stage::Running) {
            has_room &= self.run(key, &mut pending)?;
        }
        for key in self.requests_where(|active| active.stage == Stage::Waiting) {
            if !has_room || pending.tokens_left == 0 {
                break;
            }
            has_room = self.leaves_room_for_saves() && self.admit(key, &mut pending)?;
        }

        self.checks.extend(self.pool.take_audit());
        let batch = Batch {
            first: std::mem::take(&mut self.checks),
            poison: self.pool.take_poison(),
            step: self.scheduler.build_step(),
            ..pending.batch
        };
        let changes_the_pool =
            !batch.step.is_empty() || !batch.poison.is_empty() || !batch.work.is_empty();
        self.audited &= !changes_the_pool;
        Ok((changes_the_pool || !batch.first.is_empty()).then_some(batch))
    }

    fn requests_where(&self, wanted: impl Fn(&Active) -> bool) -> Vec<u64> {
        self.active.iter().filter(|(_, active)| wanted(active)).map(|(key, _)| *key).collect()
    }

    fn take_finished(&mut self) -> Result<()> {
        let finished = self.scheduler.get_finished();
        for verdict in finished.loads {
            self.apply(verdict)?;
        }
        for pin in finished.unpins {
            self.pool.release(pin.block);
        }
        Ok(())
    }

    fn apply(&mut self, verdict: Verdict) -> Result<()> {
        let Some((&key, active)) =
            self.active.iter_mut().find(|(_, active)| active.stage == Stage::Loading(verdict.load))
        else {
            return Ok(());
        };
        match verdict.result {
            LoadResult::Complete(tokens) if tokens == active.sequence.position => {
                active.stage = Stage::Running;
                self.checks.append(&mut active.sequence.checks);
            }
            LoadResult::Short(tokens)
                if self.shape.config.short_loads && active.sequence.can_resume_after(tokens) =>
            {
                active.sequence.resume_after(tokens);
                active.stage = Stage::Running;
                self.checks.append(&mut active.sequence.checks);
                self.short_loads += 1;
            }
            LoadResult::Failed(_, FailurePolicy::Recompute) => {
                active.sequence.release(&mut self.pool);
                active.stage = Stage::Waiting;
            }
            LoadResult::Failed(error, FailurePolicy::Fail) => {
                self.finish(key, RequestOutcome::Failed(error.to_string()))
            }
            other => {
                return Err(error!(
                    Misuse,
                    "a load of {} tokens ended as {other:?}", active.sequence.position
                ));
            }
        }
        Ok(())
    }

    /// Gives a running request its next step. Returns whether the pool had room without preempting.
    fn run(&mut self, key: u64, pending: &mut PendingBatch) -> Result<bool> {
        let mut had_room = true;
        loop {
            let Some(active) = self
                .active
                .get(&key)
                .filter(|active| active.stage == Stage::Running && pending.tokens_left > 0)
            else {
                return Ok(had_room);
            };
            let end = active.target().min(active.sequence.position + pending.tokens_left);
            if active.sequence.blocks_to_reach(end) <= self.pool.free() {
                return self.step(key, end, pending).map(|()| had_room);
            }
            had_room = false;
            let lacking = active.sequence.blocks_to_reach(end) - self.pool.free();
            self.scheduler.give_up_decoder_leases(lacking);
            if self.awaits_frees() {
                return Ok(false);
            }
            self.preempt_youngest()?;
        }
    }

    /// Whether to wait for pinned blocks instead of preempting. Exact counts matter more here than
    /// latency, so the engine waits for any job that may still end.
    fn awaits_frees(&self) -> bool {
        // The leases of a streamed prefill end only after that prefill.
        let is_streaming = self.is_push
            && self
                .active
                .values()
                .any(|active| active.is_prefill && active.stage == Stage::Running);
        let may_end = self.scheduler.has_pending_work() && !is_streaming;
        self.scheduler.frees_expected()
            || (may_end && self.scheduler.stats().jobs_in_quarantine == 0)
    }

    fn preempt_youngest(&mut self) -> Result<()> {
        let running = self.requests_where(|active| active.stage == Stage::Running);
        let victim = running.into_iter().rfind(|key| !self.in_batch.contains(key));
        victim.map_or(Ok(()), |key| self.start_over(key))
    }

    pub(super) fn start_over(&mut self, key: u64) -> Result<()> {
        let Some(victim) = self.active.get_mut(&key) else { return Ok(()) };
        self.scheduler.preempt(&victim.request)?;
        victim.sequence.release(&mut self.pool);
        (victim.stage, victim.offered) = (Stage::Waiting, None);
        self.counts.preemptions += 1;
        Ok(())
    }

    fn step(&mut self, key: u64, end: u32, pending: &mut PendingBatch) -> Result<()> {
        let Some(active) = self.active.get_mut(&key) else { return Ok(()) };
        let start = active.sequence.position;
        if let Some(local) = active.uncounted_local.take() {
            self.events.push((active.id, RequestEvent::Resumed(start)));
            let usage = &mut self.counts.usage;
            usage.prompt_tokens += u64::from(active.target());
            usage.local_cache_hit += u64::from(local);
            usage.external_kv_transfer += u64::from(start - local);
            usage.local_compute += u64::from(active.target() - start);
        }
        let mut snapshots = active.sequence.advance(&mut self.pool, end, &mut pending.batch.work);
        let step_time = Duration::from_millis(self.shape.config.step_ms.get());
        if start < active.prompt_len && !step_time.is_zero() {
            pending.batch.work.push(Work::TakeAtLeast(step_time));
        }
        if self.shape.has_drafter() && end == active.sequence.len() {
            let is_at_end = |snapshot: &mut Snapshot| snapshot.position() == end;
            active.accepted.snapshots.extend(snapshots.extract_if(.., is_at_end));
        }
        // With a drafter the driver never sees a draft: the last token's key would then cover the
        // draft, which its KV does not depend on.
        let drafting = end == active.sequence.len() && !self.shape.has_drafter();
        let drafts = if drafting { active.options.rejected_drafts } else { 0 };
        if drafts > 0 {
            self.scheduler.append_tokens(&active.request, &vec![u32::MAX; drafts as usize])?;
        }
        pin(
            &mut self.pool,
            self.scheduler.computed(&active.request, end, &active.sequence, &snapshots)?,
        );
        if drafts > 0 {
            self.scheduler.rewind(&active.request, end)?;
        }
        pending.tokens_left -= end - start;
        active.abort_after = active.abort_after.map(|left| left.saturating_sub(1));
        self.in_batch.push(key);
        if start + 1 == end {
            self.add_drafts(key, pending);
        }
        Ok(())
    }

    /// Adds the drafter's tokens to a decoding step, as far as the batch and the pool have room.
    fn add_drafts(&mut self, key: u64, pending: &mut PendingBatch) {
        let Some(active) = self.active.get_mut(&key) else { return };
        let sequence = &mut active.sequence;
        let generated = sequence.len() - active.prompt_len;
        // The step samples one token after the last draft that it accepts.
        let wanted = active.output_tokens.saturating_sub(generated + 1);
        let drafts = self.shape.speculative_tokens().min(wanted).min(pending.tokens_left);
        let is_decoding = generated > 0 && sequence.position == sequence.len();
        if is_decoding && drafts > 0 && sequence.blocks_for_drafts(drafts) <= self.pool.free() {
            let verified = sequence.verify_drafts(&mut self.pool, drafts, &mut pending.batch.work);
            active.accepted.tokens = verified.tokens;
            active.accepted.snapshots.extend(verified.snapshots);
            pending.tokens_left -= drafts;
            let accepted = active.accepted.tokens.len() as u64;
            self.counts.drafts_accepted += accepted;
            self.counts.drafts_rejected += u64::from(drafts) - accepted;
        }
    }

    /// Whether half of the pool fits one more request, beside the admitted ones and the blocks that
    /// finished requests have left pinned. If so, no save exceeds the driver's budget.
    fn leaves_room_for_saves(&self) -> bool {
        if !self.reserves_for_saves || !self.awaits_frees() {
            return true;
        }
        let admitted = || self.active.values().filter(|active| active.stage != Stage::Waiting);
        let left_behind = self
            .pool
            .in_use()
            .saturating_sub(admitted().map(|active| active.sequence.blocks_held()).sum());
        // Decoder leases are no saves, and are given up when their blocks are needed.
        let left_behind =
            (left_behind as u64).saturating_sub(self.scheduler.stats().decoder_lease_pins);
        (admitted().count() as u64 + 1) * self.shape.request_blocks + left_behind
            <= u64::from(self.shape.num_blocks / 2)
    }

    /// The hit that a waiting request can start with now, and what the prefix cache has of its
    /// prompt.
    fn find_hit(&mut self, key: u64) -> Result<Option<(Hit, Coverage)>> {
        let Some(active) = self.active.get_mut(&key) else { return Ok(None) };
        if active.options.queue == Some(QueuePoint::BeforeLookup) {
            return Ok(None);
        }
        let local = if self.shape.config.prefix_caching {
            active.sequence.local_coverage(&self.pool)
        } else {
            Coverage::new()
        };
        let hit = match active.offered.take().filter(|_| !self.shape.config.prefix_caching) {
            Some(hit) => hit,
            None => loop {
                match self.scheduler.lookup(&active.request, &local)? {
                    None => return Ok(None),
                    Some(_) if active.options.hits_refused > 0 => active.options.hits_refused -= 1,
                    Some(hit) => {
                        break match active.options.max_hit {
                            Some(tokens) => hit.at_most(tokens),
                            None => hit,
                        };
                    }
                }
            },
        };
        if active.options.queue == Some(QueuePoint::AfterLookup) {
            active.offered = Some(hit);
            return Ok(None);
        }
        Ok(Some((hit, local)))
    }

    /// Starts a waiting request, or its load. Returns whether the pool had room.
    fn admit(&mut self, key: u64, pending: &mut PendingBatch) -> Result<bool> {
        let Some((hit, local)) = self.find_hit(key)? else { return Ok(true) };
        let Some(active) = self.active.get_mut(&key) else { return Ok(true) };
        if let Some(reason) = self.scheduler.refusal(&active.request, &hit)? {
            self.finish(key, RequestOutcome::Failed(reason.to_string()));
            return Ok(true);
        }
        let step_end = active.target().min(hit.tokens() + pending.tokens_left);
        if let Err(lacking) = active.sequence.admit(&self.shape, &mut self.pool, &hit, step_end) {
            self.scheduler.give_up_decoder_leases(lacking);
            return Ok(false);
        }
        active.uncounted_local =
            active.uncounted_local.map(|_| active.sequence.local_hit(&local, hit.tokens()));
        let started = self.scheduler.start_load(&active.request, hit, &active.sequence)?;
        pin(&mut self.pool, started.pins);
        active.stage = started.load.map_or(Stage::Running, Stage::Loading);
        match started.load {
            Some(_) => active.abort_after = active.abort_after.map(|left| left.saturating_sub(1)),
            None => {
                self.checks.append(&mut active.sequence.checks);
                self.step(key, step_end, pending)?;
            }
        }
        Ok(true)
    }
}
