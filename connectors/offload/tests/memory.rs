//! What the tier really allocates under overload. One test, as the allocator counts every thread.
#![allow(unsafe_code)]

#[path = "eviction/liar.rs"]
mod liar;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use kvrelay::events::EventOptions;
use kvrelay::geometry::{Attention, Layer, Placement, RankLayout};
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::*;
use kvrelay_offload::OffloadingConnector;
use kvrelay_offload::eviction::Policy;

const BLOCK: u32 = 16;
const BLOCKS: u32 = 256;
const PROMPT_BLOCKS: u32 = 32;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// With the header and the rounding of a usual `malloc`.
fn padded(layout: Layout) -> usize {
    (layout.size() + 8).next_multiple_of(16).max(32)
}

// SAFETY: it only counts what `System` does.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(padded(layout), Relaxed) + padded(layout), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(padded(layout), Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn settle(scheduler: &mut Scheduler, worker: &mut Worker) {
    while scheduler.has_pending_work() {
        let fence = worker.begin_step(scheduler.build_step());
        worker.end_step(fence);
        worker.take_report().into_iter().for_each(|report| scheduler.handle_report(report));
        let _ = (scheduler.get_finished(), scheduler.take_events());
        std::thread::yield_now();
    }
}

/// The most bytes in use beyond those of the started engine, and the tokens loaded.
fn overload(
    policy: Policy,
    budget: usize,
    head_dim: u32,
    requests: u32,
    events: Option<EventOptions>,
) -> Result<(usize, u64)> {
    let group = Group::new(Retention::Full, BLOCK, BLOCKS);
    let cache = CacheSpec::new(CacheIdentity::new("tiny", Dtype::Bf16), [group])?;
    let (attention, mut layout) =
        (Attention::new(1, head_dim, Dtype::Bf16), RankLayout::builder(&cache));
    let pool = HostBuffer::new(u64::from(BLOCKS) * attention.page_bytes(&group))?;
    let parts = attention.parts(&group, Placement::new(layout.region(pool.size())))?;
    layout.layer(Layer::new("layers.0", GroupId::new(0), parts));
    // SAFETY: `pool` is the one region, and a request's jobs end before the next has its blocks.
    let memory = unsafe { RankMemory::new(layout.build()?, Host, &[pool.as_ptr()], pool) }?;
    let tier = OffloadingConnector::new(budget as u64)?.with_chunks_of(BLOCK)?;
    let stack = Stack::new(tier.with_eviction(policy));
    let mut worker = Worker::new(&stack, &cache, RankId::new(0), memory)?;
    let builder =
        events.into_iter().fold(Scheduler::builder(&stack, &cache), SchedulerBuilder::events);
    let mut scheduler = builder.build(vec![worker.hello()])?;

    let (mut rng, mut loaded, tokens) = (fastrand::Rng::with_seed(1), 0, PROMPT_BLOCKS * BLOCK + 1);
    let tables = vec![Vec::from_iter((0..=PROMPT_BLOCKS).map(BlockId::new))];
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    for number in 0..requests {
        let text = if rng.u8(..4) == 0 { number.saturating_sub(rng.u32(..100)) } else { number };
        let prompt = Prompt::new(vec![text; tokens as usize]);
        let request = scheduler.add_request("request", prompt, Default::default())?;
        let longest_hash = |block: u32| [text, block].map(u32::to_le_bytes).concat().repeat(8);
        scheduler.append_block_hashes(&request, (0..tokens).map(longest_hash))?;
        let hit = scheduler.lookup(&request, &Coverage::new())?.expect("this tier never waits");
        let _ = scheduler.start_load(&request, hit, &tables)?;
        settle(&mut scheduler, &mut worker);
        let _ = scheduler.computed(&request, tokens, &tables, &[])?;
        settle(&mut scheduler, &mut worker);
        let finished = scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
        loaded += finished.usage.map_or(0, |usage| usage.external_kv_transfer);
        settle(&mut scheduler, &mut worker);
    }
    let peak = PEAK.load(Relaxed) - before;

    // A task may still hold the buffers, which must not count for the next run.
    drop((scheduler, worker));
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(20);
    while LIVE.load(Relaxed) > before {
        assert!(std::time::Instant::now() < deadline, "the tier's memory was not freed");
        std::thread::yield_now();
    }
    Ok((peak, loaded))
}

#[test]
fn allocated_bytes_stay_within_the_budget_under_every_policy() {
    // Chunks of 256 bytes are mostly bookkeeping, and chunks of 16 KiB mostly KV.
    for (budget, head_dim, requests, least_share) in
        [(2_000_000, 4, 700, 0.25), (2_700_000, 4, 900, 0.25), (16_000_000, 256, 350, 0.9)]
    {
        for policy in [Policy::LRU, Policy::ARC, Policy::LEARNED, liar::LIAR] {
            let (peak, loaded) = overload(policy, budget, head_dim, requests, None).unwrap();
            let share = peak as f64 / budget as f64;
            println!(
                "{}, chunks of {} bytes: {share:.3} of {budget}",
                policy.name(),
                head_dim * 64
            );
            assert!((least_share..=1.0).contains(&share) && loaded > 0, "{peak}, {loaded}");
        }
    }
    // With a hash for each token, what has been announced takes most of the budget.
    for budget in [3_000_000, 4_200_000] {
        let events = Some(EventOptions::default().block_size(1));
        let (peak, loaded) = overload(Policy::LEARNED, budget, 4, 200, events).unwrap();
        println!("with events: {peak} of {budget}");
        assert!((budget / 2..=budget).contains(&peak) && loaded > 0, "{peak}, {loaded}");
    }
}
