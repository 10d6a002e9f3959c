//! A device as the connectors of one rank see it: it counts their calls, and can fail one or die.
//! Unless it is the host's memory, copies also end late.

#![allow(unsafe_code)]

use std::any::Any;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use kvrelay::memory::{Device, DeviceBuffer, DeviceKind, Direction, HostBuffer, StridedCopy};
use kvrelay::{Result, ensure};
use parking_lot::Mutex;

use super::monitor::Monitor;

/// A copy moves its bytes this many turns after it was called.
const TURNS_LATE: u64 = 4;
/// The most real time that a copy is delayed. The simulator may be asleep or waiting for this very
/// copy, and then no turn comes.
const LONGEST_DELAY: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
struct State {
    dead: bool,
    /// How many copies succeed before one fails.
    failing_after: Option<u32>,
    copies: u64,
    /// The host buffers that connectors have taken, if those are tracked.
    buffers: Option<Vec<Weak<HostBuffer>>>,
}

#[derive(Clone, Debug)]
pub(super) struct SimulatedDevice {
    pub(super) real: Arc<dyn Device>,
    /// Locked during a copy, so that no copy is running once the device has been killed.
    state: Arc<Mutex<State>>,
    monitor: Arc<Monitor>,
    simulator: ThreadId,
    longest_delay: Duration,
}

impl SimulatedDevice {
    /// Call it on the simulator's thread.
    pub(super) fn new(real: Arc<dyn Device>, monitor: Arc<Monitor>) -> Self {
        let (state, simulator) = (Arc::default(), thread::current().id());
        Self { real, state, monitor, simulator, longest_delay: LONGEST_DELAY }
    }

    pub(super) fn fail_after(&self, copies: Option<u32>) {
        self.state.lock().failing_after = copies;
    }

    pub(super) fn kill(&self) {
        self.state.lock().dead = true;
    }

    /// How many copies the connectors have asked for.
    pub(super) fn copies(&self) -> u64 {
        self.state.lock().copies
    }

    pub(super) fn track_buffers(&self) {
        self.state.lock().buffers.get_or_insert_default();
    }

    /// The bytes of the tracked buffers that connectors still have.
    pub(super) fn buffer_bytes(&self) -> u64 {
        let state = self.state.lock();
        state.buffers.iter().flatten().filter_map(Weak::upgrade).map(|buffer| buffer.size()).sum()
    }

    fn count_or_fail(&self, copy: impl FnOnce() -> Result<()>) -> Result<()> {
        self.let_turns_pass();
        let mut state = self.state.lock();
        let fails = state.dead || state.failing_after == Some(0);
        state.failing_after = state.failing_after.and_then(|left| left.checked_sub(1));
        state.copies += 1;
        self.monitor.struck(fails.into());
        ensure!(!fails, Unavailable, "the simulated device has failed a copy");
        copy()
    }

    /// A copy on the simulator's own thread cannot be late, as no turn is taken until it returns.
    fn let_turns_pass(&self) {
        if self.kind() == DeviceKind::Host || thread::current().id() == self.simulator {
            return;
        }
        let (due, started) = (self.monitor.heartbeats() + TURNS_LATE, Instant::now());
        while self.monitor.heartbeats() < due && started.elapsed() < self.longest_delay {
            thread::yield_now();
        }
    }
}

// SAFETY: it only counts or refuses the calls of the device that it wraps.
#[deny(clippy::missing_trait_methods)]
unsafe impl Device for SimulatedDevice {
    fn kind(&self) -> DeviceKind {
        self.real.kind()
    }

    fn allocate(&self, bytes: u64) -> Result<DeviceBuffer> {
        self.real.allocate(bytes)
    }

    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: our caller's promise is the one that it needs.
        self.count_or_fail(|| unsafe { self.real.copy(direction, copies) })
    }

    fn can_copy_within(&self) -> bool {
        self.real.can_copy_within()
    }

    unsafe fn copy_within(&self, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: our caller's promise is the one that it needs.
        self.count_or_fail(|| unsafe { self.real.copy_within(copies) })
    }

    unsafe fn pin(&self, address: usize, bytes: u64) -> Option<Box<dyn Any + Send + Sync>> {
        // SAFETY: our caller's promise is the one that it needs.
        unsafe { self.real.pin(address, bytes) }
    }

    fn fast_paths_off(&self) -> u32 {
        self.real.fast_paths_off()
    }

    unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: our caller's promise is the one that it needs.
        unsafe { self.real.zero(copies) }
    }

    fn pinned_buffer(&self, bytes: u64) -> Option<HostBuffer> {
        let pinned = self.real.pinned_buffer(bytes);
        let Some(tracked) = &mut self.state.lock().buffers else { return pinned };
        let buffer = Arc::new(pinned.or_else(|| HostBuffer::new(bytes).ok())?);
        tracked.push(Arc::downgrade(&buffer));
        // SAFETY: the result owns the buffer, of which the list only reads the size.
        Some(unsafe { HostBuffer::from_raw(buffer.as_ptr() as usize, buffer.size(), buffer) })
    }

    fn check_region(&self, address: usize, bytes: u64) -> Result<()> {
        self.real.check_region(address, bytes)
    }

    fn enter(&self) -> Result<Box<dyn Any>> {
        self.real.enter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::Accelerator;

    #[test]
    fn a_copy_from_a_connectors_thread_lands_some_turns_later() {
        let monitor = Arc::<Monitor>::default();
        let device = SimulatedDevice::new(Arc::new(Accelerator), monitor.clone());
        let device = SimulatedDevice { longest_delay: Duration::MAX, ..device };
        thread::scope(|scope| {
            let copier = scope.spawn(|| {
                let called = monitor.heartbeats();
                // SAFETY: there are no runs.
                unsafe { device.copy(Direction::ToCache, &[]) }.unwrap();
                monitor.heartbeats() - called
            });
            // A turn for each time that the copy has had every chance to end.
            while !copier.is_finished() {
                for _ in 0..100 {
                    thread::yield_now();
                }
                monitor.heartbeat();
            }
            assert!(copier.join().unwrap() >= TURNS_LATE);
        });
    }
}
