//! The numbered rules of the contract.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::sim::Symptom;

const TITLES: [&str; 18] = [
    "Exactly-once completion",
    "No leaks",
    "Exclusive blocks",
    "Stale handles fail closed",
    "Contained load failure",
    "Honest lookup",
    "Faithful saves",
    "One hybrid boundary",
    "Exact geometry or refusal",
    "Complete and stable keys",
    "Transparent composition",
    "Bounded progress",
    "Peer churn",
    "Store faults are misses",
    "Bounded resources",
    "Truthful telemetry",
    "Early rejection",
    "Cheap hot path",
];

/// One rule of the contract. It prints as `K3 Exclusive blocks`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rule(u8);

impl Rule {
    pub(super) const FAITHFUL_SAVES: Self = Self(7);
    pub(super) const HYBRID_BOUNDARY: Self = Self(8);
    pub(super) const EXACT_GEOMETRY: Self = Self(9);
    pub(super) const COMPOSITION: Self = Self(11);

    /// Every rule, in order.
    pub fn all() -> impl Iterator<Item = Self> {
        (1..=TITLES.len() as u8).map(Self)
    }

    /// Its number.
    pub fn number(self) -> u8 {
        self.0
    }

    /// The path and anchor of the page that explains the rule, within kvrelay's repository.
    pub fn link(self) -> String {
        format!("docs/contract.md#{}", self.to_string().to_lowercase().replace(' ', "-"))
    }

    /// The rule of a case called `k03_…`.
    pub(super) fn of_case(name: &str) -> Option<Self> {
        let number: u8 = name.strip_prefix('k')?.get(..2)?.parse().ok()?;
        Self::all().find(|rule| rule.0 == number)
    }

    /// The rule that `symptom` breaks. Where a symptom has many causes, it is the case's own rule.
    pub(super) fn broken_by(symptom: Symptom, of_case: Option<Self>) -> Self {
        match symptom {
            Symptom::FailedLoad => Self(6),
            Symptom::Leak => Self(2),
            Symptom::Hang => Self(12),
            Symptom::OverBudget => Self(15),
            Symptom::Miscount => Self(16),
            Symptom::Costly => Self(18),
            Symptom::WrongByte => of_case.unwrap_or(Self(3)),
            Symptom::MissedHit => of_case.unwrap_or(Self(7)),
            Symptom::Broken => of_case.unwrap_or(Self(5)),
            Symptom::Refused => of_case.unwrap_or(Self(9)),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "K{} {}", self.0, TITLES[usize::from(self.0) - 1])
    }
}

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
