//! Wraps every call to a store with a deadline, a check that the answer is complete, and a catch
//! for panics.

use std::ops::ControlFlow;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use kvrelay_core::{Error, ErrorKind, Result, ensure, error, time};
use parking_lot::Mutex;

use crate::capped::{CappedStore, UseTime};
use crate::delivery::Answer;
use crate::format::{Header, MAX_HEADER_BYTES, ParsedHeader};
use crate::pinned::PinnedBuffers;
use crate::{Abilities, BlockStore, Delivery, ObjectName, Read, Write};

/// Longer lists of reads are split, so that a slow but healthy store can meet each call's deadline.
pub(crate) const READS_PER_CALL: usize = 256;
/// How many of those calls run at once for one list.
const CALLS_AT_ONCE: usize = 8;
/// A delivery can be very large, so its deadline restarts each time this many bytes have arrived.
const BYTES_PER_DEADLINE: u64 = 2 << 20;
/// Enough for the header of all but the widest engines.
const FIRST_HEADER_BYTES: u64 = 1024;
const GET: &str = "the store's get";

/// The job or lookup on whose behalf the store is called.
pub(crate) trait Caller: Sync {
    /// Adds to one of the connector's counters.
    fn count(&self, counter: &str, amount: u64);

    /// Resolves when the answer is no longer wanted.
    fn cancelled(&self) -> impl Future<Output = ()> + Send;

    /// After a timeout, calls are skipped for `retry_after`. A caller that returns its start time
    /// here is exempt if it started after that timeout. Loads do so, because the scheduler has
    /// already promised their tokens to a request.
    fn ignores_backoff_since(&self) -> Option<Instant> {
        None
    }

    /// Called when a read has failed, or when any call has timed out.
    fn cannot_read(&self, _: &Error) {}
}

/// The progress of a delivery.
struct Progress {
    /// The reads that have no answer yet.
    unanswered: usize,
    bytes: u64,
    deadline_from: Instant,
}

/// The handle through which a scheduler connector or a worker connector calls the store.
pub(crate) struct Client {
    store: Arc<dyn BlockStore>,
    /// The same store, if it has a `max_bytes`.
    capped: Option<Arc<dyn CappedStore>>,
    timeout: Duration,
    retry_after: Duration,
    /// Calls are skipped for `retry_after` from this time. Otherwise every request would wait in
    /// turn for a store that hangs.
    last_timeout: Mutex<Option<Instant>>,
}

impl Client {
    pub(crate) fn new(
        store: Arc<dyn BlockStore>,
        timeout: Duration,
        retry_after: Duration,
    ) -> Self {
        Self { store, capped: None, timeout, retry_after, last_timeout: Mutex::new(None) }
    }

    pub(crate) fn of_capped(
        store: Arc<dyn CappedStore>,
        timeout: Duration,
        retry_after: Duration,
    ) -> Self {
        Self { capped: Some(store.clone()), ..Self::new(store, timeout, retry_after) }
    }

    pub(crate) fn capped(&self) -> Option<&dyn CappedStore> {
        self.capped.as_deref()
    }

    pub(crate) fn reads_are_requests(&self) -> bool {
        self.store.reads_are_requests()
    }

    pub(crate) fn abilities(&self) -> Abilities {
        self.store.abilities()
    }

    /// Returns exactly one answer for each read.
    pub(crate) async fn get(
        &self,
        caller: &impl Caller,
        reads: &[Read],
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let calls = Vec::from_iter(reads.chunks(READS_PER_CALL).map(|reads| {
            self.call(caller, GET, async move {
                let answers = self.store.get(reads).await?;
                let (answered, asked) = (answers.len(), reads.len());
                ensure!(answered == asked, Protocol, "{answered} answers to {asked} reads");
                Ok(answers)
            })
        }));
        let all: Vec<_> = stream::iter(calls).buffered(CALLS_AT_ONCE).try_concat().await?;
        let bytes = all.iter().flatten().map(|bytes| bytes.len() as u64).sum();
        if bytes > 0 {
            caller.count("store_bytes_read", bytes);
        }
        Ok(all)
    }

    /// Reads the headers of objects. A header that is longer than the first read is read again with
    /// a larger range.
    pub(crate) async fn headers(
        &self,
        caller: &impl Caller,
        names: &[ObjectName],
    ) -> Result<Vec<Option<ParsedHeader>>> {
        let mut headers: Vec<_> = names.iter().map(|_| Some(ParsedHeader::Incomplete)).collect();
        let mut len = FIRST_HEADER_BYTES;
        while len <= MAX_HEADER_BYTES {
            let cut: Vec<_> = (0..names.len())
                .filter(|at| headers[*at] == Some(ParsedHeader::Incomplete))
                .collect();
            let reads: Vec<_> = cut.iter().map(|at| Read::new(names[*at], 0..len)).collect();
            for (at, bytes) in cut.into_iter().zip(self.get(caller, &reads).await?) {
                headers[at] = bytes.map(|bytes| Header::parse(names[at], &bytes));
            }
            len *= 32;
        }
        Ok(headers)
    }

    /// Passes each read's answer to `receive`. On success, `receive` has had every answer or has
    /// asked to stop. After an error, it may still be called with late answers.
    pub(crate) async fn deliver(
        &self,
        caller: &impl Caller,
        reads: Vec<Read>,
        pinned: Option<Arc<PinnedBuffers>>,
        mut receive: impl FnMut(Option<Answer<'_>>) -> ControlFlow<()> + Send + 'static,
    ) -> Result<()> {
        let progress = Arc::new(Mutex::new(Progress {
            unanswered: reads.len(),
            bytes: 0,
            deadline_from: time::now(),
        }));
        let shared = progress.clone();
        let delivery = Delivery::for_load(reads, pinned, move |answer| {
            let bytes = answer.as_ref().map_or(0, |bytes| bytes.len() as u64);
            let flow = receive(answer);
            let mut progress = shared.lock();
            progress.unanswered = if flow.is_break() { 0 } else { progress.unanswered - 1 };
            let before = progress.bytes / BYTES_PER_DEADLINE;
            progress.bytes += bytes;
            if progress.bytes / BYTES_PER_DEADLINE > before {
                progress.deadline_from = time::now();
            }
            flow
        });
        let deliver = async {
            self.store.deliver(delivery).await?;
            let unanswered = progress.lock().unanswered;
            ensure!(unanswered == 0, Protocol, "{unanswered} reads got no answer");
            Ok(())
        };
        let result = self.call_from(|| progress.lock().deadline_from, caller, GET, deliver).await;
        let bytes = progress.lock().bytes;
        if bytes > 0 {
            caller.count("store_bytes_read", bytes);
        }
        result
    }

    pub(crate) async fn put(&self, caller: &impl Caller, writes: Vec<Write>) -> Result<()> {
        if !writes.is_empty() {
            let mut sizes =
                Vec::from_iter(writes.iter().map(|it| (it.name, it.bytes.len() as u64)));
            self.call(caller, "the store's put", async { self.store.put(writes).await }).await?;
            if let Some(store) = self.capped() {
                sizes.retain(|(name, _)| !store.evictions().contains(*name));
            }
            caller.count("objects_written", sizes.len() as u64);
            caller.count("store_bytes_written", sizes.iter().map(|(_, bytes)| bytes).sum());
        }
        Ok(())
    }

    pub(crate) async fn delete(&self, caller: &impl Caller, names: &[ObjectName]) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        self.call(caller, "the store's delete", async { self.store.delete(names).await }).await
    }

    /// Deletes objects that are about to be replaced, if the store's `put` would keep them.
    pub(crate) async fn delete_unless_put_overwrites(
        &self,
        caller: &impl Caller,
        names: &[ObjectName],
    ) -> Result<()> {
        if self.abilities().overwrites { Ok(()) } else { self.delete(caller, names).await }
    }

    /// Tells a store that evicts when objects were last used.
    pub(crate) async fn touch(
        &self,
        caller: &impl Caller,
        uses: Vec<(ObjectName, UseTime)>,
    ) -> Result<()> {
        match self.capped().filter(|_| !uses.is_empty()) {
            Some(store) => self.call(caller, "the store's touch", store.touch(uses)).await,
            None => Ok(()),
        }
    }

    /// Whether calls are being skipped after a timeout.
    pub(crate) fn is_backing_off(&self) -> bool {
        self.recent_timeout().is_some()
    }

    /// When a call last timed out, if that is less than `retry_after` ago.
    fn recent_timeout(&self) -> Option<Instant> {
        self.last_timeout.lock().filter(|&timeout| time::now() < timeout + self.retry_after)
    }

    /// Waits for `retry_after`.
    pub(crate) async fn wait_to_retry(&self) {
        time::sleep(self.retry_after).await;
    }

    /// Checks that the store answers a read. A timeout here does not make other calls skip the store.
    pub(crate) async fn probe(&self) -> Result<()> {
        let read = async { self.store.get(&[Read::new(ObjectName::PROBE, 0..1)]).await };
        let answers = time::timeout(self.timeout, contained(GET, read))
            .await
            .map_err(|_| self.timeout_error(GET))??;
        ensure!(answers.len() == 1, Unavailable, "{GET}: {} answers to one read", answers.len());
        Ok(())
    }

    /// Waits for `retry_after`, and returns whether the store then answers. If so, no call is skipped any more.
    pub(crate) async fn wait_and_probe(&self) -> bool {
        self.wait_to_retry().await;
        let answers = self.probe().await.is_ok();
        if answers {
            *self.last_timeout.lock() = None;
        }
        answers
    }

    async fn call<T>(
        &self,
        caller: &impl Caller,
        name: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let now = time::now();
        self.call_from(|| now, caller, name, call).await
    }

    /// Runs `call` with a deadline of `timeout` after `start()`, which may move forward meanwhile.
    async fn call_from<T>(
        &self,
        start: impl Fn() -> Instant + Sync,
        caller: &impl Caller,
        name: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        // A load that was already queued at the timeout is skipped too, or each queued load would
        // wait for its own timeout in turn.
        if let Some(timeout) = self.recent_timeout()
            && caller.ignores_backoff_since().is_none_or(|began| began < timeout)
        {
            caller.count("store_calls_skipped", 1);
            return Err(error!(Unavailable, "the store has just timed out, and is not asked yet"));
        }
        let overdue = async {
            loop {
                let deadline = start() + self.timeout;
                time::sleep_until(deadline).await;
                if start() + self.timeout <= deadline {
                    return deadline;
                }
            }
        };
        let answer = tokio::select! {
            biased;
            () = caller.cancelled() => return Err(error!(Stopped, "the work was cancelled")),
            answer = contained(name, call) => Ok(answer),
            deadline = overdue => Err(deadline),
        };
        let error = match answer {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error,
            Err(deadline) => {
                let mut last = self.last_timeout.lock();
                *last = (*last).max(Some(deadline));
                self.timeout_error(name)
            }
        };
        let timed_out = error.kind() == ErrorKind::TimedOut;
        caller.count(if timed_out { "store_timeouts" } else { "store_errors" }, 1);
        if name == GET || timed_out {
            caller.cannot_read(&error);
        }
        Err(error)
    }

    fn timeout_error(&self, name: &str) -> Error {
        error!(TimedOut, "{name}: no answer within io_timeout_s, {:?}", self.timeout)
    }
}

/// Runs the backend's `call`, and turns its error or panic into `Unavailable`. The backend's own error
/// kind is not passed on: `Panicked` would put the connector out of service for good, and `Stopped`
/// would not count as a failure.
async fn contained<T>(name: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    match AssertUnwindSafe(call).catch_unwind().await {
        Ok(answer) => answer.map_err(|cause| error!(Unavailable, "{name}").with_source(cause)),
        Err(_) => Err(error!(Unavailable, "{name}: the backend panicked")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Listing, async_trait};

    /// Answers a read every six seconds.
    #[derive(Debug)]
    struct Slow;

    #[async_trait]
    impl BlockStore for Slow {
        async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
            tokio::time::sleep(Duration::from_secs(6)).await;
            Ok(reads.iter().map(|read| Some(vec![0; read.most_bytes() as usize])).collect())
        }

        async fn deliver(&self, mut delivery: Delivery) -> Result<()> {
            while let Some(read) = delivery.reads().first().cloned() {
                delivery.answer(self.get(&[read]).await?[0].as_deref());
            }
            Ok(())
        }

        async fn put(&self, _: Vec<Write>) -> Result<()> {
            unreachable!()
        }

        async fn delete(&self, _: &[ObjectName]) -> Result<()> {
            unreachable!()
        }

        async fn list(&self, _: Option<&str>) -> Result<Listing> {
            unreachable!()
        }
    }

    impl Caller for () {
        fn count(&self, _: &str, _: u64) {}

        fn cancelled(&self) -> impl Future<Output = ()> + Send {
            std::future::pending()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_delivery_times_out_only_if_it_trickles() {
        for (bytes, expected, seconds) in
            [(BYTES_PER_DEADLINE, Ok(()), 24), (1 << 10, Err(ErrorKind::TimedOut), 10)]
        {
            let (timeout, began) = (Duration::from_secs(10), time::now());
            let client = Client::new(Arc::new(Slow), timeout, timeout);
            let reads = vec![Read::new(ObjectName::PROBE, 0..bytes); 4];
            let result = client.deliver(&(), reads, None, |_| ControlFlow::Continue(())).await;
            let result = result.map_err(|error| error.kind());
            assert_eq!((result, (time::now() - began).as_secs()), (expected, seconds));
        }
    }
}
