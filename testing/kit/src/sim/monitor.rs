//! What can be seen of a run from outside its thread: whether it moves, and which call it is in.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use kvrelay::{Error, Operation};
use parking_lot::Mutex;

use super::failed_loads::{FailedLoad, TailLoad};
use super::thread_waits::{blocks_in, sleeps_in};

/// A call is judged only once it was made this often, and fails only if it nearly always slept. A
/// contended lock can make any call sleep now and then.
const CALLS_TO_JUDGE: u32 = 8;
/// Most turns of a runtime do nothing, so those are judged by how often they blocked. The case that
/// looks for this has a few more loads than this, and as many saves.
pub(crate) const BLOCKINGS_TO_FAIL: u32 = 24;

#[derive(Debug, Default)]
pub(crate) struct Monitor {
    /// Rises with each turn and event, which shows that the simulator has not hung.
    heartbeats: AtomicU64,
    /// Jobs, copies and calls that a fault has met.
    strikes: AtomicU64,
    event: AtomicUsize,
    call: Mutex<Option<&'static str>>,
    counts_sleeps: AtomicBool,
    /// For each call: how often it was made, and how often its thread slept in it.
    sleeps: Mutex<BTreeMap<&'static str, (u32, u32)>>,
    /// For a rank's calls and the runtimes' tasks: how often each has blocked its thread.
    blockings: Mutex<BTreeMap<&'static str, u32>>,
    /// The error of the first job that has failed.
    failed_job: Mutex<Option<Error>>,
    /// The loads that have failed since the engines last settled.
    failed_loads: Mutex<Vec<FailedLoad>>,
}

impl Monitor {
    pub(super) fn heartbeat(&self) {
        self.heartbeats.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn heartbeats(&self) -> u64 {
        self.heartbeats.load(Ordering::Relaxed)
    }

    pub(super) fn struck(&self, times: u64) {
        self.strikes.fetch_add(times, Ordering::Relaxed);
    }

    pub(super) fn strikes(&self) -> u64 {
        self.strikes.load(Ordering::Relaxed)
    }

    pub(super) fn begin_event(&self, index: usize) {
        self.event.store(index, Ordering::Relaxed);
        self.heartbeat();
    }

    pub(super) fn event(&self) -> usize {
        self.event.load(Ordering::Relaxed)
    }

    pub(super) fn current_call(&self) -> Option<&'static str> {
        *self.call.lock()
    }

    /// Makes a call to the connector under test, and notes its name in case it never returns.
    pub(super) fn call<T>(&self, name: &'static str, call: impl FnOnce() -> T) -> T {
        *self.call.lock() = Some(name);
        let result = call();
        *self.call.lock() = None;
        result
    }

    /// Like [`call`](Self::call), for a call that must never wait.
    pub(super) fn quick_call<T>(&self, name: &'static str, call: impl FnOnce() -> T) -> T {
        if !self.counts_sleeps.load(Ordering::Relaxed) {
            return self.call(name, call);
        }
        let (result, slept) = sleeps_in(|| self.call(name, call));
        let sleeps = &mut *self.sleeps.lock();
        let (calls, slept_in) = sleeps.entry(name).or_default();
        (*calls, *slept_in) = (*calls + 1, *slept_in + u32::from(slept));
        result
    }

    /// Runs `work`, which may compute and take a lock, and must not wait for I/O.
    pub(super) fn without_blocking<T>(&self, name: &'static str, work: impl FnOnce() -> T) -> T {
        if !self.counts_sleeps.load(Ordering::Relaxed) {
            return work();
        }
        let (result, blocked) = blocks_in(work);
        *self.blockings.lock().entry(name).or_default() += u32::from(blocked);
        result
    }

    /// Work that has often blocked its thread, and how often.
    pub(super) fn blocking_work(&self) -> Option<(&'static str, u32)> {
        self.blockings
            .lock()
            .iter()
            .map(|(name, times)| (*name, *times))
            .find(|(_, times)| *times >= BLOCKINGS_TO_FAIL)
    }

    pub(super) fn job_failed(&self, error: &Error, tail_load: Option<TailLoad>) {
        self.failed_job.lock().get_or_insert_with(|| error.clone());
        if error.operation() == Some(Operation::Load) {
            self.failed_loads.lock().push(FailedLoad { error: error.clone(), tail_load });
        }
    }

    pub(super) fn failed_job(&self) -> Option<Error> {
        self.failed_job.lock().clone()
    }

    pub(super) fn failed_tail_load(&self, request_id: &str) -> Option<TailLoad> {
        let failed_loads = self.failed_loads.lock();
        let mut tail_loads = failed_loads.iter().filter_map(|failed| failed.tail_load.as_ref());
        tail_loads.rfind(|load| load.request_id == request_id).cloned()
    }

    pub(super) fn take_failed_loads(&self) -> Vec<FailedLoad> {
        std::mem::take(&mut self.failed_loads.lock())
    }

    pub(super) fn count_sleeps(&self) {
        self.counts_sleeps.store(true, Ordering::Relaxed);
    }

    /// A call that nearly always sleeps, with how often it was made and how often it slept.
    pub(super) fn sleeping_call(&self) -> Option<(&'static str, u32, u32)> {
        let sleeps = self.sleeps.lock();
        let mut counts = sleeps.iter().map(|(name, (calls, slept_in))| (*name, *calls, *slept_in));
        counts.find(|(_, calls, slept_in)| *calls >= CALLS_TO_JUDGE && slept_in * 10 >= calls * 9)
    }
}
