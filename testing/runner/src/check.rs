//! Says whether a scenario's engines pair, and how, without allocating a cache.

use std::collections::BTreeMap;
use std::ops::Range;

use kvrelay::geometry::CacheLayout;
use kvrelay::plan::{Fabric, PeerPlan, Route};
use kvrelay::registry::Registry;
use kvrelay::{CacheSpec, Result, TokenRanges, ensure};
use kvrelay_testing_engine::{
    CacheShape, EngineConfig, PoolDemand, Side, TCP_CONNECTOR, build_stack, is_handoff,
};
use kvrelay_testing_model::Model;
use serde::Serialize;

use crate::scenario::Scenario;

/// The prompt length for a scenario that has no requests.
const DEFAULT_PROMPT_TOKENS: u32 = 2000;

pub(crate) struct CheckedEngine {
    pub(crate) shape: CacheShape,
    pub(crate) demand: PoolDemand,
    layout: CacheLayout,
}

impl CheckedEngine {
    pub(crate) fn pool_bytes(&self) -> u64 {
        self.layout.ranks().iter().flat_map(|rank| rank.regions()).sum()
    }

    fn summary(&self, model: &Model) -> EngineSummary {
        let (shape, dcp) = (&self.shape, self.shape.config.dcp.get_u32());
        EngineSummary {
            tp: shape.config.tp.get_u32(),
            pp: shape.config.pp.get_u32(),
            dcp,
            cp_interleave: shape.config.cp_interleave.get_u32(),
            block_size: shape.kernel_block,
            logical_block_size: shape.logical_block,
            kernel_blocks_per_logical: shape.logical_block / dcp / shape.kernel_block,
            kv_cache_dtype: shape.config.kv_cache_dtype.unwrap_or(model.dtype).to_string(),
            groups: self
                .layout
                .spec()
                .groups()
                .map(|(_, group)| group.retention().to_string())
                .collect(),
            num_blocks: shape.num_blocks,
            pool_bytes: self.pool_bytes(),
        }
    }
}

/// A scenario whose configs are valid and whose engines pair.
pub(crate) struct CheckedScenario {
    prompt_tokens: u32,
    prefill: Option<CheckedEngine>,
    decode: CheckedEngine,
    plans: Vec<PeerPlan>,
}

impl CheckedScenario {
    pub(crate) fn new(
        scenario: &Scenario,
        registry: &Registry,
        prompt_tokens: Option<u32>,
    ) -> Result<Self> {
        let workload = &scenario.workload;
        let longest_prompt = workload.longest(Side::Decode).map(|(prompt, _)| prompt);
        let prompt_tokens = prompt_tokens.or(longest_prompt).unwrap_or(DEFAULT_PROMPT_TOKENS);
        let check = |side: Side, config: &EngineConfig| {
            let demand = PoolDemand {
                longest_request: workload.longest(side).map_or(
                    if longest_prompt.is_some() { 1 } else { prompt_tokens },
                    |(_, request)| request,
                ),
                concurrency: workload.concurrency.get().min(scenario.requests().max(1)),
            };
            let shape = CacheShape::new(&scenario.model, config, demand)
                .map_err(|error| error.context(side))?;
            let layout = shape.layout().map_err(|error| error.context(side))?;
            build_stack(&shape, side, registry).map(|_| CheckedEngine { shape, demand, layout })
        };
        let prefill =
            scenario.prefill.as_ref().map(|config| check(Side::Prefill, config)).transpose()?;
        let decode = check(Side::Decode, &scenario.decode)?;
        let pair = |prefill: &CheckedEngine| {
            check_connectors(&prefill.shape.config, &decode.shape.config).and_then(|()| {
                PeerPlan::for_engine(&prefill.layout, &decode.layout, fabric(&decode.shape.config))
            })
        };
        let plans = prefill
            .as_ref()
            .map(pair)
            .transpose()
            .map_err(|error| error.context("the engines do not pair"))?
            .unwrap_or_default();
        Ok(Self { prompt_tokens, prefill, decode, plans })
    }

    pub(crate) fn engines(&self) -> impl Iterator<Item = (Side, &CheckedEngine)> {
        self.prefill
            .iter()
            .map(|engine| (Side::Prefill, engine))
            .chain([(Side::Decode, &self.decode)])
    }
}

/// The fabric of the decoder's first handoff connector, or else NIXL's.
fn fabric(decode: &EngineConfig) -> Fabric {
    match decode.connectors().iter().find(|(kind, _)| is_handoff(kind)) {
        Some((kind, _)) if kind == TCP_CONNECTOR => Fabric::Stream,
        _ => Fabric::Descriptors,
    }
}

/// If either engine has a handoff connector, both must have the same one, in the right roles.
fn check_connectors(prefill: &EngineConfig, decode: &EngineConfig) -> Result<()> {
    let handoffs = |engine: &EngineConfig| {
        engine.connectors().into_iter().filter(|(kind, _)| is_handoff(kind)).collect::<Vec<_>>()
    };
    let (senders, receivers) = (handoffs(prefill), handoffs(decode));
    let pairs = |(sender, role): &(String, String)| {
        role != "kv_consumer"
            && receivers.iter().any(|(receiver, role)| receiver == sender && role != "kv_producer")
    };
    let describe = |connectors: &[(String, String)]| match connectors {
        [] => "none".to_owned(),
        some => some
            .iter()
            .map(
                |(kind, role)| {
                    if role.is_empty() { kind.clone() } else { format!("{kind} ({role})") }
                },
            )
            .collect::<Vec<_>>()
            .join(", "),
    };
    ensure!(
        senders.iter().any(pairs) || (senders.is_empty() && receivers.is_empty()),
        Incompatible,
        "the handoff's kv_connector and kv_role are {} on the prefiller and {} on the decoder",
        describe(&senders),
        describe(&receivers)
    );
    Ok(())
}

/// The shape of one engine's cache, in a [`PlanSummary`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EngineSummary {
    /// Tensor-parallel ranks.
    pub tp: u32,
    /// Pipeline stages.
    pub pp: u32,
    /// How many ranks divide a request's tokens among them.
    pub dcp: u32,
    /// How many consecutive tokens go to one of those ranks.
    pub cp_interleave: u32,
    /// Tokens in a kernel block.
    pub block_size: u32,
    /// Tokens in a logical block, on all `dcp` ranks together.
    pub logical_block_size: u32,
    /// Kernel blocks in one rank's share of a logical block.
    pub kernel_blocks_per_logical: u32,
    /// The dtype of the KV cache, as a scenario names it.
    pub kv_cache_dtype: String,
    /// Each cache group's retention rule, in words.
    pub groups: Vec<String>,
    /// Logical blocks in the pool.
    pub num_blocks: u32,
    /// The pool's size on all ranks of one replica.
    pub pool_bytes: u64,
}

/// A part of a [`RankRead`]: one range of heads, in some parts of some layers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ShardRead {
    /// The layers, counting those that keep a cache from 0.
    pub layers: Vec<Range<u32>>,
    /// The parts' names.
    pub parts: Vec<String>,
    /// The heads or groups, as the whole model numbers them.
    pub heads: Range<u32>,
}

/// What one decode rank reads from one prefill rank for one request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RankRead {
    /// The prefill rank. Where several hold a copy, each decoder picks its own.
    pub prefill_rank: u32,
    /// The layers and heads that are read from that rank.
    pub shards: Vec<ShardRead>,
    /// The bytes that reach the decode rank's cache.
    pub bytes: u64,
    /// The bytes that cross the network: more, if whole pages are read to be reshaped.
    pub wire_bytes: u64,
    /// The most contiguous runs that the transport is asked for, which is when no two blocks are
    /// neighbours.
    pub runs: u64,
    /// Whether some of it goes through a buffer to be reshaped.
    pub reshape: bool,
}

/// What one decode rank reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RankPlan {
    /// The rank, counted by pipeline stage and then by tensor-parallel rank.
    pub decode_rank: u32,
    /// One read for each prefill rank that it needs.
    pub reads: Vec<RankRead>,
}

/// How a scenario's engines pair.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PlanSummary {
    /// The model's name.
    pub model: String,
    /// How many of the drafter's layers keep a cache. It is 0 without a drafter.
    pub draft_layers: u32,
    /// How many tokens are drafted in a step. It is 0 without a drafter.
    pub speculative_tokens: u32,
    /// What a user should know about how the model's `config.json` was read, in words.
    pub notes: Vec<String>,
    /// The prefiller's cache, if the scenario has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill: Option<EngineSummary>,
    /// The decoder's cache.
    pub decode: EngineSummary,
    /// The length of the prompt that the figures are for.
    pub prompt_tokens: u32,
    /// The bytes of one such handoff.
    pub bytes: u64,
    /// The bytes that cross the network for it.
    pub wire_bytes: u64,
    /// The most contiguous runs that all ranks read for it.
    pub runs: u64,
    /// Whether any rank reshapes.
    pub reshape: bool,
    /// The plan of each decode rank. It is empty without a prefiller.
    pub ranks: Vec<RankPlan>,
}

/// Checks a scenario and plans its handoff, for a prompt of `prompt_tokens` or else its longest.
/// The error of a pair that is refused names the field and both values.
pub fn check(
    scenario: &Scenario,
    registry: &Registry,
    prompt_tokens: Option<u32>,
) -> Result<PlanSummary> {
    let checked = CheckedScenario::new(scenario, registry, prompt_tokens)?;
    let cache = checked.decode.layout.spec();
    let resume = cache.longest_hit(checked.prompt_tokens);
    let rank = |(decode_rank, plan): (u32, &PeerPlan)| {
        let by_source = plan.routes().chunk_by(|a, b| a.source_rank() == b.source_rank());
        RankPlan {
            decode_rank,
            reads: by_source.map(|routes| summarise(routes, cache, resume)).collect(),
        }
    };
    let ranks: Vec<_> = (0..).zip(&checked.plans).map(rank).collect();
    let reads = || ranks.iter().flat_map(|rank| &rank.reads);
    let (model, drafter) = (&scenario.model, scenario.model.drafter.as_ref());
    Ok(PlanSummary {
        model: model.name.clone(),
        draft_layers: drafter.map_or(0, |drafter| drafter.layers.len() as u32),
        speculative_tokens: drafter.map_or(0, |drafter| drafter.speculative_tokens.get_u32()),
        notes: model.notes(scenario.decode.kv_cache_dtype),
        prefill: checked.prefill.as_ref().map(|prefill| prefill.summary(model)),
        decode: checked.decode.summary(model),
        prompt_tokens: checked.prompt_tokens,
        bytes: reads().map(|read| read.bytes).sum(),
        wire_bytes: reads().map(|read| read.wire_bytes).sum(),
        runs: reads().map(|read| read.runs).sum(),
        reshape: reads().any(|read| read.reshape),
        ranks,
    })
}

fn summarise(routes: &[Route], cache: &CacheSpec, resume: u32) -> RankRead {
    let mut layers_of: BTreeMap<_, TokenRanges> = BTreeMap::new();
    for share in routes.iter().flat_map(Route::shares) {
        let index: u32 = share.layer.trim_start_matches("layers.").parse().unwrap_or(0);
        layers_of
            .entry((&share.part, share.shards.start, share.shards.end))
            .or_default()
            .insert(index..index + 1);
    }
    let mut shards: Vec<ShardRead> = Vec::new();
    for ((part, first, end), layers) in layers_of {
        let read = ShardRead {
            layers: layers.iter().collect(),
            parts: vec![part.clone()],
            heads: first..end,
        };
        match shards
            .iter_mut()
            .find(|other| (&other.layers, &other.heads) == (&read.layers, &read.heads))
        {
            Some(alike) => alike.parts.push(part.clone()),
            None => shards.push(read),
        }
    }
    shards.sort_by_key(|read| read.layers[0].start);

    let needs = cache.needs(resume);
    let costs: Vec<_> = routes
        .iter()
        .flat_map(|route| needs.group(route.group()).iter().map(move |tokens| (route, tokens)))
        .flat_map(|(route, tokens)| route.legs(tokens).map(move |leg| route.cost(&leg)))
        .collect();
    RankRead {
        prefill_rank: routes[0].source_rank().get(),
        shards,
        bytes: costs.iter().map(|cost| cost.bytes).sum(),
        wire_bytes: costs.iter().map(|cost| cost.wire_bytes).sum(),
        runs: costs.iter().map(|cost| cost.runs).sum(),
        reshape: costs.iter().any(|cost| cost.staged),
    }
}
