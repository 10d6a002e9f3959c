//! An engine of one rank with blocks of four tokens, and a router's index of its events.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kvrelay::connector::Runtime;
use kvrelay::events::{CacheEvent, Change, EventOptions};
use kvrelay::geometry::{Latent, Layer, Placement, RankLayout, Recurrent};
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::*;
use serde_json::Value;

pub(super) const BLOCK: u32 = 4;
const POOL: u32 = 256;
const PATIENCE: Duration = Duration::from_secs(60);

/// A group, and the hash of one of its blocks.
pub(super) type Blocks = BTreeSet<(u32, Vec<u8>)>;

pub(super) fn identity() -> CacheIdentity {
    CacheIdentity::new("model", Dtype::U8)
}

/// Ten blocks and a token. Texts with the same first digit share five blocks.
pub(super) fn tokens(text: u32) -> Vec<u32> {
    (0..41).map(|at| 100 * if at < 20 { text / 10 * 10 } else { text } + at).collect()
}

/// The engine's own hashes. A block's last token is enough to tell its prefix.
pub(super) fn hashes(text: u32) -> Vec<Vec<u8>> {
    tokens(text).chunks_exact(BLOCK as usize).map(|block| block[3].to_be_bytes().into()).collect()
}

pub(super) struct Engine {
    pub(super) scheduler: Scheduler,
    worker: Worker,
    cache: CacheSpec,
    /// Every event so far.
    pub(super) events: Vec<CacheEvent>,
    pub(super) gives_hashes: bool,
    pub(super) takes_events: bool,
}

impl Engine {
    pub(super) fn new(rules: &[Retention], config: &Value, events: Option<EventOptions>) -> Self {
        Self::of(identity(), rules, config, events)
    }

    pub(super) fn of(
        identity: CacheIdentity,
        rules: &[Retention],
        config: &Value,
        events: Option<EventOptions>,
    ) -> Self {
        let groups: Vec<_> = rules.iter().map(|rule| Group::new(*rule, BLOCK, POOL)).collect();
        let cache = CacheSpec::new(identity, groups).unwrap();
        let (mut layout, mut buffers) = (RankLayout::builder(&cache), Vec::new());
        for (id, group) in cache.groups() {
            let buffer = HostBuffer::new(u64::from(4 * POOL)).unwrap();
            let place = Placement::new(layout.region(buffer.size()));
            let parts = match group.is_recurrent() {
                true => Recurrent::mamba2(1, 1, 1, 1, 2).dtypes(Dtype::U8, Dtype::U8).parts(place),
                false => Latent::new(1).parts(group, place).unwrap(),
            };
            layout.layer(Layer::new(format!("layer {id}"), id, parts));
            buffers.push(buffer);
        }
        let bases: Vec<_> = buffers.iter().map(HostBuffer::as_ptr).collect();
        // SAFETY: the buffers are the regions, and a request's jobs end before the next begins.
        let memory = unsafe { RankMemory::new(layout.build().unwrap(), Host, &bases, buffers) };
        let stack = Stack::from_json(&config.to_string(), &cache).unwrap();
        let stack =
            stack.with_clock(ManualClock::default()).with_runtime(Runtime::current().unwrap());
        let worker = Worker::new(&stack, &cache, RankId::new(0), memory.unwrap()).unwrap();
        let builder =
            events.into_iter().fold(Scheduler::builder(&stack, &cache), SchedulerBuilder::events);
        let scheduler = builder.build(vec![worker.hello()]).unwrap();
        Self {
            scheduler,
            worker,
            cache,
            events: Vec::new(),
            gives_hashes: true,
            takes_events: true,
        }
    }

    /// Steps until nothing is left to do, and says whether every load succeeded.
    pub(super) async fn settle(&mut self) -> bool {
        let (deadline, mut loaded) = (Instant::now() + PATIENCE, true);
        while self.scheduler.has_pending_work() {
            assert!(Instant::now() < deadline, "the engine does not come to rest");
            let fence = self.worker.begin_step(self.scheduler.build_step());
            self.worker.end_step(fence);
            let_others_run().await;
            self.worker.take_report().into_iter().for_each(|end| self.scheduler.handle_report(end));
            let verdicts = self.scheduler.get_finished().loads;
            loaded &= verdicts.iter().all(|each| matches!(each.result, LoadResult::Complete(_)));
        }
        if self.takes_events {
            self.events.extend(self.scheduler.take_events());
        }
        loaded
    }

    pub(super) fn add(&mut self, text: u32) -> Request {
        let prompt = Prompt::new(tokens(text)).adapter(format!("adapter {}", text / 10));
        let request = self.scheduler.add_request("r", prompt, TransferParams::default()).unwrap();
        if self.gives_hashes {
            for some in hashes(text).chunks(7) {
                self.scheduler.append_block_hashes(&request, some).unwrap();
            }
        }
        request
    }

    pub(super) async fn lookup(&mut self, request: &Request, local: &Coverage) -> Hit {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(hit) = self.scheduler.lookup(request, local).unwrap() {
                return hit;
            }
            assert!(Instant::now() < deadline, "the lookup has no answer");
            let_others_run().await;
        }
    }

    /// Runs a request up to its last saves, which have not started. Returns the tokens it skipped.
    pub(super) async fn run(&mut self, request: Request) -> u32 {
        let tables = vec![Vec::from_iter((0..11).map(BlockId::new)); self.cache.groups().len()];
        let skipped = loop {
            let hit = self.lookup(&request, &Coverage::new()).await;
            let tokens = hit.tokens();
            drop(self.scheduler.start_load(&request, hit, &tables).unwrap());
            if self.settle().await {
                break tokens;
            }
        };
        let states = self.cache.groups().filter(|(_, group)| group.is_recurrent());
        let snapshots: Vec<_> = states
            .flat_map(|(id, _)| (skipped / BLOCK..10).map(move |block| (id, block)))
            .map(|(id, block)| Snapshot::new(id, BlockId::new(block), (block + 1) * BLOCK))
            .collect();
        drop(self.scheduler.computed(&request, 41, &tables, &snapshots).unwrap());
        drop(self.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]));
        skipped
    }

    pub(super) async fn serve(&mut self, text: u32) -> u32 {
        let request = self.add(text);
        let skipped = self.run(request).await;
        self.settle().await;
        skipped
    }

    /// What the stack can load of `texts`, found by lookups alone: a request that lacks just one
    /// block resumes after it only if a tier has that.
    pub(super) async fn held(&mut self, texts: impl IntoIterator<Item = u32>) -> Blocks {
        let (mut held, groups) = (Blocks::new(), self.cache.groups().len() as u32);
        for text in texts {
            let request = self.add(text);
            self.lookup(&request, &Coverage::new()).await;
            for (end, hash) in (1..).map(|blocks| blocks * BLOCK).zip(hashes(text)) {
                for group in 0..groups {
                    let mut local = self.cache.needs(end);
                    local.remove(GroupId::new(group), end - BLOCK..end);
                    if self.lookup(&request, &local).await.at_most(end).tokens() == end {
                        held.insert((group, hash.clone()));
                    }
                }
            }
        }
        held
    }

    /// What a router makes of the events of `connector`.
    pub(super) fn index(&self, connector: &str) -> Blocks {
        let mut index = Blocks::new();
        for event in self.events.iter().filter(|event| *event.connector == *connector) {
            match &event.change {
                Change::Stored(blocks) => blocks.hashes.iter().for_each(|hash| {
                    assert!(index.insert((blocks.group.get(), hash.as_bytes().into())), "{event:?}")
                }),
                Change::Removed(blocks) => blocks.hashes.iter().for_each(|hash| {
                    assert!(
                        index.remove(&(blocks.group.get(), hash.as_bytes().into())),
                        "{event:?}"
                    )
                }),
                Change::Cleared => index.clear(),
                other => panic!("{other:?}"),
            }
        }
        index
    }

    pub(super) fn counter(&self, name: &str) -> u64 {
        self.scheduler.health().total(name)
    }
}

async fn let_others_run() {
    std::thread::yield_now();
    tokio::task::yield_now().await;
}
