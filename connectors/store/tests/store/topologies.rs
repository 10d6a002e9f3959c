//! Any engine reads what any other wrote: seeded random dense, window, recurrent and MLA models.
//!
//! `KVRELAY_PAIRS` sets how many it draws, and `KVRELAY_FIRST_SEED` where it starts.

use fastrand::Rng;
use kvrelay::registry::Registry;
use kvrelay_testing::{Scenario, check};
use serde_json::json;

use crate::draw::{Pair, pick};
use crate::layers::Needs;
use crate::{loaded, prompts, serve, with_store};

#[test]
fn any_engine_reads_what_any_other_wrote() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = number("KVRELAY_FIRST_SEED").unwrap_or(0);
    (first..first + number("KVRELAY_PAIRS").unwrap_or(150)).for_each(write_then_read);
}

fn write_then_read(seed: u64) {
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let Pair { model, prefill, decode, opaque, drafter, needs, chunk, .. } = Pair::draw(&mut rng);
    let recurrent = needs.contains(&Needs::State);
    // Other models' hits may end between chunks. `cli/tests/pairs` takes those through a store.
    let has_ring = needs.iter().any(|needs| matches!(needs, Needs::Ring(_)));
    if drafter || has_ring || !(recurrent || needs.contains(&Needs::Tokens)) {
        return;
    }
    let bare = Scenario::from_json(&json!({"model": model, "decode": prefill}).to_string());
    let plan = check(&bare.unwrap(), &Registry::default(), Some(400)).unwrap();
    let step = u64::from(if recurrent { plan.decode.logical_block_size } else { chunk });

    let mut length = || (step * rng.u64(1..5) + pick(&mut rng, &[0, 0, 1, 7])).min(700);
    let (written, asked) = (length(), length());
    let expected = match recurrent {
        // The state at the prompt's end is a snapshot too.
        true if asked > written => written,
        true => (asked - 1) / step * step,
        false => (written.min(asked) / step * step).min(asked - 1),
    };

    let store = tempfile::tempdir().unwrap();
    let batch_bytes = pick(&mut rng, &[1, 5000, 1 << 26]);
    let keys = json!({"url": store.path(), "block_size": chunk, "batch_bytes": batch_bytes});
    let [writer, reader] = [prefill, decode].map(|engine| with_store(engine, keys.clone()));
    let write = serve(&model, &writer, prompts(&[written]));
    let read = serve(&model, &reader, prompts(&[asked]));
    let context = format!("{written}, then {asked} tokens\n{model}\n{writer}\n{reader}\n{read:#?}");
    assert_eq!((loaded(&write), loaded(&read)), (0, expected), "{context}");
    assert!(opaque || read.counter("bytes_loaded") == read.bytes_verified, "{context}");
    // Only a reader with snapshots of its own, or a longer prompt, has anything to add.
    assert!(recurrent || asked > written || read.counter("objects_written") == 0, "{context}");
    for report in [write, read] {
        let faults = report.counter("jobs_failed") + report.counter("objects_damaged");
        assert_eq!(report.failed_loads + report.saves_dropped + faults, 0, "{context}");
    }
}
