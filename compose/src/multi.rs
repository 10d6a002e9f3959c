use kvrelay_core::connector::{
    Capabilities, Connector, FinishActions, FinishInfo, Intent, Load, Lookup, Outcome, Progress,
    RequestView, Save, SchedulerConnector, SchedulerContext, Task, WorkerConnector, WorkerContext,
};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::job::{LoadJob, SaveJob};
use kvrelay_core::memory::Pools;
use kvrelay_core::registry::Registry;
use kvrelay_core::{CacheIdentity, Payload, Result, SourceId, ensure, error};

use crate::contained::{Contained, Member};

/// Several connectors as one, in order of preference. A child may be a `MultiConnector` too.
///
/// Every child sees every call. A hit is the union of their offers, and each piece is loaded by
/// the first child that has it. A child that fails, panics or is slow to answer leaves the others
/// serving.
#[derive(Clone, Debug, Default)]
pub struct MultiConnector {
    children: Vec<Member>,
}

impl MultiConnector {
    /// Adds a child. Earlier children are preferred for loads.
    #[must_use]
    pub fn with(self, child: impl Connector + 'static) -> Self {
        self.with_member(Member::new(child))
    }

    /// Adds a child under another name than its own.
    #[must_use]
    pub fn with_named(self, name: impl Into<String>, child: impl Connector + 'static) -> Self {
        self.with_member(Member { name: name.into(), ..Member::new(child) })
    }

    pub(crate) fn with_member(mut self, child: Member) -> Self {
        self.children.push(child);
        self
    }
}

impl Connector for MultiConnector {
    fn name(&self) -> &str {
        Registry::MULTI_CONNECTOR
    }

    fn capabilities(&self) -> Capabilities {
        let children = self.children.iter().map(|child| child.connector.capabilities());
        children.fold(
            Capabilities::default().context_parallel().chunks_sinks_and_rings(),
            Capabilities::with_child,
        )
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        let children = self
            .children
            .iter()
            .map(|child| Contained::scheduler(child, &context.child(&child.name)));
        Ok(Box::new(Children(children.collect::<Result<_>>()?)))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        let children =
            self.children.iter().map(|child| Contained::worker(child, &context.child(&child.name)));
        Ok(Box::new(Children(children.collect::<Result<_>>()?)))
    }
}

struct Children<Side: ?Sized>(Vec<Contained<Side>>);

impl<Side: ?Sized> Children<Side> {
    /// The child that is `source` or has `source` as a descendant. Sources are numbered depth first.
    fn owner(&mut self, source: SourceId) -> Result<&mut Contained<Side>> {
        self.0
            .iter_mut()
            .rfind(|child| child.source <= source)
            .ok_or_else(|| error!(Misuse, "connector {source} is no child of this one"))
    }
}

#[deny(clippy::missing_trait_methods)]
impl SchedulerConnector for Children<dyn SchedulerConnector> {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        let mut by_child = vec![Vec::new(); self.0.len()];
        for rank in ranks {
            let payloads: Vec<Payload> = rank.decode()?;
            ensure!(
                payloads.len() == self.0.len(),
                Config,
                "it has {} children on the scheduler and {} on a rank",
                self.0.len(),
                payloads.len()
            );
            for (list, payload) in by_child.iter_mut().zip(payloads) {
                list.push(payload);
            }
        }
        self.0.iter_mut().zip(by_child).try_for_each(|(child, ranks)| child.attach(layout, &ranks))
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        let mut intent = Intent::default();
        for child in &mut self.0 {
            intent.add_child(child.source, child.add_request(request));
        }
        intent
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        let mut lookup = Lookup::miss();
        for child in &mut self.0 {
            lookup.add_child(child.source, child.lookup(request));
        }
        lookup
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        self.owner(load.source())?.start_load(request, load)
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        let mut saves = Vec::new();
        for child in &mut self.0 {
            saves.extend(
                child
                    .computed(request, progress)
                    .into_iter()
                    .map(|save| save.of_child(child.source)),
            );
        }
        saves
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        let mut actions = FinishActions::default();
        for child in &mut self.0 {
            actions.add_child(child.source, child.request_finished(request, finish));
        }
        actions
    }

    fn job_ended(&mut self, outcome: Outcome) {
        if let Ok(child) = self.owner(outcome.source()) {
            child.job_ended(outcome);
        }
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        for child in &mut self.0 {
            child.reset(identity);
        }
    }
}

#[deny(clippy::missing_trait_methods)]
impl WorkerConnector for Children<dyn WorkerConnector> {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        let payloads =
            self.0.iter_mut().map(|child| child.attach(pools)).collect::<Result<Vec<_>>>()?;
        Ok(Payload::encode(&payloads))
    }

    fn load(&mut self, job: LoadJob) {
        match self.owner(job.source()) {
            Ok(child) => child.load(job),
            Err(error) => job.finish(Err(error)),
        }
    }

    fn save(&mut self, job: SaveJob) {
        match self.owner(job.source()) {
            Ok(child) => child.save(job),
            Err(error) => job.finish(Err(error)),
        }
    }

    fn message(&mut self, source: SourceId, message: &Payload) {
        if let Ok(child) = self.owner(source) {
            child.message(source, message);
        }
    }
}
