//! A bounded list of findings.

use super::Finding;

/// One bug can break a rule in every step, and must not crowd out the findings of other rules.
const MOST_PER_RULE: usize = 16;

#[derive(Clone, Debug, Default)]
pub(super) struct FindingLog(Vec<Finding>);

impl FindingLog {
    /// Returns false for a repeat, or if the log is full for that rule.
    pub(super) fn add(&mut self, new: &Finding) -> bool {
        let of_rule = || self.0.iter().filter(|old| old.rule == new.rule);
        let repeats = |old: &Finding| {
            (old.rank, old.group, old.block, &old.request)
                == (new.rank, new.group, new.block, &new.request)
        };
        let added = of_rule().count() < MOST_PER_RULE && !of_rule().any(repeats);
        if added {
            self.0.push(new.clone());
        }
        added
    }

    pub(super) fn findings(&self) -> &[Finding] {
        &self.0
    }
}
