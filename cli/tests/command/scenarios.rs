//! The example scenarios give their figures. The bytes are worked out here from each model.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::harness::{Folder, TRANSPORTS, assert_figures, example, number, run, with};

const QWEN3_TOKEN: u64 = 28 * kv_bytes(8, 128);
const SMALL_HYBRID_TOKEN: u64 = kv_bytes(2, 16);
const SMALL_HYBRID_STATE: u64 = state_bytes(8 * 16 + 2 * 32, 8 * 16 * 32);

/// K and V of one token in one layer, in bf16.
pub(crate) const fn kv_bytes(heads: u64, head_dim: u64) -> u64 {
    2 * heads * head_dim * 2
}

/// One layer's recurrent state: three bf16 rows of the convolution, and the f32 temporal state.
const fn state_bytes(conv_channels: u64, temporal_elements: u64) -> u64 {
    3 * conv_channels * 2 + temporal_elements * 4
}

#[track_caller]
fn assert_handoff(name: &str, loaded: u64, computed: u64, bytes: u64) {
    for transport in TRANSPORTS {
        let report = run(&example(name, transport)).flawless_report();
        assert_figures(&report, &[(transport, loaded)], computed, bytes);
    }
}

/// vllm#36547: behind an offloading connector, the handoff moved 0 of 38 tokens.
#[test]
fn a_handoff_stacked_with_offloading_moves_the_prompt_however_it_is_stacked() {
    let swap = |stack: &mut Value| {
        stack["kv_connector_extra_config"]["connectors"].as_array_mut().unwrap().reverse();
    };
    let nest = |stack: &mut Value| {
        let children = &mut stack["kv_connector_extra_config"]["connectors"];
        children[1] = json!({
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [children[1]]},
        });
    };
    for transport in TRANSPORTS {
        let dense = example("multi-offload-nixl", transport);
        let restacked = |change: fn(&mut Value)| {
            let mut scenario = dense.clone();
            change(&mut scenario["prefill"]["kv_transfer_config"]);
            change(&mut scenario["decode"]["kv_transfer_config"]);
            scenario
        };
        let hybrid_model = example("hybrid-offload", transport)["model"].take();
        let hybrid = with(dense.clone(), "/model", hybrid_model);
        for (scenario, bytes) in [
            (restacked(swap), 37 * QWEN3_TOKEN),
            (restacked(nest), 37 * QWEN3_TOKEN),
            (dense, 37 * QWEN3_TOKEN),
            (hybrid, 37 * SMALL_HYBRID_TOKEN + SMALL_HYBRID_STATE),
        ] {
            assert_figures(&run(&scenario).flawless_report(), &[(transport, 37)], 7, bytes);
        }
    }
}

#[test]
fn chained_hits() {
    for transport in TRANSPORTS {
        let report = run(&example("chained-hits", transport)).flawless_report();
        let loaded = [("OffloadingConnector", 512), (transport, 1535)];
        assert_figures(&report, &loaded, 601, 2047 * QWEN3_TOKEN);
    }
}

#[test]
fn llama70b_tp4_to_tp1() {
    let transport = TRANSPORTS.last().unwrap();
    let report = run(&example("llama70b-tp4-to-tp1", transport)).flawless_report();
    assert_figures(&report, &[(transport, 3998)], 2, 3998 * 80 * kv_bytes(8, 128));
}

#[test]
fn llama70b_fleet() {
    let transport = TRANSPORTS.last().unwrap();
    let report = run(&example("llama70b-fleet", transport)).flawless_report();
    assert_figures(&report, &[(transport, 11_788_103)], 5897, 11_788_103 * kv_bytes(8, 8));
}

#[test]
fn qwen35_block32_to_block16() {
    let state = state_bytes(2 * 16 * 128 + 64 * 128, 64 * 128 * 128);
    let bytes = 23_992 * 2 * kv_bytes(2, 256) + 8 * 6 * state;
    assert_handoff("qwen35-block32-to-block16", 23_992, 8, bytes);
}

#[test]
fn nemotron_tp4_to_tp1() {
    let (fp8_token, state) =
        (kv_bytes(2, 128) / 2, state_bytes(64 * 64 + 2 * 8 * 128, 64 * 64 * 128));
    assert_handoff("nemotron-tp4-to-tp1", 4999, 1, 4999 * 6 * fp8_token + 23 * state);
}

/// vllm#41974: prefill ranks that nobody read were never released.
#[test]
fn mla_crosses_once_and_every_rank_lets_go() {
    let bytes = 3996 * 27 * 1152;
    for transport in TRANSPORTS {
        let report = run(&example("mla-tp4-to-tp1", transport)).flawless_report();
        assert_figures(&report, &[(transport, 3996)], 4, bytes);
        assert_eq!(number(&report, "/counters/bytes_pulled"), bytes);
    }
}

#[test]
fn mixed_pages() {
    // A later local hit at 512 needs the window's blocks from 256 on.
    let four_layers = 749 / 4 * 584 + 749 / 128 * 584 + 749 / 4 * 132 + (749 - 256) * 584;
    assert_handoff("mixed-pages", 1498, 2, 2 * 4 * four_layers);
}

#[test]
fn everything_differs() {
    // Each of the decoder's six tensor-parallel ranks has a copy of the one group's B and C.
    let state = state_bytes(24 * 16 + 6 * 2 * 32, 24 * 16 * 32);
    // The window starts at 800, in a block that starts at 768.
    let three_layers = (999 - 768 + 999) * kv_bytes(12, 32) + state;
    assert_handoff("everything-differs", 2997, 3, 3 * 3 * three_layers);
}

#[test]
fn window_edges() {
    // Each window comes with the 128 tokens before the end of the prompt's whole blocks of 32.
    let windows: u64 = [142, 158, 254, 255, 383].map(|tokens| 128 + tokens % 32).iter().sum();
    assert_handoff("window-edges", 1192, 5, (1192 + windows) * kv_bytes(4, 16));
}

#[test]
fn drafter_hybrid() {
    // The drafter's layer moves with the model's, and the three speculative conv rows do not.
    let state = state_bytes(2 * 4 * 16 + 8 * 16, 8 * 16 * 16);
    let bytes = 2714 * 2 * kv_bytes(4, 32) + 3 * 3 * state;
    for transport in TRANSPORTS {
        let report = run(&example("drafter-hybrid", transport)).flawless_report();
        assert_figures(&report, &[(transport, 2714)], 3, bytes);
        let drafts = ["/drafts_accepted", "/drafts_rejected"].map(|count| number(&report, count));
        assert_eq!(drafts, [20, 15]);
    }
}

#[test]
fn context_parallel() {
    // Each token is on two of the decoder's six ranks.
    assert_handoff("context-parallel", 2257, 3, 2257 * 2 * 1152 * 2);
}

#[test]
fn chunked_local() {
    // The decoder resumes after 511, 512, 513 and 1,699 tokens, and its chunks have 512.
    let in_last_chunks = 511 + 1 + 1699 % 512;
    assert_handoff("chunked-local", 3235, 4, (3235 + 3 * in_last_chunks) * kv_bytes(8, 16));
}

#[test]
fn hybrid_offload_resumes_at_the_last_snapshot() {
    // One is taken at the end of the first prompt, and one at each logical block of 144 tokens.
    let scenario = example("hybrid-offload", "TcpConnector");
    let shorter = with(scenario.clone(), "/workload/requests/1/prompt_tokens", json!(990));
    for (scenario, tokens, snapshot) in [(scenario, 2100, 1000), (shorter, 1990, 6 * 144)] {
        assert_figures(
            &run(&scenario).flawless_report(),
            &[("OffloadingConnector", snapshot)],
            tokens - snapshot,
            snapshot * SMALL_HYBRID_TOKEN + SMALL_HYBRID_STATE,
        );
    }
}

#[test]
fn refused_dtype() {
    let folder = Folder::new(example("refused-dtype", "TcpConnector"));
    for command in ["run scenario.json --json", "check scenario.json --json"] {
        folder
            .kvrelay(command)
            .assert_refused(&["the dtype is bf16 on the prefiller and fp8 on the decoder"]);
    }
}

#[test]
fn a_person_gets_the_same_figures_as_a_table() {
    let outcome = Folder::new(example("window-edges", "TcpConnector")).kvrelay("run scenario.json");
    let words = outcome.text().split_whitespace().collect::<Vec<_>>().join(" ");
    for row in [
        "prefill decode prompt tokens 1,197 1,197 local compute 1,197 5",
        "external KV transfer 0 1,192 TcpConnector 0 1,192",
        "5 completed, 0 aborted, 0 failed",
        "503,808 verified, 0 wrong",
    ] {
        assert!(words.contains(row), "{row}: {}", outcome.text());
    }
}
