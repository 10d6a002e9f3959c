//! How the engine tells a rank's driver that the device has finished a step.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};

use kvrelay_core::{Result, error};
use parking_lot::Mutex;

use super::launcher::JobLauncher;
use crate::messages::StepId;

/// A step that the device may still be working on. Saves of that step, and loads of later ones,
/// wait for [`Worker::end_step`](crate::Worker::end_step) or
/// [`Worker::end_step_after`](crate::Worker::end_step_after).
///
/// If the fence is dropped instead, nobody can tell when its step's KV is written. The rank then
/// behaves as after a failed wait: its jobs fail, and the scheduler is unhealthy.
#[must_use = "dropping a fence fails the rank's jobs: give it to `end_step`"]
pub struct Fence {
    /// `None` once the step has ended, and for a step that the rank had been given before.
    step: Option<StepId>,
    launcher: AssertUnwindSafe<Weak<Mutex<Option<JobLauncher>>>>,
}

impl Fence {
    pub(super) fn new(step: Option<StepId>, launcher: &Arc<Mutex<Option<JobLauncher>>>) -> Self {
        Self { step, launcher: AssertUnwindSafe(Arc::downgrade(launcher)) }
    }

    pub(super) fn end(&mut self, reached: Result<()>) {
        if let Some(step) = self.step.take()
            && let Some(launcher) = self.launcher.upgrade()
            && let Some(launcher) = &mut *launcher.lock()
        {
            launcher.end_step(step, reached);
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if self.step.is_some() {
            self.end(Err(error!(Misuse, "the engine dropped its Fence without calling end_step")));
        }
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fence").field(&self.step).finish()
    }
}
