//! Tracks whether the scheduler and the ranks can use the store, and reports it as the status.
//!
//! A host may send no request to an unhealthy engine, so the status recovers without requests:
//! after a failed lookup the scheduler probes the store until it answers, and a rank's failure
//! counts against the status for `retry_after_s`. An engine without requests probes too, so that its
//! status also follows a store that goes down.

use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::{Link, Runtime, Status};
use kvrelay_core::{Error, time};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::rank_health::{JobKind, RankHealth};
use crate::client::Client;

const IDLE_PROBE_INTERVAL: Duration = Duration::from_secs(15);

/// A period in which nothing changed about the store's health. What a lookup or a job found in
/// an earlier epoch is out of date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Epoch(u64);

#[derive(Default)]
struct State {
    epoch: Epoch,
    /// Why the last lookup failed, until a lookup or a probe succeeds.
    lookup_error: Option<Error>,
    /// Keeps the scheduler's probes running while there is a `lookup_error`.
    probing: Option<DropGuard>,
    /// A lookup has succeeded since the last idle probe was due, so the next one is not needed.
    has_answered: bool,
    ranks: RankHealth,
    /// Keeps the timer running that ends the pause after a rank's failure.
    pause: Option<DropGuard>,
}

/// The store's health, shared by the scheduler's thread and the running searches.
pub(super) struct Health {
    client: Arc<Client>,
    link: Link,
    runtime: Runtime,
    closed: CancellationToken,
    /// The status changes only under this lock, so it always agrees with the state.
    state: Mutex<State>,
}

impl Health {
    pub(super) fn new(
        client: Arc<Client>,
        link: Link,
        runtime: Runtime,
        closed: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self { client, link, runtime, closed, state: Mutex::default() })
    }

    /// Probes the store now, and from then on whenever no lookup has shown its state for a while.
    pub(super) fn probe_while_idle(self: &Arc<Self>) {
        let health = self.clone();
        let until_closed = self.spawn(async move {
            loop {
                health.probe_unless_known().await;
                time::sleep(IDLE_PROBE_INTERVAL).await;
            }
        });
        until_closed.disarm();
    }

    pub(super) fn epoch(&self) -> Epoch {
        self.state.lock().epoch
    }

    /// Whether a load may be offered to the ranks.
    pub(super) fn ranks_can_read(&self) -> bool {
        self.state.lock().ranks.can_read()
    }

    /// The scheduler's lookup has succeeded.
    pub(super) fn answered(&self) {
        // A lookup that began before a timeout can succeed after it, but the next lookup would skip
        // the store and fail. The running probe reports the recovery.
        if !self.client.is_backing_off() {
            self.clear_lookup_error();
        }
    }

    /// The scheduler's lookup has failed.
    pub(super) fn failed(self: &Arc<Self>, error: Error) {
        self.update(|state| {
            state.epoch.0 += 1;
            state.lookup_error = Some(error);
            // The whole store is down, not just one rank's access, so the scheduler's own probes
            // will see it recover.
            state.ranks.forget_failure();
            state.probing.get_or_insert_with(|| self.spawn(self.clone().probe()));
        });
    }

    /// Whether to send the ranks a probe now. If so, [`job_ended`](Self::job_ended) must follow.
    pub(super) fn start_rank_probe(&self) -> bool {
        let state = &mut *self.state.lock();
        let started = state.ranks.start_probe();
        if started {
            self.report(state);
        }
        started
    }

    /// A job that began in `epoch` has succeeded, has ended with a rank that could not read the
    /// store, or says nothing about the store (`None`).
    pub(super) fn job_ended(
        self: &Arc<Self>,
        kind: JobKind,
        epoch: Epoch,
        access: Option<Result<(), Error>>,
    ) {
        if kind == JobKind::Save && !matches!(access, Some(Err(_))) {
            return;
        }
        self.update(|state| {
            state.ranks.job_ended(kind);
            match access.filter(|_| epoch == state.epoch && state.lookup_error.is_none()) {
                None => {}
                Some(Ok(())) => state.ranks.succeeded(),
                Some(Err(error)) => {
                    state.epoch.0 += 1;
                    state.ranks.failed(kind, error);
                    state.pause = Some(self.spawn(self.clone().end_pause(state.epoch)));
                }
            }
        });
    }

    async fn probe(self: Arc<Self>) {
        while !self.client.wait_and_probe().await {
            self.link.count("probes_failed", 1);
        }
        self.clear_lookup_error();
    }

    fn clear_lookup_error(&self) {
        self.update(|state| {
            (state.probing, state.has_answered) = (None, true);
            if state.lookup_error.take().is_some() {
                state.epoch.0 += 1;
            }
        });
    }

    async fn probe_unless_known(self: &Arc<Self>) {
        let is_known = |state: &State| state.has_answered || state.lookup_error.is_some();
        let was_known = {
            let state = &mut *self.state.lock();
            let was_known = is_known(state);
            state.has_answered = false;
            was_known
        };
        // A lookup that ends during the probe has the newer knowledge.
        if !was_known
            && let Err(error) = self.client.probe().await
            && !is_known(&self.state.lock())
        {
            self.failed(error);
        }
    }

    async fn end_pause(self: Arc<Self>, epoch: Epoch) {
        self.client.wait_to_retry().await;
        self.update(|state| {
            if state.epoch == epoch {
                state.ranks.end_pause();
            }
        });
    }

    /// Runs `task` until the guard or the connector is dropped.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> DropGuard {
        let stop = self.closed.child_token();
        let task = stop.clone().run_until_cancelled_owned(task);
        self.runtime.spawn(async move { task.await.unwrap_or_default() });
        stop.drop_guard()
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let state = &mut *self.state.lock();
        change(state);
        self.report(state);
    }

    fn report(&self, state: &State) {
        let error = state.lookup_error.as_ref().or(state.ranks.error());
        self.link.set_status(error.cloned().map_or(Status::Healthy, Status::Unhealthy));
    }
}
