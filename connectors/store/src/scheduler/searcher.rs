//! What all lookups of one scheduler share, and the names under which a request's objects are stored.

use std::ops::Range;
use std::sync::Arc;

use kvrelay_core::connector::{Link, RequestKeys, RequestView, Runtime, SchedulerContext};
use kvrelay_core::tier::SaveRule;
use kvrelay_core::{CacheSpec, Coverage, Key, Result};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::damaged::DamagedEntries;
use super::health::Health;
use super::legacy::LegacyObjects;
use crate::ObjectName;
use crate::capped::UseTime;
use crate::client::{Caller, Client};
use crate::format::marks::{self, ListedEnd, Stretch};
use crate::format::{Class, Classes, Entry};
use crate::messages::Marks;

const CONCURRENT_SEARCHES: usize = 32;

/// Which of a request's keys name the objects that are searched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Keys {
    Current,
    /// The keys without digests, which name [legacy objects](super::legacy).
    Legacy,
}

impl Keys {
    pub(super) fn at(self, request: &RequestView, position: u32) -> Option<Key> {
        match self {
            Self::Current => request.key(position),
            Self::Legacy => request.key_without_digests(position),
        }
    }

    pub(super) fn among(self, keys: &RequestKeys, position: u32) -> Option<Key> {
        match self {
            Self::Current => keys.key(position),
            Self::Legacy => keys.key_without_digests(position),
        }
    }
}

/// Each running search has a clone.
#[derive(Clone)]
pub(super) struct Searcher {
    pub(super) client: Arc<Client>,
    pub(super) health: Arc<Health>,
    pub(super) damaged: DamagedEntries,
    link: Link,
    /// The connector's name.
    pub(super) connector: Arc<str>,
    pub(super) runtime: Runtime,
    closed: CancellationToken,
    pub(super) permits: Arc<Semaphore>,
    pub(super) rule: SaveRule,
    pub(super) cache: Arc<CacheSpec>,
    pub(super) classes: Classes,
    /// Whether a failed load costs only a recompute, and not its request.
    pub(super) recomputes: bool,
    /// Part of every object's name. It is 0 unless the engine must not see what others have stored.
    pub(super) namespace: u64,
    pub(super) legacy: Option<LegacyObjects>,
}

impl Searcher {
    pub(super) fn new(
        client: Client,
        rule: SaveRule,
        closed: CancellationToken,
        context: &SchedulerContext,
    ) -> Result<Self> {
        let (client, link, runtime) = (Arc::new(client), context.link(), context.runtime()?);
        Ok(Self {
            health: Health::new(client.clone(), link.clone(), runtime.clone(), closed.clone()),
            damaged: DamagedEntries::default(),
            permits: Arc::new(Semaphore::new(CONCURRENT_SEARCHES)),
            cache: Arc::new(context.cache().clone()),
            classes: Classes::default(),
            recomputes: !context.failed_loads_end_requests(),
            connector: context.name().into(),
            namespace: 0,
            legacy: None,
            client,
            link,
            runtime,
            closed,
            rule,
        })
    }

    pub(super) fn link(&self) -> &Link {
        &self.link
    }

    /// The tokens that an entry of `class` has, in each of the engine's groups.
    pub(super) fn coverage(&self, class: usize, entry: &Entry) -> Coverage {
        self.coverage_of(class, &entry.tokens)
    }

    pub(super) fn coverage_of(&self, class: usize, tokens: &Range<u32>) -> Coverage {
        self.classes[class].groups.iter().map(|group| (*group, tokens.clone())).collect()
    }

    /// The class whose entries have marks if they end inside a chunk. That is the recurrent state,
    /// or else one class of attention if the engine keeps tails.
    pub(super) fn marked_class(&self) -> Option<(usize, &Class)> {
        let classes = self.classes.iter().enumerate();
        let classes = classes.filter(|(_, class)| class.recurrent || self.rule.replies);
        classes.min_by_key(|(_, class)| (!class.recurrent, !class.full))
    }

    /// The mark which says that the entries under `key` are a tail.
    pub(super) fn tail_mark(&self, key: Key) -> Option<ObjectName> {
        self.marked_class().map(|(_, class)| marks::of_tail(class, self.namespace, key))
    }

    /// The marks that lead to the entry of `class` that ends at `position`, if it needs any.
    pub(super) fn marks_of(
        &self,
        (request, keys): (&RequestView, Keys),
        class: usize,
        position: u32,
    ) -> Option<Marks> {
        let (_, class) = self.marked_class().filter(|(index, _)| *index == class)?;
        if !class.recurrent && self.is_asked_for(position) {
            return None;
        }
        let (key, last_token) = (|at| keys.at(request, at), position - 1);
        let stretch = Stretch::over(last_token..position, key).next()?;
        let span = stretch.spans().find(|span| span.contains(&last_token))?;
        let own = marks::of_span(class, self.namespace, key(span.start)?, &span);
        // The first release looks for snapshots, and for no tails.
        let shared =
            class.recurrent.then(|| stretch.shared_span_mark(class, self.namespace, &span));
        Some(Marks {
            stretch: *stretch.mark(class, self.namespace).as_bytes(),
            end: ListedEnd::new(position, key(position)?),
            span: *own.as_bytes(),
            others: shared.into_iter().map(|name| *name.as_bytes()).collect(),
        })
    }

    /// Whether a lookup finds the attention KV that ends at `position` without any mark.
    pub(super) fn is_asked_for(&self, position: u32) -> bool {
        position.is_multiple_of(self.rule.chunk)
            || self.classes.iter().any(|class| class.sinks == position)
    }

    /// Tells a store that evicts that a request has used `objects`, each of which ends at its position.
    pub(super) async fn touch(&self, objects: &[(ObjectName, u32)], time: UseTime) {
        let uses = objects.iter().map(|(name, position)| (*name, time.at(*position))).collect();
        if let Err(error) = self.client.touch(self, uses).await {
            tracing::debug!(%error, "the store did not note a use of its objects");
        }
    }
}

impl Caller for Searcher {
    fn count(&self, counter: &str, amount: u64) {
        self.link.count(counter, amount);
    }

    fn cancelled(&self) -> impl Future<Output = ()> + Send {
        self.closed.cancelled()
    }
}
