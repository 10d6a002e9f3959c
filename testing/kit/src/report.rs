//! The results of cases.

use std::fmt;
use std::io::Write;

use serde::Serialize;

use super::Rule;
use crate::sim::{Event, Trial, Violation};

/// The results of a run of the kit.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Conformance {
    /// How many cases passed.
    pub passed: usize,
    /// How many failed.
    pub failed: usize,
    /// How many did not apply.
    pub skipped: usize,
    /// The cases, in order.
    pub cases: Vec<CaseReport>,
}

impl FromIterator<CaseReport> for Conformance {
    fn from_iter<Cases: IntoIterator<Item = CaseReport>>(cases: Cases) -> Self {
        let mut report = Self { cases: Vec::from_iter(cases), ..Self::default() };
        for case in &report.cases {
            match case.outcome {
                CaseOutcome::Passed { .. } => report.passed += 1,
                CaseOutcome::Failed(_) => report.failed += 1,
                CaseOutcome::Skipped { .. } => report.skipped += 1,
            }
        }
        report
    }
}

/// The result of one case.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseReport {
    /// The case's name.
    pub name: &'static str,
    /// What the case does, in a sentence.
    pub about: &'static str,
    /// How it ended.
    #[serde(flatten)]
    pub outcome: CaseOutcome,
}

impl CaseReport {
    /// Turns the report into a test's result. For a skipped case it prints the reason.
    ///
    /// # Panics
    /// If the case failed.
    #[track_caller]
    pub fn assert_not_failed(&self) {
        match &self.outcome {
            CaseOutcome::Passed { .. } => {}
            CaseOutcome::Failed(failure) => panic!("{}: {}\n{failure}", self.name, self.about),
            // A test harness hides what `eprintln!` prints in a test that passes.
            CaseOutcome::Skipped { reason } => {
                let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", self.name);
            }
        }
    }
}

/// How a case ended.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
#[non_exhaustive]
pub enum CaseOutcome {
    /// No rule was broken.
    #[non_exhaustive]
    Passed {
        /// In how many setups it ran.
        setups: usize,
        /// The bytes that were loaded and found right.
        bytes_verified: u64,
    },
    /// A rule was broken.
    Failed(Failure),
    /// The case does not apply to this plugin.
    #[non_exhaustive]
    Skipped {
        /// Why not.
        reason: String,
    },
}

/// A broken rule, with the way to break it again.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The rule.
    pub rule: Rule,
    /// Where the manual explains it.
    pub link: String,
    /// What the kit saw.
    pub seen: String,
    /// The cache, the engines and the stack, if it ran any.
    pub setup: Option<String>,
    /// The seed, for [`Kit::seed`](super::Kit::seed) or `KVRELAY_SEED`.
    pub seed: u64,
    /// The shortest list of events found that breaks the rule. After the last one, the kit heals
    /// every fault and waits until the engines are idle.
    pub events: Vec<String>,
}

impl Failure {
    pub(super) fn new(violation: Violation, of_case: Option<Rule>, seed: u64) -> Self {
        let rule = Rule::broken_by(violation.symptom, of_case);
        Self {
            rule,
            link: rule.link(),
            seen: violation.seen,
            setup: None,
            seed,
            events: Vec::new(),
        }
    }

    pub(super) fn of_run(
        trial: &Trial,
        (events, violation): (Vec<Event>, Violation),
        of_case: Option<Rule>,
    ) -> Self {
        Self {
            setup: Some(trial.setup.to_string()),
            events: events.iter().map(Event::to_string).collect(),
            ..Self::new(violation, of_case, trial.seed)
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  rule:   {} ({})", self.rule, self.link)?;
        writeln!(f, "  seen:   {}", self.seen)?;
        if let Some(setup) = &self.setup {
            writeln!(f, "  setup:  {setup}")?;
        }
        write!(f, "  seed:   {}", self.seed)?;
        if !self.events.is_empty() {
            write!(f, "\n  events:")?;
        }
        for (number, event) in (1..).zip(&self.events) {
            write!(f, "\n  {number:>6}. {event}")?;
        }
        Ok(())
    }
}
