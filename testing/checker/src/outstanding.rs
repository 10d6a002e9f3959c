//! The requests and jobs that have begun and not ended.

use std::collections::BTreeMap;

use kvrelay::RequestId;

use super::messages::JobSpec;
use super::{Breach, Finding};

/// Reports may be late, so a job counts as lost only this many round trips after it was due.
const LOST_AFTER_TICKS: u64 = 1000;

#[derive(Debug)]
struct Request {
    name: String,
    jobs: usize,
    finished: bool,
}

#[derive(Debug, Default)]
pub(super) struct Outstanding {
    requests: BTreeMap<RequestId, Request>,
    /// By the tick at which they end, and their id.
    jobs: BTreeMap<(u64, u64), RequestId>,
    /// The latest tick for which every rank has reported a job.
    heard: u64,
}

impl Outstanding {
    pub(super) fn add_request(&mut self, id: RequestId, name: &str) {
        self.requests.insert(id, Request { name: name.to_owned(), jobs: 0, finished: false });
    }

    pub(super) fn add_job(&mut self, spec: &JobSpec) {
        self.jobs.insert((spec.due, spec.id), spec.owner.request);
        self.requests.entry(spec.owner.request).and_modify(|request| request.jobs += 1);
    }

    pub(super) fn finish_request(&mut self, id: RequestId) {
        self.requests.entry(id).and_modify(|request| request.finished = true);
    }

    /// `reported` is true if the ranks ran the job and reported it.
    pub(super) fn end_job(&mut self, due: u64, id: u64, reported: bool) {
        if let Some(request) = self.jobs.remove(&(due, id)) {
            self.requests.entry(request).and_modify(|request| request.jobs -= 1);
        }
        if reported {
            self.heard = self.heard.max(due);
        }
    }

    /// Forgets a request that has finished and has no job left. Returns whether it did.
    pub(super) fn close(&mut self, id: RequestId) -> bool {
        let over = self.requests.get(&id).is_some_and(|left| left.finished && left.jobs == 0);
        over && self.requests.remove(&id).is_some()
    }

    pub(super) fn name(&self, id: RequestId) -> &str {
        self.requests.get(&id).map_or("", |request| &request.name)
    }

    /// Gives up on the oldest job, if it is long overdue.
    pub(super) fn take_lost(&mut self) -> Option<Finding> {
        let (&(due, id), _) = self.jobs.first_key_value()?;
        let finding = self.lost(LOST_AFTER_TICKS)?;
        self.end_job(due, id, false);
        Some(finding)
    }

    pub(super) fn at_rest(&self, hold: u64) -> Vec<Finding> {
        let unfinished =
            self.requests.values().filter(|request| !request.finished).map(|request| {
                Finding::new(Breach::RequestNeverFinished, "request_finished was never called")
                    .of_request(&request.name)
            });
        unfinished.chain(self.lost(hold)).collect()
    }

    fn lost(&self, patience: u64) -> Option<Finding> {
        let (&(due, _), request) = self.jobs.first_key_value()?;
        let late = self.heard.checked_sub(due).filter(|late| *late > patience)?;
        let detail = format!(
            "some rank has not reported a job, and all have reported one {late} round trips later"
        );
        Some(Finding::new(Breach::ReportLost, detail).of_request(self.name(*request)))
    }
}
