//! Runs a simulator on a thread of its own, so that a call that never returns is a finding.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};

use super::monitor::Monitor;
use super::{CheckResult, Simulator, Symptom, Trial, Violation};

/// The violation that ended a run, and the index of the event during which it was found.
#[derive(Clone, Debug)]
pub(crate) struct FailedRun {
    pub(crate) violation: Violation,
    pub(crate) event: usize,
}

/// Runs `work` on a new simulator. If the simulator stops moving for the trial's patience, that is
/// reported as a violation and its thread is abandoned.
pub(crate) fn supervise<T: Send + 'static>(
    trial: Trial,
    work: impl FnOnce(&mut Simulator) -> CheckResult<T> + Send + 'static,
) -> Result<T, FailedRun> {
    let (monitor, patience) = (Arc::new(Monitor::default()), trial.patience);
    let stopped = |symptom, seen| FailedRun {
        violation: Violation { symptom, seen },
        event: monitor.event(),
    };
    let (finished, outcome) = mpsc::channel();
    let monitored = monitor.clone();
    let run = move || {
        let mut simulator = Simulator::new(trial, monitored.clone())?;
        let result =
            work(&mut simulator).or_else(|found| simulator.check_for_panics().and(Err(found)));
        monitored.heartbeat();
        monitored.call("drop", || drop(simulator));
        result
    };
    let thread = std::thread::Builder::new().name("kvrelay-simulator".to_owned());
    let thread = thread
        .spawn(move || finished.send(catch_unwind(AssertUnwindSafe(run))))
        .map_err(|cause| stopped(Symptom::Broken, format!("cannot start a thread: {cause}")))?;

    loop {
        let heartbeats = monitor.heartbeats();
        return match outcome.recv_timeout(patience) {
            Ok(Ok(result)) => {
                let _ = thread.join();
                result.map_err(|violation| FailedRun { violation, event: monitor.event() })
            }
            Err(RecvTimeoutError::Timeout) if monitor.heartbeats() > heartbeats => continue,
            Err(RecvTimeoutError::Timeout) => {
                let culprit = monitor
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
