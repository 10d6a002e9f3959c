//! A deployment and its traffic, as a scenario file gives them.

#[cfg(feature = "schemars")]
mod schema;
mod trace;
mod workload;

use std::path::Path;

use kvrelay::config::Json;
use kvrelay::{Result, ensure};
use kvrelay_testing_engine::{EngineConfig, Side};
use kvrelay_testing_model::{Model, text_file};
use serde::Deserialize;
pub use trace::TracePrompt;
pub(crate) use workload::{Action, Fault, PlannedRequest, PromptSeeds, Workload};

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
        Ok(Self {
            model: Model::from_config_file(model)?,
            prefill: Some(EngineConfig::from_pairs(prefill, Side::Prefill)?),
            decode: EngineConfig::from_pairs(decode, Side::Decode)?,
            workload: Workload::default(),
        })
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
        let ScenarioFile { model, prefill, decode, workload } = Json::parse(text)?.read()?;
        let scenario =
            Self { model: Model::read(&model.at("model"), folder)?, prefill, decode, workload };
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
