//! The worker connector. It keeps one rank's buffers, and submits their copies to the executor.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use kvrelay_core::connector::{Runtime, WorkerConnector, WorkerContext};
use kvrelay_core::job::{LoadJob, PendingCopy, SaveJob};
use kvrelay_core::memory::{CopyBuffer, Machine, Pools};
use kvrelay_core::tier::{BufferId, EntryCopy, Packings};
use kvrelay_core::{Payload, Result, SourceId, ensure, error};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::spares::Spares;

/// Each job is a task on the runtime, so that the engine's thread does no work for each chunk.
pub(crate) struct OffloadWorker {
    packings: Packings,
    buffers: Arc<Buffers>,
    runtime: Runtime,
}

/// A buffer of the tier, with the tokens that it holds. Running loads share it.
type FilledBuffer = (Range<u32>, Arc<CopyBuffer>);

struct Buffers {
    filled: Mutex<HashMap<BufferId, FilledBuffer>>,
    spares: Spares,
    /// Has one permit, so that saves take one blocking thread in all, and keep their order.
    allocating: Semaphore,
}

impl OffloadWorker {
    pub(crate) fn new(chunk: u32, context: &WorkerContext) -> Result<Self> {
        let buffers = Buffers {
            filled: Mutex::default(),
            spares: Spares::default(),
            allocating: Semaphore::new(1),
        };
        let runtime = context.runtime()?;
        Ok(Self { packings: Packings::new(chunk), buffers: Arc::new(buffers), runtime })
    }
}

impl WorkerConnector for OffloadWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.packings.attach(pools.layout())?;
        Ok(Payload::encode(&Machine::current()))
    }

    fn load(&mut self, job: LoadJob) {
        let (buffers, packings) = (self.buffers.clone(), self.packings.clone());
        self.runtime.spawn(async move {
            let result = buffers.submit_writes(&job, &packings).await;
            job.finish(result);
        });
    }

    fn save(&mut self, job: SaveJob) {
        self.runtime.spawn(self.buffers.clone().save(job, self.packings.clone()));
    }

    fn message(&mut self, _: SourceId, message: &Payload) {
        match message.decode() {
            Ok(id) => self.buffers.free(id),
            Err(error) => kvrelay_core::error_limited!(%error, "a buffer could not be freed"),
        }
    }
}

impl Buffers {
    /// Nothing awaits the copies: a load's job ends after its last copy, and fails if one does.
    async fn submit_writes(&self, job: &LoadJob, packings: &Packings) -> Result<()> {
        for EntryCopy { buffer, group, tokens, .. } in job.payload().decode::<Vec<_>>()? {
            let filled = self.filled.lock().get(&buffer).cloned();
            let (stored, buffer) = filled
                .ok_or_else(|| error!(Unavailable, "this rank has no copy of tokens {tokens:?}"))?;
            job.submit_write(packings.get(group)?, tokens, buffer, stored)?;
            // A long prompt has thousands of chunks, and other tasks share this thread.
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    async fn save(self: Arc<Self>, job: SaveJob, packings: Packings) {
        // A new buffer may have to be page-locked, which takes too long for the runtime's threads.
        let (permit, buffers) = (self.allocating.acquire().await, self.clone());
        let submitted = tokio::task::spawn_blocking(move || {
            let copies = job.span().in_scope(|| buffers.submit_reads(&job, &packings));
            (job, copies)
        });
        // After a panic or the runtime's end the job has been dropped, which has failed it.
        let Ok((job, copies)) = submitted.await else { return };
        drop(permit);

        let keep_buffers = async {
            for (EntryCopy { buffer: id, tokens, .. }, copy) in copies? {
                let buffer = Arc::new(copy.await?);
                self.filled.lock().insert(id, (tokens, buffer));
            }
            Ok(())
        };
        job.finish(keep_buffers.await);
    }

    fn submit_reads(
        &self,
        job: &SaveJob,
        packings: &Packings,
    ) -> Result<Vec<(EntryCopy, PendingCopy<CopyBuffer>)>> {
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
        Ok(copies)
    }

    fn free(&self, id: BufferId) {
        let freed = self.filled.lock().remove(&id);
        if let Some(buffer) = freed.and_then(|(_, buffer)| Arc::into_inner(buffer)) {
            self.spares.keep(buffer);
        }
    }
}
