//! Slots that move between a cluster's nodes cost no hit.

use kvrelay_store::{Condition, Inventory};
use kvrelay_testing::RunReport;
use pretty_assertions::assert_eq;
use serde_json::json;

use crate::rig::{Cluster, SECRET, Server, Valkey};
use crate::{CHUNK, TOKEN_BYTES, block_on, dense, loaded, run_with, scenario, store};

/// So many chunks that every node has some.
const CHUNKS: u64 = 12;
const TOKENS: u64 = CHUNKS * CHUNK;

/// Serves `texts`, eight at once. No call to the store may fail.
fn serve(url: &str, texts: &[u64], before: impl FnMut(u64)) -> RunReport {
    let prompts: Vec<_> = texts.iter().map(|text| (*text, TOKENS + 1)).collect();
    let mut scenario = scenario(dense(), store(json!({"url": url})), &prompts);
    scenario["workload"]["concurrency"] = 8.into();
    scenario["decode"]["num_blocks"] = 4096.into();
    let report = run_with(scenario, before);
    assert_eq!(report.bytes_verified, loaded(&report) * TOKEN_BYTES);
    assert_eq!((report.counter("store_errors"), report.failed_loads), (0, 0), "{report:#?}");
    report
}

fn sound_objects(url: &str) -> u64 {
    let inventory = Inventory::open(url).unwrap();
    block_on(async {
        let objects = inventory.objects().await.unwrap();
        for object in &objects {
            assert_eq!(inventory.check(object.name).await.unwrap(), Condition::Sound);
        }
        objects.len() as u64
    })
}

fn move_key(key: &str, from: &Valkey, to: &Valkey) {
    from.ask::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 60000 AUTH {SECRET}", to.port));
}

#[test]
fn lookups_loads_saves_and_checks_follow_slots_that_are_migrating() {
    let cluster = Cluster::start();
    let (from, to) = (&cluster.nodes[0], &cluster.nodes[1]);
    let [from_id, to_id] = [from, to].map(|node| node.ask::<String>("CLUSTER MYID"));
    // With `ttl_s` a read has other commands.
    let urls = [cluster.url("kv"), cluster.url("kv") + "&ttl_s=1000"];
    assert_eq!(loaded(&serve(&urls[0], &[1, 2, 3], |_| {})), 0);

    // Every slot of the first node is held in migration, with half of the keys moved.
    to.ask_all((0..=5000).map(|slot| format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")));
    from.ask_all((0..=5000).map(|slot| format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")));
    let keys: Vec<String> = from.ask("KEYS *");
    let (moved, left) = keys.split_at(keys.len() / 2);
    assert!(!moved.is_empty());
    moved.iter().for_each(|key| move_key(key, from, to));
    for url in &urls {
        assert_eq!(loaded(&serve(url, &[1, 2, 3].repeat(4), |_| {})), 12 * TOKENS);
    }
    let saved = serve(&urls[0], &[4, 5, 6], |_| {});
    assert_eq!((loaded(&saved), saved.counter("objects_written")), (0, 3 * CHUNKS));
    assert_eq!(sound_objects(&urls[0]), 6 * CHUNKS);

    // The other keys and their slots move while requests run.
    let mut left = left.iter();
    let report = serve(&urls[0], &[1, 2, 3, 4, 5, 6].repeat(8), |_| {
        let Some(key) = left.next() else { return };
        let slot: u16 = from.ask(&format!("CLUSTER KEYSLOT {key}"));
        let in_slot: Vec<String> = from.ask(&format!("CLUSTER GETKEYSINSLOT {slot} 100"));
        in_slot.iter().for_each(|key| move_key(key, from, to));
        for node in [to, from] {
            node.ask::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
        }
    });
    assert_eq!((loaded(&report), report.counter("objects_written")), (48 * TOKENS, 0));
    assert_eq!(sound_objects(&urls[0]), 6 * CHUNKS);
}
