//! Cache events for a store that others change: what this engine has written or found, until it
//! learns that one of the objects is gone.

use std::collections::BTreeSet;

use hashlink::LinkedHashMap;
use kvrelay_core::connector::{Link, RequestView};
use kvrelay_core::events::{Announcement, Announcer, Description};

use super::search::{Answer, Keys, Searcher};
use crate::ObjectName;
use crate::format::Entry;

/// An entry, described while its request is at hand.
pub(super) struct Notice {
    head: ObjectName,
    /// Without any one of them, a lookup does not find it.
    objects: Vec<ObjectName>,
    groups: Vec<Description>,
}

struct Known {
    objects: Vec<ObjectName>,
    seen_at: Moment,
    _groups: Vec<Announcement>,
}

/// Orders what a lookup saw, on another thread, against what has been learnt since it began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(u64);

pub(super) struct Herald {
    announcer: Announcer,
    link: Link,
    limit: usize,
    /// By head, the one that was seen longest ago first.
    known: LinkedHashMap<ObjectName, Known>,
    /// Each object with the head of an entry that needs it. Snapshots share marks.
    needed_by: BTreeSet<(ObjectName, ObjectName)>,
    now: Moment,
    last_loss: Moment,
}

impl Herald {
    pub(super) fn new(announcer: Announcer, link: Link, limit: usize) -> Self {
        let (known, needed_by, now, last_loss) = Default::default();
        Self { announcer, link, limit, known, needed_by, now, last_loss }
    }

    pub(super) fn now(&self) -> Moment {
        self.now
    }

    pub(super) fn describe(
        &self,
        (request, keys): (&RequestView, Keys),
        searcher: &Searcher,
        class: usize,
        entry: &Entry,
    ) -> Notice {
        let class = &searcher.classes[class];
        let objects = entry.objects(class).map(|object| object.name);
        let groups = class.groups.iter();
        Notice {
            head: entry.head(),
            objects: objects
                .chain(searcher.marks_of((request, keys), class, &entry.tokens))
                .collect(),
            groups: groups
                .filter_map(|group| self.announcer.describe(request, *group, entry.tokens.clone()))
                .collect(),
        }
    }

    /// A job has ended: it saved these entries, and found those objects gone or evicted them.
    pub(super) fn job_ended(&mut self, saved: Vec<Notice>, gone: &[ObjectName]) {
        self.now.0 += 1;
        saved.into_iter().for_each(|notice| self.announce(notice));
        if !gone.is_empty() {
            self.last_loss = self.now;
        }
        gone.iter().for_each(|object| self.lose(*object, self.now));
    }

    /// A lookup that `began` then has its answer. What it saw may be older than what a job did.
    pub(super) fn looked_up(
        &mut self,
        request: (&RequestView, Keys),
        searcher: &Searcher,
        began: Moment,
        answer: &Answer,
    ) {
        answer.absent.iter().for_each(|object| self.lose(*object, began));
        if self.last_loss > began {
            return;
        }
        self.now.0 += 1;
        for (class, entry) in answer.entries() {
            match self.known.to_back(&entry.head()) {
                Some(known) => known.seen_at = self.now,
                None => self.announce(self.describe(request, searcher, class, entry)),
            }
        }
    }

    pub(super) fn clear(&mut self) {
        self.known.clear();
        self.needed_by.clear();
    }

    fn announce(&mut self, Notice { head, objects, groups }: Notice) {
        // With the queue full it stays unknown, and the next lookup that finds it tries again.
        let groups: Option<Vec<_>> = groups.into_iter().map(Description::announce).collect();
        let Some(groups) = groups.filter(|groups| !groups.is_empty()) else { return };
        self.forget(head);
        self.needed_by.extend(objects.iter().map(|object| (*object, head)));
        self.known.insert(head, Known { objects, seen_at: self.now, _groups: groups });
        if self.known.len() > self.limit
            && let Some((&oldest, _)) = self.known.front()
        {
            self.forget(oldest);
            self.link.count("entries_retracted", 1);
        }
    }

    fn lose(&mut self, object: ObjectName, as_of: Moment) {
        let [first, last] = [0, u8::MAX].map(|byte| (object, ObjectName::from_bytes([byte; 32])));
        let heads: Vec<_> = self.needed_by.range(first..=last).map(|(_, head)| *head).collect();
        for head in heads {
            if self.known.get(&head).is_some_and(|known| known.seen_at <= as_of) {
                self.forget(head);
            }
        }
    }

    fn forget(&mut self, head: ObjectName) {
        for object in self.known.remove(&head).into_iter().flat_map(|known| known.objects) {
            self.needed_by.remove(&(object, head));
        }
    }
}
