//! A connector that does what its test says, and keeps its jobs for the test to end.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvrelay::connector::{
    Capabilities, Connector, FinishActions, FinishInfo, Intent, JobResult, Lease, Link, Load,
    Lookup, Offer, Outcome, Progress, RequestView, Save, SchedulerConnector, SchedulerContext,
    Task, WorkerConnector, WorkerContext,
};
use kvrelay::geometry::{CacheLayout, RankLayout};
use kvrelay::job::{InFlight, LoadJob, SaveJob};
use kvrelay::memory::Pools;
use kvrelay::plan::{Fabric, Packing, PeerPlan, RemoteBlocks};
use kvrelay::registry::{FromConfig, Registration, Role};
use kvrelay::{
    CacheIdentity, Coverage, Error, GroupId, Key, Payload, RemoteBlockId, Result, SourceId,
    TransferParams, error,
};
use parking_lot::{Mutex, MutexGuard};
use serde::Deserialize;

use crate::rig::{RANKS, cover};

pub(crate) const LEASE_LIFE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(crate) struct State {
    pub(crate) offer: Coverage,
    pub(crate) pending: bool,
    pub(crate) has_a_slow_child: bool,
    pub(crate) is_prefiller: bool,
    pub(crate) refuses_loads: Option<Error>,
    /// Asked for at the next `computed` or `request_finished`.
    pub(crate) wanted_saves: Vec<Coverage>,
    pub(crate) hands_off: bool,
    pub(crate) panics_in: Option<&'static str>,

    /// What the last `computed` could have saved.
    pub(crate) available: Coverage,
    pub(crate) link: Option<Link>,
    pub(crate) lease: Option<Lease>,
    pub(crate) outcomes: Vec<JobResult>,
    pub(crate) finished: Vec<String>,
    pub(crate) first_keys: Vec<Option<Key>>,
    pub(crate) loads: Vec<(usize, LoadJob)>,
    pub(crate) saves: Vec<(usize, SaveJob)>,
    offer_guard: Arc<()>,
    layout: Option<CacheLayout>,
    rank_layouts: BTreeMap<usize, RankLayout>,
}

/// It loads token `t` as the byte `mark + t`, so memory shows who wrote what.
#[derive(Clone, Debug)]
pub(crate) struct Script {
    mark: u8,
    state: Arc<Mutex<State>>,
}

thread_local! {
    /// A config can hold only data, so it finds its script here, by mark.
    static SCRIPTS: RefCell<BTreeMap<u8, Script>> = RefCell::default();
}

impl Script {
    pub(crate) const REGISTRATION: Registration = Registration::new::<Self>("Scripted");

    pub(crate) fn new(mark: u8) -> Self {
        let script = Self { mark, state: Arc::default() };
        SCRIPTS.with_borrow_mut(|scripts| scripts.insert(mark, script.clone()));
        script
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(crate) fn offer(&self, tokens: Range<u32>) {
        self.state().offer = cover([(0, tokens)]);
    }

    pub(crate) fn want_save(&self, tokens: Range<u32>) {
        self.state().wanted_saves.push(cover([(0, tokens)]));
    }

    pub(crate) fn live_offers(&self) -> usize {
        Arc::strong_count(&self.state().offer_guard) - 1
    }

    pub(crate) fn take_load(&self, rank: usize) -> LoadJob {
        take_oldest(&mut self.state().loads, rank)
    }

    pub(crate) fn take_save(&self, rank: usize) -> SaveJob {
        take_oldest(&mut self.state().saves, rank)
    }

    pub(crate) fn deliver_on(&self, rank: usize) {
        let mut job = self.take_load(rank);
        for piece in job.pieces().to_vec() {
            let (packing, tokens) = (self.packing(rank, piece.group()), piece.tokens());
            let size = packing.buffer_bytes(&tokens) as usize;
            let bytes = tokens.clone().map(|token| self.mark + token as u8).cycle().take(size);
            job.write(&packing, tokens.clone(), &bytes.collect::<Vec<_>>(), tokens).unwrap();
        }
        job.finish(Ok(()));
    }

    pub(crate) fn deliver(&self) {
        (0..RANKS).for_each(|rank| self.deliver_on(rank));
    }

    pub(crate) fn fail_on(&self, rank: usize) {
        self.take_load(rank).finish(Err(error!(Unavailable, "the disk is gone")));
    }

    pub(crate) fn fail(&self) {
        (0..RANKS).for_each(|rank| self.fail_on(rank));
    }

    /// Ends the oldest save on `rank`, and returns the bytes of all its pieces.
    pub(crate) fn save_on(&self, rank: usize) -> Vec<u8> {
        let (job, mut saved) = (self.take_save(rank), Vec::new());
        for piece in job.pieces() {
            let packing = self.packing(rank, piece.group());
            let mut bytes = vec![0; packing.buffer_bytes(&piece.tokens()) as usize];
            job.read(&packing, piece.tokens(), &mut bytes).unwrap();
            saved.extend(bytes);
        }
        job.finish(Ok(()));
        saved
    }

    pub(crate) fn save(&self) {
        (0..RANKS).for_each(|rank| drop(self.save_on(rank)));
    }

    /// Gives a device the first block of the oldest load on `rank`, and lets go of the job.
    pub(crate) fn start_transfer(&self, rank: usize) -> InFlight {
        let mut job = self.take_load(rank);
        let transfer = self.transfer_first_block(&mut job, rank);
        job.finish(Ok(()));
        transfer
    }

    pub(crate) fn transfer_first_block(&self, job: &mut LoadJob, rank: usize) -> InFlight {
        let state = self.state();
        let plan = PeerPlan::for_rank(
            state.layout.as_ref().unwrap(),
            &state.rank_layouts[&rank],
            0,
            Fabric::Descriptors,
        );
        let remote = RemoteBlocks::new(GroupId::new(0), 0..4, vec![RemoteBlockId::new(0)]);
        job.start_transfer(&plan.unwrap().routes()[0], 0..4, &[remote]).unwrap()
    }

    pub(crate) fn packing(&self, rank: usize, group: GroupId) -> Packing {
        Packing::new(&self.state().rank_layouts[&rank], group, 1).unwrap()
    }

    fn enter(&self, hook: &str) -> MutexGuard<'_, State> {
        let state = self.state();
        assert!(state.panics_in != Some(hook), "as scripted");
        state
    }
}

fn take_oldest<Job>(jobs: &mut Vec<(usize, Job)>, rank: usize) -> Job {
    let place = jobs.iter().position(|(on, _)| *on == rank).expect("the rank has no such job");
    jobs.remove(place).1
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ScriptConfig {
    mark: u8,
}

impl FromConfig for Script {
    type Config = ScriptConfig;

    fn from_config(ScriptConfig { mark }: ScriptConfig, _: Role) -> Result<Self> {
        let script = SCRIPTS.with_borrow_mut(|scripts| scripts.remove(&mark));
        Ok(script.unwrap_or_else(|| Self { mark, state: Arc::default() }))
    }
}

impl Connector for Script {
    fn name(&self) -> &str {
        "Scripted"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        context.runtime()?;
        self.enter("scheduler").link = Some(context.link());
        Ok(Box::new(self.clone()))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        context.runtime()?;
        Ok(Box::new(OnRank(self.clone(), context.rank().index())))
    }
}

impl State {
    fn take_saves(&mut self) -> Vec<Save> {
        self.wanted_saves.drain(..).map(|wanted| Save::new(wanted, Task::default())).collect()
    }
}

impl SchedulerConnector for Script {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        let ranks: Vec<(u8, usize)> = ranks.iter().map(Payload::decode).collect::<Result<_>>()?;
        assert_eq!(ranks, [(self.mark, 0), (self.mark, 1)][..layout.ranks().len()]);
        self.enter("attach").layout = Some(layout.clone());
        Ok(())
    }

    fn add_request(&mut self, _: &RequestView) -> Intent {
        if self.enter("add_request").hands_off { Intent::hand_off() } else { Intent::default() }
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        tracing::info!("looking up");
        let mut state = self.enter("lookup");
        state.first_keys.push(request.key(4));
        let offer = Offer::new(state.offer.clone()).keeping(state.offer_guard.clone());
        match *state {
            State { pending: true, .. } => Lookup::pending(),
            State { has_a_slow_child: true, .. } => {
                let mut answer = Lookup::from(offer);
                answer.add_child(SourceId::new(0), Lookup::pending());
                answer
            }
            State { is_prefiller: true, .. } => offer.of_remote_prefill().into(),
            _ => offer.into(),
        }
    }

    fn start_load(&mut self, _: &RequestView, _: &Load<'_>) -> Result<Task> {
        self.enter("start_load").refuses_loads.clone().map_or(Ok(Task::default()), Err)
    }

    fn computed(&mut self, _: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        let mut state = self.enter("computed");
        state.available = progress.available().clone();
        state.take_saves()
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        let mut state = self.enter("request_finished");
        state.finished.push(request.name().to_owned());
        let actions =
            state.take_saves().into_iter().fold(FinishActions::default(), FinishActions::with_save);
        let Some(resume) = finish.handoff().filter(|_| state.hands_off) else { return actions };
        let needs = state.layout.as_ref().unwrap().spec().needs(resume);
        let (save, lease) = state.link.as_ref().unwrap().lease(needs, Task::default(), LEASE_LIFE);
        state.lease = Some(lease);
        actions.with_save(save).with_params(TransferParams::default().with_number("resume", resume))
    }

    fn job_ended(&mut self, outcome: Outcome) {
        self.enter("job_ended").outcomes.push(outcome.result().clone());
    }

    fn reset(&mut self, _: &CacheIdentity) {
        self.enter("reset").offer = Coverage::new();
    }
}

struct OnRank(Script, usize);

impl WorkerConnector for OnRank {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.0.state().rank_layouts.insert(self.1, pools.layout().clone());
        Ok(Payload::encode(&(self.0.mark, self.1)))
    }

    fn load(&mut self, job: LoadJob) {
        self.0.enter("load").loads.push((self.1, job));
    }

    fn save(&mut self, job: SaveJob) {
        self.0.enter("save").saves.push((self.1, job));
    }

    fn message(&mut self, _: SourceId, _: &Payload) {
        drop(self.0.enter("message"));
    }
}
