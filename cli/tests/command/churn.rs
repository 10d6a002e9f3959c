//! Aborts, a tight pool, and a prefiller that is frozen, restarted and killed, all under load.

use pretty_assertions::assert_eq;
use serde_json::json;

use crate::harness::{TRANSPORTS, count_from, example, number, run, with};

#[test]
fn churn_fails_no_request_and_leaks_no_block_and_handoffs_resume() {
    for seed in 0..count_from("KVRELAY_CHURN_SEEDS", 2) {
        TRANSPORTS.iter().for_each(|transport| churn(transport, seed));
    }
}

fn churn(transport: &str, seed: u64) {
    print!("seed {seed} over {transport}: ");
    let scenario = with(example("churn", transport), "/workload/seed", json!(seed));
    let report = run(&scenario).sound_report();
    let aborted = number(&report, "/requests/aborted");
    assert_eq!(number(&report, "/requests/completed") + aborted, 1500);
    assert!(aborted > 0);

    // Between the restart and the kill no two prompts are alike, and the prefiller that was left
    // alone gets half of them.
    assert_eq!([1, 2].map(|fault| &report["faults"][fault]["action"]), ["restart", "kill"]);
    let between = |tokens: &str| {
        let so_far = |fault| number(&report, &format!("/faults/{fault}/decode/{tokens}"));
        so_far(2) - so_far(1)
    };
    let percent = 100 * between(&format!("by_connector/{transport}")) / between("prompt_tokens");
    println!(
        "{aborted} aborted, {} failed loads, {} expired leases, {percent}% handed off after the restart",
        report["failed_loads"], report["leases_expired"],
    );
    assert!(percent > 66, "{report:#}");
}
