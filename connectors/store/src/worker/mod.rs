//! The store's worker connector. Each job is a task on the runtime, and a few run at a time.

mod load;
mod running;
mod save;
mod stretch_marks;

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::{Runtime, WorkerConnector, WorkerContext};
use kvrelay_core::geometry::Holding;
use kvrelay_core::job::{Job, LoadJob, SaveJob};
use kvrelay_core::memory::{DeviceKind, Pools};
use kvrelay_core::plan::Row;
use kvrelay_core::{GroupId, Payload, RankId, Result, SourceId, error, time};
use running::RunningJob;
use stretch_marks::MarkLocks;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::client::Client;
use crate::format::{Class, Classes, PartLocation, StoredRow};
use crate::messages::{JobNote, SavePayload, WorkerSetup};
use crate::pinned::PinnedBuffers;
use crate::{ObjectName, Read};

const CONCURRENT_LOADS: usize = 4;
/// For a store whose every request waits for a round trip. Any other gets one save at a time, so that
/// the second of two equal prompts finds what the first has written.
const CONCURRENT_DISTANT_SAVES: usize = 4;
/// The default of `batch_bytes`.
const BATCH_BYTES: u64 = 64 << 20;
/// The default for a load where each read is a request. Each of 64 requests then has 4 MiB, so that its
/// latency is a small part of its time.
const DISTANT_LOAD_BATCH_BYTES: u64 = 256 << 20;

/// What every job of one rank needs. Each job gets a clone.
#[derive(Clone)]
struct RankState {
    id: RankId,
    client: Arc<Client>,
    /// `None` if the cache is in host memory.
    pinned: Option<Arc<PinnedBuffers>>,
    load_batch_bytes: u64,
    save_batch_bytes: u64,
    mark_locks: Arc<MarkLocks>,
    report_missing: bool,
    classes: Classes,
    /// Where each stored part lies on this rank, if it does: by class, then by part.
    locations: Arc<[Vec<Option<PartLocation>>]>,
}

impl RankState {
    /// Tells the scheduler connector that the store no longer has these objects, if it asked.
    fn report_missing_objects(&self, job: &Job, gone: impl IntoIterator<Item = ObjectName>) {
        let mut gone = gone.into_iter().peekable();
        if self.report_missing && gone.peek().is_some() {
            job.note(Payload::encode(&JobNote::Gone(gone.map(|name| *name.as_bytes()).collect())));
        }
    }

    /// Reports the objects that writes have evicted. If a save has timed out, the next
    /// save reports its evictions.
    fn report_evictions(&self, job: &Job) {
        let Some(evicted) = self.client.capped().map(|store| store.evictions().take()) else {
            return;
        };
        for (counter, count) in
            [("evictions", evicted.count), ("objects_declined", evicted.declined)]
        {
            if count > 0 {
                job.count(counter, count);
            }
        }
        self.report_missing_objects(job, evicted.names);
    }

    /// Checks that this rank can reach the store, with one read of the kind that a load makes.
    async fn probe(&self, job: &RunningJob<SaveJob>) -> Result<()> {
        let reads = vec![Read::new(ObjectName::PROBE, 0..1)];
        self.client.deliver(job, reads, None, |_| ControlFlow::Continue(())).await
    }

    /// Deletes objects, on the first rank alone.
    async fn delete(&self, job: &RunningJob<SaveJob>, names: Vec<[u8; 32]>) -> Result<()> {
        if self.id.index() > 0 {
            return Ok(());
        }
        let names: Vec<_> = names.into_iter().map(ObjectName::from_bytes).collect();
        self.report_missing_objects(job, names.iter().copied());
        self.client.delete(job, &names).await
    }

    fn class(&self, index: usize) -> Result<&Class> {
        self.classes.get(index).ok_or_else(|| error!(Protocol, "there is no class {index}"))
    }

    /// The group of the row `stored`, and its place in a buffer that holds an object's body from
    /// the byte `start` on. It is `None` if this rank does not have that row, or has none of the
    /// row's part of `tokens`.
    fn row(
        &self,
        class: usize,
        stored: &StoredRow,
        tokens: &Range<u32>,
        start: u64,
    ) -> Option<(GroupId, Row)> {
        let PartLocation { holding, group, rows, tokens: ours } =
            self.locations.get(class)?.get(stored.part)?.as_ref()?;
        let row = || Row::new(*holding, stored.row - rows.start, stored.bytes.start - start);
        (rows.contains(&stored.row) && ours.overlaps(stored.tokens, tokens))
            .then(|| (*group, row().with_tokens(stored.tokens)))
    }
}

fn rows_of_group(rows: &[(GroupId, Row)], group: GroupId) -> Vec<Row> {
    rows.iter().filter(|(of, _)| *of == group).map(|(_, row)| *row).collect()
}

/// Moves one rank's KV between its cache and the store.
pub(crate) struct StoreWorker {
    rank: RankState,
    holdings: Vec<Holding>,
    runtime: Runtime,
    loads: Arc<Semaphore>,
    saves: Arc<Semaphore>,
    save_timeout: Duration,
    closed: CancellationToken,
    _cancel_on_drop: DropGuard,
}

impl StoreWorker {
    pub(crate) fn new(
        client: Client,
        batch_bytes: Option<u64>,
        save_timeout: Duration,
        context: &WorkerContext,
    ) -> Result<Self> {
        let (client, closed) = (Arc::new(client), CancellationToken::new());
        let (classes, locations, report_missing, mark_locks) = Default::default();
        let (saves, load_batch_bytes) = match client.reads_are_requests() {
            true => (CONCURRENT_DISTANT_SAVES, batch_bytes.unwrap_or(DISTANT_LOAD_BATCH_BYTES)),
            false => (1, batch_bytes.unwrap_or(BATCH_BYTES)),
        };
        Ok(Self {
            rank: RankState {
                id: context.rank(),
                client,
                pinned: None,
                load_batch_bytes,
                save_batch_bytes: batch_bytes.unwrap_or(BATCH_BYTES),
                mark_locks,
                report_missing,
                classes,
                locations,
            },
            holdings: Vec::new(),
            runtime: context.runtime()?,
            loads: Arc::new(Semaphore::new(CONCURRENT_LOADS)),
            saves: Arc::new(Semaphore::new(saves)),
            save_timeout,
            _cancel_on_drop: closed.clone().drop_guard(),
            closed,
        })
    }

    fn place_parts(&mut self) {
        self.rank.locations =
            self.rank.classes.iter().map(|class| class.locations(&self.holdings)).collect();
    }
}

impl WorkerConnector for StoreWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.holdings = pools.layout().holdings();
        self.place_parts();
        self.rank.pinned = (pools.device() != DeviceKind::Host).then(|| {
            let buffers = PinnedBuffers::new(pools.clone());
            if !self.rank.client.capped().is_some_and(|store| store.pin_for(pools)) {
                buffers.reserve();
            }
            buffers
        });
        Ok(Payload::encode(&self.rank.client.capped().and_then(|store| store.id_on_this_machine())))
    }

    fn load(&mut self, job: LoadJob) {
        let (rank, permits) = (self.rank.clone(), self.loads.clone());
        let job = RunningJob::new(job, self.closed.clone());
        self.runtime.spawn(async move {
            let job = job.ignoring_backoff();
            let result = job.run_with_permit(&permits, load::run(&rank, &job)).await;
            job.end(|job| job.finish(result)).await;
        });
    }

    fn save(&mut self, job: SaveJob) {
        let (rank, permits, timeout) = (self.rank.clone(), self.saves.clone(), self.save_timeout);
        let job = RunningJob::new(job, self.closed.clone());
        self.runtime.spawn(async move {
            let payload = job.payload().decode();
            let is_probe = matches!(payload, Ok(SavePayload::Probe));
            let job = if is_probe { job.ignoring_backoff() } else { job };
            let result = match payload {
                Ok(SavePayload::Write(batch)) => {
                    let save = job.run_with_permit(&permits, async {
                        let result = save::run(&rank, &job, &batch).await;
                        // The store has one list of evictions. Once the permit is released, the next
                        // save may add to the list, and its evictions belong in its own report.
                        rank.report_evictions(&job);
                        result
                    });
                    time::timeout(timeout, save).await.unwrap_or_else(|_| {
                        job.count("saves_timed_out", 1);
                        Err(error!(
                            TimedOut,
                            "the save has not ended within save_timeout_s, {timeout:?}"
                        ))
                    })
                }
                Ok(SavePayload::Delete(names)) => rank.delete(&job, names).await,
                Ok(SavePayload::Probe) => rank.probe(&job).await,
                Err(error) => Err(error),
            };
            job.end(|job| job.finish(result)).await;
        });
    }

    fn message(&mut self, _: SourceId, message: &Payload) {
        match message.decode() {
            Ok(WorkerSetup { classes, report_missing }) => {
                (self.rank.classes, self.rank.report_missing) = (classes, report_missing)
            }
            Err(error) => tracing::error!(%error, "the store's classes did not reach a rank"),
        }
        self.place_parts();
    }
}
