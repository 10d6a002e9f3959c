//! Any prefiller pairs with any decoder: seeded random models and engines, with prompts and local
//! hits on and around every boundary, checked against the reference engine's own indexing.
//!
//! `KVRELAY_PAIRS` sets how many each test draws, and `KVRELAY_FIRST_SEED` where it starts.

mod conversations;
mod draw;
mod hits;
mod layers;

use std::ops::RangeInclusive;

use draw::{Pair, divisors, pick};
use fastrand::Rng;
use kvrelay::registry::Registry;
use kvrelay_handoff as _;
#[cfg(feature = "nixl")]
use kvrelay_nixl as _;
use kvrelay_offload as _;
use kvrelay_store as _;
use kvrelay_testing::{Launcher, RunReport, Scenario, check, run};
use serde_json::{Value, json};

const LONGEST_PROMPT: u32 = 400;

fn for_each_seed(default_count: u64, case: impl Fn(Case)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("a number"));
    let first = number("KVRELAY_FIRST_SEED").unwrap_or(0);
    for seed in first..first + number("KVRELAY_PAIRS").unwrap_or(default_count) {
        case(Case::draw(seed));
    }
}

struct Case {
    seed: u64,
    rng: Rng,
    pair: Pair,
    /// The prefiller's and the decoder's.
    logical_blocks: [u32; 2],
}

fn parse(seed: u64, scenario: &Value) -> Scenario {
    Scenario::from_json(&scenario.to_string())
        .unwrap_or_else(|error| panic!("seed {seed}: {error}\n{scenario}"))
}

impl Case {
    fn draw(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut pair = Pair::draw(&mut rng);
        let bare = json!({"model": pair.model, "prefill": pair.prefill, "decode": pair.decode});
        let plan = check(&parse(seed, &bare), &Registry::default(), Some(LONGEST_PROMPT));
        let plan = plan.unwrap_or_else(|error| {
            panic!("seed {seed}: a valid pair is refused: {error}\n{bare}")
        });
        let summaries = [plan.prefill.unwrap(), plan.decode];
        for (engine, summary) in [&mut pair.prefill, &mut pair.decode].into_iter().zip(&summaries) {
            pair.boundaries.extend([summary.block_size, summary.logical_block_size]);
            // In a block that a recurrent state has enlarged, a rank's run may span kernel blocks.
            let kernels = pick(&mut rng, &divisors(summary.kernel_blocks_per_logical));
            engine["cp_interleave"] = (summary.cp_interleave * kernels).into();
        }
        let logical_blocks = summaries.map(|summary| summary.logical_block_size);
        Self { seed, rng, pair, logical_blocks }
    }

    /// Prompt lengths on and around sums of the pair's boundaries.
    fn lengths<const N: usize>(&mut self) -> [u32; N] {
        let mut boundaries = [&self.pair.boundaries[..], &[self.pair.chunk]].concat();
        boundaries.retain(|size| *size < LONGEST_PROMPT);
        std::array::from_fn(|_| {
            let rng = &mut self.rng;
            let boundary =
                pick(rng, &boundaries) * rng.u32(1..4) + pick(rng, &boundaries) * rng.u32(0..2);
            (boundary + rng.u32(0..4)).saturating_sub(1).clamp(1, LONGEST_PROMPT)
        })
    }

    fn offload(&self) -> Value {
        json!({"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 1e9, "block_size": self.pair.chunk}})
    }

    /// Runs `scenario`, and expects its decoder to compute `computed` prompt tokens.
    fn expect(&self, scenario: &Value, computed: RangeInclusive<u32>) -> RunReport {
        let report = run(
            &parse(self.seed, scenario),
            &Launcher::threads(Registry::linked().unwrap()),
            |_| {},
        );
        let report = report.unwrap_or_else(|error| {
            panic!("seed {}: a valid pair is refused: {error}\n{scenario}", self.seed)
        });
        let context = || format!("seed {}\n{scenario}\n{report:#?}", self.seed);
        assert!(report.is_ok(), "{}", context());
        let found = report.engines.decode.local_compute as u32;
        assert!(computed.contains(&found), "{found} computed, not {computed:?}: {}", context());
        let mishaps = [
            report.failed_loads,
            report.leases_expired,
            report.saves_dropped,
            report.remote_prefills_missed,
            report.counter("jobs_failed"),
        ];
        assert_eq!(mishaps, [0; 5], "{}", context());
        // The engines verify what they lacked, so this says that nothing else was loaded.
        assert!(
            self.pair.opaque || report.counter("bytes_loaded") == report.bytes_verified,
            "{}",
            context()
        );
        report
    }

    /// Enough for several steps with drafts, if the model has a drafter.
    fn output_tokens(&mut self) -> u32 {
        self.rng.u32(1..if self.pair.drafter { 12 } else { 4 })
    }

    /// One engine with a tier and no prefix cache, which serves `prompts` of one text.
    fn with_tier(&mut self, mut engine: Value, tier: Value, prompts: &[u32]) -> Value {
        (engine["prefix_caching"], engine["kv_transfer_config"]) = (false.into(), tier);
        // Without a drafter, a recurrent model's last state serves if nothing was generated.
        let output = if self.pair.drafter { self.output_tokens() } else { 1 };
        let request = |tokens| json!({"prompt_tokens": tokens, "text": 1, "output_tokens": output});
        let requests: Vec<_> = prompts.iter().map(request).collect();
        json!({"model": self.pair.model, "decode": engine, "workload": {"requests": requests}})
    }

    /// The first prompt goes past the prefiller and leaves a local hit for the others.
    fn hand_off(mut self, connector: &str) {
        let [local, prompts @ ..] = self.lengths::<4>();
        let mut requests = vec![json!({"prompt_tokens": local, "text": 1, "route": "decode"})];
        requests.extend(prompts.map(|tokens| json!({"prompt_tokens": tokens, "text": pick(&mut self.rng, &[1, 1, 2]), "output_tokens": self.output_tokens()})));

        let mut scenario = json!({"model": self.pair.model, "prefill": self.pair.prefill, "decode": self.pair.decode, "workload": {"requests": requests}});
        let mode = pick(&mut self.rng, &["pull", "push"]);
        // Without a pause, a prefill would mostly end before its decoder has found it.
        scenario["prefill"]["step_ms"] = u32::from(mode == "push" && self.rng.u8(..3) == 0).into();
        for side in ["prefill", "decode"] {
            let handoff = json!({"kv_connector": connector, "kv_connector_extra_config": {"transfer_mode": mode}});
            let stack = |children: [Value; 2]| json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}});
            scenario[side]["kv_transfer_config"] = match self.rng.u8(..4) {
                0 => stack([self.offload(), handoff]),
                1 => stack([handoff, self.offload()]),
                _ => handoff,
            };
        }
        let computed = local - self.pair.hit_without_kv(local) + prompts.len() as u32;
        self.expect(&scenario, computed..=computed);
    }
}

#[test]
fn over_tcp_the_decoder_computes_one_token_of_each_prompt() {
    for_each_seed(300, |case| case.hand_off("TcpConnector"));
}

#[cfg(feature = "nixl")]
#[test]
fn over_nixl_the_decoder_computes_one_token_of_each_prompt() {
    for_each_seed(24, |case| case.hand_off("NixlConnector"));
}

#[test]
fn offload_serves_all_that_it_can_of_an_earlier_prompt() {
    for_each_seed(300, |mut case| {
        let [first, more] = case.lengths();
        let prompts = [first, first + more];
        let scenario = case.with_tier(case.pair.decode.clone(), case.offload(), &prompts);
        let hit = case.pair.tier_hit(first, first + more, case.logical_blocks[1]);
        let total = 2 * first + more - case.pair.hit_without_kv(first);
        case.expect(&scenario, total - hit.end()..=total - hit.start());
    });
}

#[test]
fn a_store_that_one_engine_has_written_serves_the_other() {
    for_each_seed(150, |mut case| {
        let ([first, more], folder) = (case.lengths(), tempfile::tempdir().unwrap());
        // A busy machine must not turn a hit into a miss.
        let keys =
            json!({"url": folder.path(), "block_size": case.pair.chunk, "lookup_timeout_s": 60});
        let store = json!({"kv_connector": "StoreConnector", "kv_connector_extra_config": keys});

        let writing = case.with_tier(case.pair.prefill.clone(), store.clone(), &[first]);
        let computed = first - case.pair.hit_without_kv(first);
        case.expect(&writing, computed..=computed);

        let prompt = first + more;
        let reading = case.with_tier(case.pair.decode.clone(), store, &[prompt]);
        let hit = case.pair.tier_hit(first, prompt, case.logical_blocks[0]);
        case.expect(&reading, prompt - hit.end()..=prompt - hit.start());
    });
}

#[test]
fn the_first_seeds_draw_every_feature() {
    let pairs: Vec<_> = (0..150).map(|seed| Pair::draw(&mut Rng::with_seed(seed))).collect();
    let count = |wanted: &dyn Fn(&Pair) -> bool| pairs.iter().filter(|pair| wanted(pair)).count();
    for key in ["chunk", "sinks", "period", "tokens_per_state", "conv_kernel", "speculative_tokens"]
    {
        assert!(count(&|pair| pair.model.to_string().contains(key)) >= 10, "{key}");
    }
    assert!(count(&|pair| pair.prefill["dcp"] != pair.decode["dcp"]) >= 20);
    assert!(count(&|pair| pair.prefill["dcp"] != 1 && pair.decode["dcp"] != 1) >= 10);
    assert!(count(&|pair| pair.decode["opaque_layers"] != json!([])) >= 5);
}
