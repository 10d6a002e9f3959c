//! `kvrelay sweep`, and that it agrees with the real connector.

use std::fs;
use std::process::{Command, Output};

use pretty_assertions::assert_eq;
use serde_json::{Value, json};
use tempfile::TempDir;

/// One head of 4 channels, K and V, in 16 bits.
const TOKEN_BYTES: u64 = 16;

/// A folder whose `trace.jsonl` has a few growing conversations among prompts that come once.
fn folder() -> TempDir {
    let (mut rng, mut open) = (fastrand::Rng::with_seed(1), vec![Vec::new(); 6]);
    let line = |_| {
        let (mut once, place) = (Vec::new(), rng.usize(..12));
        let ids = open.get_mut(place).unwrap_or(&mut once);
        if ids.len() > 8 {
            ids.clear();
        }
        ids.extend((0..if place < 6 { 1 } else { 5 }).map(|_| rng.u32(..)));
        // Some prompts end at a chunk's end, and the others have a part of one more.
        let rest = [0, 1, 300][rng.usize(..3)];
        let all: Vec<_> = ids.iter().copied().chain((rest > 0).then_some(0)).collect();
        let tokens = ids.len() * 512 + rest;
        format!("{}\n", json!({"input_length": tokens, "output_length": 1, "hash_ids": all}))
    };
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("trace.jsonl"), String::from_iter((0..300).map(line))).unwrap();
    folder
}

fn kvrelay(folder: &TempDir, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvrelay"));
    command.args(arguments.split(' ')).current_dir(folder).output().unwrap()
}

fn text(folder: &TempDir, arguments: &str) -> String {
    let output = kvrelay(folder, arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn report(folder: &TempDir, arguments: &str) -> Value {
    serde_json::from_str(&text(folder, &format!("{arguments} --json"))).unwrap()
}

#[test]
fn it_agrees_with_the_real_connector_to_the_token() {
    let folder = folder();
    let sweep =
        report(&folder, &format!("sweep trace.jsonl --chunks 7,40 --token-bytes {TOKEN_BYTES}"));
    let mut figures = std::collections::BTreeSet::new();
    for capacity in sweep["capacities"].as_array().unwrap() {
        for (policy, served) in capacity["policies"].as_object().unwrap() {
            let extra = json!({"cpu_bytes_to_use": capacity["cpu_bytes_to_use"], "block_size": 512, "eviction_policy": policy});
            let tier =
                json!({"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra});
            let scenario = json!({
                "model": {"name": "thin", "layers": [{"kind": "attention", "kv_heads": 1, "head_dim": 4}]},
                "decode": {"block_size": 64, "prefix_caching": false, "kv_transfer_config": tier},
            });
            fs::write(folder.path().join("scenario.json"), scenario.to_string()).unwrap();
            let run = report(&folder, "run scenario.json --trace trace.jsonl");
            let decode = &run["engines"]["decode"];
            assert_eq!(decode["prompt_tokens"], sweep["prompt_tokens"]);
            assert_eq!(decode["external_kv_transfer"], served["hit_tokens"], "{extra}");
            figures.insert(served["hit_tokens"].as_u64());
        }
    }
    assert!(figures.len() >= 4, "the trace does not tell the policies apart: {figures:?}");
}

#[test]
fn the_table_and_the_plot_go_up_to_room_for_everything() {
    let folder = folder();
    let sweep = report(&folder, "sweep trace.jsonl");
    let capacities = sweep["capacities"].as_array().unwrap();
    assert_eq!(capacities.last().unwrap()["policies"]["lru"], sweep["unlimited"]);

    let table = text(&folder, "sweep trace.jsonl --svg plot.svg");
    let rate = 100.0 * capacities[4]["policies"]["arc"]["hit_rate"].as_f64().unwrap();
    assert!(table.contains("learned") && table.contains(&format!("{rate:.2}%")), "{table}");
    let plot = || fs::read_to_string(folder.path().join("plot.svg")).unwrap();
    assert_eq!(plot().matches("<circle").count(), 3 * capacities.len());

    text(&folder, "sweep trace.jsonl --limit 1 --chunks 3 --policy lru --svg plot.svg");
    assert_eq!((plot().matches("<circle").count(), plot().contains("NaN")), (1, false));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let folder = folder();
    fs::write(folder.path().join("empty"), "").unwrap();
    let short = r#"{"input_length": 513, "output_length": 1, "hash_ids": [1]}"#;
    fs::write(folder.path().join("short"), format!("\n{short}")).unwrap();
    for (arguments, cause) in [
        ("absent", "cannot read absent"),
        ("empty", "has no requests"),
        ("short", "short, line 2"),
        ("trace.jsonl --policy lur", "the nearest is `lru`"),
        ("trace.jsonl --chunks 5,0", "--chunks"),
        ("trace.jsonl --chunks 4000000000 --token-bytes 4000000000", "1 PiB"),
        ("trace.jsonl --svg absent/plot.svg", "cannot write absent/plot.svg"),
        ("trace.jsonl --svg ./trace.jsonl", "the trace itself"),
    ] {
        let output = kvrelay(&folder, &format!("sweep {arguments}"));
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && stderr.contains(cause), "{arguments}: {stderr}");
    }
}
