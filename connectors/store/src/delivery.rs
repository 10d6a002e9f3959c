//! Streams a load's bytes from a store one read at a time, so that the store can reuse its buffer.

use std::ops::{ControlFlow, Deref};
use std::sync::Arc;
use std::{fmt, vec};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use kvrelay_core::{Result, ensure, error};
use tokio::sync::mpsc;

use crate::pinned::PinnedBuffers;
use crate::{BlockStore, Read};

/// Checking or copying up to this many bytes is quicker than handing the work to another thread.
pub(crate) const INLINE_BYTES: u64 = 512 << 10;
/// The size of each `get` in [`Delivery::by_small_gets`]. Much smaller ones would lose more time to
/// calls and thread switches than they save.
const SMALL_GET_BYTES: u64 = 2 << 20;

/// About how many calls [`Delivery::by_parallel_gets`] makes. A load has four deliveries at once.
const PARALLEL_GETS: u64 = 16;
const LEAST_PARALLEL_GET_BYTES: u64 = 1 << 20;
/// Lets an object's header share a request with the start of its body.
const ROOM_FOR_HEADER: u64 = 64 << 10;

type Receive = dyn FnMut(Option<Answer<'_>>) -> ControlFlow<()> + Send;

/// Bytes that stay as they are for as long as a copy needs them.
pub(crate) type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// The bytes that a store has for one read.
pub(crate) enum Answer<'a> {
    /// They are gone when the receiver returns.
    Borrowed(&'a [u8]),
    /// A GPU can copy them from where they are.
    Shared(SharedBytes),
}

impl Deref for Answer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Shared(bytes) => (**bytes).as_ref(),
        }
    }
}

/// The reads of one load, which a store answers in order in [`BlockStore::deliver`]. Each answer is
/// checked and copied into the engine's cache.
///
/// It may be moved to another thread, and may outlive its call: late answers are ignored.
pub struct Delivery {
    reads: vec::IntoIter<Read>,
    receive: Box<Receive>,
    /// Present if the cache is on an accelerator, for which answers should be [`Answer::Shared`].
    pub(crate) pinned: Option<Arc<PinnedBuffers>>,
}

impl Delivery {
    /// A delivery that passes the answer to each of `reads` to `receive`, until `receive` returns
    /// `Break`.
    pub fn new(
        reads: Vec<Read>,
        mut receive: impl FnMut(Option<&[u8]>) -> ControlFlow<()> + Send + 'static,
    ) -> Self {
        Self::for_load(reads, None, move |answer| receive(answer.as_deref()))
    }

    pub(crate) fn for_load(
        reads: Vec<Read>,
        pinned: Option<Arc<PinnedBuffers>>,
        receive: impl FnMut(Option<Answer<'_>>) -> ControlFlow<()> + Send + 'static,
    ) -> Self {
        Self { reads: reads.into_iter(), receive: Box::new(receive), pinned }
    }

    /// The reads that are still to be answered. There are none once the receiver has asked to stop.
    pub fn reads(&self) -> &[Read] {
        self.reads.as_slice()
    }

    /// Answers the first of [`reads`](Self::reads), as [`BlockStore::get`] would.
    ///
    /// It keeps the thread busy while it checks and copies the bytes, so call it off the runtime's
    /// threads.
    pub fn answer(&mut self, bytes: Option<&[u8]>) {
        self.give(bytes.map(Answer::Borrowed));
    }

    /// Like [`answer`](Self::answer), for either kind of bytes.
    pub(crate) fn give(&mut self, answer: Option<Answer<'_>>) {
        if self.reads.next().is_some() && (self.receive)(answer).is_break() {
            self.reads = vec::IntoIter::default();
        }
    }

    /// Answers every read from one [`get`](BlockStore::get), in which adjacent ranges are merged.
    pub async fn by_one_get(self, store: &(impl BlockStore + ?Sized)) -> Result<()> {
        self.by_gets(store, u64::MAX).await
    }

    /// Answers the reads from one [`get`](BlockStore::get) for each 2 MiB. This is faster for a
    /// store whose calls have little fixed cost.
    pub async fn by_small_gets(self, store: &(impl BlockStore + ?Sized)) -> Result<()> {
        self.by_gets(store, SMALL_GET_BYTES).await
    }

    /// Answers the reads from about 16 calls to [`get`](BlockStore::get) of at least 1 MiB, which all
    /// run at once. This is faster for a distant store that limits the rate of each connection.
    pub async fn by_parallel_gets(mut self, store: &(impl BlockStore + ?Sized)) -> Result<()> {
        let bytes = self.reads().iter().map(Read::most_bytes).fold(0, u64::saturating_add);
        let each = (bytes / PARALLEL_GETS).max(LEAST_PARALLEL_GET_BYTES) + ROOM_FOR_HEADER;
        let gets = Get::all_of(self.reads(), each).into_iter();
        let mut gets = FuturesOrdered::from_iter(gets.map(|get| get.run(store)));
        // The calls must go on while an earlier answer is checked and copied.
        let (answered, mut answers) = mpsc::unbounded_channel();
        let fetch = async move {
            while let Some(answer) = gets.next().await {
                let _no_longer_wanted = answered.send(answer?);
            }
            Ok(())
        };
        let hand_over = async {
            while let Some(answer) = answers.recv().await {
                self = self.take(answer).await?;
            }
            Ok(())
        };
        tokio::try_join!(fetch, hand_over).map(drop)
    }

    async fn by_gets(mut self, store: &(impl BlockStore + ?Sized), most: u64) -> Result<()> {
        for get in Get::all_of(self.reads(), most) {
            self = self.take(get.run(store).await?).await?;
            if self.reads().is_empty() {
                break;
            }
        }
        Ok(())
    }

    async fn take(self, (get, answers): (Get, Vec<Option<Vec<u8>>>)) -> Result<Self> {
        if get.bytes <= INLINE_BYTES {
            return Ok(get.hand_over(&answers, self));
        }
        tokio::task::spawn_blocking(move || get.hand_over(&answers, self)).await.map_err(|cause| {
            error!(Unavailable, "the task that checks and copies the store's bytes did not finish")
                .with_source(cause)
        })
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Delivery").field("reads", &self.reads()).finish_non_exhaustive()
    }
}

/// One call to [`BlockStore::get`], which answers some of a delivery's reads.
#[derive(Default)]
struct Get {
    merged: Vec<Read>,
    /// For each original read: the index of the merged read that covers it, and its range within
    /// that read's answer.
    parts: Vec<(usize, Read)>,
    bytes: u64,
}

impl Get {
    /// Splits `reads` into calls. Each call asks for at most `most` bytes, or for a single read.
    fn all_of(reads: &[Read], most: u64) -> Vec<Self> {
        let mut gets = Vec::<Self>::new();
        for read in reads {
            match gets.last_mut() {
                Some(get) if get.bytes.saturating_add(read.most_bytes()) <= most => get.add(read),
                _ => {
                    let mut get = Self::default();
                    get.add(read);
                    gets.push(get);
                }
            }
        }
        gets
    }

    fn add(&mut self, read: &Read) {
        let Read { name, range } = read;
        let start = match self.merged.last_mut() {
            Some(last)
                if last.name == *name
                    && (last.range.start..=last.range.end).contains(&range.start) =>
            {
                last.range.end = last.range.end.max(range.end);
                last.range.start
            }
            _ => {
                self.merged.push(read.clone());
                range.start
            }
        };
        let within = range.start - start..range.end.saturating_sub(start);
        self.parts.push((self.merged.len() - 1, Read::new(*name, within)));
        self.bytes = self.bytes.saturating_add(read.most_bytes());
    }

    async fn run(self, store: &(impl BlockStore + ?Sized)) -> Result<(Self, Vec<Option<Vec<u8>>>)> {
        let answers = store.get(&self.merged).await?;
        let (answered, asked) = (answers.len(), self.merged.len());
        ensure!(answered == asked, Protocol, "{answered} answers to {asked} reads");
        Ok((self, answers))
    }

    fn hand_over(&self, answers: &[Option<Vec<u8>>], mut delivery: Delivery) -> Delivery {
        for (merged, part) in &self.parts {
            delivery.answer(answers[*merged].as_deref().map(|bytes| part.slice(bytes)));
        }
        delivery
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ObjectName;

    #[test]
    fn neighbouring_ranges_of_one_object_are_asked_for_as_one() {
        let read = |(name, range)| Read::new(ObjectName::from_bytes([name; 32]), range);
        let reads = [(1, 0..10), (1, 10..20), (1, 15..30), (1, 40..50), (2, 50..60)].map(read);
        let asked =
            |most| Vec::from_iter(Get::all_of(&reads, most).into_iter().map(|it| it.merged));
        assert_eq!(asked(u64::MAX), [[(1, 0..30), (1, 40..50), (2, 50..60)].map(read)]);
        let small = [vec![(1, 0..20)], vec![(1, 15..30)], vec![(1, 40..50), (2, 50..60)]];
        assert_eq!(asked(20), small.map(|get| Vec::from_iter(get.into_iter().map(read))));
    }
}
