//! All that the engine does with kvrelay.

use std::time::Duration;

use anyhow::Result;
use kvrelay::geometry::{Attention, PageOrder};
use kvrelay::memory::{Host, RankMemory};
pub(crate) use kvrelay::{Admission, Request as Handle};
use kvrelay::{
    BlockId, BlockManager, CacheIdentity, CacheSpec, Coverage, Dtype, FinishReason, Group, GroupId,
    Hit, MultiConnector, Pin, Prompt, Relay, RequestId, Retention, Scheduler, Stack,
    TransferParams,
};
#[cfg(feature = "nixl")]
use kvrelay_nixl as _;
// Link the connectors' crates, so that a config can name them.
use {kvrelay_handoff as _, kvrelay_offload as _, kvrelay_store as _};

use crate::cache::PagedCache;
use crate::pool::Pool;
use crate::{Ended, Llama, Options, Request};

/// Lets kvrelay use the engine's block allocator and prefix cache.
impl BlockManager for Pool {
    fn cached(&self, _: RequestId, tokens: &[u32]) -> Coverage {
        Coverage::from_iter([(GroupId::new(0), 0..self.cached_tokens(tokens) as u32)])
    }

    fn allocate(&mut self, request: RequestId, tokens: &[u32], hit: &Hit) -> bool {
        self.open(request.get(), tokens, hit.local_tokens() as usize)
    }

    fn block(&self, request: RequestId, _: GroupId, place: u32) -> Option<BlockId> {
        self.table(request.get()).get(place as usize).map(|block| BlockId::new(*block as u32))
    }

    fn free(&mut self, request: RequestId) {
        self.close(request.get());
    }

    fn pin(&mut self, pin: Pin) {
        self.retain(pin.block.index());
    }

    fn unpin(&mut self, pin: Pin) {
        self.release(pin.block.index());
    }
}

/// The id of a request's block table in the [`Pool`].
pub(crate) fn table_id(handle: &Handle) -> u64 {
    handle.id().get()
}

pub(crate) struct Kv(Relay<Pool>);

impl Kv {
    /// Describes the cache and starts the connectors.
    pub(crate) fn start(
        model: &Llama,
        pages: &PagedCache,
        options: &Options,
        waker: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let config = model.config();
        let identity = CacheIdentity::new("llama", Dtype::F32).weights_version(model.digest());
        let group = Group::new(Retention::Full, options.block_size, options.num_blocks);
        let cache = CacheSpec::new(identity, [group])?;
        let layout = Attention::new(config.kv_heads() as u32, config.head_dim() as u32, Dtype::F32)
            .order(PageOrder::TokenMajor)
            .layout(&cache, config.num_hidden_layers as u32)?;
        #[allow(unsafe_code)]
        // SAFETY: `pages` is the layout's one region, and its clone keeps it alive. The pool counts
        // pins as references, so it never reuses a pinned block. The model runs a request only
        // after its load has ended, and writes only tokens that are not yet final.
        let memory = unsafe { RankMemory::new(layout, Host, &[pages.base()], pages.clone()) }?;

        let stack = match &options.kv_transfer_config {
            Some(json) => Stack::from_json(json, &cache)?,
            None => Stack::new(MultiConnector::default()),
        };
        let pool = Pool::new(options.num_blocks as usize, options.block_size as usize);
        let mut relay = Relay::new(&stack, &cache, memory, pool)?;
        relay.set_waker(waker);
        Ok(Self(relay))
    }

    pub(crate) fn add(&mut self, request: &Request) -> Result<Handle> {
        let prompt = Prompt::new(&request.prompt);
        Ok(self.0.add_request(request.id.to_string(), prompt, params(request))?)
    }

    /// Tells the prefiller of a request that this engine rejects to free the request's blocks.
    pub(crate) fn reject(&mut self, request: &Request) {
        self.0.scheduler_mut().reject(params(request));
    }

    pub(crate) fn admit(&mut self, handle: &Handle) -> Result<Admission> {
        Ok(self.0.admit(handle)?)
    }

    /// Reports a forward pass: the cache now has the request's first `tokens` tokens, and `sampled`
    /// is its next token, if one was sampled.
    pub(crate) fn computed(
        &mut self,
        handle: &Handle,
        tokens: usize,
        sampled: Option<u32>,
    ) -> Result<()> {
        self.0.computed(handle, tokens as u32, &[])?;
        Ok(self.0.append_tokens(handle, sampled.as_slice())?)
    }

    pub(crate) fn preempt(&mut self, handle: &Handle) -> Result<()> {
        Ok(self.0.preempt(handle)?)
    }

    pub(crate) fn finish(&mut self, handle: Handle, error: Option<String>) -> Result<Ended> {
        let ending = if error.is_none() { FinishReason::Completed } else { FinishReason::Aborted };
        let finished = self.0.finish(handle, ending, &[])?;
        let usage = finished.usage.unwrap_or_default();
        Ok(Ended {
            error,
            kv_transfer_params: serde_json::to_value(finished.kv_transfer_params)?,
            usage: crate::Usage {
                prompt_tokens: usage.prompt_tokens,
                local_compute: usage.local_compute,
                local_cache_hit: usage.local_cache_hit,
                external_kv_transfer: usage.external_kv_transfer,
                by_connector: usage.by_connector,
            },
        })
    }

    pub(crate) fn poll(&mut self) {
        self.0.poll();
    }

    pub(crate) fn max_sleep(&self) -> Duration {
        self.0.max_sleep()
    }

    /// Whether blocks will be unpinned soon, so that it is better to wait than to preempt.
    pub(crate) fn frees_expected(&self) -> bool {
        self.0.scheduler().frees_expected()
    }

    pub(crate) fn has_pending_work(&self) -> bool {
        self.0.scheduler().has_pending_work()
    }

    pub(crate) fn drain(&mut self, within: Duration) {
        self.0.scheduler_mut().drain(within);
    }

    pub(crate) fn pool(&self) -> &Pool {
        self.0.blocks()
    }

    pub(crate) fn pool_mut(&mut self) -> &mut Pool {
        self.0.blocks_mut()
    }
}

impl crate::Engine {
    /// kvrelay's scheduler driver, which has the counters and the connectors' health.
    pub fn kv_scheduler(&self) -> &Scheduler {
        self.kv.0.scheduler()
    }
}

fn params(request: &Request) -> TransferParams {
    TransferParams::from_json(&request.kv_transfer_params.to_string())
}
