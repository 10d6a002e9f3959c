//! Runs a scenario. This file is the router: it sends each request to a prefiller, and passes
//! what comes back to a decoder.

mod events;
mod fleet;
mod launcher;
mod metrics;
mod protocol;
mod ranks;
mod replica;
mod report;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use fleet::{Fleet, News};
use kvrelay::memory::Machine;
use kvrelay::{Result, TransferParams, ensure};
use kvrelay_testing_engine::{Fate, Side, mix};
pub use launcher::Launcher;
use protocol::{Command, Setup, Submission};
pub use replica::serve_replica;
pub use report::{Engines, Latency, RequestCounts, RunReport};
use report::{HeldRead, Strike, Traffic};

use crate::check::Checked;
use crate::scenario::{Action, Fault, PlannedRequest, Scenario, Workload};

/// Serves a scenario's requests, checks every byte that a load delivers, and reports.
///
/// An error means that the input or the pairing was refused before any request was served.
/// `on_progress` is told how many requests have ended.
pub fn run(
    scenario: &Scenario,
    launcher: &Launcher,
    mut on_progress: impl FnMut(u64),
) -> Result<RunReport> {
    let workload = &scenario.workload;
    ensure!(
        scenario.requests() > 0,
        Config,
        "workload.requests: there are none; list some, or give a trace"
    );
    ensure!(
        workload.faults.is_empty() || launcher.starts_processes(),
        Config,
        "workload.faults: they need replicas that are processes"
    );
    let checked = Checked::new(scenario, &launcher.registry, None)?;

    let pools = checked
        .engines()
        .map(|(_, engine)| engine.pool_bytes().saturating_mul(engine.shape.config.replicas.get()));
    let (bytes, machine) = (pools.fold(0, u64::saturating_add), Machine::current().memory);
    let sizes: Vec<_> = checked
        .engines()
        .map(|(side, engine)| format!("{side}.num_blocks is {}", engine.shape.num_blocks))
        .collect();
    ensure!(
        bytes <= machine,
        Config,
        "{}: all replicas' pools take {bytes} bytes, and this machine has {machine}",
        sizes.join(" and ")
    );

    let mut fleet = Fleet::new(launcher);
    for (side, engine) in checked.engines() {
        fleet.start(Setup {
            side,
            number: 0,
            metrics: launcher.metrics,
            model: scenario.model.clone(),
            engine: engine.shape.config.clone(),
            demand: engine.demand,
            stall: workload.stall(),
        })?;
    }

    let mut faults = workload.faults.clone();
    faults.sort_by_key(|fault| fault.after_requests);
    let mut router = Router {
        workload,
        fleet,
        faults: faults.into_iter().enumerate().collect(),
        trap_set_for: None,
        flights: BTreeMap::new(),
        turns: [0; 2],
        traffic: Traffic::default(),
    };
    let started = Instant::now();
    router.serve(&mut on_progress);
    Ok(RunReport::new(router.traffic, &router.fleet.lives, started.elapsed()))
}

/// Where a request is aborted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Abort {
    /// After so many of that engine's loads and steps.
    On(Side, u32),
    /// The decoder turns it away before admission.
    Rejected,
}

struct Flight {
    request: PlannedRequest,
    abort: Option<Abort>,
    params: TransferParams,
    slot: usize,
    started: Instant,
    first_token: Option<Duration>,
}

struct Router<'a> {
    workload: &'a Workload,
    fleet: Fleet<'a>,
    /// Those still to come, in order, each with its number.
    faults: VecDeque<(usize, Fault)>,
    /// The fault that waits for a read. Later ones wait behind it.
    trap_set_for: Option<(usize, Fault)>,
    flights: BTreeMap<u64, Flight>,
    turns: [u64; 2],
    traffic: Traffic,
}

impl Router<'_> {
    fn serve(&mut self, on_progress: &mut impl FnMut(u64)) {
        let concurrency = self.workload.concurrency.get() as usize;
        let mut requests = (0..).zip(self.workload.requests());
        loop {
            let ended = self.traffic.requests.total();
            on_progress(ended);
            let due = |(_, fault): &(usize, Fault)| fault.after_requests <= ended;
            if self.trap_set_for.is_none()
                && self.faults.front().is_some_and(due)
                && let Some((number, fault)) = self.faults.pop_front()
            {
                self.strike_or_wait(number, fault);
            } else if let Some(news) = self.fleet.take_news() {
                self.handle(news);
                if concurrency == 1 && self.flights.is_empty() {
                    self.fleet.settle();
                }
            } else if let Some((id, request)) =
                (self.flights.len() < concurrency).then(|| requests.next()).flatten()
            {
                self.begin(id, request);
            } else if self.flights.is_empty() {
                self.traffic.unstruck = self.trap_set_for.take().map(|(_, fault)| fault);
                self.fleet.remove_traps();
                return self.fleet.settle();
            } else {
                self.fleet.listen();
            }
        }
    }

    fn strike_or_wait(&mut self, number: usize, fault: Fault) {
        match self.fleet.find(fault.engine, fault.replica as usize) {
            Some(slot) if fault.during_read => {
                self.fleet.set_trap(slot, number);
                self.trap_set_for = Some((number, fault));
            }
            _ => self.strike(fault, None),
        }
    }

    fn strike(&mut self, fault: Fault, read: Option<HeldRead>) {
        let Some(slot) = self.fleet.find(fault.engine, fault.replica as usize) else { return };
        self.traffic.strikes.push(Strike::new(fault, read, &self.fleet.lives));
        match fault.action {
            Action::Freeze => self
                .fleet
                .freeze(slot, fault.seconds.map_or(Duration::ZERO, |seconds| seconds.get())),
            Action::Kill => self.fleet.kill(slot),
            Action::Restart => {
                self.fleet.kill(slot);
                if let Err(error) = self.fleet.revive(slot) {
                    tracing::error!(%error, "a replica did not restart");
                }
            }
        }
    }

    fn begin(&mut self, id: u64, request: PlannedRequest) {
        let prefiller = request.prefill.then(|| self.next_replica(Side::Prefill)).flatten();
        let abort = self.draw_abort(id, &request, prefiller.is_some());
        let flight = Flight {
            request,
            abort,
            params: TransferParams::default(),
            slot: 0,
            started: Instant::now(),
            first_token: None,
        };
        match prefiller {
            Some(slot) => self.submit(id, flight, slot),
            None => self.decode(id, flight),
        }
    }

    fn draw_abort(&self, id: u64, request: &PlannedRequest, prefilled: bool) -> Option<Abort> {
        let [chance, place, point] =
            [1, 2, 3].map(|draw| mix(mix(mix(self.workload.seed) ^ id) ^ draw));
        ((chance >> 11) as f64 / ((1u64 << 53) as f64) < self.workload.abort_fraction).then(|| {
            match place % 4 {
                0 if prefilled => Abort::On(Side::Prefill, (point % 3) as u32),
                1 if prefilled => Abort::Rejected,
                // While queued, or in the middle of its load.
                2 => Abort::On(Side::Decode, (point % 2) as u32),
                _ => {
                    Abort::On(Side::Decode, (point % (u64::from(request.output_tokens) + 2)) as u32)
                }
            }
        })
    }

    fn next_replica(&mut self, side: Side) -> Option<usize> {
        let turn = &mut self.turns[side as usize];
        *turn += 1;
        self.fleet.pick(side, *turn - 1)
    }

    fn decode(&mut self, id: u64, flight: Flight) {
        match self.next_replica(Side::Decode) {
            Some(slot) if flight.abort == Some(Abort::Rejected) => {
                self.fleet.send(slot, Command::Reject(flight.params));
                self.traffic.record(&Fate::Aborted, None);
            }
            Some(slot) => self.submit(id, flight, slot),
            None => self.traffic.record(&Fate::Failed("no decoder is alive".to_owned()), None),
        }
    }

    fn submit(&mut self, id: u64, flight: Flight, slot: usize) {
        let side = self.fleet.side(slot);
        let abort_after = match flight.abort {
            Some(Abort::On(there, after)) if there == side => Some(after),
            _ => None,
        };
        let (request, params) = match side {
            Side::Prefill => (
                PlannedRequest { output_tokens: 1, ..flight.request.clone() },
                TransferParams::for_prefill(),
            ),
            Side::Decode => (flight.request.clone(), flight.params.clone()),
        };
        self.fleet.send(slot, Command::Submit(Submission { id, request, params, abort_after }));
        self.flights.insert(id, Flight { slot, ..flight });
    }

    fn handle(&mut self, news: News) {
        match news {
            News::FirstToken { slot, request } => {
                if let Some(flight) =
                    self.flights.get_mut(&request).filter(|_| self.fleet.side(slot) == Side::Decode)
                {
                    flight.first_token.get_or_insert(flight.started.elapsed());
                }
            }
            News::Ended { slot, request, fate } => match (self.flights.remove(&request), fate) {
                (Some(flight), Fate::Completed(params))
                    if self.fleet.side(slot) == Side::Prefill =>
                {
                    self.decode(request, Flight { params: params.unwrap_or_default(), ..flight });
                }
                (Some(flight), fate) => self.traffic.record(&fate, flight.first_token),
                (None, _) => {}
            },
            News::Trapped { fault, read } => {
                // Several decoders may have held a read for it. The first decides.
                if let Some((_, fault)) = self.trap_set_for.take_if(|(number, _)| *number == fault)
                {
                    self.strike(fault, Some(read));
                    self.fleet.remove_traps();
                }
            }
            News::Died { slot } => {
                let orphans: Vec<_> =
                    self.flights.extract_if(.., |_, flight| flight.slot == slot).collect();
                orphans.into_iter().for_each(|(id, flight)| self.decode(id, flight));
            }
        }
    }
}
