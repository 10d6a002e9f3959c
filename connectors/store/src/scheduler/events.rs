//! Publishes cache events for a store that other engines change too.
//!
//! An engine announces the entries that it has written or found, and announces an entry's removal
//! when it learns that one of the entry's objects is gone.

use std::collections::BTreeSet;

use hashlink::LinkedHashMap;
use kvrelay_core::connector::{Link, RequestView};
use kvrelay_core::events::{Announcement, EventEmitter, PendingAnnouncement};

use super::search::Findings;
use super::searcher::{Keys, Searcher};
use crate::ObjectName;
use crate::format::Entry;

/// The cache events for one entry, prepared while its request's tokens are still available.
pub(super) struct EntryEvents {
    head: ObjectName,
    /// The objects that a lookup needs in order to find the entry.
    objects: Vec<ObjectName>,
    groups: Vec<PendingAnnouncement>,
}

/// An entry that routers have been told of.
struct AnnouncedEntry {
    objects: Vec<ObjectName>,
    seen_at: Sequence,
    /// Dropping these publishes the entry's removal.
    _groups: Vec<Announcement>,
}

/// A counter that orders what the tracker learns. A lookup runs on another thread, so its result
/// may be older than what a job has reported since the lookup began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sequence(u64);

/// Tracks which entries are announced to routers, up to `max_announced_entries`.
pub(super) struct EventTracker {
    emitter: EventEmitter,
    link: Link,
    limit: usize,
    /// By head, with the least recently seen entry first.
    announced: LinkedHashMap<ObjectName, AnnouncedEntry>,
    /// Pairs of an object and the head of an entry that needs it. Several snapshots may need the
    /// same mark.
    needed_by: BTreeSet<(ObjectName, ObjectName)>,
    now: Sequence,
    /// When a job last reported that an object was gone.
    last_loss: Sequence,
}

impl EventTracker {
    pub(super) fn new(emitter: EventEmitter, link: Link, limit: usize) -> Self {
        let (announced, needed_by, now, last_loss) = Default::default();
        Self { emitter, link, limit, announced, needed_by, now, last_loss }
    }

    pub(super) fn now(&self) -> Sequence {
        self.now
    }

    pub(super) fn describe(
        &self,
        (request, keys): (&RequestView, Keys),
        searcher: &Searcher,
        class: usize,
        entry: &Entry,
    ) -> EntryEvents {
        let marks = searcher.marks_of((request, keys), class, entry.tokens.end);
        let class = &searcher.classes[class];
        let objects = entry.objects(class).map(|object| object.name);
        let groups = class.groups.iter();
        EntryEvents {
            head: entry.head(),
            objects: objects
                .chain(
                    marks
                        .iter()
                        .flat_map(|marks| [marks.stretch, marks.span].map(ObjectName::from_bytes)),
                )
                .collect(),
            groups: groups
                .filter_map(|group| self.emitter.describe(request, *group, entry.tokens.clone()))
                .collect(),
        }
    }

    /// Takes in what a job did: it `saved` some entries, and evicted or missed the objects that are
    /// `gone`.
    pub(super) fn job_ended(&mut self, saved: Vec<EntryEvents>, gone: &[ObjectName]) {
        self.now.0 += 1;
        for entry in saved {
            self.announce(entry);
        }
        for object in gone {
            self.last_loss = self.now;
            self.lose(*object, self.now);
        }
    }

    /// Takes in the findings of a search that `began` earlier. If a job has lost any object since
    /// then, the entries that the search found may be gone, so they are not announced.
    pub(super) fn looked_up(
        &mut self,
        request: &RequestView,
        searcher: &Searcher,
        began: Sequence,
        findings: &Findings,
    ) {
        for object in &findings.absent {
            self.lose(*object, began);
        }
        if self.last_loss > began {
            return;
        }
        self.now.0 += 1;
        for (&(_, class), found) in &findings.found {
            let Some(entry) = found.readable() else { continue };
            match self.announced.to_back(&entry.head()) {
                Some(announced) => announced.seen_at = self.now,
                None => {
                    self.announce(self.describe((request, findings.keys), searcher, class, entry))
                }
            }
        }
    }

    pub(super) fn clear(&mut self) {
        self.announced.clear();
        self.needed_by.clear();
    }

    fn announce(&mut self, EntryEvents { head, objects, groups }: EntryEvents) {
        // If the event queue is full, the entry stays unannounced, and the next lookup that finds
        // it tries again.
        let groups: Option<Vec<_>> =
            groups.into_iter().map(PendingAnnouncement::announce).collect();
        let Some(groups) = groups.filter(|groups| !groups.is_empty()) else { return };
        self.forget(head);
        self.needed_by.extend(objects.iter().map(|object| (*object, head)));
        self.announced.insert(head, AnnouncedEntry { objects, seen_at: self.now, _groups: groups });
        if self.announced.len() > self.limit
            && let Some((&oldest, _)) = self.announced.front()
        {
            self.forget(oldest);
            self.link.count("entries_retracted", 1);
        }
    }

    /// Retracts the entries that need `object`, except those that were seen after `as_of`.
    fn lose(&mut self, object: ObjectName, as_of: Sequence) {
        let [first, last] = [0, u8::MAX].map(|byte| (object, ObjectName::from_bytes([byte; 32])));
        let heads: Vec<_> = self.needed_by.range(first..=last).map(|(_, head)| *head).collect();
        for head in heads {
            if self.announced.get(&head).is_some_and(|announced| announced.seen_at <= as_of) {
                self.forget(head);
            }
        }
    }

    fn forget(&mut self, head: ObjectName) {
        let Some(announced) = self.announced.remove(&head) else { return };
        for object in announced.objects {
            self.needed_by.remove(&(object, head));
        }
    }
}
