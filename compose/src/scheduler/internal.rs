//! The scheduler's calls that only this crate makes.

use std::collections::BTreeSet;
use std::time::Instant;

use kvrelay_core::{CacheSpec, Coverage, RequestId, Result};

use super::blocks::{BlockTables, Snapshot};
use super::driver::Scheduler;
use super::request::RequestState;
use super::requests::Request;
use super::results::FinishReason;

// What `Relay` reads, so that it keeps no second copy.
impl Scheduler {
    pub(crate) fn tokens(&mut self, request: &Request) -> Result<&[u32]> {
        self.requests.call(request, &mut self.shared, |request, _| Ok(request.view.tokens()))
    }

    /// When a pending lookup goes ahead without its slow connectors.
    pub(crate) fn lookup_deadline(&self, request: RequestId) -> Option<Instant> {
        let wait = self.requests.get(request)?.attempt.lookup_wait.as_ref()?;
        wait.since.checked_add(self.shared.settings.lookup_timeout)
    }

    pub(crate) fn has_jobs(&self) -> bool {
        !self.shared.jobs.is_empty()
    }
}

// For `Replica`, to which a request's load and its saves are separate requests.
impl Scheduler {
    pub(crate) fn cache(&self) -> &CacheSpec {
        &self.shared.cache
    }

    /// Where the request's blocks hold attention KV.
    pub(crate) fn filled(&mut self, request: &Request) -> Result<Coverage> {
        let filled = |request: &mut RequestState, _: &mut _| Ok(request.attempt.filled.clone());
        self.requests.call(request, &mut self.shared, filled)
    }

    /// Counts the prompt by source, and ends a request that saves nothing.
    pub(crate) fn finish_lookup(&mut self, request: Request, local_tokens: u32) {
        let Ok(mut request) = self.requests.remove(request) else { return };
        let shared = &mut self.shared;
        if request.attempt.running
            || request.resume_after_engine_load(local_tokens, local_tokens, shared).is_ok()
        {
            request.count_run(shared);
        }
        let _kept_by_the_engine = self.finish(&mut request, FinishReason::Aborted, None);
    }

    /// Like `computed`, for a new request whose blocks already hold `filled`. No prompt is counted.
    pub(crate) fn save_cached(
        &mut self,
        request: &Request,
        tokens: u32,
        filled: Coverage,
        tables: &dyn BlockTables,
        snapshots: &[Snapshot],
    ) -> Result<()> {
        self.requests.call(request, &mut self.shared, |request, shared| {
            (request.attempt.running, request.usage) = (true, Some(Default::default()));
            self.saves.declare(tokens, filled.iter(), tables, snapshots, request, shared)
        })
    }

    pub(crate) fn requests_with_jobs(&self) -> BTreeSet<RequestId> {
        self.shared.jobs.requests().collect()
    }
}
