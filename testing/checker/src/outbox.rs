//! Carries a rank's findings to the scheduler connector. The end of a job is the only message in
//! that direction, so the findings travel as JSON in the job's error.

use std::collections::BTreeMap;
use std::sync::Arc;

use kvrelay::job::Job;
use kvrelay::{Error, RankId, Result, error};
use parking_lot::Mutex;

use super::finding_log::FindingLog;
use super::{Breach, Finding};

const MARK: &str = "the engine broke a rule: ";

pub(super) struct Outbox {
    rank: RankId,
    /// The log that the test reads. Other ranks may have filled it.
    shared: Arc<Mutex<FindingLog>>,
    /// This rank's findings, to tell which are new.
    own: FindingLog,
    unsent: Vec<Finding>,
    uncounted: BTreeMap<Breach, u64>,
}

impl Outbox {
    pub(super) fn new(rank: RankId, shared: Arc<Mutex<FindingLog>>) -> Self {
        let (own, unsent, uncounted) = Default::default();
        Self { rank, shared, own, unsent, uncounted }
    }

    pub(super) fn add(&mut self, finding: Finding) {
        let finding = Finding { rank: Some(self.rank), ..finding };
        *self.uncounted.entry(finding.rule).or_default() += 1;
        if self.own.add(&finding) {
            finding.log();
            self.shared.lock().add(&finding);
            self.unsent.push(finding);
        }
    }

    /// The result to end `job` with.
    pub(super) fn send_with(&mut self, job: &Job) -> Result<()> {
        for (rule, times) in std::mem::take(&mut self.uncounted) {
            for counter in &rule.counters() {
                job.count(counter, times);
            }
        }
        match std::mem::take(&mut self.unsent) {
            none if none.is_empty() => Ok(()),
            some => Err(error!(Misuse, "{MARK}{}", serde_json::json!(some))),
        }
    }
}

/// The findings that a job's error carries.
pub(super) fn received(error: &Error) -> Vec<Finding> {
    let text = error.to_string();
    text.split_once(MARK).and_then(|(_, json)| serde_json::from_str(json).ok()).unwrap_or_default()
}
