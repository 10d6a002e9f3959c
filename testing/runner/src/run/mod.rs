//! Runs a scenario. This file is the router: it sends each request to a prefiller, and passes
//! what comes back to a decoder. In push mode it sends both requests at once. What a decoder returns
//! goes to the conversation's next turn.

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

use fleet::{Fleet, FleetEvent};
use kvrelay::memory::Machine;
use kvrelay::{Result, TransferParams, ensure};
use kvrelay_testing_engine::{RequestOutcome, Side, mix, push_params};
pub use launcher::Launcher;
use protocol::{Command, ReplicaSetup, Submission};
pub use replica::serve_replica;
pub use report::{Engines, Latency, RequestCounts, RunReport};
use report::{HeldRead, InjectedFault, RouterStats};

use crate::check::CheckedScenario;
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
    let checked = CheckedScenario::new(scenario, &launcher.registry, None)?;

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
        fleet.start(ReplicaSetup {
            side,
            number: 0,
            is_restart: false,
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
        live_requests: BTreeMap::new(),
        next_turns: VecDeque::new(),
        round_robin: [0; 2],
        router_stats: RouterStats::default(),
    };
    let started = Instant::now();
    router.serve(&mut on_progress);
    Ok(RunReport::new(router.router_stats, &router.fleet.runs, started.elapsed()))
}

/// Where a request is aborted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Abort {
    /// On this engine, after this many loads and steps.
    On(Side, u32),
    /// The decoder turns it away before admission.
    Rejected,
}

/// A request that has begun and not ended.
struct LiveRequest {
    request: PlannedRequest,
    abort: Option<Abort>,
    /// What its prefiller has returned, or in push mode where its prefiller is.
    params: TransferParams,
    slot: usize,
    started: Instant,
    first_token: Option<Duration>,
}

struct Router<'a> {
    workload: &'a Workload,
    fleet: Fleet<'a>,
    /// The faults still to come, in order, each with its number.
    faults: VecDeque<(usize, Fault)>,
    /// The fault that waits for a read. Later ones wait behind it.
    trap_set_for: Option<(usize, Fault)>,
    live_requests: BTreeMap<u64, LiveRequest>,
    /// The conversations whose last turn has ended, each with what its decoder returned.
    next_turns: VecDeque<(PlannedRequest, TransferParams)>,
    /// For each side, the position in its round robin.
    round_robin: [u64; 2],
    router_stats: RouterStats,
}

impl Router<'_> {
    fn serve(&mut self, on_progress: &mut impl FnMut(u64)) {
        let concurrency = self.workload.concurrency.get() as usize;
        let (mut ids, mut first_turns) = (0..self.workload.len(), self.workload.requests());
        loop {
            let ended = self.router_stats.requests.total();
            on_progress(ended);
            let due = |(_, fault): &(usize, Fault)| fault.after_requests <= ended;
            if self.trap_set_for.is_none()
                && self.faults.front().is_some_and(due)
                && let Some((number, fault)) = self.faults.pop_front()
            {
                self.inject_or_wait(number, fault);
            } else if let Some(pending) = self.fleet.take_event() {
                self.handle(pending);
                if concurrency == 1 && self.live_requests.is_empty() {
                    self.fleet.settle();
                }
            } else if self.live_requests.len() < concurrency
                && !ids.is_empty()
                && let Some((request, params)) = (self.next_turns.pop_front())
                    .or_else(|| Some((first_turns.next()?, TransferParams::default())))
                && let Some(id) = ids.next()
            {
                self.begin(id, request, params);
            } else if self.live_requests.is_empty() {
                self.router_stats.not_injected = self.trap_set_for.take().map(|(_, fault)| fault);
                self.fleet.remove_traps();
                self.fleet.end_conversations();
                return self.fleet.settle();
            } else {
                self.fleet.listen();
            }
        }
    }

    fn inject_or_wait(&mut self, number: usize, fault: Fault) {
        match self.fleet.find(fault.engine, fault.replica as usize) {
            Some(slot) if fault.during_read => {
                self.fleet.set_trap(slot, number);
                self.trap_set_for = Some((number, fault));
            }
            _ => self.inject(fault, None),
        }
    }

    fn inject(&mut self, fault: Fault, read: Option<HeldRead>) {
        let Some(slot) = self.fleet.find(fault.engine, fault.replica as usize) else { return };
        self.router_stats.injected.push(InjectedFault::new(fault, read, &self.fleet.runs));
        match fault.action {
            Action::Freeze => self
                .fleet
                .freeze(slot, fault.seconds.map_or(Duration::ZERO, |seconds| seconds.get())),
            Action::Kill => self.fleet.kill(slot),
            Action::Restart => {
                self.fleet.kill(slot);
                if let Err(error) = self.fleet.restart(slot) {
                    tracing::error!(%error, "a replica did not restart");
                }
            }
        }
    }

    /// `params` are what the decoder of the conversation's previous turn has returned.
    fn begin(&mut self, id: u64, request: PlannedRequest, params: TransferParams) {
        let prefiller = request.prefill.then(|| self.next_replica(Side::Prefill)).flatten();
        let abort = self.draw_abort(id, &request, prefiller.is_some());
        let live = LiveRequest {
            request,
            abort,
            params: TransferParams::default(),
            slot: 0,
            started: Instant::now(),
            first_token: None,
        };
        match prefiller {
            Some(slot) => {
                let params = params.with_flag(TransferParams::DO_REMOTE_DECODE, true);
                let Some(endpoint) = self.fleet.push_endpoint(slot) else {
                    return self.submit(id, live, slot, params);
                };
                // From here on the router follows only the decode request.
                let transfer_id = format!("transfer-{id}");
                self.send(
                    id,
                    &live,
                    slot,
                    params.with_text(TransferParams::TRANSFER_ID, &transfer_id),
                );
                self.decode(
                    id,
                    LiveRequest { params: push_params(&endpoint, &transfer_id), ..live },
                );
            }
            None => self.decode(id, live),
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
        let turn = &mut self.round_robin[side as usize];
        *turn += 1;
        self.fleet.pick(side, *turn - 1)
    }

    fn decode(&mut self, id: u64, live: LiveRequest) {
        match self.next_replica(Side::Decode) {
            Some(slot) if live.abort == Some(Abort::Rejected) => {
                self.fleet.send(slot, Command::Reject(live.params.clone()));
                self.end(live, RequestOutcome::Aborted);
            }
            Some(slot) => {
                let params = live.params.clone();
                self.submit(id, live, slot, params);
            }
            None => self.end(live, RequestOutcome::Failed("no decoder is alive".to_owned())),
        }
    }

    /// Counts a request. Its conversation goes on however the request has ended.
    fn end(&mut self, live: LiveRequest, outcome: RequestOutcome) {
        self.router_stats.record(&outcome, live.first_token);
        let params = match outcome {
            RequestOutcome::Completed(Some(params)) => params,
            _ => TransferParams::default(),
        };
        self.next_turns.extend(live.request.next_turn().map(|request| (request, params)));
    }

    fn submit(&mut self, id: u64, live: LiveRequest, slot: usize, params: TransferParams) {
        self.send(id, &live, slot, params);
        self.live_requests.insert(id, LiveRequest { slot, ..live });
    }

    fn send(&self, id: u64, live: &LiveRequest, slot: usize, params: TransferParams) {
        let side = self.fleet.side(slot);
        let abort_after = match live.abort {
            Some(Abort::On(there, after)) if there == side => Some(after),
            _ => None,
        };
        let output_tokens = if side == Side::Prefill { 1 } else { live.request.output_tokens };
        let request = PlannedRequest { output_tokens, ..live.request.clone() };
        self.fleet.send(slot, Command::Submit(Submission { id, request, params, abort_after }));
    }

    fn handle(&mut self, pending: FleetEvent) {
        match pending {
            FleetEvent::FirstToken { slot, request } => {
                if let Some(live) = self
                    .live_requests
                    .get_mut(&request)
                    .filter(|_| self.fleet.side(slot) == Side::Decode)
                {
                    live.first_token.get_or_insert(live.started.elapsed());
                }
            }
            FleetEvent::Ended { slot, request, outcome } => {
                let is_there = |_: &u64, live: &mut LiveRequest| live.slot == slot;
                let live = self.live_requests.extract_if(request..=request, is_there).next();
                match (live.map(|(_, live)| live), outcome) {
                    (Some(live), RequestOutcome::Completed(params))
                        if self.fleet.side(slot) == Side::Prefill =>
                    {
                        self.decode(
                            request,
                            LiveRequest { params: params.unwrap_or_default(), ..live },
                        );
                    }
                    (Some(live), outcome) => self.end(live, outcome),
                    (None, _) => {}
                }
            }
            FleetEvent::Trapped { fault, read } => {
                // Several decoders may have held a read for it. The first decides.
                if let Some((_, fault)) = self.trap_set_for.take_if(|(number, _)| *number == fault)
                {
                    self.inject(fault, Some(read));
                    self.fleet.remove_traps();
                }
            }
            FleetEvent::Died { slot } => {
                let orphans: Vec<_> =
                    self.live_requests.extract_if(.., |_, live| live.slot == slot).collect();
                for (id, live) in orphans {
                    self.decode(id, live);
                }
            }
        }
    }
}
