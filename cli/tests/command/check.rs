//! `kvrelay check` shows the plan.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::harness::{Folder, example, number, with};
use crate::scenarios::kv_bytes;

fn plan(scenario: &Value) -> Value {
    Folder::new(scenario).kvrelay("check scenario.json --json").json()
}

fn llama() -> Value {
    example("llama70b-tp4-to-tp1", "TcpConnector")
}

#[test]
fn one_decode_rank_reads_two_heads_from_each_of_four() {
    let plan = plan(&llama());
    assert_eq!(plan["bytes"], 1999 * 80 * kv_bytes(8, 128));
    assert_eq!(plan["ranks"].as_array().unwrap().len(), 1);
    let reads = plan["ranks"][0]["reads"].as_array().unwrap().iter();
    let found = reads.map(|read| json!([read["prefill_rank"], read["shards"], read["bytes"]]));
    let expected = (0..4).map(|rank| {
        let shards = json!([{
            "layers": [{"start": 0, "end": 80}],
            "parts": ["k", "v"],
            "heads": {"start": 2 * rank, "end": 2 * rank + 2},
        }]);
        json!([rank, shards, 1999 * 80 * kv_bytes(2, 128)])
    });
    assert_eq!(Value::from_iter(found), Value::from_iter(expected));
}

#[test]
fn the_figures_follow_the_prompt_length_asked_for() {
    let plan = Folder::new(llama()).kvrelay("check scenario.json --json --tokens 17").json();
    assert_eq!(plan["bytes"], 16 * 80 * kv_bytes(8, 128));
}

#[test]
fn nemotron_has_131_and_261_kernel_blocks_to_a_logical_one() {
    let plan = plan(&example("nemotron-tp4-to-tp1", "TcpConnector"));
    let sizes = ["prefill", "decode"].map(|side| {
        ["kernel_blocks_per_logical", "logical_block_size"]
            .map(|figure| number(&plan[side], &format!("/{figure}")))
    });
    assert_eq!(sizes, [[131, 131 * 16], [261, 261 * 16]]);
}

#[test]
fn only_unlike_pages_are_reshaped() {
    let alike = with(llama(), "/prefill/tp", json!(1));
    let transposed = with(alike.clone(), "/decode/layout", json!("k_transposed"));
    for (scenario, reshape, words) in
        [(alike, false, "with no reshaping"), (transposed, true, "reshaped on the decoder")]
    {
        assert_eq!(plan(&scenario)["reshape"], reshape);
        assert!(Folder::new(scenario).kvrelay("check scenario.json").text().contains(words));
    }
}

#[test]
fn a_person_gets_the_plan_in_words() {
    for (name, words) in [
        ("llama70b-tp4-to-tp1", "The engines pair. A prompt of 2,000 tokens moves 624.69 MiB"),
        ("llama70b-tp4-to-tp1", "from prefill rank 3: 156.17 MiB"),
        ("llama70b-tp4-to-tp1", "heads 6-7 of k, v in layers 0-79"),
        ("nemotron-tp4-to-tp1", "blocks of 16 tokens, 261 to a logical block of 4176"),
        ("hybrid-offload", "there is nothing to pair"),
    ] {
        let outcome = Folder::new(example(name, "TcpConnector")).kvrelay("check scenario.json");
        assert!(outcome.text().contains(words), "{words}: {}", outcome.text());
    }
}

#[test]
fn a_pool_far_larger_than_memory_is_checked_but_not_run() {
    let blocks: u64 = 20_000_000;
    let huge = with(llama(), "/decode/num_blocks", json!(blocks));
    assert_eq!(plan(&huge)["decode"]["pool_bytes"], blocks * 16 * 80 * kv_bytes(8, 128));
    Folder::new(huge)
        .kvrelay("run scenario.json --json")
        .assert_refused(&["decode.num_blocks is 20000000", "this machine has"]);
}

#[test]
fn a_published_model_is_checked_from_the_command_line() {
    let config = include_str!("../../../examples/models/llama-3.1-70b.json");
    let folder = Folder::new("").with_file("config.json", config);
    let check =
        |engines: &str| folder.kvrelay(&format!("check --model config.json {engines} --json"));
    let plan = check("--prefill tp=4,block_size=32 --decode tp=1,block_size=16").json();
    assert_eq!(
        [number(&plan, "/prefill/block_size"), number(&plan, "/decode/block_size")],
        [32, 16]
    );
    assert_eq!(plan["bytes"], 1999 * 80 * kv_bytes(8, 128));
    check("--prefill tp=3").assert_refused(&["prefill", "kv_heads is 8 and tp is 3"]);
    check("--decode blocksize=16").assert_refused(&["decode.blocksize", "`block_size`"]);
}
