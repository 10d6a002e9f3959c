//! Moves blocking work off the I/O threads.

use std::panic::resume_unwind;

use tokio::runtime::{Handle, RuntimeFlavor};

/// Runs `work` on tokio's blocking threads, so that it delays no other task, such as a lease
/// renewal.
///
/// `block_in_place` would not do: a task that uses it can outlive its runtime, and then panics at
/// its next timer.
pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    // A host that lends a single-threaded runtime, such as a simulator, wants a repeatable order of
    // events more than low latency.
    if Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => resume_unwind(panic),
        Err(Err(_runtime_is_shutting_down)) => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_task_is_cancelled_if_its_runtime_ends_during_the_work() {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let ((started, has_started), (finish, may_finish)) =
            (mpsc::channel(), mpsc::channel::<()>());
        let (alive, is_alive) = mpsc::channel::<()>();
        runtime.spawn(async move {
            run_blocking(move || started.send(()).map(|()| may_finish.recv())).await.unwrap().ok();
            alive.send(()).unwrap();
        });
        has_started.recv().unwrap();
        runtime.shutdown_timeout(Duration::ZERO);
        let outcome = is_alive.recv_timeout(Duration::from_secs(20));
        drop(finish);
        assert_eq!(outcome, Err(mpsc::RecvTimeoutError::Disconnected));
    }
}
