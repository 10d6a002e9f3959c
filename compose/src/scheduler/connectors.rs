//! The stack's scheduler connectors, with what the driver knows of each.

use std::collections::BTreeSet;

use kvrelay_core::connector::{JobResult, RequestView, SchedulerConnector, Status};
use kvrelay_core::driver::{self, LinkReceiver, Memo, SourcedSave};
use kvrelay_core::{Error, RequestId, SourceId};

use crate::contained::Contained;

pub(super) struct Connectors {
    /// The outermost connector, which passes each call on to its children.
    pub(super) root: Contained<dyn SchedulerConnector>,
    pub(super) links: LinkReceiver,
    /// By [`SourceId`].
    pub(super) names: Vec<String>,
    panicked_on_a_rank: BTreeSet<SourceId>,
    saves_dropped: u64,
}

impl Connectors {
    pub(super) fn new(root: Contained<dyn SchedulerConnector>, links: LinkReceiver) -> Self {
        let names = links.sources().into_iter().map(|source| source.name).collect();
        Self { root, links, names, panicked_on_a_rank: BTreeSet::new(), saves_dropped: 0 }
    }

    pub(super) fn name(&self, source: SourceId) -> &str {
        self.names.get(source.index()).map_or("an unknown connector", String::as_str)
    }

    /// The connector that an error names, or else the outermost.
    pub(super) fn source_of(&self, error: &Error) -> SourceId {
        let place = self.names.iter().position(|name| Some(name.as_str()) == error.connector());
        place.map_or(self.root.source, |place| SourceId::new(place as u32))
    }

    /// The whole stack with its main settings, in one line.
    pub(super) fn describe(&self) -> String {
        self.links.describe(self.root.source)
    }

    pub(super) fn count(&self, source: SourceId, counter: &str, amount: u64) {
        self.links.link(source).count(counter, amount);
    }

    pub(super) fn is_in_service(&self, source: SourceId) -> bool {
        !self.panicked_on_a_rank.contains(&source)
    }

    pub(super) fn take_out_of_service(&mut self, source: SourceId, panic: Error) {
        self.panicked_on_a_rank.insert(source);
        self.links.link(source).set_status(Status::Unhealthy(panic));
    }

    /// Tells a connector how one of its tasks ended.
    pub(super) fn job_ended(
        &mut self,
        source: SourceId,
        request: RequestId,
        result: JobResult,
        memo: Memo,
    ) {
        if let JobResult::Failed(_) = &result {
            self.count(source, "jobs_failed", 1);
        }
        self.root.job_ended(driver::outcome(source, request, result, memo));
    }

    /// Tells connectors that `saves` will never run.
    pub(super) fn drop_saves(
        &mut self,
        request: &RequestView,
        saves: impl IntoIterator<Item = SourcedSave>,
        why: &str,
    ) {
        for SourcedSave { source, task, .. } in saves {
            self.saves_dropped += 1;
            self.count(source, "saves_dropped", 1);
            tracing::debug!(
                request = request.name(),
                connector = self.name(source),
                why,
                "a save is dropped"
            );
            self.job_ended(source, request.id(), JobResult::Discarded, driver::split_task(task).1);
        }
    }

    pub(super) fn saves_dropped(&self) -> u64 {
        self.saves_dropped
    }
}
