//! The state of one lookup, on the scheduler's thread. It starts queries and polls for their
//! results, and never waits.

use std::collections::{BTreeMap, BTreeSet};

use kvrelay_core::connector::RequestView;
use kvrelay_core::{Coverage, Key};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{self, Receiver};

use super::events::{EventTracker, Sequence};
use super::health::Epoch;
use super::search::{EntryAddress, FoundEntry, Keys, Query, QueryResult, Searcher};
use crate::format::marks::Stretch;

/// What the store has of one request. Each attempt makes a new one, so a request whose load has
/// failed asks the store again.
pub(super) struct StoreLookup {
    /// The request's length and its last key, which change when it grows or rewinds.
    request_end: (u32, Option<Key>),
    /// The query that is running, with the time at which it began.
    running: Option<(Sequence, Receiver<QueryResult>)>,
    /// The keys of the search that is under way.
    keys: Keys,
    /// A search under the legacy keys will follow the one under the current keys.
    legacy_is_next: bool,
    pub(super) found: BTreeMap<EntryAddress, FoundEntry>,
    pub(super) coverage: Coverage,
    /// The positions whose entries are tails.
    tails: BTreeSet<u32>,
    /// The store's health epoch when the last result arrived.
    answered_in: Epoch,
}

impl StoreLookup {
    pub(super) fn start(
        request: &RequestView,
        searcher: &Searcher,
        tracker: Option<&EventTracker>,
    ) -> Self {
        Self {
            request_end: request_end(request),
            running: query_chunks((request, Keys::Current), searcher, tracker),
            keys: Keys::Current,
            legacy_is_next: false,
            found: BTreeMap::new(),
            coverage: Coverage::new(),
            tails: BTreeSet::new(),
            answered_in: Epoch::default(),
        }
    }

    pub(super) fn is_for(&self, request: &RequestView) -> bool {
        self.request_end == request_end(request)
    }

    /// Whether the store has failed or recovered since the entries were found. A request that has
    /// been waiting for blocks must then ask again, or it might load from a store that is down.
    pub(super) fn is_outdated(&self, now: Epoch) -> bool {
        !self.is_pending() && !self.coverage.is_empty() && self.answered_in != now
    }

    pub(super) fn is_pending(&self) -> bool {
        self.running.is_some()
    }

    /// The positions of the tails that were found, apart from the last. A request with these tokens
    /// resumes from that last tail or later, so none is loading the earlier ones.
    pub(super) fn replaced_tails(&self) -> impl Iterator<Item = u32> {
        self.tails.iter().copied().rev().skip(1)
    }

    /// Takes in the running query's result, if it has arrived. If the result points to marked entries
    /// or to legacy objects, starts the query for those.
    pub(super) fn advance(
        &mut self,
        request: &RequestView,
        searcher: &Searcher,
        mut tracker: Option<&mut EventTracker>,
    ) {
        let Some((began, running)) = &mut self.running else { return };
        let result = match running.try_recv() {
            Err(TryRecvError::Empty) => return,
            result => result.unwrap_or_default(),
        };
        self.answered_in = searcher.health.epoch();
        if let Some(tracker) = &mut tracker {
            tracker.looked_up((request, self.keys), searcher, *began, &result);
        }
        // The current keys are searched first, so their entries win over legacy ones.
        for (address @ (_, class), entry) in result.found {
            if let FoundEntry::Whole(entry) = self.found.entry(address).or_insert(entry) {
                self.coverage.extend(searcher.coverage(class, entry).iter());
            }
        }
        self.tails.extend(result.tails);
        self.legacy_is_next |= result.has_legacy;

        let tracker = tracker.as_deref();
        let points = result.marked.into_iter().flatten().map(|last_token| last_token + 1);
        let points: Vec<_> =
            points.filter_map(|at| Some((at, self.keys.at(request, at)?))).collect();
        self.running = if !points.is_empty() {
            Some(spawn_query(Query::Marked(points), searcher, tracker))
        } else if std::mem::take(&mut self.legacy_is_next) {
            self.keys = Keys::Legacy;
            query_chunks((request, self.keys), searcher, tracker)
        } else {
            None
        };
    }
}

/// Starts the first query of a search, unless the request is too short to have any entry.
fn query_chunks(
    (request, keys): (&RequestView, Keys),
    searcher: &Searcher,
    tracker: Option<&EventTracker>,
) -> Option<(Sequence, Receiver<QueryResult>)> {
    let (len, chunk) = (request.tokens().len() as u32, searcher.rule.chunk);
    let ends = (1..=len / chunk).map(|chunks| chunks * chunk);
    let sinks = searcher.classes.iter().map(|class| class.sinks).filter(|end| *end > 0);
    let ends = BTreeSet::from_iter(ends.chain(sinks)).into_iter();
    let ends: Vec<_> = ends.map_while(|end| Some((end, keys.at(request, end)?))).collect();
    let with_marks = if searcher.marked_class().is_some() { 0..len } else { 0..0 };
    let stretches: Vec<_> = Stretch::over(with_marks, |at| keys.at(request, at)).collect();
    if ends.is_empty() && stretches.is_empty() {
        return None;
    }
    let legacy = searcher.legacy.as_ref().filter(|_| keys == Keys::Current);
    let legacy = legacy.and_then(|legacy| legacy.probe(request, searcher));
    Some(spawn_query(Query::Chunks { ends, stretches, legacy }, searcher, tracker))
}

fn request_end(request: &RequestView) -> (u32, Option<Key>) {
    let len = request.tokens().len() as u32;
    (len, (0..=len).rev().find_map(|at| request.key(at)))
}

fn spawn_query(
    query: Query,
    searcher: &Searcher,
    tracker: Option<&EventTracker>,
) -> (Sequence, Receiver<QueryResult>) {
    let (mut reply, result) = oneshot::channel();
    let searcher = if tracker.is_some() { searcher.noting_absences() } else { searcher.clone() };
    searcher.runtime.clone().spawn(async move {
        let _permit = tokio::select! {
            biased;
            () = reply.closed() => return,
            permit = searcher.permits.acquire() => permit,
        };
        // Once started, a query runs on even if its request is gone, because only its timeout can
        // show that the store hangs.
        if reply.send(searcher.run(query).await).is_ok() {
            searcher.link().wake();
        }
    });
    (tracker.map(EventTracker::now).unwrap_or_default(), result)
}
