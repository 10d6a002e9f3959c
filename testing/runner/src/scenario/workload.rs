//! A scenario's requests and faults.

use std::time::Duration;

use kvrelay::config::{Bounded, Seconds};
use kvrelay_testing_engine::{Side, mix};
use kvrelay_testing_model::{Tokens, one};
use serde::{Deserialize, Serialize};

const VOCABULARY: u64 = 1 << 17;

type Repeats = Bounded<1, 1_000_000_000>;

/// A prompt as the seeds from which its tokens are generated, which is short enough to send to a
/// replica.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PromptSeeds {
    pub(crate) len: u32,
    /// Each seed gives this many tokens.
    run: u32,
    seeds: Vec<u64>,
}

/// Keeps the token streams of different origins apart.
#[derive(Clone, Copy)]
enum Origin {
    Numbered = 1,
    Unique,
    Trace,
}

fn seed(origin: Origin, number: u64) -> u64 {
    mix(mix(origin as u64) ^ number)
}

impl PromptSeeds {
    pub(super) fn of_trace(len: u32, run: u32, hash_ids: &[u64]) -> Self {
        Self { len, run, seeds: hash_ids.iter().map(|id| seed(Origin::Trace, *id)).collect() }
    }

    pub(crate) fn tokens(&self) -> Vec<u32> {
        let mut tokens = Vec::with_capacity(self.len as usize);
        for seed in &self.seeds {
            let count = self.run.min(self.len - tokens.len() as u32);
            tokens.extend(
                (0..count).map(|place| (mix(seed.wrapping_add(place.into())) % VOCABULARY) as u32),
            );
        }
        tokens
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
enum Route {
    #[default]
    Both,
    Decode,
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a request")]
struct RequestSpec {
    prompt_tokens: Tokens,
    #[serde(default = "Tokens::of::<1>")]
    output_tokens: Tokens,
    #[serde(default = "Repeats::of::<1>")]
    count: Repeats,
    #[serde(default)]
    route: Route,
    cache_salt: Option<String>,
    text: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    Kill,
    Restart,
    Freeze,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a fault")]
pub(crate) struct Fault {
    pub(crate) after_requests: u64,
    pub(crate) action: Action,
    pub(crate) engine: Side,
    #[serde(default)]
    pub(crate) replica: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) seconds: Option<Seconds>,
    /// Delays the fault until half of a read from or by that replica has landed.
    #[serde(default)]
    pub(crate) during_read: bool,
}

/// One request of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PlannedRequest {
    pub(crate) text: PromptSeeds,
    pub(crate) output_tokens: u32,
    pub(crate) salt: Option<String>,
    pub(crate) prefill: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a workload")]
pub(crate) struct Workload {
    pub(crate) concurrency: Bounded<1, 100_000>,
    max_output_tokens: Option<Tokens>,
    requests: Vec<RequestSpec>,
    #[cfg_attr(feature = "schemars", schemars(range(min = 0, max = 1)))]
    pub(crate) abort_fraction: f64,
    pub(crate) seed: u64,
    pub(crate) faults: Vec<Fault>,
    stall_seconds: Option<Seconds>,
    #[serde(skip)]
    pub(super) trace: Option<Vec<PlannedRequest>>,
    #[serde(skip)]
    pub(super) limit: Option<u64>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            concurrency: one(),
            max_output_tokens: None,
            requests: Vec::new(),
            abort_fraction: 0.0,
            seed: 0,
            faults: Vec::new(),
            stall_seconds: None,
            trace: None,
            limit: None,
        }
    }
}

impl Workload {
    pub(crate) fn len(&self) -> u64 {
        let listed = || self.requests.iter().map(|request| request.count.get()).sum();
        self.trace
            .as_ref()
            .map_or_else(listed, |trace| trace.len() as u64)
            .min(self.limit.unwrap_or(u64::MAX))
    }

    /// How long an engine waits for something to move before it gives up.
    pub(crate) fn stall(&self) -> Duration {
        self.stall_seconds.map_or(Duration::from_secs(90), Seconds::get)
    }

    /// The longest prompt, and the longest request with its output, that `side` sees.
    pub(crate) fn longest(&self, side: Side) -> Option<(u32, u32)> {
        let seen = |request: &&RequestSpec| side == Side::Decode || request.route == Route::Both;
        let sizes: Vec<_> = match &self.trace {
            Some(trace) => {
                trace.iter().map(|request| (request.text.len, request.output_tokens)).collect()
            }
            None => self
                .requests
                .iter()
                .filter(seen)
                .map(|request| (request.prompt_tokens.get_u32(), request.output_tokens.get_u32()))
                .collect(),
        };
        let output = |tokens| if side == Side::Decode { self.cap(tokens) } else { 0 };
        sizes
            .into_iter()
            .map(|(prompt, tokens)| (prompt, prompt + output(tokens)))
            .reduce(|a, b| (a.0.max(b.0), a.1.max(b.1)))
    }

    pub(crate) fn requests(&self) -> impl Iterator<Item = PlannedRequest> {
        let specs = self.requests.iter().filter(|_| self.trace.is_none());
        let listed = specs
            .flat_map(|spec| std::iter::repeat_n(spec, spec.count.get() as usize))
            .zip(0..)
            .map(|(spec, index)| {
                let unique = || seed(Origin::Unique, mix(self.seed) ^ index);
                let len = spec.prompt_tokens.get_u32();
                PlannedRequest {
                    text: PromptSeeds {
                        len,
                        run: len,
                        seeds: vec![
                            spec.text.map_or_else(unique, |number| seed(Origin::Numbered, number)),
                        ],
                    },
                    output_tokens: spec.output_tokens.get_u32(),
                    salt: spec.cache_salt.clone(),
                    prefill: spec.route == Route::Both,
                }
            });
        let all = self.trace.iter().flatten().cloned().chain(listed).take(self.len() as usize);
        all.map(|request| PlannedRequest {
            output_tokens: self.cap(request.output_tokens),
            ..request
        })
    }

    fn cap(&self, output_tokens: u32) -> u32 {
        self.max_output_tokens.map_or(output_tokens, |most| output_tokens.min(most.get_u32()))
    }
}
