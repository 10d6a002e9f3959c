//! Runs a simulator on a thread of its own, so that a call that never returns is a finding.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};

use super::monitor::Watch;
use super::{Checked, Simulator, Symptom, Trial, Violation};

/// What ended a run, and in which event of the last list that it was given.
#[derive(Clone, Debug)]
pub(crate) struct Stopped {
    pub(crate) violation: Violation,
    pub(crate) event: usize,
}

/// A thread that hangs is left behind.
pub(crate) fn supervise<T: Send + 'static>(
    trial: Trial,
    work: impl FnOnce(&mut Simulator) -> Checked<T> + Send + 'static,
) -> Result<T, Stopped> {
    let (watch, patience) = (Arc::new(Watch::default()), trial.patience);
    let stopped =
        |symptom, seen| Stopped { violation: Violation { symptom, seen }, event: watch.event() };
    let (finished, outcome) = mpsc::channel();
    let watched = watch.clone();
    let run = move || {
        let mut simulator = Simulator::new(trial, watched.clone())?;
        let result =
            work(&mut simulator).or_else(|found| simulator.check_for_panics().and(Err(found)));
        watched.beat();
        watched.call("drop", || drop(simulator));
        result
    };
    let thread = std::thread::Builder::new().name("kvrelay-simulator".to_owned());
    let thread = thread
        .spawn(move || finished.send(catch_unwind(AssertUnwindSafe(run))))
        .map_err(|cause| stopped(Symptom::Broken, format!("cannot start a thread: {cause}")))?;

    loop {
        let beats = watch.beats();
        return match outcome.recv_timeout(patience) {
            Ok(Ok(result)) => {
                let _ = thread.join();
                result.map_err(|violation| Stopped { violation, event: watch.event() })
            }
            Err(RecvTimeoutError::Timeout) if watch.beats() > beats => continue,
            Err(RecvTimeoutError::Timeout) => {
                let culprit = watch
                    .current_call()
                    .map_or("a task on the runtime".to_owned(), |call| format!("`{call}`"));
                Err(stopped(
                    Symptom::Costly,
                    format!("{culprit} has kept its thread for {patience:?}"),
                ))
            }
            Ok(Err(panic)) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
                Err(stopped(Symptom::Broken, format!("the engine panicked: {text}")))
            }
            Err(RecvTimeoutError::Disconnected) => {
                Err(stopped(Symptom::Broken, "the engine's thread has died".to_owned()))
            }
        };
    }
}
