//! What offload and the stores ask of the driver, for one rank of Llama-70B at TP8: pages of 8 KiB.

use fastrand::Rng;
use kvrelay::{LoadResult, Stack, TransferParams};
use kvrelay_cuda::Cuda;
use kvrelay_metrics::{BufferedRecorder, Change};
use serde_json::{Value, json};
// They register their connectors.
use {kvrelay_offload as _, kvrelay_store as _};

use crate::engine::{Engine, Shape, TOKEN_BYTES};
use crate::{Driver, MIB, wait_until};

/// 1.007 GB.
const TOKENS: usize = 24_576;
/// The slab of the device's own streams.
const STREAMS_BYTES: usize = 64 * MIB as usize;
/// Room for the tokens, and for a tier's own bytes.
const TIER_BYTES: usize = 1 << 30;

fn start(cuda: &Cuda, most_tokens: usize, connector: &str, mut extra: Value) -> Engine {
    // The stand-in is slow.
    for timeout in ["lookup_timeout_s", "load_timeout_s"] {
        extra[timeout] = json!(300);
    }
    let config = json!({"kv_connector": connector, "kv_connector_extra_config": extra}).to_string();
    Engine::start(cuda, Shape { heads: 1, tp: 1, most_tokens }, |cache| {
        Stack::from_json(&config, cache).unwrap()
    })
}

fn store(url: String, max_bytes: Option<usize>) -> Value {
    json!({"url": url, "max_bytes": max_bytes, "io_timeout_s": 300, "save_timeout_s": 300})
}

fn save(engine: &mut Engine, text: u32, tokens: usize) {
    engine.compute(text, tokens, TransferParams::default());
    engine.settle();
}

/// Loads `tokens` of a longer prompt, and returns how often the load called the driver, waited, and pinned.
fn load(driver: &Driver, engine: &mut Engine, text: u32, tokens: usize) -> [usize; 3] {
    let before = [c"calls", c"waits", c"pins"].map(|name| (name, driver.get(name)));
    let result = engine.load(text, tokens + 1, TransferParams::default());
    assert!(
        matches!(result, LoadResult::Complete(loaded) if loaded as usize == tokens),
        "{result:?}"
    );
    engine.settle();
    before.map(|(name, before)| driver.get(name) - before)
}

/// The connector must pin `reserved` bytes by itself, before any request.
fn assert_a_gigabyte_loads_in_few_calls(connector: &str, extra: Value, reserved: usize) {
    let driver = Driver::of_version(13000);
    let mut engine = start(&driver.open(|cuda| cuda), TOKENS + 1, connector, extra);
    wait_until(|| driver.get(c"pinned") >= reserved);
    save(&mut engine, 1, TOKENS + 1);
    let [calls, waits, pins] = load(&driver, &mut engine, 1, TOKENS);
    println!("{connector}: {calls} calls and {waits} waits");
    assert_eq!(engine.counted("bytes_loaded") as usize, TOKENS * TOKEN_BYTES);
    assert!(calls <= 200 && waits <= 64 && pins == 0, "{calls} calls, {waits} waits, {pins} pins");
}

#[test]
fn a_gigabyte_loads_from_offload_in_few_calls() {
    let extra = json!({"cpu_bytes_to_use": TIER_BYTES});
    assert_a_gigabyte_loads_in_few_calls("OffloadingConnector", extra, STREAMS_BYTES + TIER_BYTES);
}

#[test]
fn a_gigabyte_loads_from_a_directory_in_few_calls() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let extra = store(folder.path().display().to_string(), None);
    assert_a_gigabyte_loads_in_few_calls(
        "StoreConnector",
        extra,
        STREAMS_BYTES + 180 * MIB as usize,
    );
}

#[test]
fn a_gigabyte_loads_from_shared_memory_in_few_calls() {
    let mount = tempfile::tempdir_in("/dev/shm").unwrap();
    let extra = store(format!("shm://kv?mount={}", mount.path().display()), Some(TIER_BYTES));
    assert_a_gigabyte_loads_in_few_calls("StoreConnector", extra, STREAMS_BYTES + TIER_BYTES);
}

#[test]
fn shared_memory_that_cannot_be_pinned_loads_all_the_same() {
    let (driver, mount) = (Driver::of_version(13000), tempfile::tempdir_in("/dev/shm").unwrap());
    let cuda = driver.open(|cuda| cuda);
    driver.set(c"cannot_register", 1);
    let extra = store(format!("shm://kv?mount={}", mount.path().display()), Some(50_000_000));
    let mut engine = start(&cuda, 513, "StoreConnector", extra);
    save(&mut engine, 1, 513);
    let [_, waits, _] = load(&driver, &mut engine, 1, 512);
    assert!(waits > 4, "21 MB take the bounce buffer, and waited {waits} times");
}

#[test]
fn offload_pins_its_budget_and_no_more_whatever_the_sizes_of_its_entries() {
    const BUDGET: usize = 48 * MIB as usize;
    let (driver, mut rng) = (Driver::of_version(13000), Rng::with_seed(0));
    // Each prompt is one entry of its own length, from 0.7 to 10 MB.
    let extra =
        json!({"cpu_bytes_to_use": BUDGET, "offload_prompt_only": false, "eviction_policy": "lru"});
    let mut engine = start(&driver.open(|cuda| cuda), 257, "OffloadingConnector", extra);
    wait_until(|| driver.get(c"pinned") >= STREAMS_BYTES + BUDGET);
    let mut kept = Vec::new();
    for (text, blocks) in
        (1..).zip([1..3, 12..16, 1..16].into_iter().flat_map(|it| std::iter::repeat_n(it, 50)))
    {
        let tokens = 16 * rng.usize(blocks);
        save(&mut engine, text, tokens);
        // Some small entries stay in use, so that the free memory lies in gaps between them.
        kept.extend((text <= 50 && text % 8 == 0).then_some((text, tokens)));
        let uses = kept.iter().filter(|_| text % 2 == 0);
        for (text, tokens) in uses.chain([&(text, tokens)]) {
            // Memory that is not pinned would take more waits.
            assert_eq!(load(&driver, &mut engine, *text, *tokens)[1..], [1, 0], "prompt {text}");
        }
        assert_eq!(driver.get(c"pinned"), STREAMS_BYTES + BUDGET);
    }
    assert!(engine.counted("evictions") > 100);
}

#[test]
fn a_wrong_fast_path_is_counted_and_the_engine_serves_without_it() {
    for (fault, paths_off) in
        [(c"no_fault", 0), (c"kernel_loses_a_tile", 1), (c"batch_loses_a_run", 1)]
    {
        let (driver, recorder) = (Driver::of_version(13000), BufferedRecorder::default());
        driver.set(fault, 1);
        let (cuda, extra) =
            (Cuda::new(0).unwrap().keeping_slower_paths(), json!({"cpu_bytes_to_use": 3e7}));
        let mut engine = metrics::with_local_recorder(&recorder, || {
            start(&cuda, 513, "OffloadingConnector", extra)
        });
        save(&mut engine, 1, 513);
        load(&driver, &mut engine, 1, 512);
        let mut updates = recorder.take_updates().into_iter();
        let found = updates.find(|update| update.name == "kvrelay_fast_paths_off_total");
        assert_eq!(found.unwrap().change, Change::Counter(paths_off), "{fault:?}");
    }
}
