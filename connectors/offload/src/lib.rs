//! `OffloadingConnector`: keeps prompts' KV in host memory, within a budget of bytes.
//!
//! Each rank keeps its own shard of the KV. The scheduler connector keeps the index, with
//! [`kvrelay_core::tier`], and an [`eviction`] policy chooses what to drop when the tier is full.

pub mod eviction;
mod metrics;
mod scheduler;
mod worker;

use kvrelay_core::Result;
use kvrelay_core::config::Bounded;
use kvrelay_core::connector::{
    Capabilities, Connector, SchedulerConnector, SchedulerContext, WorkerConnector, WorkerContext,
};
use kvrelay_core::registry::{FromConfig, Registration, Role};
use serde::Deserialize;

use crate::eviction::Policy;

const NAME: &str = "OffloadingConnector";

kvrelay_core::register!(OffloadingConnector::REGISTRATION);

type Bytes = Bounded<1, { 1 << 50 }>;
type ChunkTokens = Bounded<1, { 1 << 20 }>;

/// The `kv_connector_extra_config` of an [`OffloadingConnector`].
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schemars", schemars(description = "A tier in host memory."))]
#[serde(deny_unknown_fields)]
pub struct OffloadConfig {
    /// For all ranks together, padding and bookkeeping included.
    cpu_bytes_to_use: Bytes,
    /// Tokens in a chunk.
    #[serde(default = "default_chunk")]
    block_size: ChunkTokens,
    /// What leaves a full tier. `kvrelay connectors` lists the names.
    #[serde(default = "default_policy")]
    eviction_policy: String,
    /// With false, the tier also keeps generated tokens, and the exact ends of prompts and replies.
    #[serde(default = "prompt_only")]
    offload_prompt_only: bool,
}

fn prompt_only() -> bool {
    true
}

fn default_policy() -> String {
    Policy::default().name().to_owned()
}

fn default_chunk() -> ChunkTokens {
    Bounded::of::<256>()
}

/// A tier in host memory. It saves the KV of prompts as they are computed, and loads it for later
/// requests with the same prefix. Each engine has its own.
#[derive(Clone, Debug)]
pub struct OffloadingConnector {
    budget: u64,
    chunk: u32,
    policy: Policy,
    replies: bool,
}

impl OffloadingConnector {
    /// Pass this to [`Registry::register`](kvrelay_core::registry::Registry::register) to make the
    /// connector known by name in a registry that is built by hand.
    pub const REGISTRATION: Registration = Registration::new::<Self>(NAME);

    /// A tier of at most `bytes`, for all ranks together, with chunks of 256 tokens.
    pub fn new(bytes: u64) -> Result<Self> {
        let bytes = Bytes::new(bytes).map_err(|error| error.context("cpu_bytes_to_use"))?;
        Ok(Self {
            budget: bytes.get(),
            chunk: default_chunk().get_u32(),
            policy: Policy::default(),
            replies: false,
        })
    }

    /// Keeps prompts in chunks of `tokens`. Without [replies](Self::with_replies), tokens after the
    /// last whole chunk are kept only up to a snapshot of recurrent state.
    pub fn with_chunks_of(self, tokens: u32) -> Result<Self> {
        let tokens =
            ChunkTokens::new(tokens.into()).map_err(|error| error.context("block_size"))?;
        Ok(Self { chunk: tokens.get_u32(), ..self })
    }

    /// Also keeps generated tokens, and the exact ends of prompts and replies, as
    /// `"offload_prompt_only": false` does.
    #[must_use]
    pub fn with_replies(self) -> Self {
        Self { replies: true, ..self }
    }

    /// Evicts by `policy`, which need not be registered.
    #[must_use]
    pub fn with_eviction(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }
}

impl FromConfig for OffloadingConnector {
    type Config = OffloadConfig;

    #[cfg(feature = "schemars")]
    fn schema() -> Option<kvrelay_core::config::Json> {
        Some(kvrelay_core::config::Json::schema_of::<Self::Config>())
    }

    fn from_config(config: OffloadConfig, _: Role) -> Result<Self> {
        let policy = Policy::named(&config.eviction_policy)
            .map_err(|error| error.context("eviction_policy"))?;
        Ok(Self {
            budget: config.cpu_bytes_to_use.get(),
            chunk: config.block_size.get_u32(),
            policy,
            replies: !config.offload_prompt_only,
        })
    }
}

impl Connector for OffloadingConnector {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> Capabilities {
        let prompts = Capabilities::default()
            .keeps_chunks_of(self.chunk)
            .within_bytes(self.budget)
            .context_parallel()
            .chunks_sinks_and_rings();
        if self.replies { prompts.keeps_replies() } else { prompts }
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        Ok(Box::new(scheduler::OffloadScheduler::new(self, context)))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(worker::OffloadWorker::start(context.rank(), self.chunk)?))
    }
}
