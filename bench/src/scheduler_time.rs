//! The scheduler driver's time for one request through offload and NIXL: a remote prefill, an
//! offload miss and save, and 16 decode steps. Pages are tiny, and no worker's time counts.

#![allow(unsafe_code)]

use std::io::stdin;
use std::thread::sleep;
use std::time::{Duration, Instant};

use kvrelay::geometry::{Attention, Layer, Placement, RankLayout};
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::{
    BlockId, CacheIdentity, CacheSpec, Coverage, Dtype, FinishReason, Group, GroupId, Prompt,
    RankId, Retention, Scheduler, Stack, TransferParams, Worker,
};
use serde_json::json;

use crate::Outcome;

const BLOCK: u32 = 16;
const DECODE_STEPS: u32 = 16;
const POLL: Duration = Duration::from_micros(200);

/// Serves a request of `tokens` for each line of input, and prints its seconds. That lets the
/// caller take turns with a baseline.
pub(crate) fn serve(tokens: u32) -> Outcome<()> {
    let (mut prefiller, mut decoder) = (Timed::start(tokens)?, Timed::start(tokens)?);
    for (text, _) in (0..).zip(stdin().lines()) {
        let prompt = Vec::from_iter((text..).take(tokens as usize));
        let params = prefiller.prefill(&prompt)?;
        decoder.spent = Duration::ZERO;
        decoder.decode(&prompt, &params)?;
        prefiller.settle();
        println!("{}", decoder.spent.as_secs_f64());
    }
    Ok(())
}

struct Timed {
    scheduler: Scheduler,
    worker: Worker,
    tables: Vec<Vec<BlockId>>,
    spent: Duration,
}

impl Timed {
    fn start(tokens: u32) -> Outcome<Self> {
        let blocks = (tokens + DECODE_STEPS).div_ceil(BLOCK);
        let group = Group::new(Retention::Full, BLOCK, 4 * blocks);
        let cache = CacheSpec::new(CacheIdentity::new("thin", Dtype::Bf16), [group])?;
        let (attention, mut layout) =
            (Attention::new(2, 16, Dtype::Bf16), RankLayout::builder(&cache));
        let pool = HostBuffer::new(u64::from(group.num_blocks()) * attention.page_bytes(&group))?;
        let parts = attention.parts(&group, Placement::new(layout.region(pool.size())))?;
        layout.layer(Layer::new("layers.0", GroupId::new(0), parts));
        // SAFETY: the pool is the one region, and nothing but the connectors touches it.
        let memory = unsafe { RankMemory::new(layout.build()?, Host, &[pool.as_ptr()], pool) }?;

        let config = json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [
            {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 1e9}},
            {"kv_connector": "NixlConnector"},
        ]}});
        let stack = Stack::from_json(&config.to_string(), &cache)?;
        let worker = Worker::new(&stack, &cache, RankId::new(0), memory)?;
        let scheduler = Scheduler::builder(&stack, &cache).build(vec![worker.hello()])?;
        let tables = vec![(0..blocks).map(BlockId::new).collect()];
        Ok(Self { scheduler, worker, tables, spent: Duration::ZERO })
    }

    fn time<T>(&mut self, call: impl FnOnce(&mut Scheduler, &Vec<Vec<BlockId>>) -> T) -> T {
        let started = Instant::now();
        let result = call(&mut self.scheduler, &self.tables);
        self.spent += started.elapsed();
        result
    }

    /// Returns the params as a router carries them.
    fn prefill(&mut self, prompt: &[u32]) -> Outcome<String> {
        let Self { scheduler, tables, .. } = self;
        let request =
            scheduler.add_request("prefill", Prompt::new(prompt), TransferParams::for_prefill())?;
        let hit = scheduler.local_hit(&request, &Coverage::new())?;
        let _nothing = scheduler.start_load(&request, hit, tables)?;
        let _pins = scheduler.computed(&request, prompt.len() as u32, tables, &[])?;
        let finished = scheduler.request_finished(request, FinishReason::Completed, tables, &[]);
        self.step();
        Ok(finished.kv_transfer_params.ok_or("the prefiller gave no handle")?.to_json())
    }

    fn decode(&mut self, prompt: &[u32], params: &str) -> Outcome<()> {
        let saved_before = self.scheduler.health().total("bytes_saved");
        let request = self.time(|it, _| {
            it.add_request("decode", Prompt::new(prompt), TransferParams::from_json(params))
        })?;
        let hit = loop {
            match self.time(|it, _| it.lookup(&request, &Coverage::new()))? {
                Some(hit) => break hit,
                None => sleep(POLL),
            }
        };
        self.time(|it, tables| it.start_load(&request, hit, tables).map(drop))?;
        self.settle();
        for tokens in (prompt.len() as u32..).take(DECODE_STEPS as usize) {
            self.time(|it, tables| it.computed(&request, tokens, tables, &[]).map(drop))?;
            self.step();
            self.time(|it, _| it.append_tokens(&request, &[7]))?;
        }
        let usage = self.time(|it, tables| {
            it.request_finished(request, FinishReason::Completed, tables, &[]).usage
        });
        self.settle();

        let loaded = usage.map_or(0, |usage| usage.external_kv_transfer);
        let saved = self.scheduler.health().total("bytes_saved") - saved_before;
        if loaded + 1 != prompt.len() as u64 || saved == 0 {
            return Err(format!("{loaded} tokens were loaded, and {saved} bytes saved").into());
        }
        Ok(())
    }

    fn step(&mut self) {
        let step = self.time(|it, _| it.build_step());
        let fence = self.worker.begin_step(step);
        self.worker.end_step(fence);
        let report = self.worker.take_report();
        self.time(|it, _| {
            report.into_iter().for_each(|report| it.handle_report(report));
            drop(it.get_finished());
        });
    }

    fn settle(&mut self) {
        self.step();
        while self.time(|it, _| it.has_pending_work()) {
            sleep(POLL);
            self.step();
        }
    }
}
