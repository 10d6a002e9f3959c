//! Searches the store for one request's entries, off the scheduler's thread.
//!
//! A search first finds the request's [chunks], and then the [marked](marked) entries: snapshots and
//! tails. It reports entries as it finds them, so a request that stops waiting still gets a prefix.

mod chunks;
mod entries;
mod marked;

use std::collections::{BTreeMap, BTreeSet};

use kvrelay_core::connector::{RequestKeys, RequestView};
use kvrelay_core::{Coverage, ErrorKind, Key, Result};
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::legacy::LegacyProbe;
use super::searcher::{Keys, Searcher};
use crate::ObjectName;
use crate::capped::UseTime;
use crate::format::Entry;

/// Identifies an entry of a prompt: the position where it ends, and the index of its class.
pub(super) type EntryAddress = (u32, usize);
pub(super) type FoundEntries = BTreeMap<EntryAddress, FoundEntry>;

/// What a search has found at an entry's address.
#[derive(Clone)]
pub(super) enum FoundEntry {
    /// Every object of the entry is there, at its full size.
    Whole(Entry),
    /// The search has not checked all of the entry's objects, or none.
    Presumed(Entry),
    /// A later release wrote it. It cannot be read, and must not be overwritten.
    Newer,
}

impl FoundEntry {
    pub(super) fn readable(&self) -> Option<&Entry> {
        match self {
            Self::Whole(entry) | Self::Presumed(entry) => Some(entry),
            Self::Newer => None,
        }
    }
}

/// What a search has learnt since its last update.
pub(super) struct Findings {
    pub(super) keys: Keys,
    pub(super) found: FoundEntries,
    /// The positions whose entries are tails.
    pub(super) tails: BTreeSet<u32>,
    /// Objects that were missing or unusable. They are collected only if cache events are on.
    pub(super) absent: Vec<ObjectName>,
}

pub(super) enum Update {
    Found(Box<Findings>),
    /// The last update, with the objects that a store which evicts has been told of, and their positions.
    Ended(Vec<(ObjectName, u32)>),
    /// The last update. Nothing that the search has found is to be offered.
    Failed,
}

/// Starts a search, unless the request is too short to have any entry.
pub(super) fn start(
    request: &RequestView,
    searcher: &Searcher,
    used_at: UseTime,
    notes_absences: bool,
) -> Option<UnboundedReceiver<Update>> {
    let len = request.tokens().len() as u32;
    if chunks::ends(searcher, len).is_empty() && searcher.marked_class().is_none() {
        return None;
    }
    let legacy = searcher.legacy.as_ref().and_then(|legacy| legacy.probe(request, searcher));
    let (name, request_keys, searcher) =
        (request.name().to_owned(), request.keys(), searcher.clone());
    let (updates, receiver) = mpsc::unbounded_channel();
    searcher.runtime.clone().spawn(async move {
        let _permit = tokio::select! {
            biased;
            () = updates.closed() => return,
            permit = searcher.permits.acquire() => permit,
        };
        let search = |keys| Search {
            searcher: &searcher,
            request_keys: &request_keys,
            keys,
            len,
            notes_absences,
            updates: &updates,
            progress: Mutex::default(),
        };
        // Once started, a search runs on even if its request is gone, because only its timeout can
        // show that the store hangs.
        let last = run(&name, [Keys::Current, Keys::Legacy].map(search), legacy, used_at).await;
        if updates.send(last).is_ok() {
            searcher.link().wake();
        }
    });
    Some(receiver)
}

/// Searches under the current keys, and then under the legacy keys if the store has such objects.
async fn run(
    request: &str,
    [current, older]: [Search<'_>; 2],
    legacy: Option<LegacyProbe>,
    used_at: UseTime,
) -> Update {
    let searcher = current.searcher;
    let has_legacy = async {
        match legacy {
            Some(probe) => probe.run(&searcher.client, searcher).await,
            None => Ok(false),
        }
    };
    let result = match tokio::try_join!(biased; current.run(), has_legacy) {
        Ok(((), true)) => older.run().await,
        other => other.map(drop),
    };
    if let Err(error) = result {
        if error.kind() != ErrorKind::Stopped {
            kvrelay_core::warn_limited!(request, connector = &*searcher.connector, operation = "lookup", %error, "a lookup in the store failed");
            searcher.link().count("lookups_failed", 1);
            searcher.health.failed(error);
        }
        return Update::Failed;
    }
    searcher.health.answered();
    let used = [current, older].map(|search| search.progress.into_inner().used).concat();
    searcher.touch(&used, used_at).await;
    Update::Ended(used)
}

/// A search under one kind of keys.
struct Search<'a> {
    searcher: &'a Searcher,
    request_keys: &'a RequestKeys,
    keys: Keys,
    /// The request's tokens.
    len: u32,
    notes_absences: bool,
    updates: &'a UnboundedSender<Update>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    coverage: Coverage,
    /// For the next update.
    absent: Vec<ObjectName>,
    /// The objects that were found, with their positions, if the store evicts.
    used: Vec<(ObjectName, u32)>,
}

impl Search<'_> {
    async fn run(&self) -> Result<()> {
        // Where reads are cheap, reading all marks of stretches beside the chunks saves a round trip.
        let early = if self.searcher.client.reads_are_requests() { 0..0 } else { 0..self.len };
        let ((), marks) = tokio::try_join!(biased; self.chunks(), self.stretch_marks(early))?;
        self.marked_entries(marks).await?;
        self.report(FoundEntries::new(), BTreeSet::new());
        Ok(())
    }

    fn key(&self, position: u32) -> Option<Key> {
        self.keys.among(self.request_keys, position)
    }

    fn note_absent(&self, name: ObjectName) {
        if self.notes_absences {
            self.progress.lock().absent.push(name);
        }
    }

    fn note_used(&self, objects: impl IntoIterator<Item = ObjectName>, position: u32) {
        if self.searcher.client.capped().is_some() {
            self.progress.lock().used.extend(objects.into_iter().map(|name| (name, position)));
        }
    }

    fn report(&self, found: FoundEntries, tails: BTreeSet<u32>) {
        for (&(position, class), entry) in &found {
            let Some(entry) = entry.readable() else { continue };
            self.note_used(
                entry.objects(&self.searcher.classes[class]).map(|it| it.name),
                position,
            );
            self.progress.lock().coverage.extend(self.searcher.coverage(class, entry).iter());
        }
        let absent = std::mem::take(&mut self.progress.lock().absent);
        if !(found.is_empty() && absent.is_empty()) {
            let findings = Box::new(Findings { keys: self.keys, found, tails, absent });
            let _request_is_gone = self.updates.send(Update::Found(findings));
        }
    }
}
