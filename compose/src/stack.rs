use std::time::Duration;

use kvrelay_core::config::Json;
use kvrelay_core::connector::{Connector, Runtime};
use kvrelay_core::driver::EngineContext;
use kvrelay_core::registry::{Registry, Role};
use kvrelay_core::{CacheSpec, Clock, Error, Result, error};
use serde::Deserialize;

use crate::MultiConnector;
use crate::contained::Member;
use crate::settings::{FailurePolicy, Settings};

const MAX_DEPTH: usize = 8;
const MAX_CONNECTORS: usize = 64;
pub(crate) const EXTRA: &str = "kv_connector_extra_config";

/// The keys of vLLM's `--kv-transfer-config` that mean something here.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(crate) struct TransferConfig {
    /// The connector's registered name.
    kv_connector: String,
    /// Which side of a handoff it may take. By default its parent's, or both.
    kv_role: Option<Role>,
    /// The connector's own keys.
    #[serde(default)]
    #[cfg_attr(feature = "schemars", schemars(extend("type" = ["object", "null"], "default" = {})))]
    kv_connector_extra_config: Json,
    /// What becomes of a request whose load has failed. It holds for the whole stack.
    kv_load_failure_policy: Option<FailurePolicy>,
    /// A handoff returns it as remote_engine_id.
    engine_id: Option<String>,
    /// The connector's name in reports.
    #[cfg_attr(feature = "schemars", schemars(length(min = 1)))]
    name: Option<String>,
    /// Tells vLLM to load kvrelay. It has no effect elsewhere.
    #[serde(rename = "kv_connector_module_path")]
    _module: Option<VllmModule>,
}

// Any other module is refused, since its connectors are not kvrelay's.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema), schemars(inline))]
enum VllmModule {
    #[serde(rename = "kvrelay.vllm")]
    Kvrelay,
}

impl TransferConfig {
    fn read(json: &Json) -> Result<Self> {
        let mut config: Self = json.read()?;
        let mut extra = config.kv_connector_extra_config.at(json.path_of(EXTRA));
        // vLLM refuses keys that it does not know anywhere else.
        config.name = config.name.or(extra.take("name")?);
        config.kv_connector_extra_config = extra;
        Ok(config)
    }
}

/// Several connectors as one.
#[derive(Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(crate) struct MultiConfig {
    /// The children, in order of preference.
    #[cfg_attr(feature = "schemars", schemars(length(min = 1)))]
    connectors: Vec<Json>,
}

/// A checked `--kv-transfer-config`: one connector or a tree of them, with the drivers' settings.
/// Nothing is started until a driver is built from the stack.
///
/// Build the same stack for the [`Scheduler`](crate::Scheduler) and for every [`Worker`](crate::Worker).
#[derive(Clone, Debug)]
pub struct Stack {
    pub(crate) root: Member,
    pub(crate) settings: Settings,
    engine_id: String,
    pub(crate) clock: Clock,
    runtime: Option<Runtime>,
}

impl Stack {
    /// A stack of one connector, which may be a [`MultiConnector`], with default settings.
    pub fn new(connector: impl Connector + 'static) -> Self {
        Self::of(Member::new(connector), Settings::default(), String::new())
    }

    /// Reads the JSON of vLLM's `--kv-transfer-config`, with every connector that is linked.
    pub fn from_json(json: &str, cache: &CacheSpec) -> Result<Self> {
        Self::from_config(&Json::parse(json)?, &Registry::linked()?, cache)
    }

    /// Reads that JSON with the connectors of `registry`. An error gives the path of its cause.
    pub fn from_config(json: &Json, registry: &Registry, cache: &CacheSpec) -> Result<Self> {
        let mut config = TransferConfig::read(json)?;
        let settings = Settings::take_from(
            &mut config.kv_connector_extra_config,
            config.kv_load_failure_policy,
        )?;
        let engine_id = config.engine_id.take().unwrap_or_default();
        let root = Parser { registry, cache, policy: settings.failure_policy, built: 0 }
            .build(json, config, 1)?;
        Ok(Self::of(root, settings, engine_id))
    }

    /// Takes the drivers' and the connectors' deadlines from `clock`.
    #[must_use]
    pub fn with_clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: clock.into(), ..self }
    }

    /// Runs the connectors' I/O on `runtime`, which needs its I/O and time drivers enabled and
    /// must outlive the drivers. By default each driver starts two threads of its own.
    #[must_use]
    pub fn with_runtime(self, runtime: Runtime) -> Self {
        Self { runtime: Some(runtime), ..self }
    }

    /// Sets `load_timeout_s`, for a stack that is built without a config.
    #[must_use]
    pub fn with_load_timeout(mut self, timeout: Duration) -> Self {
        self.settings.load_timeout = timeout;
        self
    }

    /// The outermost connector.
    pub fn connector(&self) -> Box<dyn Connector> {
        self.root.connector.clone()
    }

    fn of(root: Member, settings: Settings, engine_id: String) -> Self {
        Self { root, settings, engine_id, clock: Clock::default(), runtime: None }
    }

    pub(crate) fn engine_context(&self, cache: &CacheSpec) -> EngineContext {
        let (clock, runtime) = (self.clock.clone(), self.runtime.clone());
        EngineContext::new(self.engine_id.clone(), cache.clone(), clock, runtime)
    }
}

struct Parser<'a> {
    registry: &'a Registry,
    cache: &'a CacheSpec,
    policy: Option<FailurePolicy>,
    built: usize,
}

impl Parser<'_> {
    fn build(&mut self, json: &Json, config: TransferConfig, depth: usize) -> Result<Member> {
        self.built += 1;
        self.check_place(&config, depth).map_err(|(key, error)| json.locate(key, error))?;
        let extra = &config.kv_connector_extra_config;
        let connector = if config.kv_connector == Registry::MULTI_CONNECTOR {
            Box::new(self.build_multi(extra, config.kv_role, depth)?)
        } else {
            let registration = self
                .registry
                .find(&config.kv_connector)
                .map_err(|error| json.locate("kv_connector", error))?;
            registration.build(extra, config.kv_role.unwrap_or_default(), self.cache)?
        };
        Ok(Member {
            path: extra.path_of(""),
            name: config.name.unwrap_or(config.kv_connector),
            connector,
        })
    }

    fn check_place(
        &self,
        config: &TransferConfig,
        depth: usize,
    ) -> Result<(), (&'static str, Error)> {
        let outermost_only = || {
            error!(Config, "it holds for the whole stack, so it belongs on the outermost connector")
        };
        Err(match config {
            _ if depth > MAX_DEPTH => (
                "",
                error!(Config, "connectors are nested {depth} deep, and the most is {MAX_DEPTH}"),
            ),
            _ if self.built > MAX_CONNECTORS => {
                ("", error!(Config, "the stack has more than {MAX_CONNECTORS} connectors"))
            }
            TransferConfig { name: Some(name), .. } if name.is_empty() => {
                ("name", error!(Config, "it is empty"))
            }
            TransferConfig { engine_id: Some(_), .. } => ("engine_id", outermost_only()),
            TransferConfig { kv_load_failure_policy: Some(policy), .. }
                if Some(*policy) != self.policy =>
            {
                ("kv_load_failure_policy", outermost_only())
            }
            _ => return Ok(()),
        })
    }

    fn build_multi(
        &mut self,
        extra: &Json,
        role: Option<Role>,
        depth: usize,
    ) -> Result<MultiConnector> {
        let MultiConfig { connectors } = extra.read()?;
        if connectors.is_empty() {
            return Err(extra.locate(
                "connectors",
                error!(Config, "the list is empty, and needs at least one connector"),
            ));
        }
        connectors.into_iter().enumerate().try_fold(
            MultiConnector::default(),
            |multi, (index, child)| {
                let child = child.at(extra.path_of(&format!("connectors[{index}]")));
                let config = TransferConfig::read(&child)?;
                let member = self.build(
                    &child,
                    TransferConfig { kv_role: config.kv_role.or(role), ..config },
                    depth + 1,
                )?;
                Ok(multi.with_member(member))
            },
        )
    }
}
