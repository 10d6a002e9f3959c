//! Host memory, a directory and S3 in one stack.

use std::collections::BTreeMap;

use kvrelay_testing::RunReport;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::rig::{S3, Server};
use crate::{CHUNK, TOKEN_BYTES, dense, loaded, run, scenario, store};

fn named(name: &str, mut connector: Value) -> Value {
    connector["name"] = name.into();
    connector
}

/// Prefixes of one text, each two tokens longer than so many chunks. With one, the first store to
/// answer would give the longest hit, and the request would not wait for the other.
fn serve(connector: &Value, chunks: &[u64]) -> RunReport {
    let prompts: Vec<_> = chunks.iter().map(|chunks| (1, chunks * CHUNK + 2)).collect();
    run(scenario(dense(), connector.clone(), &prompts))
}

#[test]
fn a_hit_spans_three_tiers_and_each_is_written_only_what_it_lacks() {
    let server = S3::start();
    // A report has totals only, so the story is told anew for each length.
    let tell = |name: &str, chunks: &[u64]| {
        let folder = tempfile::tempdir().unwrap();
        let directory = store(json!({"url": folder.path()}));
        let s3 = store(json!({"url": server.url(name), "io_timeout_s": 60}));
        serve(&directory, &[3]);
        serve(&s3, &[7]);
        let keys = json!({"cpu_bytes_to_use": 1 << 24, "block_size": CHUNK});
        let memory =
            json!({"kv_connector": "OffloadingConnector", "kv_connector_extra_config": keys});
        let tiers = [named("memory", memory), named("disk", directory.clone()), named("s3", s3)];
        let stack = json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": tiers}});

        let report = serve(&stack, chunks);
        let usage = &report.engines.decode;
        assert_eq!(usage.local_compute, 2 * chunks.len() as u64);
        assert_eq!(report.bytes_verified, usage.external_kv_transfer * TOKEN_BYTES);
        // Memory lacked all seven chunks and the directory four. S3 lacked none.
        assert_eq!(report.counter("bytes_saved"), (7 + 4) * CHUNK * TOKEN_BYTES);
        assert_eq!(report.counter("objects_written"), 4);
        assert_eq!(loaded(&serve(&directory, &[7])), 7 * CHUNK);
        usage.by_connector.clone()
    };
    let chunks_from = |memory: u64, disk: u64, s3: u64| -> BTreeMap<_, _> {
        let tiers = [("memory", memory), ("disk", disk), ("s3", s3)];
        tiers.map(|(name, chunks)| (name.to_owned(), chunks * CHUNK)).into()
    };
    // The directory serves the first request's one chunk. The second takes that one from memory,
    // two more from the directory and four from S3.
    assert_eq!(tell("two", &[1, 7]), chunks_from(1, 1 + 2, 4));
    assert_eq!(tell("three", &[1, 7, 7]), chunks_from(1 + 7, 1 + 2, 4));
}
