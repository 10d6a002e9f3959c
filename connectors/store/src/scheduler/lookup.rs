//! The state of one lookup, on the scheduler's thread. It starts searches and takes in what they
//! find, and never waits.

use std::collections::BTreeSet;

use kvrelay_core::connector::RequestView;
use kvrelay_core::{Coverage, Key};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::mpsc::error::TryRecvError;

use super::events::{EventTracker, Sequence};
use super::health::Epoch;
use super::own_saves::{OwnSaves, SaveCount};
use super::search::{self, Findings, FoundEntries, Update};
use super::searcher::Searcher;
use super::uses::Uses;

/// What the store has of one request. Each attempt makes a new one, so a request whose load has
/// failed asks the store again.
pub(super) struct StoreLookup {
    /// The request's length and its last key, which change when it grows or rewinds.
    request_end: (u32, Option<Key>),
    /// The search that is running, with the tracker's time when it began.
    running: Option<(Sequence, UnboundedReceiver<Update>)>,
    /// Whether a search has ended. A later one only looks for what is `expected`.
    has_answer: bool,
    /// The engine's saves when the last search began, and when `expected` was last renewed.
    began_at: SaveCount,
    renewed_at: Option<SaveCount>,
    pub(super) found: FoundEntries,
    pub(super) coverage: Coverage,
    /// What this engine is saving or has saved since, and no search has found yet.
    pub(super) expected: Coverage,
    /// The positions whose entries are tails.
    tails: BTreeSet<u32>,
    /// The store's health epoch when the last search ended.
    answered_in: Epoch,
}

impl StoreLookup {
    pub(super) fn start(
        request: &RequestView,
        searcher: &Searcher,
        own_saves: &OwnSaves,
        uses: &mut Uses,
        tracker: Option<&EventTracker>,
    ) -> Self {
        let mut lookup = Self {
            request_end: request_end(request),
            running: None,
            has_answer: false,
            began_at: SaveCount::default(),
            renewed_at: None,
            found: FoundEntries::new(),
            coverage: Coverage::new(),
            expected: Coverage::new(),
            tails: BTreeSet::new(),
            answered_in: Epoch::default(),
        };
        lookup.search(request, searcher, own_saves, uses, tracker);
        lookup
    }

    pub(super) fn is_for(&self, request: &RequestView) -> bool {
        self.request_end == request_end(request)
    }

    /// Whether the store has failed or recovered since the entries were found. A request that has
    /// been waiting for blocks must then ask again, or it might load from a store that is down.
    pub(super) fn is_outdated(&self, now: Epoch) -> bool {
        self.running.is_none() && !self.coverage.is_empty() && self.answered_in != now
    }

    pub(super) fn is_pending(&self) -> bool {
        self.running.is_some() && !self.has_answer
    }

    /// The positions of the tails of earlier turns, apart from the last. That one stays, because the
    /// request's new tokens may still be edited. A repeated prompt also finds its own tail.
    pub(super) fn replaced_tails(&self, prompt_len: u32) -> impl Iterator<Item = u32> {
        self.tails.range(..prompt_len - 1).copied().rev().skip(1)
    }

    /// Takes in what the running search has found. After it has ended, searches again if this engine
    /// has saved more of the request since.
    pub(super) fn advance(
        &mut self,
        request: &RequestView,
        searcher: &Searcher,
        own_saves: &OwnSaves,
        uses: &mut Uses,
        mut tracker: Option<&mut EventTracker>,
    ) {
        while let Some((began, updates)) = &mut self.running {
            match updates.try_recv() {
                Err(TryRecvError::Empty) => return,
                Ok(Update::Found(findings)) => {
                    if let Some(tracker) = &mut tracker {
                        tracker.looked_up(request, searcher, *began, &findings);
                    }
                    self.add(*findings, searcher);
                    continue;
                }
                Ok(Update::Ended(used)) => uses.found(used),
                Ok(Update::Failed) | Err(TryRecvError::Disconnected) => {
                    (self.found, self.coverage, self.tails) = Default::default();
                }
            }
            (self.running, self.renewed_at) = (None, None);
            (self.has_answer, self.answered_in) = (true, searcher.health.epoch());
        }
        if self.renewed_at.replace(own_saves.count()) == Some(own_saves.count()) {
            return;
        }
        let mut newer = own_saves.newer_than(
            self.began_at,
            request,
            searcher.rule.chunk,
            searcher.classes.len(),
        );
        newer.retain(|(address, _)| !self.found.contains_key(address));
        self.expected = Coverage::new();
        for ((_, class), entry) in &newer {
            self.expected.extend(searcher.coverage_of(*class, &entry.tokens).iter());
        }
        if newer.iter().any(|(_, entry)| entry.is_saved_after(self.began_at)) {
            self.search(request, searcher, own_saves, uses, tracker.as_deref());
        }
    }

    fn search(
        &mut self,
        request: &RequestView,
        searcher: &Searcher,
        own_saves: &OwnSaves,
        uses: &mut Uses,
        tracker: Option<&EventTracker>,
    ) {
        let updates = search::start(request, searcher, uses.start_search(), tracker.is_some());
        self.running = updates.map(|it| (tracker.map(EventTracker::now).unwrap_or_default(), it));
        self.began_at = own_saves.count();
    }

    /// The current keys are searched first, so their entries win over legacy ones.
    fn add(&mut self, findings: Findings, searcher: &Searcher) {
        for (address @ (_, class), entry) in findings.found {
            if let Some(entry) = self.found.entry(address).or_insert(entry).readable() {
                self.coverage.extend(searcher.coverage(class, entry).iter());
            }
        }
        self.tails.extend(findings.tails);
    }
}

fn request_end(request: &RequestView) -> (u32, Option<Key>) {
    let len = request.tokens().len() as u32;
    (len, (0..=len).rev().find_map(|at| request.key(at)))
}
