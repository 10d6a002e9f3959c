//! Keeps the objects of a running request young in a store that evicts.
//!
//! All of them have [one time](UseTime::at), so that the request's later saves never outlast its head.

use std::time::Duration;

use super::searcher::Searcher;
use crate::ObjectName;
use crate::capped::UseTime;
use crate::messages::SaveOrder;

/// A request that saves later than this, as during a long reply, first renews all its objects. A
/// renewal can miss an object whose save is still running, so it should be rare.
const RENEW_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Uses {
    time: Option<UseTime>,
    /// The objects that the request has found or saved, with their positions.
    objects: Vec<(ObjectName, u32)>,
}

impl Uses {
    /// The time that a search is to give the objects which it finds.
    pub(super) fn start_search(&mut self) -> UseTime {
        *self.time.insert(UseTime::now())
    }

    pub(super) fn found(&mut self, objects: Vec<(ObjectName, u32)>) {
        self.objects = objects;
    }

    /// The time for the objects of `orders`.
    pub(super) fn saving(&mut self, orders: &[SaveOrder], searcher: &Searcher) -> UseTime {
        let time = self.time.get_or_insert_with(UseTime::now);
        if searcher.client.capped().is_none() {
            return *time;
        }
        if time.elapsed() > RENEW_AFTER {
            *time = UseTime::now();
            let (searcher, objects, time) = (searcher.clone(), self.objects.clone(), *time);
            searcher.runtime.clone().spawn(async move { searcher.touch(&objects, time).await });
        }
        for SaveOrder { class, entry, marks, .. } in orders {
            let objects = entry.objects(&searcher.classes[*class]).map(|object| object.name);
            let names = objects.chain(marks.iter().flat_map(|marks| {
                marks.empty_ones().chain([ObjectName::from_bytes(marks.stretch)])
            }));
            self.objects.extend(names.map(|name| (name, entry.tokens.end)));
        }
        *time
    }
}
