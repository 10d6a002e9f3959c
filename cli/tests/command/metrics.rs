//! `--metrics`: the last scrape equals the report, and `docs/metrics.md` lists what it has.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::harness::{Folder, number};

const PAGE: &str = include_str!("../../../docs/metrics.md");

/// Both tiers are small enough to evict, and a prefiller is restarted on the way.
fn scenario() -> Value {
    let connector = |name, keys| json!({"kv_connector": name, "kv_connector_extra_config": keys});
    let stack = |tier| {
        let children = [tier, connector("TcpConnector", json!({}))];
        connector("MultiConnector", json!({"connectors": children, "lookup_timeout_s": 60}))
    };
    let requests =
        [1, 1, 1, 2, 3, 4, 5, 6, 7, 7, 7].map(|text| json!({"prompt_tokens": 1100, "text": text}));
    json!({
        "model": {"name": "tiny", "layers": [{"kind": "attention", "kv_heads": 4, "head_dim": 64}]},
        "prefill": {"tp": 2, "kv_transfer_config": stack(connector("StoreConnector", json!({"url": "kv", "max_bytes": 5e6})))},
        "decode": {"replicas": 2, "prefix_caching": false, "kv_transfer_config": stack(connector("OffloadingConnector", json!({"cpu_bytes_to_use": 2.5e6})))},
        "workload": {"requests": requests, "faults": [{"after_requests": 2, "action": "restart", "engine": "prefill"}]},
    })
}

pub(crate) fn get(address: &str, path: &str) -> String {
    let (mut server, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(server, "GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n").unwrap();
    server.read_to_string(&mut answer).unwrap();
    answer
}

struct Scrape(String);

impl Scrape {
    fn samples(&self) -> impl Iterator<Item = (&str, BTreeMap<&str, &str>, f64)> {
        self.0.lines().filter(|line| line.starts_with("kvrelay_")).map(|line| {
            let (name, rest) = line.split_once('{').unwrap();
            let (labels, value) = rest.split_once("\"} ").unwrap();
            let labels = labels.split("\",").map(|label| label.split_once("=\"").unwrap());
            (name, labels.collect(), value.parse().unwrap())
        })
    }

    /// The sum of the series that have these values among their labels.
    fn sum(&self, metric: &str, values: &[&str]) -> u64 {
        let wanted = |labels: &BTreeMap<_, &str>| {
            values.iter().all(|value| labels.values().any(|each| each == value))
        };
        let samples = self.samples().filter(|(name, labels, _)| *name == metric && wanted(labels));
        samples.map(|(.., value)| value as u64).sum()
    }

    fn comments(&self, kind: &str) -> BTreeMap<&str, &str> {
        let prefix = format!("# {kind} ");
        self.0.lines().filter_map(|line| line.strip_prefix(&prefix)?.split_once(' ')).collect()
    }

    /// Each metric's name, type, own labels and help.
    fn catalogue(&self) -> BTreeSet<[String; 4]> {
        let help = self.comments("HELP");
        let row = |(metric, kind): (&str, &str)| {
            let samples =
                self.samples().filter(|(name, ..)| name.trim_end_matches("_sum") == metric);
            let labels: BTreeSet<_> =
                samples.flat_map(|(_, labels, _)| labels.into_keys()).collect();
            let own: Vec<_> =
                labels.into_iter().filter(|label| !["engine", "replica"].contains(label)).collect();
            [metric, kind, &own.join(", "), help[metric]].map(str::to_owned)
        };
        self.comments("TYPE").into_iter().map(row).collect()
    }
}

/// The page's rows: name, type, labels, the same count in the report, and help.
fn documented() -> impl Iterator<Item = [String; 5]> {
    PAGE.lines().filter(|line| line.starts_with("| `kvrelay_")).map(|line| {
        let cells = line.trim_matches('|').split('|').map(|cell| cell.trim().replace('`', ""));
        cells.collect::<Vec<_>>().try_into().unwrap()
    })
}

#[test]
fn the_last_scrape_equals_the_report_and_the_manual() {
    let folder = Folder::new(scenario());
    let mut command =
        folder.command("run scenario.json --json --metrics 127.0.0.1:0 --metrics-wait 120");
    let mut run = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    let url = log.next().unwrap();
    let address = url.trim_start_matches("metrics: http://").trim_end_matches("/metrics");
    let stdout = serde_json::Deserializer::from_reader(run.stdout.take().unwrap());
    let report = stdout
        .into_iter::<Value>()
        .next()
        .unwrap_or_else(|| panic!("{:?}", log.by_ref().collect::<Vec<_>>()))
        .unwrap();
    assert!(get(address, "/").starts_with("HTTP/1.1 404"));
    let scrape = Scrape(get(address, "/metrics"));
    let log: Vec<_> = log.collect();
    assert!(run.wait().unwrap().success() && !log.concat().contains("nobody fetched"), "{log:?}");

    let listed = documented().map(|[name, kind, labels, _, help]| [name, kind, labels, help]);
    assert_eq!(scrape.catalogue(), listed.collect());

    for (engine, usage) in report["engines"].as_object().unwrap() {
        for source in ["local_compute", "local_cache_hit", "external_kv_transfer"] {
            assert_eq!(usage[source], scrape.sum("kvrelay_prompt_tokens_total", &[engine, source]));
        }
        for connector in ["OffloadingConnector", "StoreConnector", "TcpConnector"] {
            let tokens = usage["by_connector"][connector].as_u64().unwrap_or(0);
            assert_eq!(tokens, scrape.sum("kvrelay_loaded_tokens_total", &[engine, connector]));
        }
    }
    let mut counters = report["counters"].as_object().unwrap().clone();
    for [metric, _, _, count, _] in documented().filter(|row| !row[3].is_empty()) {
        let reported = counters.remove(&count).or(report.get(&count).cloned()).unwrap_or(0.into());
        assert_eq!(reported, scrape.sum(&metric, &[]), "{metric}");
    }
    let by_tcp = scrape.sum("kvrelay_handoff_received_bytes_total", &["tcp"]);
    assert_eq!(counters.remove("bytes_by_tcp").unwrap(), by_tcp);
    assert_eq!(by_tcp, scrape.sum("kvrelay_handoff_pulled_bytes_total", &[]));
    assert_eq!(Vec::from_iter(counters.keys()), ["load_microseconds"], "these have no metric");

    // The comparisons above would also pass if both sides were 0.
    assert_eq!(scrape.sum("kvrelay_loaded_bytes_total", &[]), number(&report, "/bytes_verified"));
    for connector in ["OffloadingConnector", "StoreConnector"] {
        for metric in [
            "evictions_total",
            "loaded_tokens_total",
            "save_duration_seconds_count",
            "load_duration_seconds_count",
        ] {
            assert!(
                scrape.sum(&format!("kvrelay_{metric}"), &[connector]) > 0,
                "{metric} of {connector}"
            );
        }
    }
    let now = ["leases_granted_total", "holds", "held_blocks", "healthy", "offload_capacity_bytes"];
    assert_eq!(
        now.map(|metric| scrape.sum(&format!("kvrelay_{metric}"), &[])),
        [11, 0, 0, 9, 5_000_000]
    );
    assert!((4_000_000..=5_000_000).contains(&scrape.sum("kvrelay_offload_used_bytes", &[])));
}

#[test]
fn an_address_that_is_taken_is_refused() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let arguments = format!("run scenario.json --metrics {}", taken.local_addr().unwrap());
    Folder::new(scenario()).kvrelay(&arguments).assert_refused(&["--metrics: cannot serve on"]);
}

#[test]
fn a_host_s_name_and_a_fraction_of_a_second_are_accepted() {
    let folder = Folder::new(scenario());
    let arguments = "run scenario.json --limit 1 --metrics localhost:0 --metrics-wait 0.5";
    let output = folder.command(arguments).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    assert!(log.contains("http://127.0.0.1:") && log.contains("waiting up to 0.5 s"), "{log}");
}

#[test]
fn an_address_without_a_port_and_a_wait_that_is_no_duration_are_refused() {
    let folder = Folder::new(scenario());
    folder.kvrelay("run scenario.json --metrics localhost").assert_refused(&["Give HOST:PORT"]);
    for wait in ["-1", "nan", "1e99", "soon"] {
        let arguments = format!("run scenario.json --metrics localhost:0 --metrics-wait={wait}");
        folder.kvrelay(&arguments).assert_refused(&["--metrics-wait", "as in 60 or 0.5"]);
    }
}

#[cfg(not(feature = "zmq"))]
#[test]
fn a_build_without_the_publisher_names_its_feature() {
    let scenario = crate::harness::with(scenario(), "/decode/kv_events_config", json!({}));
    crate::harness::run(&scenario).assert_refused(&["kv_events_config", "the feature `zmq`"]);
}
