//! A whole tier in host memory. `TierScheduler` decides what to keep, and `HostWorker` has the bytes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use kvrelay_core::connector::{
    Capabilities, Connector, Runtime, SchedulerConnector, SchedulerContext, WorkerConnector,
    WorkerContext,
};
use kvrelay_core::events::Medium;
use kvrelay_core::job::{LoadJob, SaveJob};
use kvrelay_core::memory::{CopyBuffer, Pools};
use kvrelay_core::tier::{BufferId, EntryCopy, Packings, TierScheduler};
use kvrelay_core::{Payload, Result, SourceId, error};
use parking_lot::Mutex;

const CHUNK_TOKENS: u32 = 256;

/// Keeps prompts' KV in host memory.
#[derive(Clone, Debug)]
pub struct HostTier {
    /// The most bytes to use, for all ranks together.
    pub budget: u64,
}

impl Connector for HostTier {
    fn name(&self) -> &str {
        "HostTier"
    }

    fn capabilities(&self) -> Capabilities {
        let tier = Capabilities::default().keeps_chunks_of(CHUNK_TOKENS).within_bytes(self.budget);
        // `TierScheduler` and `Packings` do all that these take.
        tier.context_parallel().chunks_sinks_and_rings()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        let scheduler = TierScheduler::new(context, Medium::Cpu, CHUNK_TOKENS, self.budget);
        Ok(Box::new(scheduler))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(HostWorker {
            packings: Packings::new(CHUNK_TOKENS),
            buffers: Arc::default(),
            runtime: context.runtime()?,
        }))
    }
}

/// This rank's shard of each entry, with the tokens that it holds.
type Buffers = HashMap<BufferId, (Arc<CopyBuffer>, Range<u32>)>;

#[derive(Clone)]
struct HostWorker {
    packings: Packings,
    buffers: Arc<Mutex<Buffers>>,
    runtime: Runtime,
}

impl HostWorker {
    fn submit_load(&self, job: &LoadJob) -> Result<()> {
        for copy in job.payload().decode::<Vec<EntryCopy>>()? {
            let entry = self.buffers.lock().get(&copy.buffer).cloned();
            let (buffer, stored) = entry.ok_or_else(|| error!(Unavailable, "no such buffer"))?;
            // The copy need not be awaited: the job ends only after it, and fails if it does.
            job.submit_write(self.packings.get(copy.group)?, copy.tokens, buffer, stored)?;
        }
        Ok(())
    }

    async fn run_save(&self, job: &SaveJob) -> Result<()> {
        for copy in job.payload().decode::<Vec<EntryCopy>>()? {
            let packing = self.packings.get(copy.group)?;
            let bytes = packing.buffer_bytes(&copy.tokens);
            let empty = job.pools().copy_buffer(bytes)?;
            let filled = job.submit_read(packing, copy.tokens.clone(), empty)?.await?;
            let entry = (Arc::new(filled), copy.tokens);
            self.buffers.lock().insert(copy.buffer, entry);
        }
        Ok(())
    }
}

impl WorkerConnector for HostWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.packings.attach(pools.layout())?;
        Ok(Payload::default())
    }

    fn load(&mut self, job: LoadJob) {
        let result = self.submit_load(&job);
        job.finish(result);
    }

    fn save(&mut self, job: SaveJob) {
        let worker = self.clone();
        self.runtime.spawn(async move {
            let result = worker.run_save(&job).await;
            job.finish(result);
        });
    }

    fn message(&mut self, _: SourceId, message: &Payload) {
        if let Ok(evicted) = message.decode::<BufferId>() {
            self.buffers.lock().remove(&evicted);
        }
    }
}
