//! A warning that every request repeats is limited in the log, and counted in a metric.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use crate::harness::Folder;
use crate::metrics::get;

#[test]
fn of_thirty_failed_saves_ten_are_logged_and_twenty_are_counted() {
    // One chunk takes 4 MiB, so no save fits.
    let keys = json!({"url": "kv", "max_bytes": 4 << 20});
    let folder = Folder::new(json!({
        "model": {"name": "wide", "layers": [{"kind": "attention", "kv_heads": 32, "head_dim": 128}]},
        "decode": {"kv_transfer_config": {"kv_connector": "StoreConnector", "kv_connector_extra_config": keys}},
        "workload": {"requests": [{"prompt_tokens": 257, "count": 30}]},
    }));
    let mut command = folder.command("run scenario.json --metrics 127.0.0.1:0 --metrics-wait 120");
    command.env_remove("KVRELAY_LOG").stdout(Stdio::null()).stderr(Stdio::piped());
    let mut run = command.spawn().unwrap();
    let mut log = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    let url = log.next().unwrap();
    let lines: Vec<_> = log.by_ref().take_while(|line| !line.contains("a last scrape")).collect();
    let address = url.trim_start_matches("metrics: http://").trim_end_matches("/metrics");
    let scrape = get(address, "/metrics");
    assert!(run.wait().unwrap().success());

    let warnings: Vec<_> = lines.iter().filter(|line| line.contains("a job failed")).collect();
    assert!(warnings.len() == 10 && warnings[9].contains("muted_for_s"), "{lines:#?}");
    let counted = |line: &str| {
        line.starts_with("kvrelay_log_messages_suppressed_total{") && line.ends_with("} 20")
    };
    assert!(scrape.lines().any(counted), "{scrape}");
}
