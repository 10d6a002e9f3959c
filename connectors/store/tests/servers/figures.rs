//! What one engine writes, an engine of another shape reads.

use kvrelay_testing::RunReport;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::rig::{Cluster, S3, Server, Valkey};
use crate::{loaded, run, scenario, store};

const WRITE: &str = include_str!("../../../../examples/scenarios/store-write.json");
const READ: &str = include_str!("../../../../examples/scenarios/store-read.json");
/// The bytes of one token in one attention layer.
const TOKEN_BYTES: u64 = 8 * 2 * 64 * 2;

/// The two examples, with `extra` layers after their four of full attention.
fn write_then_read(url: &str, extra: Option<Value>) -> [RunReport; 2] {
    [WRITE, READ].map(|text| {
        let mut scenario: Value = serde_json::from_str(text).unwrap();
        scenario["model"]["layers"].as_array_mut().unwrap().extend(extra.clone());
        scenario["decode"]["kv_transfer_config"]["kv_connector_extra_config"] =
            json!({"url": url, "io_timeout_s": 60});
        run(scenario)
    })
}

fn figures(report: &RunReport) -> [u64; 5] {
    let [saved, objects] = ["bytes_saved", "objects_written"].map(|name| report.counter(name));
    [loaded(report), report.engines.decode.local_compute, report.bytes_verified, saved, objects]
}

fn gives_the_figures(url: impl Fn(&str) -> String) {
    let full = 1792 * 4 * TOKEN_BYTES;
    let [write, read] = write_then_read(&url("dense"), None);
    assert_eq!(figures(&write), [0, 2000, 0, full, 7 * 4]);
    assert_eq!(figures(&read), [1792, 208, full, 0, 0]);
    assert!(read.counter("store_bytes_read") < full * 101 / 100, "{read:#?}");

    let window =
        json!({"kind": "attention", "kv_heads": 8, "head_dim": 64, "window": 128, "count": 4});
    let [write, read] = write_then_read(&url("window"), Some(window));
    assert_eq!(figures(&write), [0, 2000, 0, full + 7 * 128 * 4 * TOKEN_BYTES, 7 * 4 * 2]);
    assert_eq!(figures(&read), [1792, 208, full + 128 * 4 * TOKEN_BYTES, 0, 0]);

    // Objects of 9.4 MiB, which take many reads, in rows that end inside a checksum's segment.
    let layers = json!([{"kind": "attention", "kv_heads": 6, "head_dim": 100, "count": 16}]);
    let connector = store(json!({"url": url("wide"), "io_timeout_s": 60}));
    let wide = run(scenario(json!({"name": "wide", "layers": layers}), connector, &[(1, 513); 2]));
    assert_eq!((loaded(&wide), wide.bytes_verified), (512, 512 * 16 * 6 * 2 * 100 * 2));

    // Where snapshots fall is the engine's choice, so the figures to match are a directory's.
    let mamba = json!({"kind": "mamba2", "heads": 8, "head_dim": 16, "state_size": 32, "groups": 4, "conv_kernel": 4, "count": 4});
    let directory = tempfile::tempdir().unwrap();
    let expected = write_then_read(directory.path().to_str().unwrap(), Some(mamba.clone()));
    let found = write_then_read(&url("recurrent"), Some(mamba));
    // On S3, a stretch's mark is written again for each save that adds to its list.
    let but_objects = |report| figures(report)[..4].to_vec();
    assert_eq!(found.each_ref().map(but_objects), expected.each_ref().map(but_objects));
    let [tokens, _, bytes, ..] = figures(&found[1]);
    assert!(tokens >= 1792 && bytes > tokens * 4 * TOKEN_BYTES, "{:#?}", found[1]);
}

#[test]
fn directory() {
    let folder = tempfile::tempdir().unwrap();
    gives_the_figures(|prefix| folder.path().join(prefix).display().to_string());
}

#[test]
fn valkey() {
    let server = Valkey::start();
    gives_the_figures(|prefix| server.url(prefix));
}

#[test]
fn cluster() {
    let cluster = Cluster::start();
    gives_the_figures(|prefix| cluster.url(prefix));
    assert!(cluster.nodes.iter().all(|node| node.ask::<u64>("DBSIZE") > 0));
}

#[test]
fn s3() {
    let server = S3::start();
    gives_the_figures(|prefix| server.url(prefix));
}
