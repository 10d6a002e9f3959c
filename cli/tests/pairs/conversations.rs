//! Three turns of a conversation compute each token once, on any pair.

use serde_json::{Value, json};

use crate::layers::Needs;
use crate::{Case, for_each_seed};

const TURNS: u32 = 3;

impl Case {
    /// A workload, and the most tokens that its turns compute if each resumes at the last reply's end.
    fn conversation(&mut self) -> (Value, u32) {
        let [prompt, reply] = self.lengths().map(|tokens| tokens.min(150));
        let more = self.rng.u32(..20);
        let request = json!({"prompt_tokens": prompt, "output_tokens": reply, "turns": TURNS, "turn_tokens": more});
        (json!({"requests": [request]}), prompt + (TURNS - 1) * (more + 1))
    }

    fn converse_through(mut self, tier: &str, mut keys: Value) {
        // No tier keeps a ring, so its hits end earlier.
        if self.pair.needs.iter().any(|needs| matches!(needs, Needs::Ring(_))) {
            return;
        }
        (keys["block_size"], keys["offload_prompt_only"]) = (self.pair.chunk.into(), false.into());
        let tier = json!({"kv_connector": tier, "kv_connector_extra_config": keys});
        let mut scenario = self.with_tier(self.pair.decode.clone(), tier, &[]);
        let most;
        (scenario["workload"], most) = self.conversation();
        self.expect(&scenario, 1..=most);
    }

    fn converse_over(mut self, connector: &str) {
        let (workload, most) = self.conversation();
        let mut scenario = json!({"model": self.pair.model, "prefill": self.pair.prefill, "decode": self.pair.decode, "workload": workload});
        for side in ["prefill", "decode"] {
            let keys = json!({"bidirectional_kv_xfer": true, "kv_recompute_threshold": 0, "lookup_timeout_s": 60});
            scenario[side]["kv_transfer_config"] =
                json!({"kv_connector": connector, "kv_connector_extra_config": keys});
        }
        let report = self.expect(&scenario, TURNS..=TURNS);
        let computed = report.engines.prefill.map(|usage| usage.local_compute);
        // A prompt of one token is not handed off, so its decoder keeps nothing.
        let is_handed_off = scenario["workload"]["requests"][0]["prompt_tokens"] != 1;
        assert!(
            computed <= Some(most.into()) || !is_handed_off,
            "seed {}: {computed:?} of {most}\n{scenario}",
            self.seed
        );
    }
}

#[test]
fn from_offload() {
    for_each_seed(150, |case| {
        case.converse_through("OffloadingConnector", json!({"cpu_bytes_to_use": 1e9}))
    });
}

#[test]
fn from_a_store() {
    for_each_seed(60, |case| {
        let folder = tempfile::tempdir().unwrap();
        case.converse_through(
            "StoreConnector",
            json!({"url": folder.path(), "lookup_timeout_s": 60}),
        );
    });
}

#[test]
fn from_the_decoder_over_tcp() {
    for_each_seed(100, |case| case.converse_over("TcpConnector"));
}

#[cfg(feature = "nixl")]
#[test]
fn from_the_decoder_over_nixl() {
    for_each_seed(10, |case| case.converse_over("NixlConnector"));
}
