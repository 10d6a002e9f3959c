//! The latest batches. Every connection reads them at its own pace, so none has a queue.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

pub(crate) type Batch = (u64, Arc<[u8]>);

#[derive(Debug, Default)]
struct State {
    batches: VecDeque<Arc<[u8]>>,
    bytes: usize,
    /// The number of the next batch.
    end: u64,
    /// The batch that each subscriber is to be sent next.
    cursors: HashMap<u64, u64>,
    cursors_made: u64,
}

#[derive(Debug)]
pub(crate) struct Log {
    max_batches: usize,
    max_bytes: usize,
    state: Mutex<State>,
    grown: Notify,
    cursor_changed: Condvar,
}

impl Log {
    pub(crate) fn new(max_batches: usize, max_bytes: usize) -> Self {
        let (state, grown, cursor_changed) = Default::default();
        Self { max_batches, max_bytes, state, grown, cursor_changed }
    }

    /// The newest batch stays, however large.
    pub(crate) fn append(&self, batch: Vec<u8>) {
        let mut state = self.state.lock();
        while (state.batches.len() >= self.max_batches
            || state.bytes + batch.len() > self.max_bytes)
            && let Some(oldest) = state.batches.pop_front()
        {
            state.bytes -= oldest.len();
        }
        state.bytes += batch.len();
        state.batches.push_back(batch.into());
        state.end += 1;
        self.grown.notify_waiters();
    }

    pub(crate) fn end(&self) -> u64 {
        self.state.lock().end
    }

    /// The first batch from `number` on that is still here.
    pub(crate) fn at_or_after(&self, number: u64) -> Option<Batch> {
        let state = self.state.lock();
        let first = state.end - state.batches.len() as u64;
        let place = usize::try_from(number.saturating_sub(first)).ok()?;
        Some((number.max(first), state.batches.get(place)?.clone()))
    }

    /// A place at the next batch.
    pub(crate) fn follow(&self) -> Cursor<'_> {
        let State { end, cursors, cursors_made, .. } = &mut *self.state.lock();
        *cursors_made += 1;
        cursors.insert(*cursors_made, *end);
        self.cursor_changed.notify_all();
        Cursor { log: self, id: *cursors_made, next: *end }
    }

    pub(crate) fn wait_for_subscriber(&self, within: Duration) -> bool {
        self.wait(within, |state| !state.cursors.is_empty())
    }

    pub(crate) fn wait_until_sent(&self, within: Duration) -> bool {
        self.wait(within, |state| state.cursors.values().all(|next| *next == state.end))
    }

    fn wait(&self, within: Duration, until: impl Fn(&State) -> bool) -> bool {
        let mut state = self.state.lock();
        self.cursor_changed.wait_while_for(&mut state, |state| !until(state), within);
        until(&state)
    }
}

/// How far one subscriber has come.
pub(crate) struct Cursor<'a> {
    log: &'a Log,
    id: u64,
    next: u64,
}

impl Cursor<'_> {
    /// Waits for the next batch. One that has fallen behind skips what is gone.
    pub(crate) async fn batch(&self) -> Batch {
        loop {
            let grown = self.log.grown.notified();
            match self.log.at_or_after(self.next) {
                Some(batch) => return batch,
                None => grown.await,
            }
        }
    }

    pub(crate) fn sent(&mut self, number: u64) {
        self.next = number + 1;
        self.log.state.lock().cursors.insert(self.id, self.next);
        self.log.cursor_changed.notify_all();
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        self.log.state.lock().cursors.remove(&self.id);
        self.log.cursor_changed.notify_all();
    }
}
