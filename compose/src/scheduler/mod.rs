//! The driver beside the engine's scheduler. This file has its life as a whole; the others each
//! add one stage of a request's.

mod blocks;
mod builder;
mod events;
mod glance;
mod holds;
mod ledger;
mod limits;
mod load;
mod lookup;
mod meters;
mod refusal;
mod remote_prefill;
mod request;
mod save;
mod stats;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use blocks::{BlockTables, Snapshot};
pub use builder::SchedulerBuilder;
use foldhash::HashMap;
use holds::Holds;
pub use holds::Pins;
use kvrelay_core::connector::{Hub, SchedulerConnector, SchedulerContext};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::{
    CacheIdentity, CacheSpec, Clock, Error, RankId, RequestId, Result, SourceId, ensure, error,
};
use ledger::Ledger;
use load::ActiveLoad;
pub use load::{LoadResult, Started, Verdict};
pub use lookup::Hit;
use meters::Meters;
use parking_lot::Mutex;
pub use request::Request;
use request::Tracked;
pub use save::{Ending, Farewell};
pub use stats::{Health, Stats, Usage};

use crate::contained::Contained;
use crate::messages::{Hello, JobId, LoadId, Pin, Report, Step, StepId};
use crate::settings::Settings;

/// What has ended since [`Scheduler::get_finished`] was last called.
#[derive(Debug, Default)]
#[must_use = "the engine must act on every verdict and unpin"]
#[non_exhaustive]
pub struct Finished {
    /// One verdict for each load that has ended, also for requests that have finished since.
    pub loads: Vec<Verdict>,
    /// Pins to take off, each hold's tail first.
    pub unpins: Vec<Pin>,
    /// Requests that ended because their handles were dropped.
    pub(crate) aborted: Vec<RequestId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Deadline {
    Load(LoadId),
    Lease(JobId),
    Drain,
}

/// The driver beside the engine's scheduler. No call waits for I/O.
///
/// For each request:
///
/// 1. [`add_request`](Self::add_request) when it arrives.
/// 2. [`lookup`](Self::lookup) until it gives a [`Hit`]. End the request if there is a
///    [`refusal`](Self::refusal). Otherwise allocate and [`start_load`](Self::start_load), also
///    when there is nothing to load.
/// 3. If a load started, wait for its [`Verdict`]. After a failure, go back to 2.
/// 4. [`computed`](Self::computed) for each step that runs it. After
///    [`preempt`](Self::preempt), go back to 2.
/// 5. [`request_finished`](Self::request_finished), at any point.
///
/// For each step: [`handle_report`](Self::handle_report) for what the workers have sent,
/// [`get_finished`](Self::get_finished), the calls above, then [`build_step`](Self::build_step).
/// Keep stepping while [`has_pending_work`](Self::has_pending_work).
pub struct Scheduler {
    root: Contained<dyn SchedulerConnector>,
    hub: Hub,
    names: Vec<String>,
    cache: CacheSpec,
    settings: Settings,
    abilities: builder::Abilities,
    /// Whether a connector in the stack can take a remote prefill.
    hands_off: bool,
    clock: Clock,

    requests: HashMap<RequestId, Box<Tracked>>,
    /// Requests whose handles were dropped without being finished.
    dropped: Arc<Mutex<Vec<RequestId>>>,
    loads: BTreeMap<LoadId, ActiveLoad>,
    ledger: Ledger,
    holds: Holds,
    deadlines: BTreeSet<(Instant, Deadline)>,
    /// Connectors that have panicked on a rank.
    broken: BTreeSet<SourceId>,
    /// The deadline of a drain that is under way.
    draining: Option<Instant>,
    ids_given: u64,

    next_step: Step,
    verdicts: Vec<Verdict>,
    aborted: Vec<RequestId>,
    stats: Stats,
    meters: Meters,
    // Declared last, so that the connectors go before their runtime.
    _context: SchedulerContext,
}

impl Scheduler {
    /// Learns the memory of every rank again, after [`Worker::attach`](crate::Worker::attach).
    /// Only the number of blocks may have changed.
    pub fn attach(&mut self, mut hellos: Vec<Hello>) -> Result<()> {
        ensure!(self.ledger.is_empty(), Misuse, "memory cannot move while jobs run; drain first");
        hellos.sort_by_key(|hello| hello.rank);
        for (expected, hello) in (0..).map(RankId::new).zip(&hellos) {
            ensure!(
                hello.rank == expected,
                Config,
                "ranks count from 0 without gaps, but rank {} stands where {expected} should",
                hello.rank
            );
            ensure!(
                hello.connectors == self.names,
                Config,
                "the stack is {:?} on the scheduler and {:?} on rank {expected}",
                self.names,
                hello.connectors
            );
        }
        let (layouts, payloads): (Vec<_>, Vec<_>) =
            hellos.into_iter().map(|hello| (hello.layout, hello.payload)).unzip();
        let layout = CacheLayout::new(&self.cache, layouts)?;
        let rules = |cache: &CacheSpec| {
            cache
                .groups()
                .map(|(_, group)| (group.retention(), group.block_size(), group.granule()))
                .collect::<Vec<_>>()
        };
        let (ours, theirs) = (rules(&self.cache), rules(layout.spec()));
        ensure!(
            ours == theirs,
            Config,
            "the groups are {ours:?} on the scheduler and {theirs:?} on the ranks"
        );

        self.root.attach(&layout, &payloads)?;
        self.cache = layout.spec().clone();
        self.ledger.set_ranks(payloads.len());
        self.meters.ranks_gone.set(0);
        Ok(())
    }

    /// Calls `waker` when a connector has news for an idle engine. It is called from any thread,
    /// and must not block. Deadlines do not call it: see [`next_deadline`](Self::next_deadline).
    pub fn set_waker(&mut self, waker: impl Fn() + Send + Sync + 'static) {
        self.hub.set_waker(waker);
    }

    /// Closes the step that the engine has scheduled. Send it to every rank.
    pub fn build_step(&mut self) -> Step {
        self.catch_up();
        let mail = self.hub.take_mail();
        for lease in mail.ended_leases {
            self.ledger.job_of_lease(lease).into_iter().for_each(|job| self.stop_job(job));
        }
        let next = Step { id: StepId(self.next_step.id.0 + 1), ..Step::default() };
        Step { messages: mail.messages, ..std::mem::replace(&mut self.next_step, next) }
    }

    /// Takes in one rank's report. Repeats and strays change nothing.
    pub fn handle_report(&mut self, report: Report) {
        // A repeat from before the last `attach` names no job that is known.
        if report.ended.iter().any(|(job, _)| self.ledger.knows(*job)) {
            self.ledger.device_failed(report.rank, report.device_failure);
        }
        for (job, end) in report.ended {
            self.job_ended_on(job, report.rank, end);
        }
    }

    /// The loads that have ended, and the pins that come off.
    pub fn get_finished(&mut self) -> Finished {
        self.catch_up();
        Finished {
            loads: std::mem::take(&mut self.verdicts),
            unpins: self.holds.take_unpins(),
            aborted: std::mem::take(&mut self.aborted),
        }
    }

    /// Whether the engine must keep stepping although it has no request to run.
    pub fn has_pending_work(&self) -> bool {
        self.ledger.has_live_jobs() || self.has_news()
    }

    /// Whether pins are due to come off, so that an engine short of blocks can wait for them
    /// instead of preempting. A lease or a load lasts as long as a peer likes, and never counts.
    /// A save counts for `save_wait_s`.
    pub fn frees_expected(&self) -> bool {
        self.holds.has_unpins()
            || self.ledger.has_recent_saves(&self.clock, self.settings.save_wait)
    }

    /// When an engine that sleeps on its wakers must next step. A request whose lookup is pending
    /// has a deadline of its own, `lookup_timeout_s`.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(at, _)| *at)
    }

    /// Gives the engine's word that `rank` no longer exists, so that nothing can write to its
    /// memory. Its jobs fail, and what it had in quarantine is unpinned.
    pub fn rank_gone(&mut self, rank: RankId) {
        for job in self.ledger.mark_gone(rank) {
            self.job_advanced(job);
        }
        self.meters.ranks_gone.set(self.ledger.ranks_gone());
    }

    /// Changes the cache identity, as after new weights. Every job is stopped, every connector
    /// forgets what it has, and requests that have already begun save nothing more.
    pub fn reset(&mut self, identity: CacheIdentity) {
        self.stop_everything(&error!(Stopped, "the cache was reset"));
        self.hub.events().into_iter().for_each(|queue| queue.reset());
        self.root.reset(&identity);
        self.cache = self.cache.with_identity(identity);
        let mut requests: Vec<_> = self.requests.keys().copied().collect();
        requests.sort_unstable();
        requests.into_iter().for_each(|request| self.rekey(request));
    }

    /// Starts no more jobs, and stops those that still run after `within`. The drain is over when
    /// [`has_pending_work`](Self::has_pending_work) is false. A transfer that cannot be cancelled
    /// keeps that true; the drivers may be dropped all the same, and its memory then stays alive.
    pub fn drain(&mut self, within: Duration) {
        self.resume();
        self.draining = Some(self.set_deadline(within, Deadline::Drain));
    }

    /// Starts jobs again after a [`drain`](Self::drain).
    pub fn resume(&mut self) {
        if let Some(at) = self.draining.take() {
            self.deadlines.remove(&(at, Deadline::Drain));
        }
    }

    fn catch_up(&mut self) {
        let dropped = std::mem::take(&mut *self.dropped.lock());
        dropped.into_iter().for_each(|request| self.finish_dropped(request));

        while let Some(&(at, deadline)) = self.deadlines.first()
            && at <= self.clock.now()
        {
            self.deadlines.pop_first();
            match deadline {
                Deadline::Load(load) => self.load_timed_out(load),
                Deadline::Lease(job) => self.stop_job(job),
                Deadline::Drain => self.stop_everything(&error!(Stopped, "the engine is draining")),
            }
        }
    }

    fn set_deadline(&mut self, after: Duration, deadline: Deadline) -> Instant {
        const FOR_EVER: Duration = Duration::from_secs(1 << 30);
        let at = self.clock.now() + after.min(FOR_EVER);
        self.deadlines.insert((at, deadline));
        at
    }

    fn stop_everything(&mut self, why: &Error) {
        let loads: Vec<_> = self.loads.keys().copied().collect();
        loads.into_iter().for_each(|load| self.call_off(load, why.clone()));
        self.ledger.ids().into_iter().for_each(|job| self.stop_job(job));
    }

    fn new_id(&mut self) -> u64 {
        self.ids_given += 1;
        self.ids_given
    }

    fn name(&self, source: SourceId) -> &str {
        self.names.get(source.index()).map_or("an unknown connector", String::as_str)
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler")
            .field("connectors", &self.names)
            .field("requests", &self.requests.len())
            .finish_non_exhaustive()
    }
}
