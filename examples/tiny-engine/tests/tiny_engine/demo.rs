//! The short demo, and the same question put to `transformers`.

use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::{FOLDER, tiny_engine};

fn compare_with_transformers(report: &[u8]) -> Output {
    let python = env::var_os("KVRELAY_PYTHON")
        .expect("set KVRELAY_PYTHON to a Python that has torch and transformers");
    let mut child = Command::new(python)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/compare.py"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("KVRELAY_PYTHON cannot be run");
    child.stdin.take().unwrap().write_all(report).unwrap();
    child.wait_with_output().unwrap()
}

/// The command lines that have `text` in them.
fn processes_with(text: &str) -> Vec<String> {
    let line = |entry: fs::DirEntry| fs::read_to_string(entry.path().join("cmdline")).ok();
    let lines = fs::read_dir("/proc").unwrap().flatten().filter_map(line);
    lines.filter(|line| line.contains(text)).collect()
}

#[test]
fn three_ways_give_the_answer_of_transformers() {
    let scratch = tempfile::tempdir().unwrap();
    let mut demo = tiny_engine(&FOLDER);
    let output = demo.args(["demo", "--short", "--json"]).env("TMPDIR", scratch.path()).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // Each engine's command line names its store, which lay in `scratch`.
    assert_eq!(processes_with(scratch.path().to_str().unwrap()), [""; 0]);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let prompt = report["prompt"].as_array().unwrap().len();
    let whole_chunks = (prompt - 1).min(prompt / 16 * 16);
    for (way, loaded, by_connector) in [
        ("cold", 0, json!({})),
        ("handoff", prompt - 1, json!({"TcpConnector": prompt - 1})),
        ("store", whole_chunks, json!({"StoreConnector": whole_chunks})),
    ] {
        let counts = ["prompt_tokens", "local_compute", "external_kv_transfer", "by_connector"];
        let expected = [json!(prompt), json!(prompt - loaded), json!(loaded), by_connector];
        assert_eq!(counts.map(|count| report[way][count].clone()), expected, "{way}");
        // The year is only in the document, whose KV was loaded and not computed.
        assert!(report[way]["text"].as_str().unwrap().contains("1874"), "{}", report[way]);
        assert!(report[way]["ttft_ms"].is_f64());
    }

    let verdict = compare_with_transformers(&output.stdout);
    assert!(verdict.status.success(), "{}", String::from_utf8_lossy(&verdict.stderr));
    print!("{}", String::from_utf8_lossy(&verdict.stdout));
}
