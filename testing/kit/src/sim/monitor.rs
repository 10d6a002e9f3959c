//! What can be seen of a run from outside its thread: whether it moves, and which call it is in.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;

/// A call is found to wait only if nearly all of at least so many did. A lock may make one wait.
const CALLS_TO_JUDGE: u32 = 8;

#[derive(Debug, Default)]
pub(crate) struct Watch {
    beats: AtomicU64,
    /// Jobs, copies and calls that a fault has met.
    strikes: AtomicU64,
    event: AtomicUsize,
    call: Mutex<Option<&'static str>>,
    counts_sleeps: AtomicBool,
    /// For each call: how often it was made, and how often its thread slept in it.
    sleeps: Mutex<BTreeMap<&'static str, (u32, u32)>>,
}

impl Watch {
    pub(super) fn beat(&self) {
        self.beats.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn beats(&self) -> u64 {
        self.beats.load(Ordering::Relaxed)
    }

    pub(super) fn struck(&self, times: u64) {
        self.strikes.fetch_add(times, Ordering::Relaxed);
    }

    pub(super) fn strikes(&self) -> u64 {
        self.strikes.load(Ordering::Relaxed)
    }

    pub(super) fn begin_event(&self, index: usize) {
        self.event.store(index, Ordering::Relaxed);
        self.beat();
    }

    pub(super) fn event(&self) -> usize {
        self.event.load(Ordering::Relaxed)
    }

    pub(super) fn current_call(&self) -> Option<&'static str> {
        *self.call.lock()
    }

    /// Makes a call to the connector under test.
    pub(super) fn call<T>(&self, name: &'static str, call: impl FnOnce() -> T) -> T {
        *self.call.lock() = Some(name);
        let result = call();
        *self.call.lock() = None;
        result
    }

    /// The same for a call that must never wait.
    pub(super) fn quick_call<T>(&self, name: &'static str, call: impl FnOnce() -> T) -> T {
        let before = self.counts_sleeps.load(Ordering::Relaxed).then(sleeps_of_this_thread);
        let result = self.call(name, call);
        if let Some(before) = before {
            let slept = sleeps_of_this_thread() > before;
            let sleeps = &mut *self.sleeps.lock();
            let (calls, sleepy) = sleeps.entry(name).or_default();
            (*calls, *sleepy) = (*calls + 1, *sleepy + u32::from(slept));
        }
        result
    }

    pub(super) fn count_sleeps(&self) {
        self.counts_sleeps.store(true, Ordering::Relaxed);
    }

    /// A call that waits as a rule, with how often it was made and how often it waited.
    pub(super) fn sleepy_call(&self) -> Option<(&'static str, u32, u32)> {
        let sleeps = self.sleeps.lock();
        let mut counts = sleeps.iter().map(|(name, (calls, sleepy))| (*name, *calls, *sleepy));
        counts.find(|(_, calls, sleepy)| *calls >= CALLS_TO_JUDGE && sleepy * 10 >= calls * 9)
    }
}

/// How often this thread has given up its core to wait, where the system says.
fn sleeps_of_this_thread() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/thread-self/status").ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
}
