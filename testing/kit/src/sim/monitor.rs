//! What can be seen of a run from outside its thread: whether it moves, and which call it is in.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use parking_lot::Mutex;

/// A call is judged only once it was made this often, and fails only if it nearly always slept. A
/// contended lock can make any call sleep now and then.
const CALLS_TO_JUDGE: u32 = 8;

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
        let before = self.counts_sleeps.load(Ordering::Relaxed).then(sleeps_of_this_thread);
        let result = self.call(name, call);
        if let Some(before) = before {
            let slept = sleeps_of_this_thread() > before;
            let sleeps = &mut *self.sleeps.lock();
            let (calls, slept_in) = sleeps.entry(name).or_default();
            (*calls, *slept_in) = (*calls + 1, *slept_in + u32::from(slept));
        }
        result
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

/// How often this thread has given up its core to wait, where the system says.
fn sleeps_of_this_thread() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/thread-self/status").ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
}
