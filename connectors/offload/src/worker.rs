//! The worker connector. It keeps one rank's buffers, and submits their copies to the executor.
//!
//! One thread submits loads and another submits saves, so that the engine's thread does no work for
//! each chunk, and a load never waits while a save allocates. Neither needs the tokio runtime,
//! which an engine may have lent and may not be driving.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};

use futures_executor::block_on;
use kvrelay_core::connector::WorkerConnector;
use kvrelay_core::job::{Job, LoadJob, SaveJob};
use kvrelay_core::memory::{BufferPool, DeviceKind, Machine, PooledBuffer, Pools};
use kvrelay_core::plan::Packing;
use kvrelay_core::tier::{BufferId, EntryCopy, Packings};
use kvrelay_core::{Payload, RankId, Result, SourceId, ensure, error};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What a rank tells the scheduler connector when it registers its memory.
#[derive(Serialize, Deserialize)]
pub(crate) struct RankInfo {
    pub(crate) machine: Machine,
    /// The rank's cache is not in host memory, so its buffers should be pinned.
    pub(crate) pins: bool,
}

/// What the scheduler connector tells every rank.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Message {
    /// From the shared tier scheduler.
    Free(BufferId),
    /// The bytes that each rank is to pin.
    Reserve(Vec<u64>),
}

/// Sending to a thread fails only if the thread has panicked. The job is then dropped, which
/// reports it as failed.
pub(crate) struct OffloadWorker {
    rank: RankId,
    packings: Packings,
    buffers: Arc<Buffers>,
    loads: Sender<(LoadJob, Packings)>,
    saves: Sender<SaveWork>,
}

/// Frees keep their order with saves, because the scheduler counts a freed buffer's bytes as room
/// for the next save.
enum SaveWork {
    Save(Box<SaveJob>, Packings),
    Free(BufferId),
}

/// A buffer of the tier, with the tokens that it holds. Running loads share it.
type FilledBuffer = (Range<u32>, Arc<PooledBuffer>);

#[derive(Default)]
struct Buffers {
    filled: Mutex<HashMap<BufferId, FilledBuffer>>,
    /// Made when the rank first registers its memory.
    pool: OnceLock<BufferPool>,
}

impl OffloadWorker {
    pub(crate) fn start(rank: RankId, chunk: u32) -> Result<Self> {
        let buffers = Arc::new(Buffers::default());
        let (for_loads, for_saves) = (buffers.clone(), buffers.clone());
        let loads = start_thread("offload-load", move |(job, packings): (LoadJob, _)| {
            let result = for_loads.load(&job, &packings);
            job.finish(result);
        })?;
        let saves = start_thread("offload-save", move |work| match work {
            SaveWork::Save(job, packings) => {
                let result = job.span().in_scope(|| for_saves.save(&job, &packings));
                job.finish(result);
            }
            SaveWork::Free(id) => drop(for_saves.filled.lock().remove(&id)),
        })?;
        Ok(Self { rank, packings: Packings::new(chunk), buffers, loads, saves })
    }
}

/// A thread that calls `work` for each message, and ends when the sender is dropped.
fn start_thread<T: Send + 'static>(
    name: &str,
    work: impl FnMut(T) + Send + 'static,
) -> Result<Sender<T>> {
    let (sender, messages) = mpsc::channel();
    std::thread::Builder::new()
        .name(format!("kvrelay-{name}"))
        .spawn(move || messages.into_iter().for_each(work))
        .map_err(|cause| error!(Unavailable, "cannot start a thread").with_source(cause))?;
    Ok(sender)
}

impl WorkerConnector for OffloadWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.packings.attach(pools.layout())?;
        self.buffers.pool.get_or_init(|| pools.buffer_pool());
        let pins = pools.device() != DeviceKind::Host;
        Ok(Payload::encode(&RankInfo { machine: Machine::current(), pins }))
    }

    fn load(&mut self, job: LoadJob) {
        let _ = self.loads.send((job, self.packings.clone()));
    }

    fn save(&mut self, job: SaveJob) {
        let _ = self.saves.send(SaveWork::Save(Box::new(job), self.packings.clone()));
    }

    fn message(&mut self, _: SourceId, message: &Payload) {
        match message.decode() {
            Ok(Message::Free(id)) => {
                let _ = self.saves.send(SaveWork::Free(id));
            }
            Ok(Message::Reserve(shares)) => {
                if let Some((pool, share)) =
                    self.buffers.pool.get().zip(shares.get(self.rank.index()))
                {
                    pool.reserve(*share);
                }
            }
            Err(error) => {
                kvrelay_core::error_limited!(%error, "a message of the tier is malformed")
            }
        }
    }
}

impl Buffers {
    /// Nothing waits for the copies: a load's job ends after its last copy, and fails if one does.
    fn load(&self, job: &LoadJob, packings: &Packings) -> Result<()> {
        submit_entries(job, packings, |EntryCopy { buffer, tokens, .. }, packing| {
            let filled = self.filled.lock().get(&buffer).cloned();
            let (stored, buffer) = filled
                .ok_or_else(|| error!(Unavailable, "this rank has no copy of tokens {tokens:?}"))?;
            job.submit_write_pooled(packing, tokens, buffer, stored).map(drop)
        })
    }

    /// Submits every copy before it waits, so that buffers are allocated while earlier ones fill.
    fn save(&self, job: &SaveJob, packings: &Packings) -> Result<()> {
        let pool = self.pool.get().ok_or_else(|| error!(Misuse, "no memory is attached"))?;
        let mut copies = Vec::new();
        submit_entries(job, packings, |entry, packing| {
            ensure!(!job.stop_requested(), Stopped, "the job was cancelled");
            let buffer = pool.take(packing.buffer_bytes(&entry.tokens))?;
            copies.push((job.submit_read_pooled(packing, entry.tokens.clone(), buffer)?, entry));
            Ok(())
        })?;
        for (copy, EntryCopy { buffer: id, tokens, .. }) in copies {
            let buffer = Arc::new(block_on(copy)?);
            self.filled.lock().insert(id, (tokens, buffer));
        }
        Ok(())
    }
}

/// Calls `submit` for each of the job's entries, and has their copies made in batches.
fn submit_entries(
    job: &Job,
    packings: &Packings,
    mut submit: impl FnMut(EntryCopy, &Packing) -> Result<()>,
) -> Result<()> {
    let mut entries = job.payload().decode::<Vec<EntryCopy>>()?.into_iter();
    while entries.len() > 0 {
        job.submit_together(|| {
            let mut bytes = 0;
            while bytes < Job::BATCH_BYTES
                && let Some(entry) = entries.next()
            {
                let packing = packings.get(entry.group)?;
                bytes += packing.buffer_bytes(&entry.tokens);
                submit(entry, packing)?;
            }
            Result::<()>::Ok(())
        })?;
    }
    Ok(())
}
