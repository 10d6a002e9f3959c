//! Counts the hits that requests lose to faults, in `kvrelay_hits_lost_total`.

use kvrelay_core::SourceId;

use super::metrics::{LossCause, Metrics};

/// The connectors whose hits one request has lost. A connector counts once, with its first cause: a
/// load that times out and later fails is one lost hit.
#[derive(Default)]
pub(super) struct LostHits(Vec<SourceId>);

impl LostHits {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn count(&mut self, source: SourceId, cause: LossCause, metrics: &Metrics) {
        if !self.0.contains(&source) {
            self.0.push(source);
            metrics.count_lost_hit(source, cause);
        }
    }
}
