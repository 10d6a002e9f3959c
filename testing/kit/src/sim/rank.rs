//! One rank in its simulated process, with the messages in transit between it and its scheduler.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use kvrelay::{Hello, Report, Result, Stack, Step};
use kvrelay_testing_engine::{Batch, CacheShape, DeadMemory, Rank, Verification};

use super::device::SimulatedDevice;
use super::process::Process;

/// A slow rank takes one turn in this many.
const SLOWNESS: u32 = 6;
const REPORTS_REMEMBERED: usize = 16;
/// Enough turns for a rank's reads to notice that they are cancelled.
const TURNS_TO_STOP: u32 = 4;

/// Which of the delaying faults are on.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RankBehaviour {
    pub(super) slow: bool,
    pub(super) frozen: bool,
    pub(super) late_device: bool,
    pub(super) late_reports: bool,
    pub(super) repeats: bool,
}

pub(super) struct RankProcess {
    // Declared before the process, so that the connectors are dropped before their runtime.
    rank: Option<Rank>,
    process: Process,
    /// The pools that the rank has moved out of. A faulty connector may still use them.
    old_pools: Vec<DeadMemory>,
    pub(super) device: SimulatedDevice,
    pub(super) behaviour: RankBehaviour,
    batches: VecDeque<Batch>,
    last_step: Option<Step>,
    reports: Vec<Report>,
    old_reports: VecDeque<Report>,
}

impl RankProcess {
    pub(super) fn start(
        shape: &CacheShape,
        stack: &Stack,
        id: u32,
        process: Process,
        device: SimulatedDevice,
    ) -> Result<(Self, Hello)> {
        let rank =
            Rank::on_device(shape, &process.host(stack)?, id, device.real.clone(), device.clone())?;
        let hello = rank.worker.hello();
        let worker = Self {
            rank: Some(rank),
            process,
            old_pools: Vec::new(),
            device,
            behaviour: RankBehaviour::default(),
            batches: VecDeque::new(),
            last_step: None,
            reports: Vec::new(),
            old_reports: VecDeque::new(),
        };
        Ok((worker, hello))
    }

    pub(super) fn send(&mut self, batch: &Batch) {
        if self.rank.is_some() {
            self.batches.push_back(batch.clone());
        }
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.process.pass(time);
    }

    pub(super) fn finish_blocking_calls(&mut self) {
        self.process.finish_blocking_calls();
    }

    /// Returns the rank's new hello, unless it is dead.
    pub(super) fn move_pool(&mut self) -> Option<Result<Hello>> {
        let moved = self.rank.as_mut()?.move_pool(self.device.real.clone(), self.device.clone());
        Some(moved.map(|(hello, old)| {
            self.old_pools.push(old);
            hello
        }))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.batches.is_empty() && !self.rank.as_ref().is_some_and(Rank::has_queued)
    }

    /// Runs the batches that have arrived, and the rank's I/O. Returns whether there was a batch.
    pub(super) fn turn(&mut self, rng: &mut Rng, verification: &mut Verification) -> bool {
        let (busy, RankBehaviour { slow, frozen, late_device, repeats, .. }) =
            (!self.is_idle(), self.behaviour);
        let Some(rank) = self.rank.as_mut().filter(|_| !frozen) else { return false };
        if slow && rng.u32(..SLOWNESS) > 0 {
            return busy;
        }
        if self.batches.is_empty() {
            verification.add(rank.run_queued());
        }
        for batch in self.batches.drain(..) {
            let step = repeats.then(|| batch.step.clone());
            verification.add(rank.enqueue(batch, || self.process.turn()));
            if !late_device {
                verification.add(rank.run_queued());
            }
            for step in
                [std::mem::replace(&mut self.last_step, step.clone()), step].into_iter().flatten()
            {
                let fence = rank.worker.begin_step(step);
                rank.worker.end_step(fence);
            }
        }
        self.process.turn();
        self.reports.extend(rank.worker.take_report());
        busy
    }

    /// The reports that reach the scheduler now, and whether any of them is new.
    pub(super) fn deliver(&mut self, rng: &mut Rng) -> (Vec<Report>, bool) {
        let mut reports = if self.behaviour.late_reports {
            Vec::new()
        } else {
            std::mem::take(&mut self.reports)
        };
        let news = !reports.is_empty();
        if self.behaviour.repeats {
            self.old_reports.extend(reports.iter().cloned());
            self.old_reports.drain(..self.old_reports.len().saturating_sub(REPORTS_REMEMBERED));
            reports.extend(self.old_reports.iter().filter(|_| news || rng.u32(..16) == 0).cloned());
        }
        (reports, news)
    }

    pub(super) fn kill(&mut self) -> Option<DeadMemory> {
        self.device.kill();
        self.batches.clear();
        let dead_memory = self.rank.take().map(Rank::die);
        // A read that is dropped in flight leaks its pool, which a real death would free.
        for _ in 0..TURNS_TO_STOP {
            self.process.turn();
        }
        self.process.kill();
        dead_memory
    }
}
