//! The trace scenarios, on a small trace of branching conversations.

use std::collections::HashSet;

use pretty_assertions::assert_eq;
use serde_json::json;

use crate::harness::{Folder, TRANSPORTS, assert_figures, example, example_text, number};
use crate::scenarios::kv_bytes;

const RUN: &str = "run scenario.json --trace trace.jsonl --json";
const CHUNK: u64 = 512;

struct Line {
    tokens: u64,
    hash_ids: Vec<u64>,
}

/// Each request keeps some whole chunks of an earlier one and goes on, to a chunk's end or near it.
fn conversations() -> Vec<Line> {
    let mut lines = vec![Line { tokens: 4 * CHUNK, hash_ids: vec![1, 2, 3, 4] }];
    for index in 1..60 {
        let earlier = &lines[index * 37 % 61 % index];
        let kept = ((earlier.tokens / CHUNK) as usize).saturating_sub(index % 3);
        let added = [700, 1, 511, 512, 513, 1024, 90][index % 7];
        let mut hash_ids = earlier.hash_ids[..kept].to_vec();
        hash_ids.extend((0..u64::div_ceil(added, CHUNK)).map(|place| 10 * index as u64 + place));
        lines.push(Line { tokens: kept as u64 * CHUNK + added, hash_ids });
    }
    // A whole prompt again, and a known chunk behind another prefix.
    lines.push(Line { tokens: 4 * CHUNK, hash_ids: vec![1, 2, 3, 4] });
    lines.push(Line { tokens: 3 * CHUNK, hash_ids: vec![1, 3, 4] });
    lines
}

fn jsonl(lines: &[Line]) -> String {
    let line = |Line { tokens, hash_ids }: &Line| json!({"timestamp": 0, "input_length": tokens, "output_length": 9, "hash_ids": hash_ids});
    lines.iter().map(|each| format!("{}\n", line(each))).collect()
}

/// What a cache of whole chunks that never evicts can load. The last token is always computed.
fn possible_hits(lines: &[Line]) -> u64 {
    let mut seen = HashSet::new();
    let hits = lines.iter().map(|line| {
        let prefixes = (1..=(line.tokens / CHUNK) as usize).map(|chunks| &line.hash_ids[..chunks]);
        let known = prefixes.filter(|prefix| !seen.insert(*prefix)).count() as u64;
        (known * CHUNK).min(line.tokens - 1)
    });
    hits.sum()
}

fn prompt_tokens(lines: &[Line]) -> u64 {
    lines.iter().map(|line| line.tokens).sum()
}

#[test]
fn offload_loads_every_hit_that_the_trace_allows_however_the_files_are_saved() {
    let lines = conversations();
    let hits = possible_hits(&lines);
    let as_on_windows = |text: &str| format!("\u{feff}\r\n{}", text.replace('\n', "\r\n \r\n"));
    for save in [str::to_owned, as_on_windows] {
        let folder = Folder::new(save(&example_text("trace-offload")))
            .with_file("trace.jsonl", save(&jsonl(&lines)));
        assert_figures(
            &folder.kvrelay(RUN).flawless_report(),
            &[("OffloadingConnector", hits)],
            prompt_tokens(&lines) - hits,
            hits * kv_bytes(1, 4),
        );
    }
}

#[test]
fn handoff_leaves_the_decoder_one_token_a_request_up_to_the_limit() {
    let lines = conversations();
    for transport in TRANSPORTS {
        let folder = Folder::new(example("trace-handoff", transport))
            .with_file("trace.jsonl", jsonl(&lines));
        let report = folder.kvrelay(&format!("{RUN} --limit 50")).flawless_report();
        let decode = |figure: &str| number(&report, &format!("/engines/decode/{figure}"));
        assert_eq!(
            (decode("prompt_tokens"), decode("local_compute")),
            (prompt_tokens(&lines[..50]), 50)
        );
        assert_eq!(report["bytes_verified"], decode("external_kv_transfer") * kv_bytes(2, 8));
    }
}

#[test]
fn a_broken_line_is_refused_by_its_number() {
    let good = jsonl(&conversations()[..2]);
    for (line, cause) in [
        (&br#"{"input_length": 5, "output_len"#[..], "column"),
        (br#"{"input_length": 5, "output_length": 1}"#, "hash_ids"),
        (br#"{"input_length": 0, "output_length": 1, "hash_ids": []}"#, "input_length: 0"),
        (br#"{"input_length": 513, "output_length": 1, "hash_ids": [1]}"#, "has 1 ids"),
        (br#"{"input_length": 5, "output_length": 1, "hash_ids": ["a"]}"#, "hash_ids[0]"),
        (b"\xff\xfe", "not UTF-8"),
    ] {
        Folder::new(example_text("trace-offload"))
            .with_file("trace.jsonl", [good.as_bytes(), b"\n", line].concat())
            .kvrelay(RUN)
            .assert_refused(&["trace.jsonl, line 4", cause]);
    }
}
