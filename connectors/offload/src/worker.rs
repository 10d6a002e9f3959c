//! The worker connector. It keeps one rank's buffers, and submits their copies to the executor.
//!
//! One thread submits loads and another submits saves, so that the engine's thread does no work for
//! each chunk, and a load never waits while a save allocates. Neither needs the tokio runtime,
//! which an engine may have lent and may not be driving.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use futures_executor::block_on;
use kvrelay_core::connector::WorkerConnector;
use kvrelay_core::job::{LoadJob, SaveJob};
use kvrelay_core::memory::{CopyBuffer, Machine, Pools};
use kvrelay_core::tier::{BufferId, EntryCopy, Packings};
use kvrelay_core::{Payload, Result, SourceId, ensure, error};
use parking_lot::Mutex;

use crate::spares::Spares;

/// Sending to a thread fails only if the thread has panicked. The job is then dropped, which
/// reports it as failed.
pub(crate) struct OffloadWorker {
    packings: Packings,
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
type FilledBuffer = (Range<u32>, Arc<CopyBuffer>);

#[derive(Default)]
struct Buffers {
    filled: Mutex<HashMap<BufferId, FilledBuffer>>,
    spares: Spares,
}

impl OffloadWorker {
    pub(crate) fn start(chunk: u32) -> Result<Self> {
        let for_loads = Arc::new(Buffers::default());
        let for_saves = for_loads.clone();
        let loads = start_thread("offload-load", move |(job, packings): (LoadJob, _)| {
            let result = for_loads.load(&job, &packings);
            job.finish(result);
        })?;
        let saves = start_thread("offload-save", move |work| match work {
            SaveWork::Save(job, packings) => {
                let result = job.span().in_scope(|| for_saves.save(&job, &packings));
                job.finish(result);
            }
            SaveWork::Free(id) => for_saves.free(id),
        })?;
        Ok(Self { packings: Packings::new(chunk), loads, saves })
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
        Ok(Payload::encode(&Machine::current()))
    }

    fn load(&mut self, job: LoadJob) {
        let _ = self.loads.send((job, self.packings.clone()));
    }

    fn save(&mut self, job: SaveJob) {
        let _ = self.saves.send(SaveWork::Save(Box::new(job), self.packings.clone()));
    }

    fn message(&mut self, _: SourceId, message: &Payload) {
        match message.decode() {
            Ok(id) => {
                let _ = self.saves.send(SaveWork::Free(id));
            }
            Err(error) => kvrelay_core::error_limited!(%error, "a buffer could not be freed"),
        }
    }
}

impl Buffers {
    /// Nothing waits for the copies: a load's job ends after its last copy, and fails if one does.
    fn load(&self, job: &LoadJob, packings: &Packings) -> Result<()> {
        for EntryCopy { buffer, group, tokens, .. } in job.payload().decode::<Vec<_>>()? {
            let filled = self.filled.lock().get(&buffer).cloned();
            let (stored, buffer) = filled
                .ok_or_else(|| error!(Unavailable, "this rank has no copy of tokens {tokens:?}"))?;
            job.submit_write(packings.get(group)?, tokens, buffer, stored)?;
        }
        Ok(())
    }

    /// Submits every copy before it waits, so that a buffer is allocated while the last one fills.
    fn save(&self, job: &SaveJob, packings: &Packings) -> Result<()> {
        let mut copies = Vec::new();
        for entry in job.payload().decode::<Vec<EntryCopy>>()? {
            ensure!(!job.stop_requested(), Stopped, "the job was cancelled");
            let packing = packings.get(entry.group)?;
            let bytes = packing.buffer_bytes(&entry.tokens);
            let buffer = match self.spares.take(bytes as usize) {
                Some(spare) => spare,
                None => job.pools().copy_buffer(bytes)?,
            };
            let copy = job.submit_read(packing, entry.tokens.clone(), buffer)?;
            copies.push((entry, copy));
        }
        for (EntryCopy { buffer: id, tokens, .. }, copy) in copies {
            let buffer = Arc::new(block_on(copy)?);
            self.filled.lock().insert(id, (tokens, buffer));
        }
        Ok(())
    }

    fn free(&self, id: BufferId) {
        let freed = self.filled.lock().remove(&id);
        if let Some(buffer) = freed.and_then(|(_, buffer)| Arc::into_inner(buffer)) {
            self.spares.keep(buffer);
        }
    }
}
