use std::panic::resume_unwind;

use tokio::runtime::{Handle, RuntimeFlavor};

/// Runs long work without holding up the runtime's other tasks, such as renewals.
///
/// With `block_in_place`, a task could outlive its runtime and would panic at its next timer.
pub(crate) async fn without_stalling<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    // Whoever lends a runtime of one thread has chosen its order of events over its latency.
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
            without_stalling(move || started.send(()).map(|()| may_finish.recv()))
                .await
                .unwrap()
                .ok();
            alive.send(()).unwrap();
        });
        has_started.recv().unwrap();
        runtime.shutdown_timeout(Duration::ZERO);
        let outcome = is_alive.recv_timeout(Duration::from_secs(20));
        drop(finish);
        assert_eq!(outcome, Err(mpsc::RecvTimeoutError::Disconnected));
    }
}
