//! One rank in its process, with the line between it and its scheduler.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use kvrelay::{Hello, Report, Result, Stack, Step};
use kvrelay_testing_engine::{Batch, Findings, Rank, Remains, Shape};

use super::device::SimulatedDevice;
use super::process::Process;

/// A slow rank takes one turn in so many.
const SLOWNESS: u32 = 6;
const REPORTS_REMEMBERED: usize = 16;
/// Enough for a rank's reads to notice that they are called off.
const TURNS_TO_STOP: u32 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Habits {
    pub(super) slow: bool,
    pub(super) frozen: bool,
    pub(super) late_device: bool,
    pub(super) late_reports: bool,
    pub(super) repeats: bool,
}

pub(super) struct Station {
    // Declared before the process, so that the connectors go before their runtime.
    rank: Option<Rank>,
    process: Process,
    pub(super) device: SimulatedDevice,
    pub(super) habits: Habits,
    batches: VecDeque<Batch>,
    last_step: Option<Step>,
    reports: Vec<Report>,
    old_reports: VecDeque<Report>,
}

impl Station {
    pub(super) fn start(
        shape: &Shape,
        stack: &Stack,
        id: u32,
        process: Process,
        device: SimulatedDevice,
    ) -> Result<(Self, Hello)> {
        let rank =
            Rank::on_device(shape, &process.host(stack)?, id, device.real.clone(), device.clone())?;
        let hello = rank.worker.hello();
        let station = Self {
            rank: Some(rank),
            process,
            device,
            habits: Habits::default(),
            batches: VecDeque::new(),
            last_step: None,
            reports: Vec::new(),
            old_reports: VecDeque::new(),
        };
        Ok((station, hello))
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

    pub(super) fn is_idle(&self) -> bool {
        self.batches.is_empty() && !self.rank.as_ref().is_some_and(Rank::has_queued)
    }

    /// Runs what it has been sent, and its I/O. Says whether there was anything to run.
    pub(super) fn turn(&mut self, rng: &mut Rng, findings: &mut Findings) -> bool {
        let (busy, Habits { slow, frozen, late_device, repeats, .. }) =
            (!self.is_idle(), self.habits);
        let Some(rank) = self.rank.as_mut().filter(|_| !frozen) else { return false };
        if slow && rng.u32(..SLOWNESS) > 0 {
            return busy;
        }
        if self.batches.is_empty() {
            findings.add(rank.run_queued());
        }
        for batch in self.batches.drain(..) {
            let step = repeats.then(|| batch.step.clone());
            findings.add(rank.enqueue(batch, || self.process.turn()));
            if !late_device {
                findings.add(rank.run_queued());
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
        let mut reports =
            if self.habits.late_reports { Vec::new() } else { std::mem::take(&mut self.reports) };
        let news = !reports.is_empty();
        if self.habits.repeats {
            self.old_reports.extend(reports.iter().cloned());
            self.old_reports.drain(..self.old_reports.len().saturating_sub(REPORTS_REMEMBERED));
            reports.extend(self.old_reports.iter().filter(|_| news || rng.u32(..16) == 0).cloned());
        }
        (reports, news)
    }

    pub(super) fn kill(&mut self) -> Option<Remains> {
        self.device.kill();
        self.batches.clear();
        let remains = self.rank.take().map(Rank::die);
        // A read that is dropped in flight leaks its pool, which a real death would free.
        (0..TURNS_TO_STOP).for_each(|_| self.process.turn());
        self.process.kill();
        remains
    }
}
