//! Asks the store what it has of a prompt, off the scheduler's thread.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use kvrelay_core::connector::{Link, RequestView, Runtime};
use kvrelay_core::{Coverage, ErrorKind, Key, Result};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::damaged::DamagedEntries;
use super::health::Health;
use super::older::{OlderObjects, Probe};
use crate::client::{Caller, Client};
use crate::format::marks::Stretch;
use crate::format::{Class, Classes, Entry, Found, Header, MAX_HEADER_BYTES};
use crate::{ObjectName, Read};

/// Enough for the header of all but the widest engines.
const FIRST_READ_BYTES: u64 = 1024;
/// A marked stretch costs 32 reads or more, and only late snapshots make a long hit.
const MARKED_STRETCHES: usize = 64;
const CONCURRENT_SEARCHES: usize = 32;

/// An entry's position and class.
pub(super) type Slot = (u32, usize);

/// What is in a slot that is not empty.
pub(super) enum Held {
    /// Every object of the entry is there, at its full size.
    Whole(Entry),
    Newer,
}

impl Held {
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
    /// Those of [older objects](super::older).
    Older,
}

impl Keys {
    pub(super) fn at(self, request: &RequestView, position: u32) -> Option<Key> {
        match self {
            Self::Current => request.key(position),
            Self::Older => request.key_without_digests(position),
        }
    }
}

/// Only the scheduler's thread can make keys, so a search takes up to two questions.
pub(super) enum Question {
    /// Which chunks are there, and where may snapshots be?
    Chunks { ends: Vec<Point>, stretches: Vec<Stretch>, older: Option<Probe> },
    /// Which of these positions have a snapshot, and what is kept with it?
    Snapshots(Vec<Point>),
}

#[derive(Default)]
pub(super) struct Answer {
    pub(super) held: BTreeMap<Slot, Held>,
    /// Tokens after which there may be a snapshot.
    pub(super) marked: Vec<Range<u32>>,
    /// Objects that turned out missing or of no use, if cache events need to know.
    pub(super) absent: Vec<ObjectName>,
    /// The store has older objects of the prompt, which this engine may read.
    pub(super) has_older: bool,
}

impl Answer {
    /// The whole entries, each with its class.
    pub(super) fn entries(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.held.iter().filter_map(|((_, class), held)| Some((*class, held.whole()?)))
    }
}

#[derive(Clone)]
pub(super) struct Searcher {
    client: Arc<Client>,
    pub(super) health: Arc<Health>,
    pub(super) damaged: DamagedEntries,
    link: Link,
    closed: CancellationToken,
    pub(super) turns: Arc<Semaphore>,
    pub(super) chunk: u32,
    pub(super) classes: Classes,
    /// Part of every name. It is 0 unless the engine must not see what others have stored.
    pub(super) namespace: u64,
    pub(super) older: Option<OlderObjects>,
    /// Collects [`Answer::absent`] for one question.
    absent: Option<Arc<Mutex<Vec<ObjectName>>>>,
}

impl Searcher {
    pub(super) fn new(
        client: Client,
        chunk: u32,
        link: Link,
        runtime: Runtime,
        closed: CancellationToken,
    ) -> Self {
        let (client, turns) = (Arc::new(client), Arc::new(Semaphore::new(CONCURRENT_SEARCHES)));
        let health = Health::new(client.clone(), link.clone(), runtime, closed.clone());
        Self {
            client,
            health,
            damaged: DamagedEntries::default(),
            link,
            closed,
            turns,
            chunk,
            classes: Classes::default(),
            namespace: 0,
            older: None,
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

    /// The class of recurrent state, if the model has any.
    pub(super) fn states(&self) -> Option<(usize, &Class)> {
        self.classes.iter().enumerate().find(|(_, class)| class.recurrent)
    }

    /// A copy for one question, which says what is absent.
    pub(super) fn noting_absences(&self) -> Self {
        Self { absent: Some(Arc::default()), ..self.clone() }
    }

    /// The marks that lead to the entry of `class` that has `tokens`.
    pub(super) fn marks_of(
        &self,
        (request, keys): (&RequestView, Keys),
        class: &Class,
        tokens: &Range<u32>,
    ) -> Vec<ObjectName> {
        let stretch = Stretch::over(tokens.clone(), |at| keys.at(request, at));
        let stretch = class.recurrent.then_some(stretch).into_iter().flatten().next();
        stretch.map(|each| each.marks_of(class, self.namespace, tokens.end - 1)).unwrap_or_default()
    }

    /// A store that fails has nothing.
    pub(super) async fn answer(&self, question: Question) -> Answer {
        let answer = match question {
            Question::Chunks { ends, stretches, older } => {
                self.chunks(&ends, stretches, older).await
            }
            Question::Snapshots(points) => self.snapshots(points).await,
        };
        match &answer {
            Ok(_) => self.health.answered(),
            Err(error) if error.kind() == ErrorKind::Stopped => {}
            Err(error) => {
                tracing::debug!(%error, "a lookup in the store failed");
                self.link.count("lookups_failed", 1);
                self.health.failed(error.clone());
            }
        }
        let absent = self.absent.as_ref().map(|absent| std::mem::take(&mut *absent.lock()));
        Answer { absent: absent.unwrap_or_default(), ..answer.unwrap_or_default() }
    }

    fn note_absent(&self, name: ObjectName) {
        self.absent.iter().for_each(|absent| absent.lock().push(name));
    }

    /// Every read is of bytes that a whole object has.
    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let answers = self.client.get(self, reads).await?;
        let empty = reads
            .iter()
            .zip(&answers)
            .filter(|(_, bytes)| bytes.as_ref().is_none_or(Vec::is_empty));
        empty.for_each(|(read, _)| self.note_absent(read.name));
        Ok(answers)
    }

    async fn chunks(
        &self,
        ends: &[Point],
        stretches: Vec<Stretch>,
        older: Option<Probe>,
    ) -> Result<Answer> {
        let has_older = async {
            match older {
                Some(probe) => probe.run(&self.client, self).await,
                None => Ok(false),
            }
        };
        let (held, marked, has_older) =
            tokio::try_join!(biased; self.attention(ends), self.marked(stretches), has_older)?;
        Ok(Answer { held, marked, has_older, absent: Vec::new() })
    }

    async fn snapshots(&self, mut points: Vec<Point>) -> Result<Answer> {
        let Some((states, _)) = self.states() else { return Ok(Answer::default()) };
        let mut held = self.entries(points.iter().map(|point| (*point, states)).collect()).await?;
        points
            .retain(|(at, _)| held.contains_key(&(*at, states)) && !at.is_multiple_of(self.chunk));
        held.extend(self.attention(&points).await?);
        Ok(Answer { held, ..Answer::default() })
    }

    async fn attention(&self, points: &[Point]) -> Result<BTreeMap<Slot, Held>> {
        let classes = (0..self.classes.len()).filter(|class| !self.classes[*class].recurrent);
        let slots = classes.flat_map(|class| points.iter().map(move |point| (*point, class)));
        self.entries(slots.collect()).await
    }

    async fn marked(&self, stretches: Vec<Stretch>) -> Result<Vec<Range<u32>>> {
        let whole = stretches.into_iter().map(|stretch| (stretch, stretch.tokens()));
        let stretches = self.with_marks(whole.collect()).await?;
        let last = &stretches[stretches.len().saturating_sub(MARKED_STRETCHES)..];
        let spans =
            last.iter().flat_map(|(stretch, _)| stretch.spans().map(|span| (*stretch, span)));
        Ok(self.with_marks(spans.collect()).await?.into_iter().map(|(_, span)| span).collect())
    }

    async fn with_marks(
        &self,
        asked: Vec<(Stretch, Range<u32>)>,
    ) -> Result<Vec<(Stretch, Range<u32>)>> {
        let Some((_, class)) = self.states() else { return Ok(Vec::new()) };
        let marks =
            asked.iter().map(|(stretch, tokens)| stretch.mark(class, self.namespace, tokens));
        let reads: Vec<_> = marks.map(|name| Read::new(name, 0..1)).collect();
        let answers = self.get(&reads).await?;
        Ok(asked.into_iter().zip(answers).filter_map(|(each, mark)| mark.map(|_| each)).collect())
    }

    async fn entries(&self, slots: Vec<(Point, usize)>) -> Result<BTreeMap<Slot, Held>> {
        let head =
            |((_, key), class): &(Point, usize)| self.classes[*class].head(self.namespace, *key);
        let heads: Vec<_> = slots.iter().map(head).collect();
        let headers = self.headers(&heads).await?;
        let mut held = BTreeMap::new();
        for ((((point, _), class), head), found) in slots.into_iter().zip(heads).zip(headers) {
            let content = match found {
                None => continue,
                Some(Found::Header(_)) if self.damaged.contains(head) => None,
                Some(Found::Header(header)) => {
                    Entry::read(&self.classes[class], head, point, header).map(Held::Whole)
                }
                Some(Found::Newer) => {
                    self.link.count("objects_newer", 1);
                    Some(Held::Newer)
                }
                Some(Found::Cut | Found::Damaged) => None,
            };
            if !matches!(content, Some(Held::Whole(_))) {
                self.note_absent(head);
            }
            match content {
                Some(content) => drop(held.insert((point, class), content)),
                None => self.link.count("objects_damaged", 1),
            }
        }
        self.drop_incomplete(&mut held).await?;
        Ok(held)
    }

    async fn headers(&self, names: &[ObjectName]) -> Result<Vec<Option<Found>>> {
        let mut headers: Vec<_> = names.iter().map(|_| Some(Found::Cut)).collect();
        let mut len = FIRST_READ_BYTES;
        while len <= MAX_HEADER_BYTES {
            let cut: Vec<_> =
                (0..names.len()).filter(|at| headers[*at] == Some(Found::Cut)).collect();
            let reads: Vec<_> = cut.iter().map(|at| Read::new(names[*at], 0..len)).collect();
            for (at, bytes) in cut.into_iter().zip(self.get(&reads).await?) {
                headers[at] = bytes.map(|bytes| Header::parse(names[at], &bytes));
            }
            len *= 32;
        }
        Ok(headers)
    }

    /// Reads the last byte of every object, which a missing or a truncated one lacks.
    async fn drop_incomplete(&self, held: &mut BTreeMap<Slot, Held>) -> Result<()> {
        let (mut slots, mut reads) = (Vec::new(), Vec::new());
        for (slot, content) in held.iter() {
            let Held::Whole(entry) = content else { continue };
            for object in entry.objects(&self.classes[slot.1]) {
                slots.push(*slot);
                reads.push(Read::new(object.name, object.size() - 1..object.size()));
            }
        }
        for (slot, last) in slots.iter().zip(self.get(&reads).await?) {
            if last.is_none_or(|last| last.is_empty()) && held.remove(slot).is_some() {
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

    fn called_off(&self) -> impl Future<Output = ()> + Send {
        self.closed.cancelled()
    }
}
