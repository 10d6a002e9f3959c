//! Replicas that share `shm://`, and erasing a tenant or a model from a store.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Folder, count_from, example, number, run, with};

const EXTRA: &str = "/decode/kv_transfer_config/kv_connector_extra_config";

/// The example, with its segment in a folder that is deleted afterwards.
fn shared_host_tier() -> (TempDir, String, Value) {
    let mount = tempfile::tempdir_in("/dev/shm").unwrap();
    let url = format!("shm://kv?mount={}", mount.path().display());
    let scenario =
        with(example("shared-host-tier", ""), &format!("{EXTRA}/url"), url.clone().into());
    (mount, url, with(scenario, &format!("{EXTRA}/lookup_timeout_s"), 60.into()))
}

fn loaded(report: &Value) -> u64 {
    number(report, "/engines/decode/external_kv_transfer")
}

#[test]
fn the_second_replica_hits_and_in_a_second_run_both_do() {
    let (_mount, _, scenario) = shared_host_tier();
    let [first, second] = [(); 2].map(|()| run(&scenario).flawless_report());
    assert_eq!([loaded(&first), loaded(&second)], [1792, 2 * 1792]);
    assert_eq!(number(&first, "/counters/bytes_saved"), 1792 * 2 * 4 * 2 * 32 * 2);
}

/// `KVRELAY_SHM_KILLS` sets how many times a replica is killed.
#[test]
fn replicas_that_are_killed_under_load_leave_the_others_their_hits() {
    let (_mount, url, mut scenario) = shared_host_tier();
    let (kills, mut rng) = (count_from("KVRELAY_SHM_KILLS", 30), fastrand::Rng::with_seed(0));
    let faults = (1..=kills).map(|nth| json!({"after_requests": 6 * nth, "action": "restart", "engine": "decode", "replica": rng.u32(..4)}));
    let faults = Vec::from_iter(faults);
    // The texts have about twice the segment's room.
    let requests = (0..6 * kills + 20)
        .map(|_| json!({"prompt_tokens": rng.u32(257..2000), "text": rng.u32(..8)}));
    scenario["workload"] =
        json!({"concurrency": 8, "requests": Vec::from_iter(requests), "faults": faults});
    scenario["decode"]["replicas"] = 4.into();
    let folder = Folder::new(with(scenario, &format!("{EXTRA}/max_bytes"), 8e6.into()));
    let report = folder.kvrelay("run scenario.json --json").sound_report();
    let share = 100 * loaded(&report) / number(&report, "/engines/decode/prompt_tokens");
    println!("{kills} kills, {share}% loaded, {} failed loads", report["failed_loads"]);
    assert!(share > 20 && number(&report, "/counters/evictions") > 0, "{report:#}");
    assert_eq!(report["counters"]["objects_damaged"].as_u64().unwrap_or(0), 0);
    assert_eq!(folder.kvrelay(&format!("store verify {url} --json")).json()["damaged"], json!([]));
}

#[test]
fn prune_erases_one_tenant_or_one_model_and_no_salt_is_stored() {
    let ((mount, segment, scenario), directory) = (shared_host_tier(), TempDir::new().unwrap());
    let (hybrid, folder) = (example("hybrid-offload", "")["model"].take(), Folder::new(""));
    for url in [segment, directory.path().display().to_string()] {
        let serve = |model: &str, salt: Option<&str>| {
            let mut scenario = with(scenario.clone(), &format!("{EXTRA}/url"), url.clone().into());
            scenario["model"] = with(hybrid.clone(), "/name", model.into());
            scenario["workload"] =
                json!({"requests": [{"prompt_tokens": 600, "text": 1, "cache_salt": salt}]});
            loaded(&run(&scenario).flawless_report()) > 0
        };
        let users = [
            ("a", Some("acme-secret")),
            ("a", Some("other")),
            ("a", None),
            ("b", Some("acme-secret")),
        ];
        let hits = || users.map(|(model, salt)| serve(model, salt));
        let store =
            |arguments: &str| folder.kvrelay(&format!("store {arguments} {url} --json")).json();
        assert_eq!(hits(), [false; 4]);

        let listed = store("ls");
        let each = number(&listed, "/count") / 4;
        let counts = |sums: &str| {
            let mut counts = Vec::from_iter(
                listed[sums].as_object().unwrap().values().map(|sum| number(sum, "/count") / each),
            );
            counts.sort_unstable();
            counts
        };
        assert_eq!((counts("by_model"), counts("by_tenant")), (vec![1, 3], vec![1, 1, 2]));
        assert_eq!(number(&listed, "/by_tenant/none/count"), each);

        let of_every_tenant = format!("store prune {url} --salt nobody --older-than 1s");
        folder.kvrelay(&of_every_tenant).assert_refused(&["--salt", "--older-than"]);

        for (selection, shares, left) in [
            ("--salt acme-secret --dry-run", 2, [true; 4]),
            ("--salt acme-secret", 2, [false, true, true, false]),
            ("--model a", 3, [false, false, false, true]),
            ("--model b --salt acme-secret", 1, [true, true, true, false]),
            ("--salt nobody", 0, [true; 4]),
        ] {
            let pruned = store(&format!("prune {selection}"));
            assert_eq!(
                (number(&pruned, "/deleted"), number(&pruned, "/unattributed/count")),
                (shares * each, 0)
            );
            assert_eq!(hits(), left, "{selection}");
        }
    }
    let bytes = std::fs::read(mount.path().join("kv")).unwrap();
    assert!(!bytes.windows(11).any(|bytes| bytes == b"acme-secret"));
}

#[test]
fn prune_reports_the_objects_of_the_first_release_and_leaves_them() {
    let golden = concat!(env!("CARGO_MANIFEST_DIR"), "/../connectors/store/tests/golden");
    let folder = Folder::new("");
    let count =
        number(&folder.kvrelay(&format!("store ls {golden} --json")).json(), "/unattributed/count");
    let outcome = folder.kvrelay(&format!("store prune {golden} --model golden --dry-run"));
    let expected = format!("cannot attribute {count} objects");
    assert!(
        count > 0 && outcome.text().starts_with("would delete 0") && outcome.mentions(&expected),
        "{outcome:?}"
    );
}
