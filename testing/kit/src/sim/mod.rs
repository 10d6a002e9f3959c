//! A seeded simulator of a prefiller, a decoder and their router, all on one thread.
//!
//! Each scheduler and each rank is a simulated process with its own clock and tokio runtime. In one
//! *turn*, every process runs what is ready, in an order that the seed chooses. Only a connector's
//! own threads run freely. The engines have *settled* when no request, job or pin is left.
//!
//! A case is a list of [`Event`]s. Whatever they are, the simulator checks the bytes, the pins, the
//! counts, and each hit that the connector's capabilities promise.

mod accelerator;
mod conversations;
mod counts;
mod device;
mod event;
mod expected_hits;
mod failed_loads;
mod injection;
mod monitor;
mod node;
mod probe;
mod process;
mod rank;
mod router;
mod settle;
mod setup;
mod shrink;
mod supervisor;
mod text;
mod thread_waits;
mod traffic;
mod violation;
mod waiting;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use accelerator::Accelerator;
use conversations::Conversations;
use counts::ExpectedCounts;
pub(crate) use event::{
    Event, Fault, Milestone, Pairing, RankFault, RequestNumber, RequestSpec, Route, Tampering,
};
use expected_hits::ExpectedHits;
use fastrand::Rng;
pub(crate) use injection::BackendSwitches;
use kvrelay::connector::{Capabilities, Connector};
use kvrelay::memory::Device;
use kvrelay::{CacheSpec, Result};
use kvrelay_testing_engine::{CacheShape, DeadMemory, QueuePoint, Side};
pub(crate) use monitor::BLOCKINGS_TO_FAIL;
use monitor::Monitor;
use node::Node;
use router::{LiveRequest, PrefillResult};
pub(crate) use settle::HUGE_POOL;
pub(crate) use setup::{REQUESTS_PER_POOL, Setup, StackPlacement};
pub(crate) use supervisor::{FailedRun, supervise};
pub(crate) use text::{Text, Variant};
pub(crate) use thread_waits::blocks_in;
pub(crate) use traffic::RandomTraffic;
pub(crate) use violation::{CheckResult, Symptom, Violation, require};
pub(crate) use waiting::load_timeout;

const SIDES: [Side; 2] = [Side::Prefill, Side::Decode];

/// Builds the connector under test for one engine.
pub(crate) type Build =
    Arc<dyn Fn(&CacheSpec, &BackendSwitches) -> Result<Box<dyn Connector>> + Send + Sync>;

/// Everything that defines a run, apart from its events.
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
    /// Of those hits, the ones of decode requests in push mode.
    pub(crate) push_hits_checked: u64,
    /// Hits that were not required only because the connector's budget is small.
    pub(crate) hits_waived: u64,
    /// Above 0 if an injected fault has met a job, a copy or a call.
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
    monitor: Arc<Monitor>,

    /// By side. An engine starts when it is first needed.
    shapes: [CacheShape; 2],
    nodes: [Option<Node>; 2],
    expected_counts: [ExpectedCounts; 2],
    dead_memory: Vec<DeadMemory>,
    backends: BackendSwitches,
    faults: Vec<Fault>,
    now: Duration,
    turns: u64,

    live_requests: BTreeMap<RequestNumber, LiveRequest>,
    prefill_results: BTreeMap<RequestNumber, PrefillResult>,
    conversations: Conversations,
    expected_hits: ExpectedHits,
    totals: Totals,

    /// No request has come since the engines last settled. Settling resets the flags below too,
    /// apart from the last two.
    settled: bool,
    /// A fault has been injected that excuses any miss.
    disturbed: bool,
    /// A message may have been lost, so that only a deadline can end a wait.
    needs_time: bool,
    /// Time has passed, so a connector may have timed out and be backing off.
    must_recover: bool,
    backend_failed: bool,
    /// Reads have panicked in flight, so their blocks are in quarantine.
    reads_lost: bool,
    /// In push mode, the prefiller in the decoder's `peers` has died. The next one has another port,
    /// which only a new decoder lists.
    peer_is_gone: bool,
    ever_disturbed: bool,
    /// A request has had params whose load may rightly fail, such as a forged handle.
    ever_had_bad_params: bool,
}

impl Simulator {
    fn new(trial: Trial, monitor: Arc<Monitor>) -> Result<Self> {
        let Trial { build, capabilities, device, setup, longest, seed, patience } = trial;
        // A store that outlives the run must have nothing of this model yet.
        let model = format!("kvrelay-conformance-{:016x}", RandomState::new().hash_one(seed));
        let shapes = [
            setup.shape(Side::Prefill, &model, longest)?,
            setup.shape(Side::Decode, &model, longest)?,
        ];
        if setup.checks_costs {
            monitor.count_sleeps();
        }
        Ok(Self {
            expected_hits: ExpectedHits::new(capabilities, &setup),
            rng: Rng::with_seed(seed),
            build,
            capabilities,
            device,
            setup,
            seed,
            patience,
            monitor,
            shapes,
            nodes: [None, None],
            expected_counts: Default::default(),
            dead_memory: Vec::new(),
            backends: BackendSwitches::default(),
            faults: Vec::new(),
            now: Duration::ZERO,
            turns: 0,
            live_requests: BTreeMap::new(),
            prefill_results: BTreeMap::new(),
            conversations: Conversations::new(capabilities),
            totals: Totals::default(),
            settled: true,
            disturbed: false,
            needs_time: false,
            must_recover: false,
            backend_failed: false,
            reads_lost: false,
            peer_is_gone: false,
            ever_disturbed: false,
            ever_had_bad_params: false,
        })
    }

    /// Runs `events`, and lets the engines settle. A later list cannot refer to this one's
    /// requests.
    pub(crate) fn play(&mut self, events: &[Event]) -> CheckResult<Totals> {
        for (index, event) in events.iter().enumerate() {
            self.monitor.begin_event(index);
            self.apply(*event)?;
        }
        self.monitor.begin_event(events.len());
        self.conclude()?;
        self.prefill_results.clear();
        self.conversations = Conversations::new(self.capabilities);
        self.expected_hits.forget_all();
        for expected in &mut self.expected_counts {
            expected.texts.clear();
        }
        Ok(Totals {
            hits_waived: self.expected_hits.waived,
            strikes: self.monitor.strikes(),
            ..self.totals
        })
    }

    fn apply(&mut self, event: Event) -> CheckResult {
        match event {
            Event::Start(side) => self.node(side).map(drop)?,
            Event::Submit(request, spec) => self.submit(request, spec)?,
            Event::Admit(request) => self.set_queue(request, None),
            Event::Requeue(request) => self.set_queue(request, Some(QueuePoint::BeforeLookup)),
            Event::Abort(request) => self.interrupt(request, true)?,
            Event::Preempt(request) => self.interrupt(request, false)?,
            Event::Reject(request) => self.reject(request)?,
            Event::Turns(turns) => self.take_turns(turns)?,
            Event::UntilQuiet => self.until_quiet()?,
            Event::Until(request, milestone) => self.until(request, milestone)?,
            Event::UntilStruck(side) => self.until_struck(side)?,
            Event::Pass(time) => {
                self.excuse_next_turns();
                self.pass(time)?;
            }
            Event::PassDeadlines(request) => self.pass_deadlines(request)?,
            Event::OutliveLeases => self.outlive_leases()?,
            Event::Inject(fault) => self.inject(fault)?,
            Event::Heal(only) => self.heal(|fault| only.is_none_or(|only| only == fault)),
            Event::EmptyPrefixCache(side) => {
                self.conversations.last_decoded = None;
                self.node(side)?.engine.empty_prefix_cache();
            }
            Event::GiveUpDecoderLeases => {
                self.disturb();
                self.node(Side::Decode)?.engine.scheduler.give_up_decoder_leases(usize::MAX);
            }
            Event::Reset(side, weights) => self.reset(side, weights)?,
            Event::ResetInPlace(side) => self.reset_in_place(side)?,
            Event::MovePools(side) => self.move_pools(side)?,
            Event::Kill(side) => self.kill(side),
            Event::ShutDown(side) => self.shut_down(side)?,
            Event::TrackBuffers(side) => self.track_buffers(side),
            Event::CheckBudget(side) => self.check_budget(side)?,
            Event::Settle => self.settle()?,
        }
        Ok(())
    }

    fn node(&mut self, side: Side) -> CheckResult<&mut Node> {
        if self.setup.is_push && self.nodes[side as usize].is_none() {
            let prefiller =
                (side == Side::Decode).then(|| self.endpoint(Side::Prefill)).transpose()?;
            self.backends.push_peers = Some(Vec::from_iter(prefiller));
        }
        let (slot, shape) = (&mut self.nodes[side as usize], &self.shapes[side as usize]);
        if let Some(node) = slot {
            return Ok(node);
        }
        let connector = (self.build)(&shape.spec()?, &self.backends)?;
        self.expected_counts[side as usize] =
            ExpectedCounts { interrupted: self.disturbed, ..ExpectedCounts::default() };
        let mut node =
            Node::start(shape, connector, &self.setup, &self.device, &self.monitor, &mut self.rng)?;
        node.engine.is_push |= self.setup.is_push;
        Ok(slot.insert(node))
    }

    /// Where peers reach the engine's first handoff connector.
    fn endpoint(&mut self, side: Side) -> CheckResult<String> {
        let connectors = self.node(side)?.engine.scheduler.health().connectors;
        Ok(connectors.into_iter().find_map(|connector| connector.endpoint).unwrap_or_default())
    }
}
