//! A scenario's requests and faults.

use std::time::Duration;

use kvrelay::config::{Bounded, Seconds};
use kvrelay::{MAX_TOKENS, Result, ensure};
use kvrelay_testing_engine::{Side, Turn, mix};
use kvrelay_testing_model::{Tokens, one};
use serde::{Deserialize, Serialize};

const VOCABULARY: u64 = 1 << 17;

type Repeats = Bounded<1, 1_000_000_000>;
type Turns = Bounded<1, 1_000_000>;
type TokensOrNone = Bounded<0, { MAX_TOKENS as u64 }>;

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
    Turn,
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
    /// Makes it a conversation. Each further prompt is the last one, its output, and turn_tokens more.
    #[serde(default = "Turns::of::<1>")]
    turns: Turns,
    #[serde(default = "TokensOrNone::of::<0>")]
    turn_tokens: TokensOrNone,
    /// The next turn replaces so many of the reply's last tokens.
    #[serde(default = "TokensOrNone::of::<0>")]
    edit_reply: TokensOrNone,
}

/// Where a request stands in its conversation. The default is a request on its own.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Conversation {
    earlier_turns: u32,
    later_turns: u32,
    reply_tokens: u32,
    edited_tokens: u32,
    turn_tokens: u32,
    /// Gives the new tokens of each turn.
    seed: u64,
}

impl Conversation {
    /// What each turn so far has added to the first prompt.
    pub(crate) fn turns(self) -> impl Iterator<Item = Turn> {
        (1..=self.earlier_turns).map(move |turn| {
            let len = self.edited_tokens + self.turn_tokens;
            let seeds = vec![seed(Origin::Turn, self.seed ^ mix(turn.into()))];
            let mut tokens = PromptSeeds { len, run: len, seeds }.tokens();
            // The model samples within the vocabulary, so an edit always changes the token.
            for token in &mut tokens[..self.edited_tokens as usize] {
                *token += VOCABULARY as u32;
            }
            Turn { answered: self.reply_tokens - self.edited_tokens, tokens }
        })
    }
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
    pub(crate) conversation: Conversation,
}

impl PlannedRequest {
    pub(crate) fn next_turn(mut self) -> Option<Self> {
        self.conversation.later_turns = self.conversation.later_turns.checked_sub(1)?;
        self.conversation.earlier_turns += 1;
        Some(self)
    }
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
    pub(super) fn check(&self) -> Result<()> {
        for (index, request) in self.requests.iter().enumerate() {
            let (edited, output) = (request.edit_reply.get(), request.output_tokens.get());
            ensure!(
                edited <= output,
                Config,
                "workload.requests[{index}].edit_reply: {edited} is more than the {output} output_tokens"
            );
            let last = self.last_prompt(request);
            ensure!(
                last <= MAX_TOKENS.into(),
                Config,
                "workload.requests[{index}].turns: the last prompt would have {last} tokens, and the most is {MAX_TOKENS}"
            );
        }
        Ok(())
    }

    fn last_prompt(&self, request: &RequestSpec) -> u64 {
        let each = u64::from(self.cap(request.output_tokens.get_u32())) + request.turn_tokens.get();
        request.prompt_tokens.get() + (request.turns.get() - 1) * each
    }

    /// The number of requests. Each turn of a conversation is one.
    pub(crate) fn len(&self) -> u64 {
        let each = self.requests.iter().map(|request| request.count.get() * request.turns.get());
        let listed = || each.fold(0, u64::saturating_add);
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
                .map(|request| (self.last_prompt(request) as u32, request.output_tokens.get_u32()))
                .collect(),
        };
        let output = |tokens| if side == Side::Decode { self.cap(tokens) } else { 0 };
        sizes
            .into_iter()
            .map(|(prompt, tokens)| (prompt, prompt + output(tokens)))
            .reduce(|a, b| (a.0.max(b.0), a.1.max(b.1)))
    }

    /// The requests in order. Of a conversation, only the first turn is among them.
    pub(crate) fn requests(&self) -> impl Iterator<Item = PlannedRequest> {
        let specs = self.requests.iter().filter(|_| self.trace.is_none());
        let listed = specs
            .flat_map(|spec| std::iter::repeat_n(spec, spec.count.get() as usize))
            .zip(0..)
            .map(|(spec, index)| {
                let unique = || seed(Origin::Unique, mix(self.seed) ^ index);
                let len = spec.prompt_tokens.get_u32();
                let seed = spec.text.map_or_else(unique, |number| seed(Origin::Numbered, number));
                let reply_tokens = self.cap(spec.output_tokens.get_u32());
                PlannedRequest {
                    text: PromptSeeds { len, run: len, seeds: vec![seed] },
                    conversation: Conversation {
                        earlier_turns: 0,
                        later_turns: spec.turns.get_u32() - 1,
                        reply_tokens,
                        edited_tokens: spec.edit_reply.get_u32().min(reply_tokens),
                        turn_tokens: spec.turn_tokens.get_u32(),
                        seed,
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
