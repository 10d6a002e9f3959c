//! Runs a lookup's queries against the store, off the scheduler's thread.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use kvrelay_core::connector::{Link, RequestView, Runtime};
use kvrelay_core::tier::SaveRule;
use kvrelay_core::{Coverage, ErrorKind, Key, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::damaged::DamagedEntries;
use super::health::Health;
use super::legacy::{LegacyObjects, LegacyProbe};
use crate::client::{Caller, Client};
use crate::format::marks::{self, Stretch};
use crate::format::{Class, Classes, Entry, Header, MAX_HEADER_BYTES, ParsedHeader};
use crate::{ObjectName, Read};

/// Enough for the header of all but the widest engines.
const FIRST_READ_BYTES: u64 = 1024;
/// Only this many of a prompt's last marked stretches are searched for snapshots. Each costs 32
/// reads or more, and only late snapshots give a long hit.
const MARKED_STRETCHES: usize = 64;
/// The same for a model without recurrent state. A conversation has at most this many tails: the last
/// reply's end but one, the last prompt's end with and without a drafter's lookahead, and the last
/// reply's end.
const STRETCHES_WITH_TAILS: usize = 4;
const CONCURRENT_SEARCHES: usize = 32;

/// Identifies an entry of a prompt: the position where it ends, and the index of its class.
pub(super) type EntryAddress = (u32, usize);

/// What a query has found at an entry's address.
pub(super) enum FoundEntry {
    /// Every object of the entry is there, at its full size.
    Whole(Entry),
    /// A later release wrote it. It cannot be read, and must not be overwritten.
    Newer,
}

impl FoundEntry {
    pub(super) fn whole(&self) -> Option<&Entry> {
        match self {
            Self::Whole(entry) => Some(entry),
            Self::Newer => None,
        }
    }
}

/// A position with its key.
pub(super) type Point = (u32, Key);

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
}

/// One round of a lookup. Only the scheduler's thread can compute keys, so a lookup for snapshots
/// or tails takes two rounds: the first finds the positions whose keys the second needs.
pub(super) enum Query {
    /// Which chunks are there, and where may snapshots and tails be?
    Chunks { ends: Vec<Point>, stretches: Vec<Stretch>, legacy: Option<LegacyProbe> },
    /// Which of these positions have a snapshot or a tail, and the other classes' KV up to there?
    Marked(Vec<Point>),
}

#[derive(Default)]
pub(super) struct QueryResult {
    pub(super) found: BTreeMap<EntryAddress, FoundEntry>,
    /// Ranges of tokens that have a mark: a snapshot or a tail ends somewhere in each.
    pub(super) marked: Vec<Range<u32>>,
    /// The positions whose entries are tails.
    pub(super) tails: BTreeSet<u32>,
    /// Objects that were missing or unusable. They are collected only if cache events are on.
    pub(super) absent: Vec<ObjectName>,
    /// The store has legacy objects of the prompt, which this engine may read.
    pub(super) has_legacy: bool,
}

impl QueryResult {
    /// The whole entries, each with its class.
    pub(super) fn entries(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.found.iter().filter_map(|((_, class), found)| Some((*class, found.whole()?)))
    }
}

/// Runs queries against the store. Each running query has a clone.
#[derive(Clone)]
pub(super) struct Searcher {
    client: Arc<Client>,
    pub(super) health: Arc<Health>,
    pub(super) damaged: DamagedEntries,
    link: Link,
    pub(super) runtime: Runtime,
    closed: CancellationToken,
    pub(super) permits: Arc<Semaphore>,
    pub(super) rule: SaveRule,
    pub(super) classes: Classes,
    /// Part of every object's name. It is 0 unless the engine must not see what others have stored.
    pub(super) namespace: u64,
    pub(super) legacy: Option<LegacyObjects>,
    /// Collects [`QueryResult::absent`] for one query.
    absent: Option<Arc<Mutex<Vec<ObjectName>>>>,
}

impl Searcher {
    pub(super) fn new(
        client: Client,
        rule: SaveRule,
        link: Link,
        runtime: Runtime,
        closed: CancellationToken,
    ) -> Self {
        let (client, permits) = (Arc::new(client), Arc::new(Semaphore::new(CONCURRENT_SEARCHES)));
        let health = Health::new(client.clone(), link.clone(), runtime.clone(), closed.clone());
        Self {
            client,
            health,
            damaged: DamagedEntries::default(),
            link,
            runtime,
            closed,
            permits,
            rule,
            classes: Classes::default(),
            namespace: 0,
            legacy: None,
            absent: None,
        }
    }

    pub(super) fn link(&self) -> &Link {
        &self.link
    }

    /// The tokens that an entry of `class` has, in each of the engine's groups.
    pub(super) fn coverage(&self, class: usize, entry: &Entry) -> Coverage {
        self.classes[class].groups.iter().map(|group| (*group, entry.tokens.clone())).collect()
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

    /// A clone for one query, which also collects the objects that are absent.
    pub(super) fn noting_absences(&self) -> Self {
        Self { absent: Some(Arc::default()), ..self.clone() }
    }

    /// The marks that lead to the entry of `class` that has `tokens`.
    pub(super) fn marks_of(
        &self,
        (request, keys): (&RequestView, Keys),
        class: usize,
        tokens: &Range<u32>,
    ) -> Vec<ObjectName> {
        let marked = self.marked_class().filter(|(index, _)| *index == class);
        let Some((_, class)) =
            marked.filter(|(_, it)| it.recurrent || !self.is_asked_for(tokens.end))
        else {
            return Vec::new();
        };
        let stretch = Stretch::over(tokens.end - 1..tokens.end, |at| keys.at(request, at)).next();
        stretch.map(|each| each.marks_of(class, self.namespace, tokens.end - 1)).unwrap_or_default()
    }

    /// Whether every lookup asks for the attention KV that ends at `position`.
    fn is_asked_for(&self, position: u32) -> bool {
        position.is_multiple_of(self.rule.chunk)
            || self.classes.iter().any(|class| class.sinks == position)
    }

    /// Runs `query`. If the store fails, the result is empty, and the failure is counted.
    pub(super) async fn run(&self, query: Query) -> QueryResult {
        let result = match query {
            Query::Chunks { ends, stretches, legacy } => {
                self.chunks(&ends, stretches, legacy).await
            }
            Query::Marked(points) => self.marked_entries(points).await,
        };
        match &result {
            Ok(_) => self.health.answered(),
            Err(error) if error.kind() == ErrorKind::Stopped => {}
            Err(error) => {
                tracing::debug!(%error, "a lookup in the store failed");
                self.link.count("lookups_failed", 1);
                self.health.failed(error.clone());
            }
        }
        let absent = self.absent.as_ref().map(|absent| std::mem::take(&mut *absent.lock()));
        QueryResult { absent: absent.unwrap_or_default(), ..result.unwrap_or_default() }
    }

    fn note_absent(&self, name: ObjectName) {
        if let Some(absent) = &self.absent {
            absent.lock().push(name);
        }
    }

    /// Reads from the store, and notes each object that gives no bytes as absent. Callers ask only
    /// for bytes that a complete object has.
    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let answers = self.client.get(self, reads).await?;
        for (read, bytes) in reads.iter().zip(&answers) {
            if bytes.as_ref().is_none_or(Vec::is_empty) {
                self.note_absent(read.name);
            }
        }
        Ok(answers)
    }

    async fn chunks(
        &self,
        ends: &[Point],
        mut stretches: Vec<Stretch>,
        legacy: Option<LegacyProbe>,
    ) -> Result<QueryResult> {
        let has_legacy = async {
            match legacy {
                Some(probe) => probe.run(&self.client, self).await,
                None => Ok(false),
            }
        };
        let search = async {
            let attention = self.entries_at(ends, |_, class| !class.recurrent);
            if self.classes.iter().any(|class| class.recurrent) {
                return tokio::try_join!(biased; attention, self.marked(stretches, MARKED_STRETCHES));
            }
            let found = attention.await?;
            // A tail is of no use without the chunks before it.
            let chunk = self.rule.chunk;
            let reach = found.keys().next_back().map_or(0, |(end, _)| end / chunk * chunk) + chunk;
            stretches.retain(|stretch| stretch.tokens().start < reach);
            Ok((found, self.marked(stretches, STRETCHES_WITH_TAILS).await?))
        };
        let ((found, marked), has_legacy) = tokio::try_join!(biased; search, has_legacy)?;
        Ok(QueryResult { found, marked, has_legacy, ..QueryResult::default() })
    }

    async fn marked_entries(&self, mut points: Vec<Point>) -> Result<QueryResult> {
        let Some((marked, class)) = self.marked_class() else { return Ok(QueryResult::default()) };
        points.retain(|(at, _)| class.recurrent || !self.is_asked_for(*at));
        let mut found = self.entries_at(&points, |index, _| index == marked).await?;
        points.retain(|(at, _)| found.contains_key(&(*at, marked)) && !self.is_asked_for(*at));
        let others = self.entries_at(&points, |index, class| index != marked && !class.recurrent);
        let (others, tails) = tokio::try_join!(biased; others, self.tails_among(&points))?;
        found.extend(others);
        Ok(QueryResult { found, tails, ..QueryResult::default() })
    }

    async fn tails_among(&self, points: &[Point]) -> Result<BTreeSet<u32>> {
        let marks =
            points.iter().filter(|_| self.rule.replies).filter_map(|(_, key)| self.tail_mark(*key));
        let answers = self.get(&Vec::from_iter(marks.map(|name| Read::new(name, 0..1)))).await?;
        Ok(points.iter().zip(answers).filter_map(|((at, _), mark)| mark.map(|_| *at)).collect())
    }

    async fn entries_at(
        &self,
        points: &[Point],
        is_wanted: impl Fn(usize, &Class) -> bool,
    ) -> Result<BTreeMap<EntryAddress, FoundEntry>> {
        let classes =
            (0..self.classes.len()).filter(|index| is_wanted(*index, &self.classes[*index]));
        let addresses = classes.flat_map(|class| points.iter().map(move |point| (*point, class)));
        self.entries(addresses.collect()).await
    }

    /// Narrows the search for snapshots and tails: first to the last `most` stretches that have a
    /// mark, and then to the marked spans of those.
    async fn marked(&self, stretches: Vec<Stretch>, most: usize) -> Result<Vec<Range<u32>>> {
        let whole = stretches.into_iter().map(|stretch| (stretch, stretch.tokens()));
        let stretches = self.with_marks(whole.collect()).await?;
        let last = &stretches[stretches.len().saturating_sub(most)..];
        let spans =
            last.iter().flat_map(|(stretch, _)| stretch.spans().map(|span| (*stretch, span)));
        Ok(self.with_marks(spans.collect()).await?.into_iter().map(|(_, span)| span).collect())
    }

    async fn with_marks(
        &self,
        asked: Vec<(Stretch, Range<u32>)>,
    ) -> Result<Vec<(Stretch, Range<u32>)>> {
        let Some((_, class)) = self.marked_class() else { return Ok(Vec::new()) };
        let marks =
            asked.iter().map(|(stretch, tokens)| stretch.mark(class, self.namespace, tokens));
        let reads: Vec<_> = marks.map(|name| Read::new(name, 0..1)).collect();
        let answers = self.get(&reads).await?;
        Ok(asked.into_iter().zip(answers).filter_map(|(each, mark)| mark.map(|_| each)).collect())
    }

    async fn entries(
        &self,
        addresses: Vec<(Point, usize)>,
    ) -> Result<BTreeMap<EntryAddress, FoundEntry>> {
        let head =
            |((_, key), class): &(Point, usize)| self.classes[*class].head(self.namespace, *key);
        let heads: Vec<_> = addresses.iter().map(head).collect();
        let headers = self.headers(&heads).await?;
        let mut found = BTreeMap::new();
        for ((((point, _), class), head), header) in addresses.into_iter().zip(heads).zip(headers) {
            let content = match header {
                None => continue,
                Some(ParsedHeader::Header(_)) if self.damaged.contains(head) => None,
                Some(ParsedHeader::Header(header)) => {
                    Entry::read(&self.classes[class], head, point, header).map(FoundEntry::Whole)
                }
                Some(ParsedHeader::Newer) => {
                    self.link.count("objects_newer", 1);
                    Some(FoundEntry::Newer)
                }
                Some(ParsedHeader::Incomplete | ParsedHeader::Damaged) => None,
            };
            if !matches!(content, Some(FoundEntry::Whole(_))) {
                self.note_absent(head);
            }
            if let Some(content) = content {
                found.insert((point, class), content);
            } else {
                self.link.count("objects_damaged", 1);
            }
        }
        self.drop_incomplete(&mut found).await?;
        Ok(found)
    }

    /// Reads the headers of objects. A header that is longer than the first read is read again with
    /// a larger range.
    async fn headers(&self, names: &[ObjectName]) -> Result<Vec<Option<ParsedHeader>>> {
        let mut headers: Vec<_> = names.iter().map(|_| Some(ParsedHeader::Incomplete)).collect();
        let mut len = FIRST_READ_BYTES;
        while len <= MAX_HEADER_BYTES {
            let cut: Vec<_> = (0..names.len())
                .filter(|at| headers[*at] == Some(ParsedHeader::Incomplete))
                .collect();
            let reads: Vec<_> = cut.iter().map(|at| Read::new(names[*at], 0..len)).collect();
            for (at, bytes) in cut.into_iter().zip(self.get(&reads).await?) {
                headers[at] = bytes.map(|bytes| Header::parse(names[at], &bytes));
            }
            len *= 32;
        }
        Ok(headers)
    }

    /// Removes the entries that have a missing or truncated object, by reading each object's last
    /// byte.
    async fn drop_incomplete(&self, found: &mut BTreeMap<EntryAddress, FoundEntry>) -> Result<()> {
        let (mut addresses, mut reads) = (Vec::new(), Vec::new());
        for (address, content) in found.iter() {
            let FoundEntry::Whole(entry) = content else { continue };
            for object in entry.objects(&self.classes[address.1]) {
                addresses.push(*address);
                reads.push(Read::new(object.name, object.size() - 1..object.size()));
            }
        }
        for (address, last) in addresses.iter().zip(self.get(&reads).await?) {
            if last.is_none_or(|last| last.is_empty()) && found.remove(address).is_some() {
                self.link.count("entries_incomplete", 1);
            }
        }
        Ok(())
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
