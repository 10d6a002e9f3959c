//! The tasks of one direction in the order of their arrival, and how they are cut into batches.

use std::collections::{BTreeMap, BTreeSet};
use std::vec;

use super::{Completion, CopyKind, CopyTask, WriteArea};
use crate::memory::StridedCopy;
use crate::{Error, Result, error};

/// Keeps short the time for which taking a batch of tiny tasks holds the executor's lock.
const MAX_TASKS_PER_BATCH: usize = 256;

/// Also the task's place in the queue: the order of arrival, with tasks that serve a peer first.
pub(super) type TaskId = u64;

/// The copies for one call of the device. They are all of one job, so a failure fails no other.
pub(super) struct Batch {
    pub(super) kind: CopyKind,
    pub(super) copies: Vec<StridedCopy>,
    pub(super) bytes: u64,
    tasks: Vec<TaskId>,
}

/// A task whose bytes the device no longer touches.
pub(super) struct EndedTask {
    pub(super) id: TaskId,
    pub(super) result: Result<()>,
    /// `None` if the task's caller is waiting for it.
    pub(super) completion: Option<Box<dyn Completion>>,
}

struct Entry {
    kind: CopyKind,
    job: usize,
    /// The copies that no batch has taken yet.
    copies: vec::IntoIter<StridedCopy>,
    /// Moves to [`Queue::writing`] when the task starts.
    area: Option<WriteArea>,
    running_batches: usize,
    error: Option<Error>,
    completion: Option<Box<dyn Completion>>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Every task that has not ended.
    entries: BTreeMap<TaskId, Entry>,
    /// Those of them that need another batch.
    waiting: BTreeSet<TaskId>,
    /// Those of them that may not start yet, with their jobs.
    held: Vec<(TaskId, usize)>,
    /// The job and the area of each write that has started and not ended.
    writing: Vec<(TaskId, usize, WriteArea)>,
}

impl Queue {
    pub(super) fn push(
        &mut self,
        id: TaskId,
        task: CopyTask,
        completion: Option<Box<dyn Completion>>,
    ) {
        let CopyTask { kind, job, copies, area, .. } = task;
        let copies = copies.into_iter();
        let entry = Entry { kind, job, copies, area, running_batches: 0, error: None, completion };
        self.entries.insert(id, entry);
        self.waiting.insert(id);
    }

    /// Keeps a task that has just been pushed from starting, until its job is released.
    pub(super) fn hold(&mut self, id: TaskId) {
        self.waiting.remove(&id);
        self.held.extend(self.entries.get(&id).map(|entry| (id, entry.job)));
    }

    /// Lets the held tasks of `job` start, and returns them.
    pub(super) fn release(&mut self, job: usize) -> Vec<TaskId> {
        let held = self.held.extract_if(.., |(_, of)| *of == job);
        let ids = Vec::from_iter(held.map(|(id, _)| id));
        self.waiting.extend(&ids);
        ids
    }

    /// Whether no task is waiting or running.
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn contains(&self, id: TaskId) -> bool {
        self.entries.contains_key(&id)
    }

    /// Whether a batch can be taken from the front.
    pub(super) fn has_ready_task(&self) -> bool {
        self.waiting.first().is_some_and(|id| self.ready(*id).is_some())
    }

    /// Takes copies from the front, or from the task `only`, until they reach `target_bytes`.
    pub(super) fn take_batch(&mut self, only: Option<TaskId>, target_bytes: u64) -> Option<Batch> {
        let first = only.or(self.waiting.first().copied())?;
        let &Entry { kind, job, .. } = self.ready(first)?;
        let mut batch = Batch { kind, copies: Vec::new(), bytes: 0, tasks: Vec::new() };
        self.add_to_batch(first, &mut batch, target_bytes);
        while only.is_none()
            && batch.bytes < target_bytes
            && batch.tasks.len() < MAX_TASKS_PER_BATCH
            && let Some(&next) = self.waiting.first()
            && self.ready(next).is_some_and(|entry| (entry.kind, entry.job) == (kind, job))
        {
            self.add_to_batch(next, &mut batch, target_bytes);
        }
        Some(batch)
    }

    /// Records the `result` of the device's call, and removes the tasks that have ended with it.
    pub(super) fn end_batch(&mut self, batch: &Batch, result: &Result<()>) -> Vec<EndedTask> {
        let mut ended = Vec::new();
        for &id in &batch.tasks {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.running_batches -= 1;
            if let Err(error) = result {
                entry.error.get_or_insert_with(|| error.clone());
                self.waiting.remove(&id);
            }
            if entry.running_batches == 0
                && !self.waiting.contains(&id)
                && let Some(Entry { error, completion, .. }) = self.entries.remove(&id)
            {
                ended.push(EndedTask { id, result: error.map_or(Ok(()), Err), completion });
                self.writing.retain(|(writer, ..)| *writer != id);
            }
        }
        ended
    }

    /// The task, if it needs another batch and would not write where a started task does.
    fn ready(&self, id: TaskId) -> Option<&Entry> {
        let entry = self.entries.get(&id).filter(|_| self.waiting.contains(&id))?;
        let overlaps = entry.area.as_ref().is_some_and(|area| {
            self.writing.iter().any(|(_, job, other)| *job == entry.job && area.overlaps(other))
        });
        (!overlaps).then_some(entry)
    }

    /// A cancelled task joins the batch without any copies, so that it ends like any other.
    fn add_to_batch(&mut self, id: TaskId, batch: &mut Batch, target_bytes: u64) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if let Some(area) = entry.area.take() {
            self.writing.push((id, entry.job, area));
        }
        if entry.completion.as_ref().is_some_and(|completion| completion.is_cancelled()) {
            entry.error = Some(error!(Stopped, "the job was cancelled"));
            entry.copies = vec::IntoIter::default();
        }
        while batch.bytes < target_bytes
            && let Some(copy) = entry.copies.next()
        {
            batch.bytes += copy.nest.bytes();
            batch.copies.push(copy);
        }
        if entry.copies.len() == 0 {
            self.waiting.remove(&id);
        }
        entry.running_batches += 1;
        batch.tasks.push(id);
    }
}
