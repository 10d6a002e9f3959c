//! The copy executor of one rank. Every copy to or from the rank's cache runs here.
//!
//! Each direction has its own queue and its own threads, so a load never waits behind a save. The
//! threads start with the first copy that needs them, and sleep while their queue is empty. A
//! thread takes a *batch* from its queue and gives it to one call of the blocking [`Device::copy`].
//! A batch joins small copies of one job, or is a slice of a large copy.
//!
//! A GPU moves both directions at once. In host memory they compete for the same cores, so there a
//! save pauses between two batches while any load is queued or running.

#![allow(unsafe_code)]

mod queue;
mod task;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;
use std::{fmt, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use queue::{Batch, Queue, TaskId};
pub(crate) use task::{Completion, CopyKind, CopyTask, WriteArea};

use super::{Device, DeviceKind, Direction};
use crate::{Result, error, warn_limited};

/// A host copy of this size is over before another thread would have woken up to do it.
const INLINE_BYTES: u64 = 512 << 10;
/// Small enough that a staging buffer of a few MiB is spread over all threads.
const HOST_LOAD_BATCH_BYTES: u64 = 1 << 20;
const HOST_LOAD_SLICE_BYTES: u64 = HOST_LOAD_BATCH_BYTES / 16;
/// Under a millisecond of work, and enough for the host to write past the processor's caches.
const HOST_SAVE_BATCH_BYTES: u64 = 8 << 20;
/// Each call of an accelerator ends in a wait, so its batches are long: under 3 ms on PCIe 5.0.
const DEVICE_BATCH_BYTES: u64 = 128 << 20;
/// One thread prepares its batch while the accelerator moves the other's.
const DEVICE_THREADS: usize = 2;
/// More threads than this add little memory bandwidth, and take cores from the engine.
const MAX_HOST_THREADS: usize = 4;
/// A paused save runs one batch after this many bytes of loads, so that it cannot starve.
const LOAD_BYTES_PER_SAVE_BATCH: u64 = 16 * HOST_SAVE_BATCH_BYTES;
/// Quarantined memory is never dropped, and its threads should end all the same.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// The most threads over which a rank spreads its loads, or its saves, in host memory.
pub fn host_copy_threads() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    CORES.min(MAX_HOST_THREADS)
}

/// Each queued task keeps its rank's memory alive, so the queues are empty when this is dropped.
pub(crate) struct Executor(Arc<Shared>);

/// What the executor shares with its threads.
struct Shared {
    /// Weak, so that the device is dropped with the rank's memory and not by a late thread.
    device: Weak<dyn Device>,
    on_host: bool,
    max_threads: usize,
    state: Mutex<State>,
    /// For each direction, wakes an idle thread.
    has_work: [Condvar; 2],
    /// Wakes the callers of [`Executor::run`].
    batch_ended: Condvar,
}

#[derive(Default)]
struct State {
    /// For each direction.
    queues: [Queue; 2],
    /// For each direction.
    threads: [Threads; 2],
    next_id: TaskId,
    /// Results that callers of [`Executor::run`] have yet to collect.
    results: HashMap<TaskId, Result<()>>,
    /// The bytes of loads that have overtaken a waiting save since the last batch of saves.
    overtaking_bytes: u64,
    /// The jobs that are inside [`Executor::together`], once for each such call.
    holding_jobs: Vec<usize>,
    closed: bool,
}

#[derive(Default)]
struct Threads {
    alive: usize,
    /// Those of them that are running a batch.
    busy: usize,
}

const LOADS: usize = Direction::ToCache as usize;
const SAVES: usize = Direction::FromCache as usize;

impl Executor {
    pub(crate) fn new(device: &Arc<dyn Device>) -> Self {
        // Not even this call of a device may panic the host. Any device can be run as an accelerator.
        let kind = catch_unwind(AssertUnwindSafe(|| device.kind()));
        let on_host = matches!(kind, Ok(DeviceKind::Host));
        Self(Arc::new(Shared {
            device: Arc::downgrade(device),
            on_host,
            max_threads: if on_host { host_copy_threads() } else { DEVICE_THREADS },
            state: Mutex::default(),
            has_work: Default::default(),
            batch_ended: Condvar::new(),
        }))
    }

    /// Queues `task`, and calls `completion` once the device has stopped touching its bytes.
    ///
    /// `unawaited_bytes` is the size of all the job's copies that nobody has awaited yet, this one
    /// included. While that is small, a host copy runs before this call returns.
    ///
    /// # Safety
    /// The task's copies meet the conditions of [`Device::copy`] or [`Device::zero`] until
    /// `completion` is called, except that tasks with overlapping [`WriteArea`]s may overlap.
    pub(crate) unsafe fn submit(
        &self,
        task: CopyTask,
        unawaited_bytes: u64,
        completion: Box<dyn Completion>,
    ) {
        let shared = &self.0;
        let direction = task.kind.direction();
        let task = shared.slice(task);
        let inline = shared.on_host && unawaited_bytes <= INLINE_BYTES;

        let mut state = shared.state.lock();
        let is_held = state.holding_jobs.contains(&task.job);
        let id = state.push(task, Some(completion));
        if is_held {
            return state.queues[direction as usize].hold(id);
        }
        if inline && let Some(batch) = shared.take_batch(&mut state, direction, Some(id)) {
            return shared.run_batch(&mut state, batch);
        }
        shared.start(&mut state, direction, &[id]);
    }

    /// Runs `submit`, and starts the tasks that `job` submits meanwhile only afterwards. They then
    /// share an accelerator's batches. In host memory a batch costs nothing, so they start at once.
    pub(crate) fn together<T>(&self, job: usize, submit: impl FnOnce() -> T) -> T {
        struct Release<'a>(&'a Arc<Shared>, usize);
        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.release(self.1);
            }
        }
        if self.0.on_host {
            return submit();
        }
        self.0.state.lock().holding_jobs.push(job);
        let _release = Release(&self.0, job);
        submit()
    }

    /// Queues `task` and waits for it. The calling thread copies too, since the buffer is likely
    /// to be in its core's cache.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), until this call returns.
    pub(crate) unsafe fn run(&self, task: CopyTask) -> Result<()> {
        let shared = &self.0;
        let direction = task.kind.direction();
        let is_small = task.bytes() <= INLINE_BYTES;
        let task = shared.slice(task);

        let mut state = shared.state.lock();
        let id = state.push(task, None);
        shared.work_on(&mut state, direction, id, is_small);
        state.results.remove(&id).unwrap_or_else(|| Err(error!(Misuse, "the copy has no result")))
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        // The threads are not joined, because one of them may be the thread that drops this.
        self.0.state.lock().closed = true;
        for has_work in &self.0.has_work {
            has_work.notify_all();
        }
    }
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").finish_non_exhaustive()
    }
}

impl State {
    fn push(&mut self, task: CopyTask, completion: Option<Box<dyn Completion>>) -> TaskId {
        self.next_id += 1;
        const BEHIND_PEERS: TaskId = 1 << 63;
        let id = if task.serves_peer { self.next_id } else { self.next_id + BEHIND_PEERS };
        self.queues[task.kind.direction() as usize].push(id, task, completion);
        id
    }
}

impl Shared {
    /// Has the queued tasks `ids` run.
    fn start(
        self: &Arc<Self>,
        state: &mut MutexGuard<'_, State>,
        direction: Direction,
        ids: &[TaskId],
    ) {
        if state.threads[direction as usize].alive > 0 || self.start_thread(state, direction) {
            return self.wake_threads(state);
        }
        // With no thread the caller has to copy, which is slow but right.
        for id in ids {
            self.work_on(state, direction, *id, true);
        }
    }

    /// Ends one call of [`Executor::together`].
    fn release(self: &Arc<Self>, job: usize) {
        let mut state = self.state.lock();
        if let Some(place) = state.holding_jobs.iter().position(|holding| *holding == job) {
            state.holding_jobs.swap_remove(place);
        }
        for direction in [Direction::ToCache, Direction::FromCache] {
            let released = state.queues[direction as usize].release(job);
            if !released.is_empty() {
                self.start(&mut state, direction, &released);
            }
        }
    }

    /// Prepares a task that needs several batches, so that each can end near its target size.
    fn slice(&self, mut task: CopyTask) -> CopyTask {
        let batch_bytes = self.batch_bytes(task.kind.direction());
        if task.bytes() <= batch_bytes {
            return task;
        }
        if self.on_host && task.kind == CopyKind::Load {
            // K and V, or two heads, can interleave in the buffer and be separate copies. This
            // puts them into one batch, so that the host reads that part of the buffer once.
            task.split(HOST_LOAD_SLICE_BYTES);
            task.copies.sort_unstable_by_key(|copy| copy.src);
        } else {
            task.split(batch_bytes);
        }
        task
    }

    fn batch_bytes(&self, direction: Direction) -> u64 {
        match (self.on_host, direction) {
            (true, Direction::ToCache) => HOST_LOAD_BATCH_BYTES,
            (true, Direction::FromCache) => HOST_SAVE_BATCH_BYTES,
            (false, _) => DEVICE_BATCH_BYTES,
        }
    }

    fn is_paused(&self, state: &State, direction: Direction) -> bool {
        self.on_host
            && direction == Direction::FromCache
            && !state.queues[LOADS].is_empty()
            && state.overtaking_bytes < LOAD_BYTES_PER_SAVE_BATCH
    }

    /// Takes a batch of the task `only`, or else from the front of the queue.
    fn take_batch(
        &self,
        state: &mut State,
        direction: Direction,
        only: Option<TaskId>,
    ) -> Option<Batch> {
        let bytes = self.batch_bytes(direction);
        let batch = state.queues[direction as usize].take_batch(only, bytes)?;
        if direction == Direction::ToCache && state.queues[SAVES].has_ready_task() {
            state.overtaking_bytes += batch.bytes;
        } else if batch.bytes > INLINE_BYTES || !state.queues[SAVES].has_ready_task() {
            state.overtaking_bytes = 0;
        }
        Some(batch)
    }

    /// Runs batches of the task `id` on this thread, and returns when the task has ended.
    fn work_on(
        self: &Arc<Self>,
        state: &mut MutexGuard<'_, State>,
        direction: Direction,
        id: TaskId,
        ignore_pause: bool,
    ) {
        while state.queues[direction as usize].contains(id) {
            let may_run = ignore_pause || !self.is_paused(state, direction);
            if may_run && let Some(batch) = self.take_batch(state, direction, Some(id)) {
                self.run_batch(state, batch);
            } else {
                self.batch_ended.wait(state);
            }
        }
    }

    /// The life of one of the executor's threads.
    fn serve(self: &Arc<Self>, direction: Direction) {
        let index = direction as usize;
        let mut state = self.state.lock();
        while !state.closed {
            if !self.is_paused(&state, direction)
                && let Some(batch) = self.take_batch(&mut state, direction, None)
            {
                state.threads[index].busy += 1;
                self.run_batch(&mut state, batch);
                state.threads[index].busy -= 1;
            } else if self.has_work[index].wait_for(&mut state, IDLE_TIMEOUT).timed_out()
                && state.queues[index].is_empty()
            {
                break;
            }
        }
        state.threads[index].alive -= 1;
    }

    /// Copies `batch`, and completes the tasks that end with it. The lock is released for both.
    fn run_batch(self: &Arc<Self>, state: &mut MutexGuard<'_, State>, batch: Batch) {
        self.wake_threads(state);
        let result = MutexGuard::unlocked(state, || self.call_device(&batch));

        let mut completions = Vec::new();
        for ended in state.queues[batch.kind.direction() as usize].end_batch(&batch, &result) {
            match ended.completion {
                Some(completion) => completions.push((completion, ended.result)),
                None => {
                    state.results.insert(ended.id, ended.result);
                }
            }
        }
        self.wake_threads(state);
        self.batch_ended.notify_all();

        MutexGuard::unlocked(state, || {
            for (completion, result) in completions {
                // A completion can call the engine's waker and drop a connector's buffer. A panic
                // in either has been printed, and must not cost the other tasks their completion.
                let _ = catch_unwind(AssertUnwindSafe(|| completion.complete(result)));
            }
        });
    }

    fn call_device(&self, batch: &Batch) -> Result<()> {
        if batch.copies.is_empty() {
            return Ok(());
        }
        let device = self.device.upgrade().ok_or_else(|| error!(Stopped, "the device is gone"))?;
        // SAFETY: whoever queued the batch's tasks has vouched for their copies, and the queue
        // never runs two tasks whose write areas overlap.
        let call = || unsafe {
            match batch.kind {
                CopyKind::Zero => device.zero(&batch.copies),
                CopyKind::LoadWithin => device.copy_within(&batch.copies),
                kind => device.copy(kind.direction(), &batch.copies),
            }
        };
        catch_unwind(AssertUnwindSafe(call))
            .unwrap_or_else(|_| Err(error!(Panicked, "the device panicked during a copy")))
    }

    /// Wakes or starts one thread for each queue that has work. That thread wakes the next.
    fn wake_threads(self: &Arc<Self>, state: &mut State) {
        for direction in [Direction::ToCache, Direction::FromCache] {
            let index = direction as usize;
            if !state.queues[index].has_ready_task() || self.is_paused(state, direction) {
                continue;
            }
            let Threads { alive, busy } = state.threads[index];
            if busy < alive {
                self.has_work[index].notify_one();
            } else if alive < self.max_threads {
                self.start_thread(state, direction);
            }
        }
    }

    /// Returns whether the thread has started.
    fn start_thread(self: &Arc<Self>, state: &mut State, direction: Direction) -> bool {
        let name = if direction == Direction::ToCache { "kvrelay-load" } else { "kvrelay-save" };
        let shared = self.clone();
        // Detaching a thread as it exits can crash in glibc. This one cannot exit while we hold
        // the lock.
        match thread::Builder::new().name(name.to_owned()).spawn(move || shared.serve(direction)) {
            Ok(_detached) => {
                state.threads[direction as usize].alive += 1;
                true
            }
            Err(cause) => {
                warn_limited!(%cause, "cannot start a copy thread");
                false
            }
        }
    }
}
