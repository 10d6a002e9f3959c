//! The worker connector: keeps each job until its tick, and checks that its blocks have not
//! changed.
//!
//! It copies on the engine's thread. The first checksum must be taken within `end_step`, or a write
//! that the fence should have waited for could land before it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use kvrelay::connector::{WorkerConnector, WorkerContext};
use kvrelay::geometry::RankLayout;
use kvrelay::job::{Job, LoadJob, SaveJob};
use kvrelay::memory::Pools;
use kvrelay::plan::Packing;
use kvrelay::{CacheSpec, GroupId, Payload, Result, SourceId, error};
use parking_lot::Mutex;

use super::block_uses::{BlockUse, BlockUses};
use super::finding_log::FindingLog;
use super::messages::{JobSpec, Message};
use super::outbox::Outbox;
use super::records::Records;
use super::spans::{BlockSpan, checksum};
use super::{Breach, Finding};

/// The tokens and bytes of one kept prefix, by group and place. A block has two spans if it holds
/// both the sinks and the start of the window.
type Slot = HashMap<(GroupId, u32), Vec<(Range<u32>, Vec<u8>)>>;

/// A save job that is kept open, so that its blocks stay pinned.
struct Watch {
    job: SaveJob,
    /// Each block, with the checksum of its span.
    block_uses: Vec<(BlockUse, u64)>,
    compared_again: bool,
}

pub(super) struct CheckingWorker {
    cache: CacheSpec,
    packings: Vec<Packing>,
    outbox: Outbox,
    now: u64,
    /// The number of the last message. A rank that replaces another may start at any number.
    heard: Option<u64>,
    /// By the tick at which they end, and their id.
    watches: BTreeMap<(u64, u64), Watch>,
    loads: BTreeMap<(u64, u64), (LoadJob, Vec<BlockUse>)>,
    block_uses: BlockUses,
    records: Records,
    slots: HashMap<u64, Slot>,
}

pub(super) fn packings(layout: &RankLayout) -> Result<Vec<Packing>> {
    let groups = (0..).map(GroupId::new).zip(layout.groups());
    groups.map(|(id, group)| Packing::new(layout, id, group.block_size())).collect()
}

impl CheckingWorker {
    pub(super) fn new(context: &WorkerContext, finding_log: Arc<Mutex<FindingLog>>) -> Self {
        Self {
            cache: context.cache().clone(),
            packings: Vec::new(),
            outbox: Outbox::new(context.rank(), finding_log),
            now: 0,
            heard: None,
            watches: BTreeMap::new(),
            loads: BTreeMap::new(),
            block_uses: BlockUses::default(),
            records: Records::default(),
            slots: HashMap::new(),
        }
    }

    /// Finds the block of each span of the job.
    fn locate(&self, job: &Job, spec: &JobSpec, loading: bool) -> Result<Vec<BlockUse>> {
        let owner = Arc::new(spec.owner.clone());
        let block_use = |span: &BlockSpan| {
            let group = self.cache.group(span.group)?;
            let piece = job.pieces().iter().find(|piece| {
                piece.group() == span.group && piece.tokens().contains(&span.tokens.start)
            })?;
            let place = |tokens| group.table_span(tokens).start as usize;
            let block = *piece.blocks().get(place(&span.tokens) - place(&piece.tokens()))?;
            let (owner, span) = (owner.clone(), span.clone());
            Some(BlockUse { job: spec.id, owner, span, pool: group.pool(), block, loading })
        };
        let block_uses: Option<_> = spec.spans.iter().map(block_use).collect();
        block_uses.ok_or_else(|| error!(Protocol, "the job lacks tokens that it was to check"))
    }

    fn read(&self, job: &SaveJob, span: &BlockSpan) -> Result<Vec<u8>> {
        let packing = &self.packings[span.group.index()];
        let mut bytes = vec![0; packing.buffer_bytes(&span.tokens) as usize];
        job.read(packing, span.tokens.clone(), &mut bytes)?;
        Ok(bytes)
    }

    fn first_checksums(&mut self, job: &SaveJob, spec: &JobSpec) -> Result<Vec<(BlockUse, u64)>> {
        let mut seen = Vec::new();
        for block_use in self.locate(job, spec, false)? {
            let bytes = self.read(job, &block_use.span)?;
            let sum = checksum(&bytes);
            self.compare_with_record(job, spec, &block_use, sum)?;
            self.records.add(&block_use, sum);
            if let Some(slot) = spec.slot {
                let BlockSpan { group, place, ref tokens, .. } = block_use.span;
                let spans = self.slots.entry(slot).or_default().entry((group, place)).or_default();
                spans.push((tokens.clone(), bytes));
            }
            seen.push((block_use, sum));
        }
        for (block_use, _) in &seen {
            if let Some(finding) = self.block_uses.add(block_use) {
                self.outbox.add(finding);
            }
        }
        Ok(seen)
    }

    fn compare_with_record(
        &mut self,
        job: &SaveJob,
        spec: &JobSpec,
        block_use: &BlockUse,
        sum: u64,
    ) -> Result<()> {
        let Some(record) = self.records.take(block_use) else { return Ok(()) };
        if let Some(other_use) = self.records.other_use(block_use) {
            self.outbox.add(block_use.overlap_finding(Breach::BlockGivenTwice, other_use));
            return Ok(());
        }
        let (earlier, later) = (&record.block_use.span.tokens, &block_use.span.tokens);
        let recomputed = record.block_use.loading && earlier.end > spec.loaded_until;
        if recomputed || earlier.start < later.start || earlier.end > later.end {
            return Ok(());
        }
        let sum =
            if earlier == later { sum } else { checksum(self.read(job, &record.block_use.span)?) };
        let (counter, rule, what) = if record.block_use.loading {
            ("loaded_blocks_compared", Breach::LoadedBytesChanged, "are not what was loaded")
        } else {
            ("blocks_compared_later", Breach::FinalBytesChanged, "changed while the request ran")
        };
        job.count(counter, 1);
        if sum != record.checksum {
            self.outbox.add(record.block_use.finding(rule, what));
        }
        Ok(())
    }

    fn compare_again(&mut self, watch: &mut Watch) -> Result<()> {
        let first_time = !std::mem::replace(&mut watch.compared_again, true);
        for (block_use, sum) in &mut watch.block_uses {
            let now = checksum(self.read(&watch.job, &block_use.span)?);
            if std::mem::replace(sum, now) == now {
                continue;
            }
            self.outbox.add(match self.block_uses.conflicting_use(block_use) {
                Some(conflicting_use) => {
                    block_use.overlap_finding(Breach::PinnedBlockReused, conflicting_use)
                }
                None if first_time && block_use.span.fresh => block_use
                    .finding(Breach::FenceEndedEarly, "changed just after their step had ended"),
                None => {
                    block_use.finding(Breach::FinalBytesChanged, "changed while they were pinned")
                }
            });
            // Otherwise the same write would be reported again, under another rule.
            self.records.take(block_use);
        }
        watch.job.count("blocks_compared", watch.block_uses.len() as u64);
        Ok(())
    }

    /// Compares each watch twice: just after its step, when a change means that the fence ended
    /// early, and when it is due.
    fn tick(&mut self, now: u64) {
        self.now = now;
        let mut ended = Vec::new();
        for ((due, id), mut watch) in std::mem::take(&mut self.watches) {
            let compares = due <= now || !watch.compared_again;
            let result = if compares { self.compare_again(&mut watch) } else { Ok(()) };
            if due <= now || result.is_err() {
                ended.push((watch, result));
            } else {
                self.watches.insert((due, id), watch);
            }
        }
        for (watch, result) in ended {
            self.end_watch(watch, result);
        }
        let later = self.loads.split_off(&(now + 1, 0));
        for (job, block_uses) in std::mem::replace(&mut self.loads, later).into_values() {
            for block_use in &block_uses {
                self.block_uses.remove(block_use);
            }
            job.finish(Ok(()));
        }
    }

    fn end_watch(&mut self, watch: Watch, result: Result<()>) {
        for (block_use, _) in &watch.block_uses {
            self.block_uses.remove(block_use);
        }
        let result = self.outbox.send_with(&watch.job).and(result);
        watch.job.finish(result);
    }

    /// Writes the load at once, so that any other write to its blocks before the verdict is seen.
    fn fill(&mut self, job: &mut LoadJob, spec: &JobSpec, block_uses: &[BlockUse]) -> Result<()> {
        let conflicts: Vec<_> =
            block_uses.iter().filter_map(|block_use| self.block_uses.add(block_use)).collect();
        if !conflicts.is_empty() {
            for finding in conflicts {
                self.outbox.add(finding);
            }
            return self.outbox.send_with(job).and(Err(error!(Misuse, "its blocks are in use")));
        }
        for block_use in block_uses {
            let BlockSpan { group, place, ref tokens, .. } = block_use.span;
            let spans = spec.slot.and_then(|slot| self.slots.get(&slot)?.get(&(group, place)));
            let kept = spans.into_iter().flatten().find(|(kept, _)| kept.contains(&tokens.start));
            let (stored, bytes) = kept
                .ok_or_else(|| error!(Unavailable, "this rank has no copy of tokens {tokens:?}"))?;
            job.write(&self.packings[group.index()], tokens.clone(), bytes, stored.clone())?;
            if tokens == stored {
                self.records.add(block_use, checksum(bytes));
            }
        }
        Ok(())
    }
}

impl WorkerConnector for CheckingWorker {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.packings = packings(pools.layout())?;
        (self.records, self.slots) = Default::default();
        Ok(Payload::default())
    }

    fn load(&mut self, mut job: LoadJob) {
        let located = job
            .payload()
            .decode()
            .and_then(|spec: JobSpec| Ok((self.locate(&job, &spec, true)?, spec)));
        let (block_uses, spec) = match located {
            Ok(located) => located,
            Err(error) => return job.finish(Err(error)),
        };
        let result = self.fill(&mut job, &spec, &block_uses);
        // The load stays open even after an abort, as a DMA would. That is when engines tend to
        // reuse blocks too soon.
        if result.is_ok() && spec.due > self.now {
            job.count("loads_held", 1);
            self.loads.insert((spec.due, spec.id), (job, block_uses));
        } else {
            for block_use in &block_uses {
                self.block_uses.remove(block_use);
            }
            job.finish(result);
        }
    }

    fn save(&mut self, job: SaveJob) {
        let seen = job
            .payload()
            .decode()
            .and_then(|spec: JobSpec| Ok((self.first_checksums(&job, &spec)?, spec)));
        match seen {
            Ok((block_uses, spec)) if spec.due > self.now => {
                self.watches
                    .insert((spec.due, spec.id), Watch { job, block_uses, compared_again: false });
            }
            Ok((block_uses, _)) => {
                self.end_watch(Watch { job, block_uses, compared_again: false }, Ok(()))
            }
            Err(error) => job.finish(Err(error)),
        }
    }

    fn message(&mut self, _: SourceId, message: &Payload) {
        let (number, message): (u64, Message) = match message.decode() {
            Ok(numbered) => numbered,
            Err(error) => return tracing::error!(%error, "the checker cannot read its own message"),
        };
        if let Some(last) = self.heard.replace(number).filter(|last| last + 1 != number) {
            let detail = format!("message {number} of the checker came right after message {last}");
            self.outbox.add(Finding::new(Breach::StepLost, detail));
        }
        match message {
            Message::Tick(now) => self.tick(now),
            Message::ForgetSlot(slot) => {
                self.slots.remove(&slot);
            }
            Message::ForgetRequest(request) => self.records.forget(request),
        }
    }
}
