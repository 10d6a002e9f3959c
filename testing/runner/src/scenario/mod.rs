//! A deployment and its traffic, as a scenario file gives them.

#[cfg(feature = "schemars")]
mod schema;
mod trace;
mod workload;

use std::path::Path;

use kvrelay::config::Json;
use kvrelay::{Result, ensure};
use kvrelay_testing_engine::{EngineConfig, Side};
use kvrelay_testing_model::{Model, SpeculativeTokens, text_file};
use serde::Deserialize;
pub use trace::TracePrompt;
pub(crate) use workload::{Action, Fault, PlannedRequest, PromptSeeds, Workload};

const BLOCK_SIZE: &str = "block_size";

#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a scenario")]
struct ScenarioFile {
    model: Json,
    prefill: Option<EngineConfig>,
    decode: EngineConfig,
    #[serde(default)]
    workload: Workload,
}

/// A model, a decode engine, perhaps a prefill engine, and their traffic. `docs/scenarios.md`
/// gives the format.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub(crate) model: Model,
    pub(crate) prefill: Option<EngineConfig>,
    pub(crate) decode: EngineConfig,
    pub(crate) workload: Workload,
}

impl Scenario {
    /// Reads a scenario file.
    pub fn from_file(path: &Path) -> Result<Self> {
        let text = text_file::read(path)?;
        Self::parse(&text, path.parent().unwrap_or(path))
            .map_err(|error| error.context(path.display()))
    }

    /// Reads a scenario. A model's path is relative to the working directory.
    pub fn from_json(json: &str) -> Result<Self> {
        Self::parse(json, Path::new(""))
    }

    /// A scenario with no traffic, from a Hugging Face `config.json` and each engine's keys, as in
    /// `tp=4,block_size=32`.
    pub fn from_pair(model: &Path, prefill: &str, decode: &str) -> Result<Self> {
        let model = Model::from_config_file(model)?;
        let engine = |pairs: &str, side| {
            let mut keys = pairs.split(',').filter_map(|pair| pair.split_once('='));
            let names_size = keys.any(|(key, _)| key.trim() == BLOCK_SIZE);
            EngineConfig::from_pairs(pairs, side).map(|engine| sized(engine, names_size, &model))
        };
        let (prefill, decode) = (engine(prefill, Side::Prefill)?, engine(decode, Side::Decode)?);
        Ok(Self { model, prefill: Some(prefill), decode, workload: Workload::default() })
    }

    /// Turns on speculative decoding on both engines, with so many tokens drafted in a step. The
    /// drafter is the one in the Hugging Face `config`, or else the model's own MTP layers.
    pub fn drafter(mut self, config: Option<&Path>, speculative_tokens: u32) -> Result<Self> {
        let tokens = SpeculativeTokens::new(speculative_tokens.into())
            .map_err(|error| error.context("speculative_tokens"))?;
        self.model = self.model.with_drafter(config, tokens)?;
        Ok(self)
    }

    /// Replaces the requests with those of a Mooncake trace. If [`limit`](Self::limit) was called
    /// before, only that many lines are read.
    pub fn trace(mut self, path: &Path) -> Result<Self> {
        self.workload.trace = Some(trace::read(path, self.workload.limit)?);
        Ok(self)
    }

    /// Stops after this many requests.
    #[must_use]
    pub fn limit(mut self, requests: u64) -> Self {
        self.workload.limit = Some(requests);
        self
    }

    /// How many requests a run serves.
    pub fn requests(&self) -> u64 {
        self.workload.len()
    }

    fn parse(text: &str, folder: &Path) -> Result<Self> {
        let json = Json::parse(text)?;
        let keys = serde_json::to_value(&json).unwrap_or_default();
        ensure!(
            keys["kv_connector"].is_null(),
            Config,
            "this is a connector's config, and not a scenario. Give it to `kvrelay conform`, or put it in a scenario as an engine's kv_transfer_config"
        );
        let ScenarioFile { model, prefill, decode, workload } = json.read()?;
        let model = Model::read(&model.at("model"), folder)?;
        let engine = |engine, side: &str| sized(engine, !keys[side][BLOCK_SIZE].is_null(), &model);
        let prefill = prefill.map(|prefill| engine(prefill, "prefill"));
        let decode = engine(decode, "decode");
        let scenario = Self { model, prefill, decode, workload };
        scenario.workload.check()?;
        let fraction = scenario.workload.abort_fraction;
        ensure!(
            (0.0..=1.0).contains(&fraction),
            Config,
            "workload.abort_fraction: {fraction} is outside 0 to 1"
        );
        for (index, fault) in scenario.workload.faults.iter().enumerate() {
            scenario
                .check_fault(fault)
                .map_err(|error| error.context(format_args!("workload.faults[{index}]")))?;
        }
        Ok(scenario)
    }

    fn check_fault(&self, fault: &Fault) -> Result<()> {
        let engine =
            if fault.engine == Side::Prefill { self.prefill.as_ref() } else { Some(&self.decode) };
        let replicas = engine.map_or(0, |engine| engine.replicas.get());
        ensure!(
            fault.replica < replicas,
            Config,
            "replica is {}, and {} has {replicas} replicas",
            fault.replica,
            fault.engine
        );
        ensure!(
            (fault.action == Action::Freeze) == fault.seconds.is_some(),
            Config,
            "`seconds` goes with the action `freeze`, and with no other"
        );
        Ok(())
    }
}

/// Gives an engine whose keys name no block size the model's, if the model has one.
fn sized(mut engine: EngineConfig, names_size: bool, model: &Model) -> EngineConfig {
    if let Some(block_size) = model.block_size.filter(|_| !names_size) {
        engine.block_size = block_size;
    }
    engine
}
