//! A bounded buffer of the latest batches. Every connection reads from it at its own pace, so a
//! slow subscriber needs no queue of its own and delays nobody.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

/// A sequence number, and the encoded events that have it.
pub(crate) type Batch = (u64, Arc<[u8]>);

#[derive(Debug, Default)]
struct State {
    batches: VecDeque<Arc<[u8]>>,
    bytes: usize,
    /// The sequence number that the next batch will get.
    end: u64,
    /// For each cursor's id, the sequence number of the next batch to send to that subscriber.
    cursors: HashMap<u64, u64>,
    cursors_made: u64,
}

#[derive(Debug)]
pub(crate) struct BatchBuffer {
    max_batches: usize,
    max_bytes: usize,
    state: Mutex<State>,
    appended: Notify,
    cursor_changed: Condvar,
}

impl BatchBuffer {
    pub(crate) fn new(max_batches: usize, max_bytes: usize) -> Self {
        let (state, appended, cursor_changed) = Default::default();
        Self { max_batches, max_bytes, state, appended, cursor_changed }
    }

    /// Adds a batch, and drops the oldest ones to stay within the limits. The new batch is kept
    /// even if it alone exceeds `max_bytes`.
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
        self.appended.notify_waiters();
    }

    pub(crate) fn end(&self) -> u64 {
        self.state.lock().end
    }

    /// The oldest batch still in the buffer whose sequence number is at least `number`.
    pub(crate) fn at_or_after(&self, number: u64) -> Option<Batch> {
        let state = self.state.lock();
        let first = state.end - state.batches.len() as u64;
        let index = usize::try_from(number.saturating_sub(first)).ok()?;
        Some((number.max(first), state.batches.get(index)?.clone()))
    }

    /// A cursor for a new subscriber, which starts at the next batch to be appended.
    pub(crate) fn new_cursor(&self) -> Cursor<'_> {
        let State { end, cursors, cursors_made, .. } = &mut *self.state.lock();
        *cursors_made += 1;
        cursors.insert(*cursors_made, *end);
        self.cursor_changed.notify_all();
        Cursor { buffer: self, id: *cursors_made, next: *end }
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

/// One subscriber's position in the buffer.
pub(crate) struct Cursor<'a> {
    buffer: &'a BatchBuffer,
    id: u64,
    next: u64,
}

impl Cursor<'_> {
    /// Waits for the next batch. If the subscriber has fallen behind, this skips the batches that
    /// have been dropped.
    pub(crate) async fn batch(&self) -> Batch {
        loop {
            let appended = self.buffer.appended.notified();
            match self.buffer.at_or_after(self.next) {
                Some(batch) => return batch,
                None => appended.await,
            }
        }
    }

    pub(crate) fn sent(&mut self, number: u64) {
        self.next = number + 1;
        self.buffer.state.lock().cursors.insert(self.id, self.next);
        self.buffer.cursor_changed.notify_all();
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        self.buffer.state.lock().cursors.remove(&self.id);
        self.buffer.cursor_changed.notify_all();
    }
}
