//! Counts the hits that requests lose to faults, in `kvrelay_hits_lost_total`.

use kvrelay_core::SourceId;

use super::metrics::{LossCause, Metrics};

/// The connectors whose hits one request has lost. A connector counts once, with its first cause: a
/// load that times out and later fails is one lost hit.
#[derive(Default)]
pub(super) struct LostHits {
    counted: Vec<SourceId>,
    /// The connectors that the latest lookup went on without. Their hits are not lost yet, since a
    /// request that stays in the engine's queue is looked up again.
    passed_over: Vec<(SourceId, LossCause)>,
}

impl LostHits {
    pub(super) fn is_empty(&self) -> bool {
        self.counted.is_empty()
    }

    pub(super) fn begin_lookup(&mut self) {
        self.passed_over.clear();
    }

    pub(super) fn pass_over(&mut self, source: SourceId, cause: LossCause) {
        self.passed_over.push((source, cause));
    }

    /// The request runs or is refused, so no later lookup can find those hits.
    pub(super) fn count_passed_over(&mut self, metrics: &Metrics) {
        for (source, cause) in std::mem::take(&mut self.passed_over) {
            self.count(source, cause, metrics);
        }
    }

    pub(super) fn count(&mut self, source: SourceId, cause: LossCause, metrics: &Metrics) {
        if !self.counted.contains(&source) {
            self.counted.push(source);
            metrics.count_lost_hit(source, cause);
        }
    }
}
