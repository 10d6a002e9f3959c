//! Derives an engine's cache from the model and the settings: groups, block sizes and each rank's
//! layers.

use std::ops::Range;

use kvrelay::config::Bounded;
use kvrelay::geometry::CacheLayout;
use kvrelay::{
    CacheIdentity, CacheSpec, Dtype, FailurePolicy, Group, MAX_TOKENS, Result, Retention, ensure,
    error,
};
use kvrelay_testing_model::{Heads, LayerKind, Model};

use super::pool_layout::PoolLayout;
use crate::config::{EngineConfig, Layout};

pub(super) const CONV_ELEMENT: u64 = 2;
pub(super) const TEMPORAL_ELEMENT: u64 = 4;
const MAX_BLOCKS: u64 = 1 << 26;

/// The heads of one tensor that a rank holds, each `width` elements wide.
#[derive(Clone, Debug)]
pub(super) struct LocalHeads {
    pub(super) held: Range<u64>,
    pub(super) width: u64,
}

impl LocalHeads {
    fn new(key: &str, total: Heads, width: u64, rank: u64, tp: u64) -> Result<Self> {
        let total = total.get();
        ensure!(
            total.is_multiple_of(tp) || tp.is_multiple_of(total),
            Config,
            "{key} is {total} and tp is {tp}, and neither divides the other"
        );
        let first = rank * total / tp;
        Ok(Self { held: first..first + total.div_ceil(tp), width })
    }

    pub(super) fn count(&self) -> u64 {
        self.held.end - self.held.start
    }

    pub(super) fn elements(&self) -> u64 {
        self.count() * self.width
    }
}

/// What one rank keeps of one layer.
#[derive(Clone, Debug)]
pub(super) enum Content {
    Attention { heads: LocalHeads, element: u64 },
    Latent { state_bytes: u64, tokens_per_state: u64, align: u64 },
    State { conv: [LocalHeads; 3], rows: u64, temporal: LocalHeads },
}

impl Content {
    fn new(kind: &LayerKind, dtype: Dtype, rank: u64, tp: u64) -> Result<Self> {
        let heads = |key, total, width| LocalHeads::new(key, total, width, rank, tp);
        Ok(match kind {
            LayerKind::Attention(layer) => Self::Attention {
                heads: heads("kv_heads", layer.kv_heads, layer.head_dim.get())?,
                element: dtype.bytes(),
            },
            LayerKind::Mla(layer) => Self::Latent {
                state_bytes: layer.state_bytes.get(),
                tokens_per_state: layer.tokens_per_state.get(),
                align: layer.page_align.get(),
            },
            LayerKind::Ring(_) => return Err(error!(Config, "cannot run a ring")),
            LayerKind::Mamba2(layer) => {
                let group = heads("groups", layer.groups, layer.state_size.get())?;
                Self::State {
                    conv: [
                        heads("heads", layer.heads, layer.head_dim.get())?,
                        group.clone(),
                        group,
                    ],
                    rows: layer.conv_kernel.get() - 1,
                    temporal: heads(
                        "heads",
                        layer.heads,
                        layer.head_dim.get() * layer.state_size.get(),
                    )?,
                }
            }
            LayerKind::Gdn(layer) => {
                let key = heads("key_heads", layer.key_heads, layer.key_dim.get())?;
                Self::State {
                    conv: [
                        key.clone(),
                        key,
                        heads("value_heads", layer.value_heads, layer.value_dim.get())?,
                    ],
                    rows: layer.conv_kernel.get() - 1,
                    temporal: heads(
                        "value_heads",
                        layer.value_heads,
                        layer.key_dim.get() * layer.value_dim.get(),
                    )?,
                }
            }
        })
    }

    /// The bytes of one kernel block of `tokens` tokens, or of one state.
    pub(super) fn page_bytes(&self, tokens: u64) -> u64 {
        match self {
            Self::Attention { heads, element } => tokens * 2 * heads.elements() * element,
            Self::Latent { state_bytes, tokens_per_state, align } => {
                (tokens.div_ceil(*tokens_per_state) * state_bytes).next_multiple_of(*align)
            }
            Self::State { conv, rows, temporal } => {
                conv.iter().map(LocalHeads::elements).sum::<u64>() * rows * CONV_ELEMENT
                    + temporal.elements() * TEMPORAL_ELEMENT
            }
        }
    }

    pub(super) fn is_state(&self) -> bool {
        matches!(self, Self::State { .. })
    }
}

/// One layer on one rank.
#[derive(Clone, Debug)]
pub(super) struct LocalLayer {
    pub(super) index: usize,
    pub(super) group: usize,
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
    /// Whether the engine has a drafter, which makes a token's KV depend on the next token too.
    pub drafter: bool,
    /// Takes a snapshot of recurrent state only where a step ends on a block boundary, instead of
    /// at every boundary.
    pub sparse_snapshots: bool,
    /// What happens to a request whose load fails, unless the stack's config says.
    pub failure_policy: FailurePolicy,
    /// The retention rule of each cache group. Layers with the same rule share a group.
    pub rules: Vec<Retention>,
    /// Tokens in a kernel block.
    pub kernel_block: u32,
    /// Tokens in a logical block, which is larger where it must hold a recurrent state.
    pub logical_block: u32,
    /// Logical blocks in the pool.
    pub num_blocks: u32,
    /// The most blocks that the longest request can have used by its end.
    pub(super) request_blocks: u64,
}

impl CacheShape {
    /// Fails if the settings do not fit the model, or the pool does not fit `demand`.
    pub fn new(model: &Model, config: &EngineConfig, demand: PoolDemand) -> Result<Self> {
        let (layers, pp) = (model.layers.len() as u64, config.pp.get());
        ensure!(pp <= layers, Config, "pp is {pp}, and the model has {layers} layers");
        let scattered = matches!(config.layout, Layout::Lhbnc | Layout::Bhlnc);
        ensure!(
            !(config.opaque_pages && scattered),
            Config,
            "opaque_pages needs a layout whose pages are one run of bytes, and LHBNC and BHLNC are not"
        );
        let mut rules = Vec::new();
        for rule in model.layers.iter().map(LayerKind::retention) {
            if !rules.contains(&rule) {
                rules.push(rule);
            }
        }
        let (dtype, kernel_block) =
            (config.kv_cache_dtype.unwrap_or(model.dtype).into(), config.block_size.get_u32());
        let mut shape = Self {
            config: config.clone(),
            model: model.clone(),
            dtype,
            weights: 0,
            drafter: false,
            sparse_snapshots: false,
            failure_policy: FailurePolicy::default(),
            rules,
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

    /// The most blocks that a request of `tokens` tokens can have used by its end.
    pub fn blocks_for(&self, tokens: u32) -> u64 {
        self.rules.len() as u64 * u64::from(tokens.div_ceil(self.logical_block) + 2)
    }

    /// The bytes of one block of every group, on all ranks.
    pub fn block_bytes(&self) -> Result<u64> {
        let kernels = u64::from(self.logical_block / self.kernel_block);
        let bytes = |layer: LocalLayer| {
            let pages = if layer.content.is_state() { 1 } else { kernels };
            pages * layer.content.page_bytes(self.kernel_block.into())
        };
        (0..self.ranks())
            .map(|rank| Ok(self.layers(rank)?.into_iter().map(bytes).sum::<u64>()))
            .sum()
    }

    /// The smallest multiple of the kernel block whose attention page covers the state page.
    fn find_logical_block(&self) -> Result<u32> {
        let contents = (0..self.model.layers.len())
            .map(|index| self.content(index, 0))
            .collect::<Result<Vec<_>>>()?;
        let largest = |state: bool| {
            contents
                .iter()
                .filter(|content| content.is_state() == state)
                .map(|content| content.page_bytes(self.kernel_block.into()))
                .max()
        };
        let kernels = largest(true)
            .zip(largest(false))
            .map_or(1, |(state, attention)| state.div_ceil(attention));
        let tokens = kernels.saturating_mul(self.kernel_block.into());
        ensure!(
            tokens <= MAX_TOKENS.into(),
            Config,
            "a block would need {tokens} tokens to cover the recurrent state, and the most is {MAX_TOKENS}"
        );
        Ok(tokens as u32)
    }

    fn size_pool(&self, demand: PoolDemand) -> Result<u32> {
        let blocks = |tokens: u64| tokens.div_ceil(self.logical_block.into());
        let (whole, step) =
            (blocks(demand.longest_request.into()), self.config.max_step_tokens.get());
        let at_once = |rule: &Retention| match rule {
            // Twice the window, for the tail that a handoff keeps.
            Retention::Window(window) => whole.min(blocks(2 * u64::from(*window) + step) + 3),
            // The running state, the one that it resumed from, and a step's snapshots.
            Retention::Recurrent => 2 + whole.min(blocks(step)),
            _ => whole,
        };
        let least: u64 = self.rules.iter().map(at_once).sum();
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
        Content::new(&self.model.layers[layer], self.dtype, tp_rank, self.config.tp.get())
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

    pub(super) fn layers(&self, rank: u32) -> Result<Vec<LocalLayer>> {
        let (total, pp) = (self.model.layers.len(), self.config.pp.get() as usize);
        let stage = (rank / self.config.tp.get_u32()) as usize;
        let layer = |index: usize| {
            let rule = self.model.layers[index].retention();
            let group = self
                .rules
                .iter()
                .position(|each| *each == rule)
                .ok_or_else(|| error!(Misuse, "layer {index} has no group"))?;
            Ok(LocalLayer {
                index,
                group,
                content: self.content(index, self.tp_rank(rank).into())?,
            })
        };
        (stage * total / pp..(stage + 1) * total / pp).map(layer).collect()
    }

    pub(super) fn is_opaque(&self, rule: Retention) -> bool {
        self.config.opaque_pages
            && self
                .model
                .layers
                .iter()
                .any(|layer| matches!(layer, LayerKind::Attention(_)) && layer.retention() == rule)
    }

    /// The cache's identity and groups, as kvrelay takes them.
    pub fn spec(&self) -> Result<CacheSpec> {
        let group = |rule: &Retention| match Group::new(*rule, self.logical_block, self.num_blocks)
        {
            group if group.is_recurrent() => group,
            group if self.is_opaque(*rule) => {
                group.with_kernel_blocks(self.kernel_block).with_opaque_pages()
            }
            group => group.with_kernel_blocks(self.kernel_block),
        };
        let mut identity = CacheIdentity::new(&self.model.name, self.dtype);
        if self.weights > 0 {
            identity = identity.weights_version(self.weights.to_string());
        }
        if self.drafter {
            identity = identity.drafter("drafter", 1, 0);
        }
        CacheSpec::new(identity, self.rules.iter().map(group).collect::<Vec<_>>())
    }

    /// Describes every rank, and allocates nothing.
    pub fn layout(&self) -> Result<CacheLayout> {
        let spec = self.spec()?;
        let ranks =
            (0..self.ranks()).map(|rank| PoolLayout::new(self, rank)?.describe(self, &spec));
        CacheLayout::new(&spec, ranks.collect::<Result<_>>()?)
    }
}
