//! The two engines of a run, and where the connector under test stands in their stacks.

use std::fmt;
use std::path::Path;

use kvrelay::config::{Bounded, Json};
use kvrelay::connector::Connector;
use kvrelay::{FailurePolicy, MultiConnector, Result, Stack};
use kvrelay_testing_engine::{CacheShape, EngineConfig, PoolDemand, Side};
use kvrelay_testing_model::Model;
use serde_json::{Value, json};

/// A pool has room for this many of the longest request, and as many again for their saves.
pub(crate) const REQUESTS_PER_POOL: u64 = 4;

/// Where the connector under test stands in the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StackPlacement {
    /// By itself.
    Bare,
    /// As the only child of a `MultiConnector`.
    Wrapped,
    /// Two `MultiConnector`s deep, between empty ones.
    Nested,
    /// Beside a second copy of itself.
    Twin,
}

impl StackPlacement {
    pub(crate) const ALL: [Self; 4] = [Self::Bare, Self::Wrapped, Self::Nested, Self::Twin];

    pub(super) fn stack(
        self,
        connector: impl Connector + 'static,
        twin: impl Connector + 'static,
    ) -> Stack {
        let multi = MultiConnector::default;
        match self {
            Self::Bare => Stack::new(connector),
            Self::Wrapped => Stack::new(multi().with(connector)),
            Self::Nested => {
                Stack::new(multi().with(multi()).with(multi().with(connector)).with(multi()))
            }
            Self::Twin => Stack::new(multi().with(connector).with(twin)),
        }
    }
}

/// The model, the engines' settings and the stack on which a case runs.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    /// What kind of cache the layers make, in a word.
    cache: &'static str,
    layers: Value,
    /// The keys of a scenario's engines, for the prefiller and the decoder.
    engines: [Value; 2],
    pub(crate) placement: StackPlacement,
    /// The model has a drafter, whose one layer is like the model's first.
    pub(crate) drafter: bool,
    pub(crate) sparse_snapshots: bool,
    /// The engines accept short loads, if their cache is one full-attention group.
    pub(crate) short_loads: bool,
    pub(crate) failure_policy: FailurePolicy,
    /// A connector may refuse to start with this cache.
    pub(crate) may_refuse: bool,
    /// No hit is required between the engines, unless they are equal.
    pub(crate) may_not_pair: bool,
    /// Also counts sleeps, copies and the bytes of the handshake.
    pub(crate) checks_costs: bool,
    /// Requires the decoder's prefix cache to serve its last prompt again. Requests must not overlap.
    pub(crate) checks_prefix_cache: bool,
    /// The connector is in push mode, and the decoder lists the prefiller.
    pub(crate) is_push: bool,
    /// With the feature `paused-time`, tokio's own timers follow simulated time too.
    pub(crate) pauses_tokio: bool,
}

impl Setup {
    /// `layers` has the format of a scenario's `model.layers`.
    pub(crate) fn new(cache: &'static str, layers: Value) -> Self {
        Self {
            cache,
            layers,
            engines: [json!({}), json!({})],
            placement: StackPlacement::Bare,
            drafter: false,
            failure_policy: FailurePolicy::Recompute,
            sparse_snapshots: false,
            short_loads: false,
            may_refuse: false,
            may_not_pair: false,
            checks_costs: false,
            checks_prefix_cache: false,
            is_push: false,
            pauses_tokio: false,
        }
    }

    /// Sets keys of both engines.
    pub(crate) fn with(self, keys: Value) -> Self {
        self.on(Side::Prefill, keys.clone()).on(Side::Decode, keys)
    }

    /// Changes fields of the setup itself.
    pub(crate) fn changed(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Sets keys of one engine.
    pub(crate) fn on(mut self, side: Side, keys: Value) -> Self {
        for (key, value) in keys.as_object().into_iter().flatten() {
            self.engines[side as usize][key] = value.clone();
        }
        self
    }

    /// The cache of one engine of `model`, for requests of up to `longest` tokens.
    pub(crate) fn shape(&self, side: Side, model: &str, longest: u32) -> Result<CacheShape> {
        let drafter =
            self.drafter.then(|| json!({"layers": [self.layers[0]], "speculative_tokens": 3}));
        let model = json!({"name": model, "layers": self.layers, "drafter": drafter});
        let model = Model::read(&Json::parse(&model.to_string())?, Path::new(""))?;
        // Without a prefix cache a freed block is poisoned at once, and every hit is a connector's.
        let mut keys =
            json!({"prefix_caching": false, "audit": true, "short_loads": self.short_loads});
        for (key, value) in self.engines[side as usize].as_object().into_iter().flatten() {
            keys[key] = value.clone();
        }
        let mut config: EngineConfig = Json::parse(&keys.to_string())?.read()?;
        let demand = PoolDemand { longest_request: longest, concurrency: REQUESTS_PER_POOL };
        // Fix `num_blocks` at the size that the engine would choose. Admission then reserves no room
        // for saves, so a stalled save cannot block it.
        config.num_blocks =
            Some(Bounded::new(CacheShape::new(&model, &config, demand)?.num_blocks.into())?);
        let mut shape = CacheShape::new(&model, &config, demand)?;
        (shape.sparse_snapshots, shape.failure_policy) =
            (self.sparse_snapshots, self.failure_policy);
        Ok(shape)
    }

    pub(super) fn engines_are_equal(&self) -> bool {
        self.engines[0] == self.engines[1]
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let placement = format!("{:?}", self.placement).to_lowercase();
        write!(f, "{} cache, {placement}", self.cache)?;
        match &self.engines {
            [prefill, decode] if prefill != decode => {
                write!(f, ", prefiller {prefill}, decoder {decode}")
            }
            [both, _] if *both != json!({}) => write!(f, ", engines {both}"),
            _ => Ok(()),
        }?;
        if self.drafter {
            write!(f, ", with a drafter")?;
        }
        if self.short_loads {
            write!(f, ", accepting short loads")?;
        }
        if self.failure_policy == FailurePolicy::Fail {
            write!(f, ", failing a request whose load fails")?;
        }
        Ok(())
    }
}
