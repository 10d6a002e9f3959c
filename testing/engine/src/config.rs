//! The settings of one engine, as a scenario gives them.

use kvrelay::config::{Bounded, Json};
use kvrelay::{Result, error};
use kvrelay_testing_model::{KvDtype, StateDtype, Tokens, one};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The `kv_connector` of the handoff over TCP.
pub const TCP_CONNECTOR: &str = "TcpConnector";

/// Whether `kind` is one of the built-in handoff connectors.
pub fn is_handoff(kind: &str) -> bool {
    ["NixlConnector", TCP_CONNECTOR].contains(&kind)
}

/// One of the two engines of a deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Side {
    /// The prefiller.
    Prefill,
    /// The decoder, which is also the only engine of a deployment without a prefiller.
    Decode,
}

impl std::fmt::Display for Side {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Prefill { "prefill" } else { "decode" })
    }
}

/// The order of the axes layer, block, head, state and content, or a backend's own packing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
pub enum Layout {
    #[default]
    Lbhnc,
    Lbnhc,
    Lhbnc,
    Blhnc,
    Blnhc,
    Bhlnc,
    #[serde(rename = "k_transposed")]
    KTransposed,
    #[serde(rename = "k_interleaved")]
    KInterleaved,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
pub enum ConvLayout {
    #[default]
    Sd,
    Ds,
}

/// The settings of one engine.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "an engine")]
pub struct EngineConfig {
    /// How many copies of the engine run.
    pub replicas: Bounded<1, 64>,
    /// Tensor-parallel ranks.
    pub tp: Bounded<1, 64>,
    /// Pipeline stages.
    pub pp: Bounded<1, 16>,
    /// Decode context parallelism: how many of the ranks that would hold copies of a token divide
    /// the tokens among them instead.
    pub dcp: Bounded<1, 64>,
    /// How many consecutive tokens go to one of those ranks.
    pub cp_interleave: Bounded<1, { 1 << 20 }>,
    /// Tokens in a kernel block.
    pub block_size: Bounded<1, { 1 << 20 }>,
    /// How attention pages lie in memory.
    pub layout: Layout,
    /// The order of a convolution state's axes.
    pub conv_layout: ConvLayout,
    /// Describes attention pages as opaque, as an engine does that does not know their packing.
    pub opaque_pages: bool,
    /// Describes only these layers' pages as opaque. Layers count from 0, with the drafter's last.
    pub opaque_layers: Vec<u32>,
    /// Overrides the model's KV type.
    pub kv_cache_dtype: Option<KvDtype>,
    /// Overrides the type of each recurrent layer's temporal state.
    pub mamba_ssm_cache_dtype: Option<StateDtype>,
    /// Whether the engine has a prefix cache of its own.
    pub prefix_caching: bool,
    /// Logical blocks in the pool. By default the pool fits the workload and its saves.
    pub num_blocks: Option<Bounded<1, { 1 << 26 }>>,
    /// The most tokens that one step computes.
    pub max_step_tokens: Tokens,
    /// The least milliseconds that a step with prompt tokens takes, in the place of a model's arithmetic.
    pub step_ms: Bounded<0, 60_000>,
    /// After a load that fails midway, resumes from the whole blocks that have arrived, as vLLM
    /// does. It applies only to a cache of one full-attention group.
    pub short_loads: bool,
    /// Also checks the bytes that no transfer should have touched.
    pub audit: bool,
    /// The connectors, as in vLLM's `--kv-transfer-config`.
    pub kv_transfer_config: Json,
    /// Where cache events are published, as in vLLM's `--kv-events-config`.
    pub kv_events_config: Json,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            replicas: one(),
            tp: one(),
            pp: one(),
            dcp: one(),
            cp_interleave: one(),
            block_size: Bounded::of::<16>(),
            layout: Layout::default(),
            conv_layout: ConvLayout::default(),
            opaque_pages: false,
            opaque_layers: Vec::new(),
            kv_cache_dtype: None,
            mamba_ssm_cache_dtype: None,
            prefix_caching: true,
            num_blocks: None,
            max_step_tokens: Bounded::of::<8192>(),
            step_ms: Bounded::of::<0>(),
            short_loads: false,
            audit: false,
            kv_transfer_config: Json::default(),
            kv_events_config: Json::default(),
        }
    }
}

impl EngineConfig {
    /// Reads `key=value,key=value`.
    pub fn from_pairs(text: &str, side: Side) -> Result<Self> {
        let mut fields = Map::new();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let (key, value) = pair
                .split_once('=')
                .ok_or_else(|| error!(Config, "{side}: `{pair}` is not key=value"))?;
            let (key, value) = (key.trim(), value.trim());
            if fields
                .insert(
                    key.to_owned(),
                    serde_json::from_str(value).unwrap_or_else(|_| Value::from(value)),
                )
                .is_some()
            {
                return Err(error!(Config, "{side}: the key `{key}` is given twice"));
            }
        }
        Json::parse(&Value::from(fields).to_string())?.at(side.to_string()).read()
    }

    /// Each connector's `kv_connector` and `kv_role`, depth first, as the stack numbers them.
    pub fn connectors(&self) -> Vec<(String, String)> {
        let mut found = Vec::new();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        visit(&mut self.transfer_config(), &mut |config| {
            let role = config["kv_role"].clone();
            for child in
                children(config).filter(|child| child.is_object() && child["kv_role"].is_null())
            {
                child["kv_role"] = role.clone();
            }
            found.push((text(&config["kv_connector"]), text(&role)));
        });
        found
    }

    /// The index in [`connectors`](Self::connectors) of the first handoff that is in push mode.
    pub fn push_connector(&self) -> Option<usize> {
        let mut modes = Vec::new();
        visit(&mut self.transfer_config(), &mut |config| {
            modes.push(config.pointer("/kv_connector_extra_config/transfer_mode").cloned())
        });
        modes.iter().position(|mode| *mode == Some("push".into()))
    }

    /// Sets `key` in each connector's `kv_connector_extra_config`. `value` is given the connector's
    /// index in [`connectors`](Self::connectors), and returns `None` to leave that one alone.
    pub fn set_extra(&mut self, key: &str, value: impl Fn(usize) -> Option<Value>) -> Result<()> {
        let (mut root, mut place) = (self.transfer_config(), 0);
        visit(&mut root, &mut |config| {
            let extra = &mut config["kv_connector_extra_config"];
            if let Some(value) = value(place).filter(|_| extra.is_object() || extra.is_null()) {
                extra[key] = value;
            }
            place += 1;
        });
        self.kv_transfer_config = Json::parse(&root.to_string())?;
        Ok(())
    }

    /// Takes out the addresses of a real deployment, so that a run stays on free loopback ports.
    pub fn forget_addresses(&mut self) -> Result<()> {
        let kinds = self.connectors();
        let unset = |place: usize| is_handoff(&kinds[place].0).then_some(Value::Null);
        ["bind_host", "advertised_host", "port", "first_rank_port", "peers"]
            .into_iter()
            .try_for_each(|key| self.set_extra(key, unset))
    }

    /// Makes every connector `kv_both` on a free loopback port, so that a prefiller and a decoder
    /// in one process can both use this config, whatever the environment variables say.
    pub fn localise(&mut self) -> Result<()> {
        self.forget_addresses()?;
        let kinds = self.connectors();
        let loopback = || Value::from("127.0.0.1");
        for (key, value) in
            [("bind_host", loopback()), ("advertised_host", loopback()), ("port", 0.into())]
        {
            self.set_extra(key, |place| is_handoff(&kinds[place].0).then(|| value.clone()))?;
        }
        let mut root = self.transfer_config();
        visit(&mut root, &mut |config| config["kv_role"] = "kv_both".into());
        self.kv_transfer_config = Json::parse(&root.to_string())?;
        Ok(())
    }

    fn transfer_config(&self) -> Value {
        serde_json::to_value(&self.kv_transfer_config).unwrap_or_default()
    }
}

fn children(config: &mut Value) -> impl Iterator<Item = &mut Value> {
    config
        .pointer_mut("/kv_connector_extra_config/connectors")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
}

fn visit(config: &mut Value, visitor: &mut impl FnMut(&mut Value)) {
    if config.is_object() {
        visitor(config);
        for child in children(config) {
            visit(child, visitor);
        }
    }
}
