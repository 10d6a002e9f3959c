//! One simulated engine: its scheduler in one process, and each rank in another.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use kvrelay::connector::{Connector, Status};
use kvrelay::memory::Device;
use kvrelay::{Error, ErrorKind, RankId, Result};
use kvrelay_testing_engine::{CacheShape, DeadMemory, Engine, Verification};
use parking_lot::Mutex;

use super::device::SimulatedDevice;
use super::event::RankFault;
use super::monitor::Monitor;
use super::probe::{Controls, JobAction, Probe};
use super::process::Process;
use super::rank::RankProcess;
use super::setup::Setup;
use super::waiting::load_timeout;

pub(super) struct Node {
    // Declared before the process, so that the connectors are dropped before their runtime.
    pub(super) engine: Engine,
    process: Process,
    workers: Vec<RankProcess>,
    pub(super) controls: Arc<Mutex<Controls>>,
    pub(super) frozen: bool,
    /// A panic or the death of a rank was injected, which only a restart undoes.
    pub(super) needs_restart: bool,
    /// The serialised size of the largest of its ranks' hellos.
    pub(super) hello_bytes: usize,
}

impl Node {
    pub(super) fn start(
        shape: &CacheShape,
        connector: Box<dyn Connector>,
        setup: &Setup,
        device: &Arc<dyn Device>,
        monitor: &Arc<Monitor>,
        rng: &mut Rng,
    ) -> Result<Self> {
        let probe = || Probe {
            connector: connector.clone(),
            controls: Arc::default(),
            monitor: monitor.clone(),
        };
        // Faults apply to the first of two twins, so that the other can take over.
        let (first, twin) = (probe(), probe());
        let controls = first.controls.clone();
        let stack = setup
            .placement
            .stack(first, twin)
            .with_load_timeout(load_timeout(&connector.capabilities()));
        let mut start_process = || {
            Process::start(
                Duration::from_secs(3600 * rng.u64(..1000)),
                setup.pauses_tokio,
                monitor.clone(),
            )
        };

        let ranks = (0..shape.ranks()).map(|id| {
            monitor.heartbeat();
            RankProcess::start(
                shape,
                &stack,
                id,
                start_process()?,
                SimulatedDevice::new(device.clone(), monitor.clone()),
            )
        });
        let (workers, hellos): (Vec<_>, Vec<_>) = ranks.collect::<Result<_>>()?;
        let sizes =
            hellos.iter().map(|hello| rmp_serde::to_vec(hello).map_or(0, |bytes| bytes.len()));
        let hello_bytes = sizes.max().unwrap_or(0);
        let process = start_process()?;
        let engine = Engine::new(shape, &process.host(&stack)?, hellos)?;
        Ok(Self {
            engine,
            process,
            workers,
            controls,
            frozen: false,
            needs_restart: false,
            hello_bytes,
        })
    }

    /// One turn of the scheduler and of every rank. Returns whether anything moved.
    pub(super) fn turn(&mut self, rng: &mut Rng, verification: &mut Verification) -> Result<bool> {
        if self.frozen {
            return Ok(false);
        }
        self.process.turn();
        let (mut moved, mut reports) = (false, Vec::new());
        for worker in &mut self.workers {
            let (more, news) = worker.deliver(rng);
            reports.extend(more);
            moved |= news;
        }
        rng.shuffle(&mut reports);
        for report in reports {
            self.engine.scheduler.handle_report(report);
        }

        if self.engine.must_step()
            && let Some(batch) = self.engine.schedule()?
        {
            for worker in &mut self.workers {
                worker.send(&batch);
            }
            self.engine.complete(Verification::default())?;
            moved = true;
        }
        let (first, count) = (rng.usize(..self.workers.len()), self.workers.len());
        for place in first..first + count {
            moved |= self.workers[place % count].turn(rng, verification);
        }
        Ok(moved)
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.process.pass(time);
        for worker in &mut self.workers {
            worker.pass(time);
        }
    }

    pub(super) fn finish_blocking_calls(&mut self) {
        for worker in &mut self.workers {
            worker.finish_blocking_calls();
        }
    }

    pub(super) fn move_pools(&mut self) -> Result<()> {
        let hellos =
            self.workers.iter_mut().filter_map(RankProcess::move_pool).collect::<Result<_>>()?;
        self.engine.scheduler.attach(hellos)
    }

    pub(super) fn is_settled(&self) -> bool {
        !self.engine.must_step()
            && self.engine.blocks_in_use() == 0
            && self.workers.iter().all(RankProcess::is_idle)
    }

    /// Turns a fault on or off, on one rank or on all. Returns the memory of the ranks that it
    /// kills.
    pub(super) fn set_fault(
        &mut self,
        rank: Option<u32>,
        fault: RankFault,
        on: bool,
    ) -> Vec<DeadMemory> {
        let mut dead_memory = Vec::new();
        let count = self.workers.len() as u32;
        let workers = (0..).zip(&mut self.workers);
        for (id, worker) in workers.filter(|(id, _)| rank.is_none_or(|rank| rank % count == *id)) {
            let while_on = |job_action| if on { job_action } else { JobAction::Run };
            match fault {
                RankFault::StallLoads => {
                    self.controls.lock().rank(id).loads = while_on(JobAction::Stall)
                }
                RankFault::StallSaves => {
                    self.controls.lock().rank(id).saves = while_on(JobAction::Stall)
                }
                RankFault::FailLoad => {
                    self.controls.lock().rank(id).loads = while_on(JobAction::Fail)
                }
                RankFault::FailSave => {
                    self.controls.lock().rank(id).saves = while_on(JobAction::FailOne)
                }
                RankFault::FailEverySave => {
                    self.controls.lock().rank(id).saves = while_on(JobAction::Fail)
                }
                RankFault::FailCopy(after) => worker.device.fail_after(on.then_some(after)),
                RankFault::Slow => worker.behaviour.slow = on,
                RankFault::Frozen => worker.behaviour.frozen = on,
                RankFault::LateDevice => worker.behaviour.late_device = on,
                RankFault::LateReports => worker.behaviour.late_reports = on,
                RankFault::Repeats => worker.behaviour.repeats = on,
                RankFault::Panic => self.controls.lock().rank(id).panics = on,
                RankFault::Dead if on => {
                    dead_memory.extend(worker.kill());
                    self.engine.scheduler.rank_gone(RankId::new(id));
                }
                RankFault::Dead => {}
            }
        }
        self.needs_restart |= matches!(fault, RankFault::Panic | RankFault::Dead);
        self.controls.lock().resume_jobs();
        dead_memory
    }

    pub(super) fn copies(&self) -> u64 {
        self.workers.iter().map(|worker| worker.device.copies()).max().unwrap_or(0)
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = &SimulatedDevice> {
        self.workers.iter().map(|worker| &worker.device)
    }

    /// Why a connector cannot serve, if one cannot. A panic is preferred to other errors.
    pub(super) fn health_error(&self) -> Option<Error> {
        let connectors = self.engine.scheduler.health().connectors;
        let errors = connectors.into_iter().filter_map(|connector| match connector.status {
            Status::NotReady(error) | Status::Unhealthy(error) => {
                Some(error.in_connector(&connector.name))
            }
            _ => None,
        });
        errors.min_by_key(|error| error.kind() != ErrorKind::Panicked)
    }

    /// Ends the engine without telling its peers.
    pub(super) fn kill(mut self) -> Vec<DeadMemory> {
        self.process.kill();
        self.workers.iter_mut().filter_map(RankProcess::kill).collect()
    }
}
