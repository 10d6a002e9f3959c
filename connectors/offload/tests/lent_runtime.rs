//! Offload needs no I/O, so it must work while an engine does not drive the runtime that it lent.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use kvrelay::connector::Runtime;
use kvrelay::geometry::Attention;
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::*;
use kvrelay_offload as _;

/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

fn step_until_idle(scheduler: &mut Scheduler, worker: &mut Worker) {
    let began = Instant::now();
    while scheduler.has_pending_work() {
        assert!(began.elapsed() < PATIENCE, "a job has not ended");
        let fence = worker.begin_step(scheduler.build_step());
        worker.end_step(fence);
        if let Some(report) = worker.take_report() {
            scheduler.handle_report(report);
        }
        let _verdicts_and_unpins = scheduler.get_finished();
        std::thread::yield_now();
    }
}

#[test]
fn a_prompt_is_saved_loaded_and_erased_while_the_runtime_stands_still() -> Result<()> {
    let identity = CacheIdentity::new("tiny", Dtype::Bf16);
    let cache = CacheSpec::new(identity, [Group::new(Retention::Full, 16, 100)])?;
    let layout = Attention::new(2, 64, Dtype::Bf16).layout(&cache, 1)?;
    let pool = HostBuffer::new(layout.regions()[0])?;
    // SAFETY: `pool` is the one region, and no block is used twice.
    let memory = unsafe { RankMemory::new(layout, Host, &[pool.as_ptr()], pool) }?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let config = r#"{"kv_connector": "OffloadingConnector",
                     "kv_connector_extra_config": {"cpu_bytes_to_use": 1e6}}"#;
    let lent = runtime.block_on(async { Runtime::current() })?;
    let stack = Stack::from_json(config, &cache)?.with_runtime(lent);
    let mut worker = Worker::new(&stack, &cache, RankId::new(0), memory)?;
    let mut scheduler = Scheduler::builder(&stack, &cache).build(vec![worker.hello()])?;

    for (blocks, dropped_salt, loaded) in [(0..19, "b", 0), (19..38, "b", 256), (38..57, "a", 0)] {
        scheduler.drop_salt(dropped_salt);
        let tables = vec![Vec::from_iter(blocks.map(BlockId::new))];
        let request =
            scheduler.add_request("chat", Prompt::new([7; 300]).salt("a"), Default::default())?;
        let hit = scheduler.lookup(&request, &Coverage::new())?.unwrap();
        let _pins = scheduler.start_load(&request, hit, &tables)?;
        step_until_idle(&mut scheduler, &mut worker);
        let _pins = scheduler.computed(&request, 300, &tables, &[])?;
        step_until_idle(&mut scheduler, &mut worker);
        let finished = scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
        assert_eq!(finished.usage.unwrap().external_kv_transfer, loaded);
    }
    assert_eq!(scheduler.stats().pins, 0);
    Ok(())
}
