//! What the checker reports.

use std::fmt;

use kvrelay::{BlockId, GroupId, RankId};
use serde::{Deserialize, Serialize};

/// One way in which an engine can break its duties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Breach {
    /// A block was given other tokens while it was pinned.
    PinnedBlockReused,
    /// A block was in two block tables, or at two places of one, for different tokens.
    BlockGivenTwice,
    /// A block was given to something else while a load into it had not ended.
    LoadingBlockReused,
    /// What a load had delivered was overwritten.
    LoadedBytesChanged,
    /// What a step computed changed between its `end_step` and the next `begin_step`.
    FenceEndedEarly,
    /// What was declared final changed later.
    FinalBytesChanged,
    /// A block that a step needs was missing from its table at `computed`, as when the engine frees
    /// what a sliding window has left before that call.
    BlockFreedEarly,
    /// A rank missed a step, or got it after a later one.
    StepLost,
    /// A job's end was never reported, although much later ones were.
    ReportLost,
    /// The handle of a running request was dropped, and not given to `request_finished`.
    HandleDropped,
    /// When the engine had nothing left to do, a request had not been finished.
    RequestNeverFinished,
    /// When the engine had nothing left to do, the scheduler had pending work.
    WorkLeftPending,
    /// The scheduler refused a call as misuse. Only `findings_at_rest` and `verify` report this.
    CallRefused,
}

impl Breach {
    /// Its name in logs, such as `step_lost`. Its counter is `finding_` and this name.
    pub fn name(self) -> &'static str {
        match self {
            Self::PinnedBlockReused => "pinned_block_reused",
            Self::BlockGivenTwice => "block_given_twice",
            Self::LoadingBlockReused => "loading_block_reused",
            Self::LoadedBytesChanged => "loaded_bytes_changed",
            Self::FenceEndedEarly => "fence_ended_early",
            Self::FinalBytesChanged => "final_bytes_changed",
            Self::BlockFreedEarly => "block_freed_early",
            Self::StepLost => "step_lost",
            Self::ReportLost => "report_lost",
            Self::HandleDropped => "handle_dropped",
            Self::RequestNeverFinished => "request_never_finished",
            Self::WorkLeftPending => "work_left_pending",
            Self::CallRefused => "call_refused",
        }
    }

    pub(super) fn counters(self) -> [String; 2] {
        ["findings".to_owned(), format!("finding_{}", self.name())]
    }
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One breach. A field is `None` where the rule has no such thing, or no connector can know it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// The rule that was broken.
    pub rule: Breach,
    /// The rank that saw it, unless the scheduler did.
    pub rank: Option<RankId>,
    /// The group of the block.
    pub group: Option<GroupId>,
    /// The block.
    pub block: Option<BlockId>,
    /// The engine's name for the request that was harmed.
    pub request: Option<String>,
    /// What was seen, in words.
    pub detail: String,
}

impl Finding {
    pub(super) fn new(rule: Breach, detail: impl Into<String>) -> Self {
        Self { rule, rank: None, group: None, block: None, request: None, detail: detail.into() }
    }

    pub(super) fn of_request(self, name: &str) -> Self {
        Self { request: Some(name.to_owned()), ..self }
    }

    pub(super) fn log(&self) {
        tracing::error!(rule = self.rule.name(), finding = %self, "the engine broke a rule");
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.rule)?;
        if let Some(rank) = &self.rank {
            write!(f, ", rank {rank}")?;
        }
        if let Some(group) = &self.group {
            write!(f, ", group {group}")?;
        }
        if let Some(block) = &self.block {
            write!(f, ", block {block}")?;
        }
        if let Some(request) = &self.request {
            write!(f, ", request `{request}`")?;
        }
        write!(f, ": {}", self.detail)
    }
}
