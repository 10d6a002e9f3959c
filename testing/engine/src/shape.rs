//! Derives an engine's cache from the model and the settings: groups, block sizes and each rank's
//! layers.

use kvrelay::config::Bounded;
use kvrelay::geometry::CacheLayout;
use kvrelay::{
    CacheIdentity, CacheSpec, Dtype, FailurePolicy, Group, MAX_TOKENS, Result, Retention, ensure,
};
use kvrelay_testing_model::{LayerKind, Model};

use super::content::Content;
use super::groups::{CacheGroup, ModelLayer, group_layers};
use super::pool_layout::PoolLayout;
use crate::config::{EngineConfig, Layout};

const MAX_BLOCKS: u64 = 1 << 26;

/// One layer on one rank.
#[derive(Clone, Debug)]
pub(super) struct LocalLayer {
    pub(super) index: usize,
    pub(super) group: usize,
    /// The rank's place among those that divide the layer's tokens.
    pub(super) dcp_rank: u32,
    pub(super) content: Content,
}

/// The traffic that a pool is sized for.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct PoolDemand {
    /// The most tokens of one request, with its output.
    pub longest_request: u32,
    /// How many requests run at once.
    pub concurrency: u64,
}

/// The groups and sizes of an engine's cache. Making one allocates no cache memory.
#[derive(Clone, Debug)]
pub struct CacheShape {
    /// The engine's settings.
    pub config: EngineConfig,
    pub(super) model: Model,
    /// The KV type.
    pub dtype: Dtype,
    /// The version of the weights.
    pub weights: u32,
    /// How often the weights have changed without a new version, so that the cache's identity stayed.
    pub unnamed_updates: u32,
    /// Takes a snapshot of recurrent state only where a step ends on a block boundary, instead of
    /// at every boundary.
    pub sparse_snapshots: bool,
    /// What happens to a request whose load fails, unless the stack's config says.
    pub failure_policy: FailurePolicy,
    pub(super) groups: Vec<CacheGroup>,
    pub(super) layers: Vec<ModelLayer>,
    /// Tokens in a kernel block.
    pub kernel_block: u32,
    /// Tokens in a logical block. It is larger than a kernel block where it must hold a recurrent
    /// state, and under context parallelism it has a page on each of `dcp` ranks.
    pub logical_block: u32,
    /// Logical blocks in the pool.
    pub num_blocks: u32,
    /// The most blocks that the longest request can have used by its end.
    pub(super) request_blocks: u64,
}

impl CacheShape {
    /// Fails if the settings do not fit the model, or the pool does not fit `demand`.
    pub fn new(model: &Model, config: &EngineConfig, demand: PoolDemand) -> Result<Self> {
        let model = model.for_engine(config.kv_cache_dtype, config.mamba_ssm_cache_dtype)?;
        let (layers, pp) = (model.layers.len() as u64, config.pp.get());
        ensure!(pp <= layers, Config, "pp is {pp}, and the model has {layers} layers");
        let (groups, layers) = group_layers(&model, config)?;
        let scattered = matches!(config.layout, Layout::Lhbnc | Layout::Bhlnc);
        let is_opaque_attention =
            |layer: &ModelLayer| layer.is_opaque && matches!(layer.kind, LayerKind::Attention(_));
        ensure!(
            !(scattered && (config.opaque_pages || layers.iter().any(is_opaque_attention))),
            Config,
            "{} needs a layout whose pages are one run of bytes, and LHBNC and BHLNC are not",
            if config.opaque_pages { "opaque_pages" } else { "opaque_layers" }
        );
        let (dtype, kernel_block) = (model.dtype.into(), config.block_size.get_u32());
        let mut shape = Self {
            config: config.clone(),
            model,
            dtype,
            weights: 0,
            unnamed_updates: 0,
            sparse_snapshots: false,
            failure_policy: FailurePolicy::default(),
            groups,
            layers,
            kernel_block,
            logical_block: kernel_block,
            num_blocks: 0,
            request_blocks: 0,
        };
        shape.logical_block = shape.find_logical_block()?;
        shape.request_blocks = shape.blocks_for(demand.longest_request);
        shape.num_blocks = shape.size_pool(demand)?;
        Ok(shape)
    }

    /// The retention rule of each cache group.
    pub fn rules(&self) -> Vec<Retention> {
        self.groups.iter().map(|group| group.rule).collect()
    }

    /// Whether the model has a drafter, whose KV for a token depends on the next token too.
    pub fn has_drafter(&self) -> bool {
        self.model.drafter.is_some()
    }

    /// Whether any layer's pages are described as opaque.
    pub fn has_opaque_layers(&self) -> bool {
        self.layers.iter().any(|layer| layer.is_opaque)
    }

    /// The most tokens that a step drafts for one request.
    pub(super) fn speculative_tokens(&self) -> u32 {
        self.model.drafter.as_ref().map_or(0, |drafter| drafter.speculative_tokens.get_u32())
    }

    /// The most blocks that a request of `tokens` tokens can have used by its end.
    pub fn blocks_for(&self, tokens: u32) -> u64 {
        let blocks = |group: &CacheGroup| {
            let drafts =
                if group.rule == Retention::Recurrent { self.speculative_tokens() } else { 0 };
            u64::from(tokens.div_ceil(self.logical_block) + 2 + drafts)
        };
        self.groups.iter().map(blocks).sum()
    }

    /// The bytes of one block of every group, on all ranks.
    pub fn block_bytes(&self) -> Result<u64> {
        let bytes = |layer: LocalLayer| {
            self.pages_in_a_block(&layer) * layer.content.page_bytes(self.kernel_block.into())
        };
        (0..self.ranks())
            .map(|rank| Ok(self.layers_on(rank)?.into_iter().map(bytes).sum::<u64>()))
            .sum()
    }

    /// How many kernel pages of one logical block a rank has for `layer`.
    pub(super) fn pages_in_a_block(&self, layer: &LocalLayer) -> u64 {
        let kernels = self.logical_block / self.groups[layer.group].dcp / self.kernel_block;
        if layer.content.has_tokens() { kernels.into() } else { 1 }
    }

    /// On each of the `dcp` ranks, the smallest multiple of the kernel block whose attention page
    /// covers the state page.
    fn find_logical_block(&self) -> Result<u32> {
        let contents = (0..self.layers.len())
            .map(|index| self.content(index, 0))
            .collect::<Result<Vec<_>>>()?;
        let largest = |wanted: fn(&Content) -> bool| {
            let pages = contents.iter().filter(|content| wanted(content));
            pages.map(|content| content.page_bytes(self.kernel_block.into())).max()
        };
        let kernels = largest(|content| matches!(content, Content::State(_)))
            .zip(largest(Content::has_tokens))
            .map_or(1, |(state, attention)| state.div_ceil(attention));
        let on_a_rank = kernels.saturating_mul(self.kernel_block.into());
        let tokens = on_a_rank.saturating_mul(self.config.dcp.get());
        ensure!(
            tokens <= MAX_TOKENS.into(),
            Config,
            "a block would need {tokens} tokens to cover the recurrent state, and the most is {MAX_TOKENS}"
        );
        let interleave = self.config.cp_interleave.get();
        ensure!(
            self.config.dcp.get() == 1 || on_a_rank.is_multiple_of(interleave),
            Config,
            "cp_interleave is {interleave}, which does not divide a rank's block of {on_a_rank} tokens"
        );
        Ok(tokens as u32)
    }

    fn size_pool(&self, demand: PoolDemand) -> Result<u32> {
        let blocks = |tokens: u64| tokens.div_ceil(self.logical_block.into());
        let (whole, step) =
            (blocks(demand.longest_request.into()), self.config.max_step_tokens.get());
        // Twice the window, for the tail that a handoff keeps.
        let window = |tokens: u32| blocks(2 * u64::from(tokens) + step) + 3;
        let at_once = |group: &CacheGroup| match group.rule {
            Retention::Window(tokens) | Retention::ChunkedLocal(tokens) => {
                whole.min(window(tokens))
            }
            Retention::SinkWindow { sinks, window: tokens } => {
                whole.min(blocks(sinks.into()) + window(tokens))
            }
            // The running state, the one that it resumed from, and a step's snapshots.
            Retention::Recurrent => 2 + whole.min(blocks(step)),
            Retention::Ring(_) => 1,
            _ => whole,
        };
        let least: u64 = self.groups.iter().map(at_once).sum();
        // Half of the pool may be held for saves.
        let ample = 2 * demand.concurrency * self.request_blocks;
        let num_blocks = self.config.num_blocks.map_or(ample, Bounded::get);
        ensure!(
            num_blocks >= least,
            Config,
            "num_blocks is {num_blocks}, and a request of {} tokens needs {least}",
            demand.longest_request
        );
        ensure!(
            num_blocks <= MAX_BLOCKS,
            Config,
            "the workload needs {num_blocks} blocks, and the most is {MAX_BLOCKS}: lower concurrency, or set num_blocks"
        );
        Ok(num_blocks as u32)
    }

    fn content(&self, layer: usize, tp_rank: u64) -> Result<Content> {
        let (kind, place) = (&self.layers[layer].kind, (tp_rank, self.config.tp.get()));
        Content::new(kind, self.dtype, place, self.speculative_tokens())
            .map_err(|error| error.context(format_args!("layer {layer}")))
    }

    /// How many ranks the engine has. They are numbered by pipeline stage, then by tensor-parallel
    /// rank.
    pub fn ranks(&self) -> u32 {
        self.config.tp.get_u32() * self.config.pp.get_u32()
    }

    pub(super) fn tp_rank(&self, rank: u32) -> u32 {
        rank % self.config.tp.get_u32()
    }

    pub(super) fn dcp_rank(&self, rank: u32) -> u32 {
        self.tp_rank(rank) % self.config.dcp.get_u32()
    }

    /// The layers of a rank's pipeline stage. As in vLLM, the last stage has the drafter.
    pub(super) fn layers_on(&self, rank: u32) -> Result<Vec<LocalLayer>> {
        let (total, pp) = (self.model.layers.len(), self.config.pp.get() as usize);
        let stage = (rank / self.config.tp.get_u32()) as usize;
        let end = if stage + 1 == pp { self.layers.len() } else { (stage + 1) * total / pp };
        let layer = |index: usize| {
            let group = self.layers[index].group;
            Ok(LocalLayer {
                index,
                group,
                dcp_rank: self.dcp_rank(rank) % self.groups[group].dcp,
                content: self.content(index, self.tp_rank(rank).into())?,
            })
        };
        (stage * total / pp..end).map(layer).collect()
    }

    /// Whether a layer with the group's rule is opaque, so that loads start at whole kernel blocks.
    pub(super) fn is_opaque(&self, group: usize) -> bool {
        let rule = self.groups[group].rule;
        self.layers.iter().any(|layer| layer.kind.retention() == rule && layer.is_opaque)
    }

    /// The cache's identity and groups, as kvrelay takes them.
    pub fn spec(&self) -> Result<CacheSpec> {
        let group = |index: usize| {
            let CacheGroup { rule, dcp } = self.groups[index];
            let group = match rule {
                Retention::Recurrent => {
                    return Group::new(rule, self.logical_block, self.num_blocks);
                }
                Retention::Ring(period) => return Group::new(rule, period, self.num_blocks),
                _ => Group::new(rule, self.logical_block / dcp, self.num_blocks)
                    .with_kernel_blocks(self.kernel_block)
                    .with_context_parallel(dcp, self.config.cp_interleave.get_u32()),
            };
            // `opaque_layers` marks only the parts, and leaves the rest to kvrelay.
            let is_marked = self.config.opaque_pages && self.is_opaque(index);
            if is_marked { group.with_opaque_pages() } else { group }
        };
        let mut identity = CacheIdentity::new(&self.model.name, self.dtype);
        if self.weights > 0 {
            identity = identity.weights_version(self.weights.to_string());
        }
        if self.has_drafter() {
            identity = identity.drafter("drafter", 1, 0);
        }
        let spec = CacheSpec::new(identity, (0..self.groups.len()).map(group).collect::<Vec<_>>())?;
        Ok(if self.config.prefix_caching { spec.with_prefix_cache() } else { spec })
    }

    /// Describes every rank, and allocates nothing.
    pub fn layout(&self) -> Result<CacheLayout> {
        let spec = self.spec()?;
        let ranks =
            (0..self.ranks()).map(|rank| PoolLayout::new(self, rank)?.describe(self, &spec));
        CacheLayout::new(&spec, ranks.collect::<Result<_>>()?)
    }
}
