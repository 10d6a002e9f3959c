//! What one attempt of a request knows of the store. Nothing here waits.

use std::collections::BTreeMap;

use kvrelay_core::connector::{RequestView, Runtime};
use kvrelay_core::{Coverage, Key};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{self, Receiver};

use super::health::Epoch;
use super::herald::{Herald, Moment};
use super::search::{Answer, Held, Keys, Question, Searcher, Slot};
use crate::format::marks::Stretch;

/// It is made once an attempt, so nothing that it has learnt outlives a failed load.
pub(super) struct Survey {
    /// The request's length and its last key, which change when it grows or rewinds.
    subject: (u32, Option<Key>),
    awaited: Option<(Moment, Receiver<Answer>)>,
    /// The keys of the search that is under way.
    keys: Keys,
    /// A search under the older keys is to follow that under the current ones.
    older_is_next: bool,
    pub(super) held: BTreeMap<Slot, Held>,
    pub(super) coverage: Coverage,
    /// When its last answer was taken in.
    answered_in: Epoch,
}

impl Survey {
    pub(super) fn start(
        request: &RequestView,
        searcher: &Searcher,
        runtime: &Runtime,
        herald: Option<&Herald>,
    ) -> Self {
        Self {
            subject: subject(request),
            awaited: ask_for_chunks((request, Keys::Current), searcher, runtime, herald),
            keys: Keys::Current,
            older_is_next: false,
            held: BTreeMap::new(),
            coverage: Coverage::new(),
            answered_in: Epoch::default(),
        }
    }

    pub(super) fn is_of(&self, request: &RequestView) -> bool {
        self.subject == subject(request)
    }

    /// Whether the store has failed or recovered since this found its entries. A request that
    /// waited for blocks meanwhile must ask again, or it would load from a store that is down.
    pub(super) fn is_outdated(&self, now: Epoch) -> bool {
        !self.is_pending() && !self.coverage.is_empty() && self.answered_in != now
    }

    pub(super) fn is_pending(&self) -> bool {
        self.awaited.is_some()
    }

    /// Takes in an answer that has come, and asks about the snapshots or older objects that it
    /// hints at.
    pub(super) fn advance(
        &mut self,
        request: &RequestView,
        searcher: &Searcher,
        runtime: &Runtime,
        mut herald: Option<&mut Herald>,
    ) {
        let Some((began, awaited)) = &mut self.awaited else { return };
        let answer = match awaited.try_recv() {
            Err(TryRecvError::Empty) => return,
            answer => answer.unwrap_or_default(),
        };
        self.answered_in = searcher.health.epoch();
        if let Some(herald) = &mut herald {
            herald.looked_up((request, self.keys), searcher, *began, &answer);
        }
        // An entry under the current keys stands before an older one in the same slot.
        for (slot @ (_, class), held) in answer.held {
            if let Held::Whole(entry) = self.held.entry(slot).or_insert(held) {
                self.coverage.extend(searcher.coverage(class, entry).iter());
            }
        }
        self.older_is_next |= answer.has_older;

        let herald = herald.as_deref();
        let points = answer.marked.into_iter().flatten().map(|last_token| last_token + 1);
        let points: Vec<_> =
            points.filter_map(|at| Some((at, self.keys.at(request, at)?))).collect();
        self.awaited = if !points.is_empty() {
            Some(ask(Question::Snapshots(points), searcher, runtime, herald))
        } else if std::mem::take(&mut self.older_is_next) {
            self.keys = Keys::Older;
            ask_for_chunks((request, self.keys), searcher, runtime, herald)
        } else {
            None
        };
    }
}

/// The first question of a search, unless the request is too short for any entry.
fn ask_for_chunks(
    (request, keys): (&RequestView, Keys),
    searcher: &Searcher,
    runtime: &Runtime,
    herald: Option<&Herald>,
) -> Option<(Moment, Receiver<Answer>)> {
    let (len, chunk) = (request.tokens().len() as u32, searcher.chunk);
    let ends = (1..=len / chunk).map(|chunks| chunks * chunk);
    let ends: Vec<_> = ends.map_while(|end| Some((end, keys.at(request, end)?))).collect();
    let with_state = if searcher.states().is_some() { 0..len } else { 0..0 };
    let stretches: Vec<_> = Stretch::over(with_state, |at| keys.at(request, at)).collect();
    if ends.is_empty() && stretches.is_empty() {
        return None;
    }
    let older = searcher.older.as_ref().filter(|_| keys == Keys::Current);
    let older = older.and_then(|older| older.probe(request, searcher));
    Some(ask(Question::Chunks { ends, stretches, older }, searcher, runtime, herald))
}

fn subject(request: &RequestView) -> (u32, Option<Key>) {
    let len = request.tokens().len() as u32;
    (len, (0..=len).rev().find_map(|at| request.key(at)))
}

fn ask(
    question: Question,
    searcher: &Searcher,
    runtime: &Runtime,
    herald: Option<&Herald>,
) -> (Moment, Receiver<Answer>) {
    let (mut reply, answer) = oneshot::channel();
    let searcher = if herald.is_some() { searcher.noting_absences() } else { searcher.clone() };
    runtime.spawn(async move {
        let _turn = tokio::select! {
            biased;
            () = reply.closed() => return,
            turn = searcher.turns.acquire() => turn,
        };
        // Once begun it runs on without its request: only its deadline shows that a store hangs.
        if reply.send(searcher.answer(question).await).is_ok() {
            searcher.link().wake();
        }
    });
    (herald.map(Herald::now).unwrap_or_default(), answer)
}
