//! One engine: its scheduler in a process, and a station for each rank.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use kvrelay::connector::{Connector, Status};
use kvrelay::memory::Device;
use kvrelay::{Error, ErrorKind, RankId, Result};
use kvrelay_testing_engine::{Engine, Findings, Remains, Shape};
use parking_lot::Mutex;

use super::device::SimulatedDevice;
use super::event::RankFault;
use super::monitor::Watch;
use super::probe::{Controls, Probe, Treatment};
use super::process::Process;
use super::rank::Station;
use super::setup::Setup;
use super::waiting::load_timeout;

pub(super) struct Node {
    // Declared before the process, so that the connectors go before their runtime.
    pub(super) engine: Engine,
    process: Process,
    stations: Vec<Station>,
    pub(super) controls: Arc<Mutex<Controls>>,
    pub(super) frozen: bool,
    /// The simulator has done it harm that only a restart undoes.
    pub(super) maimed: bool,
    /// The bytes of its largest hello.
    pub(super) hello_bytes: usize,
}

impl Node {
    pub(super) fn start(
        shape: &Shape,
        connector: Box<dyn Connector>,
        setup: &Setup,
        device: &Arc<dyn Device>,
        watch: &Arc<Watch>,
        rng: &mut Rng,
    ) -> Result<Self> {
        let probe = || Probe {
            connector: connector.clone(),
            controls: Arc::default(),
            watch: watch.clone(),
        };
        // Faults strike the first of two twins, so that the other can take over.
        let (first, twin) = (probe(), probe());
        let controls = first.controls.clone();
        let stack = setup
            .placement
            .stack(first, twin)
            .with_load_timeout(load_timeout(&connector.capabilities()));
        let mut start_process =
            || Process::start(Duration::from_secs(3600 * rng.u64(..1000)), setup.pauses_tokio);

        let ranks = (0..shape.ranks()).map(|id| {
            watch.beat();
            Station::start(
                shape,
                &stack,
                id,
                start_process()?,
                SimulatedDevice::new(device.clone(), watch.clone()),
            )
        });
        let (stations, hellos): (Vec<_>, Vec<_>) = ranks.collect::<Result<_>>()?;
        let sizes =
            hellos.iter().map(|hello| rmp_serde::to_vec(hello).map_or(0, |bytes| bytes.len()));
        let hello_bytes = sizes.max().unwrap_or(0);
        let process = start_process()?;
        let engine = Engine::new(shape, &process.host(&stack)?, hellos)?;
        Ok(Self { engine, process, stations, controls, frozen: false, maimed: false, hello_bytes })
    }

    /// One turn of the scheduler and of every rank. Says whether anything moved.
    pub(super) fn turn(&mut self, rng: &mut Rng, findings: &mut Findings) -> Result<bool> {
        if self.frozen {
            return Ok(false);
        }
        self.process.turn();
        let (mut moved, mut reports) = (false, Vec::new());
        for station in &mut self.stations {
            let (more, news) = station.deliver(rng);
            reports.extend(more);
            moved |= news;
        }
        rng.shuffle(&mut reports);
        reports.into_iter().for_each(|report| self.engine.scheduler.handle_report(report));

        if self.engine.must_step()
            && let Some(batch) = self.engine.schedule()?
        {
            self.stations.iter_mut().for_each(|station| station.send(&batch));
            self.engine.complete(Findings::default())?;
            moved = true;
        }
        let (first, count) = (rng.usize(..self.stations.len()), self.stations.len());
        for place in first..first + count {
            moved |= self.stations[place % count].turn(rng, findings);
        }
        Ok(moved)
    }

    pub(super) fn pass(&mut self, time: Duration) {
        self.process.pass(time);
        self.stations.iter_mut().for_each(|station| station.pass(time));
    }

    pub(super) fn finish_blocking_calls(&mut self) {
        self.stations.iter_mut().for_each(Station::finish_blocking_calls);
    }

    pub(super) fn is_at_rest(&self) -> bool {
        !self.engine.must_step()
            && self.engine.blocks_in_use() == 0
            && self.stations.iter().all(Station::is_idle)
    }

    /// Turns a fault on or off, on one rank or on all. Returns the memory of those that it kills.
    pub(super) fn set_fault(
        &mut self,
        rank: Option<u32>,
        fault: RankFault,
        on: bool,
    ) -> Vec<Remains> {
        let mut remains = Vec::new();
        let count = self.stations.len() as u32;
        let stations = (0..).zip(&mut self.stations);
        for (id, station) in stations.filter(|(id, _)| rank.is_none_or(|rank| rank % count == *id))
        {
            let treat = |treatment| if on { treatment } else { Treatment::Run };
            match fault {
                RankFault::StallLoads => {
                    self.controls.lock().rank(id).loads = treat(Treatment::Stall)
                }
                RankFault::StallSaves => {
                    self.controls.lock().rank(id).saves = treat(Treatment::Stall)
                }
                RankFault::FailLoad => self.controls.lock().rank(id).loads = treat(Treatment::Fail),
                RankFault::FailSave => {
                    self.controls.lock().rank(id).saves = treat(Treatment::FailOne)
                }
                RankFault::FailCopy(after) => station.device.fail_after(on.then_some(after)),
                RankFault::Slow => station.habits.slow = on,
                RankFault::Frozen => station.habits.frozen = on,
                RankFault::LateDevice => station.habits.late_device = on,
                RankFault::LateReports => station.habits.late_reports = on,
                RankFault::Repeats => station.habits.repeats = on,
                RankFault::Panic => self.controls.lock().rank(id).panics = on,
                RankFault::Dead if on => {
                    remains.extend(station.kill());
                    self.engine.scheduler.rank_gone(RankId::new(id));
                }
                RankFault::Dead => {}
            }
        }
        self.maimed |= matches!(fault, RankFault::Panic | RankFault::Dead);
        self.controls.lock().resume_jobs();
        remains
    }

    pub(super) fn copies(&self) -> u64 {
        self.stations.iter().map(|station| station.device.copies()).max().unwrap_or(0)
    }

    /// Why a connector cannot serve, a panic first.
    pub(super) fn ailment(&self) -> Option<Error> {
        let connectors = self.engine.scheduler.health().connectors;
        let errors = connectors.into_iter().filter_map(|connector| match connector.status {
            Status::NotReady(error) | Status::Unhealthy(error) => {
                Some(error.in_connector(&connector.name))
            }
            _ => None,
        });
        errors.min_by_key(|error| error.kind() != ErrorKind::Panicked)
    }

    /// Ends it with no word to its peers.
    pub(super) fn kill(mut self) -> Vec<Remains> {
        self.process.kill();
        self.stations.iter_mut().filter_map(Station::kill).collect()
    }
}
