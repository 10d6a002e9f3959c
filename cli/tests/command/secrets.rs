//! A shared secret reaches neither the log, at its most talkative, nor an error, nor the report.

use serde_json::{Value, json};

use crate::harness::{Folder, Outcome, TRANSPORTS, example, number, with};

/// Every secret in this test contains this, so a leak of any of them shows, even if it is cut
/// short.
const MARK: &str = "s3cr3t";
const SECRET: &str = "s3cr3t-that-both-engines-know";

fn run_traced(transport: &str, decoder_keys: Value, file: &[u8]) -> Outcome {
    let keys = "/decode/kv_transfer_config/kv_connector_extra_config";
    let scenario = with(example("window-edges", transport), keys, decoder_keys);
    // A restart breaks connections and a load, which is when there is most to say.
    let restart =
        json!({"after_requests": 1, "during_read": true, "action": "restart", "engine": "prefill"});
    let folder = Folder::new(with(scenario, "/workload/faults", json!([restart])));
    let folder = folder.with_file("key", file);
    let mut command = folder.command("run scenario.json --json");
    let outcome =
        folder.finish(command.env("KVRELAY_LOG", "trace").env("KVRELAY_SHARED_SECRET", SECRET));
    // Whoever has a handle can use its lease.
    for hidden in [MARK, "v1."] {
        assert!(!outcome.mentions(hidden), "{hidden}: {outcome:?}");
    }
    outcome
}

#[test]
fn handoffs_under_a_secret_log_none_of_it() {
    for transport in TRANSPORTS {
        let rotating = format!("{SECRET}\n{MARK}-that-comes-next");
        let outcome =
            run_traced(transport, json!({"shared_secret_file": "key"}), rotating.as_bytes());
        assert!(number(&outcome.sound_report(), "/engines/decode/external_kv_transfer") > 0);
        assert!(outcome.mentions("DEBUG"), "{outcome:?}");
    }
}

#[test]
fn a_secret_that_is_wrong_or_misplaced_is_refused_without_being_shown() {
    let file = || json!({"shared_secret_file": "key"});
    for (keys, content, cause) in [
        (file(), &b"s3cr3t-of-the-decoder-alone"[..], "another shared secret"),
        (file(), b"s3cr3t", "under 16 bytes"),
        (file(), b"s3cr3t in several words", "has 4 secrets"),
        (file(), b"s3cr3t-that-is-no-text-\xff", "UTF-8"),
        (
            json!({"shared_secret_file": SECRET}),
            b"",
            "cannot read the file that shared_secret_file",
        ),
        (json!({"shared_secret": SECRET}), b"", "the nearest is `shared_secret_file`"),
    ] {
        run_traced("TcpConnector", keys, content).assert_refused(&[cause]);
    }
}
