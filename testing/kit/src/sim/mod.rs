//! A seeded simulator of a prefiller, a decoder and their router, all on one thread.
//!
//! It owns every clock, runs every tokio runtime a turn at a time, and decides when each step and
//! report arrives. Only a connector's own threads run freely. Whatever the events, it checks the
//! bytes, the pins, the counts, and each hit that the connector's capabilities promise.

mod accelerator;
mod counts;
mod device;
mod engine;
mod event;
mod expected_hits;
mod injection;
mod monitor;
mod probe;
mod process;
mod prompt;
mod rank;
mod router;
mod settle;
mod setup;
mod shrink;
mod supervisor;
mod traffic;
mod violation;
mod waiting;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use accelerator::Accelerator;
use counts::Account;
use engine::Node;
pub(crate) use event::{Ask, Event, Fault, Milestone, RankFault, RequestNumber, Route, Tampering};
use expected_hits::Promises;
use fastrand::Rng;
pub(crate) use injection::Backends;
use kvrelay::connector::{Capabilities, Connector};
use kvrelay::memory::Device;
use kvrelay::{CacheSpec, Result};
use kvrelay_testing_engine::{Queue, Remains, Shape, Side};
use monitor::Watch;
pub(crate) use prompt::{Text, Variant};
use router::{Flight, Grant};
pub(crate) use settle::HUGE_POOL;
pub(crate) use setup::{Placement, Setup};
pub(crate) use supervisor::{Stopped, supervise};
pub(crate) use traffic::Traffic;
pub(crate) use violation::{Checked, Symptom, Violation, require};
pub(crate) use waiting::load_timeout;

const SIDES: [Side; 2] = [Side::Prefill, Side::Decode];

/// Builds the connector under test for one engine.
pub(crate) type Build =
    Arc<dyn Fn(&CacheSpec, &Backends) -> Result<Box<dyn Connector>> + Send + Sync>;

/// All of a run but its events.
#[derive(Clone)]
pub(crate) struct Trial {
    pub(crate) build: Build,
    pub(crate) capabilities: Capabilities,
    pub(crate) device: Arc<dyn Device>,
    pub(crate) setup: Setup,
    /// The most tokens of a request.
    pub(crate) longest: u32,
    pub(crate) seed: u64,
    /// The real time after which a wait counts as a hang.
    pub(crate) patience: Duration,
}

/// What a run has done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) requests: u64,
    pub(crate) faults: u64,
    pub(crate) tokens_skipped: u64,
    pub(crate) short_loads: u64,
    pub(crate) bytes_verified: u64,
    /// Requests that were owed a hit, and got it.
    pub(crate) hits_checked: u64,
    pub(crate) hits_waived: u64,
    /// Above 0 if a fault that lies in wait has met anything.
    pub(crate) strikes: u64,
}

pub(crate) struct Simulator {
    build: Build,
    capabilities: Capabilities,
    device: Arc<dyn Device>,
    setup: Setup,
    seed: u64,
    patience: Duration,
    rng: Rng,
    watch: Arc<Watch>,

    /// By side. An engine starts when it is first needed.
    shapes: [Shape; 2],
    nodes: [Option<Node>; 2],
    accounts: [Account; 2],
    remains: Vec<Remains>,
    backends: Backends,
    faults: Vec<Fault>,
    now: Duration,
    turns: u64,

    flights: BTreeMap<RequestNumber, Flight>,
    grants: BTreeMap<RequestNumber, Grant>,
    promises: Promises,
    totals: Totals,

    /// No request has come since the engines last settled. The flags below count from then too.
    at_rest: bool,
    /// A fault excuses any miss.
    disturbed: bool,
    /// A message may have been lost, so that only a deadline can end a wait.
    needs_time: bool,
    /// Time has passed, so a connector may be backing off.
    must_recover: bool,
    backend_failed: bool,
    reads_lost: bool,
    ever_disturbed: bool,
}

impl Simulator {
    fn new(trial: Trial, watch: Arc<Watch>) -> Result<Self> {
        let Trial { build, capabilities, device, setup, longest, seed, patience } = trial;
        // A store that outlives the run must have nothing of this model yet.
        let model = format!("kvrelay-conformance-{:016x}", RandomState::new().hash_one(seed));
        let shapes = [
            setup.shape(Side::Prefill, &model, longest)?,
            setup.shape(Side::Decode, &model, longest)?,
        ];
        if setup.thrifty {
            watch.count_sleeps();
        }
        Ok(Self {
            promises: Promises::new(capabilities, &setup),
            rng: Rng::with_seed(seed),
            build,
            capabilities,
            device,
            setup,
            seed,
            patience,
            watch,
            shapes,
            nodes: [None, None],
            accounts: Default::default(),
            remains: Vec::new(),
            backends: Backends::default(),
            faults: Vec::new(),
            now: Duration::ZERO,
            turns: 0,
            flights: BTreeMap::new(),
            grants: BTreeMap::new(),
            totals: Totals::default(),
            at_rest: true,
            disturbed: false,
            needs_time: false,
            must_recover: false,
            backend_failed: false,
            reads_lost: false,
            ever_disturbed: false,
        })
    }

    /// Runs `events`, and brings the engines to rest. Later events cannot refer to these.
    pub(crate) fn play(&mut self, events: &[Event]) -> Checked<Totals> {
        for (index, event) in events.iter().enumerate() {
            self.watch.begin_event(index);
            self.apply(*event)?;
        }
        self.watch.begin_event(events.len());
        self.conclude()?;
        self.grants.clear();
        self.promises.forget_all();
        self.accounts.iter_mut().for_each(|account| account.texts.clear());
        Ok(Totals {
            hits_waived: self.promises.waived,
            strikes: self.watch.strikes(),
            ..self.totals
        })
    }

    fn apply(&mut self, event: Event) -> Checked {
        match event {
            Event::Start(side) => self.node(side).map(drop)?,
            Event::Submit(request, ask) => self.submit(request, ask)?,
            Event::Admit(request) => self.set_queue(request, None),
            Event::Requeue(request) => self.set_queue(request, Some(Queue::BeforeLookup)),
            Event::Abort(request) => self.interrupt(request, true)?,
            Event::Preempt(request) => self.interrupt(request, false)?,
            Event::Reject(request) => self.reject(request)?,
            Event::Turns(turns) => (0..turns).try_for_each(|_| self.turn().map(drop))?,
            Event::Lull => self.lull()?,
            Event::Until(request, milestone) => self.until(request, milestone)?,
            Event::UntilStruck(side) => self.until_struck(side)?,
            Event::Pass(time) => self.pass(time)?,
            Event::Outlast(request) => self.outlast(request)?,
            Event::OutliveLeases => self.outlive_leases()?,
            Event::Inject(fault) => self.inject(fault)?,
            Event::Heal(only) => self.heal(|fault| only.is_none_or(|only| only == fault)),
            Event::EmptyPrefixCache(side) => self.node(side)?.engine.empty_prefix_cache(),
            Event::Reset(side, weights) => self.reset(side, weights)?,
            Event::Kill(side) => self.kill(side),
            Event::ShutDown(side) => self.shut_down(side)?,
            Event::Census(side) => self.census(side)?,
            Event::Settle => self.settle()?,
        }
        Ok(())
    }

    fn node(&mut self, side: Side) -> Checked<&mut Node> {
        let (slot, shape) = (&mut self.nodes[side as usize], &self.shapes[side as usize]);
        if let Some(node) = slot {
            return Ok(node);
        }
        let connector = (self.build)(&shape.spec()?, &self.backends)?;
        self.accounts[side as usize] =
            Account { interrupted: self.disturbed, ..Account::default() };
        Ok(slot.insert(Node::start(
            shape,
            connector,
            &self.setup,
            &self.device,
            &self.watch,
            &mut self.rng,
        )?))
    }
}
