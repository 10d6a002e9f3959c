//! The worker half: holds jobs until their tick, and compares what they pin.
//!
//! It copies on the engine's thread. The first look must fall within `end_step`, or a write that
//! the fence should have waited for could land before it.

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

use super::block_uses::{Claim, Claims};
use super::finding_log::Journal;
use super::messages::{Message, Order};
use super::outbox::Outbox;
use super::records::Records;
use super::spans::{Cell, checksum};
use super::{Breach, Finding};

/// The tokens and bytes of one kept prefix, by group and place.
type Slot = HashMap<(GroupId, u32), (Range<u32>, Vec<u8>)>;

struct Watch {
    job: SaveJob,
    /// With the checksum of each cell.
    claims: Vec<(Claim, u64)>,
    looked_again: bool,
}

pub(super) struct Watcher {
    cache: CacheSpec,
    packings: Vec<Packing>,
    outbox: Outbox,
    now: u64,
    /// The number of the last message. A rank that replaces another starts at any.
    heard: Option<u64>,
    /// By the tick at which they end, and their id.
    watches: BTreeMap<(u64, u64), Watch>,
    loads: BTreeMap<(u64, u64), (LoadJob, Vec<Claim>)>,
    claims: Claims,
    records: Records,
    slots: HashMap<u64, Slot>,
}

pub(super) fn packings(layout: &RankLayout) -> Result<Vec<Packing>> {
    let groups = (0..).map(GroupId::new).zip(layout.groups());
    groups.map(|(id, group)| Packing::new(layout, id, group.block_size())).collect()
}

impl Watcher {
    pub(super) fn new(context: &WorkerContext, journal: Arc<Mutex<Journal>>) -> Self {
        Self {
            cache: context.cache().clone(),
            packings: Vec::new(),
            outbox: Outbox::new(context.rank(), journal),
            now: 0,
            heard: None,
            watches: BTreeMap::new(),
            loads: BTreeMap::new(),
            claims: Claims::default(),
            records: Records::default(),
            slots: HashMap::new(),
        }
    }

    /// Finds the block of each of the order's cells.
    fn locate(&self, job: &Job, order: &Order, loading: bool) -> Result<Vec<Claim>> {
        let owner = Arc::new(order.owner.clone());
        let claim = |cell: &Cell| {
            let group = self.cache.group(cell.group)?;
            let piece = job.pieces().iter().find(|piece| {
                piece.group() == cell.group && piece.tokens().contains(&cell.tokens.start)
            })?;
            let place = |tokens| group.table_span(tokens).start as usize;
            let block = *piece.blocks().get(place(&cell.tokens) - place(&piece.tokens()))?;
            let (owner, cell) = (owner.clone(), cell.clone());
            Some(Claim { job: order.id, owner, cell, pool: group.pool(), block, loading })
        };
        let claims: Option<_> = order.cells.iter().map(claim).collect();
        claims.ok_or_else(|| error!(Protocol, "the job lacks tokens that it was to check"))
    }

    fn read(&self, job: &SaveJob, cell: &Cell) -> Result<Vec<u8>> {
        let packing = &self.packings[cell.group.index()];
        let mut bytes = vec![0; packing.buffer_bytes(&cell.tokens) as usize];
        job.read(packing, cell.tokens.clone(), &mut bytes)?;
        Ok(bytes)
    }

    fn first_look(&mut self, job: &SaveJob, order: &Order) -> Result<Vec<(Claim, u64)>> {
        let mut seen = Vec::new();
        for claim in self.locate(job, order, false)? {
            let bytes = self.read(job, &claim.cell)?;
            let sum = checksum(&bytes);
            self.compare_with_record(job, order, &claim, sum)?;
            self.records.add(&claim, sum);
            if let Some(slot) = order.slot {
                let Cell { group, place, ref tokens, .. } = claim.cell;
                self.slots.entry(slot).or_default().insert((group, place), (tokens.clone(), bytes));
            }
            seen.push((claim, sum));
        }
        for (claim, _) in &seen {
            self.claims.add(claim).into_iter().for_each(|finding| self.outbox.add(finding));
        }
        Ok(seen)
    }

    fn compare_with_record(
        &mut self,
        job: &SaveJob,
        order: &Order,
        claim: &Claim,
        sum: u64,
    ) -> Result<()> {
        let Some(record) = self.records.take(claim) else { return Ok(()) };
        if let Some(stranger) = self.records.stranger(claim) {
            self.outbox.add(claim.displaced(Breach::BlockGivenTwice, stranger));
            return Ok(());
        }
        let (earlier, later) = (&record.claim.cell.tokens, &claim.cell.tokens);
        let recomputed = record.claim.loading && earlier.end > order.loaded_until;
        if recomputed || earlier.start < later.start || earlier.end > later.end {
            return Ok(());
        }
        let sum =
            if earlier == later { sum } else { checksum(self.read(job, &record.claim.cell)?) };
        let (counter, rule, what) = if record.claim.loading {
            ("loaded_blocks_compared", Breach::LoadedBytesChanged, "are not what was loaded")
        } else {
            ("blocks_compared_later", Breach::FinalBytesChanged, "changed while the request ran")
        };
        job.count(counter, 1);
        if sum != record.checksum {
            self.outbox.add(record.claim.finding(rule, what));
        }
        Ok(())
    }

    fn look_again(&mut self, watch: &mut Watch) -> Result<()> {
        let first_time = !std::mem::replace(&mut watch.looked_again, true);
        for (claim, sum) in &mut watch.claims {
            let now = checksum(self.read(&watch.job, &claim.cell)?);
            if std::mem::replace(sum, now) == now {
                continue;
            }
            self.outbox.add(match self.claims.intruder(claim) {
                Some(intruder) => claim.displaced(Breach::PinnedBlockReused, intruder),
                None if first_time && claim.cell.fresh => claim
                    .finding(Breach::FenceEndedEarly, "changed just after their step had ended"),
                None => claim.finding(Breach::FinalBytesChanged, "changed while they were pinned"),
            });
            // Or the same write would be reported again, under another rule.
            self.records.take(claim);
        }
        watch.job.count("blocks_compared", watch.claims.len() as u64);
        Ok(())
    }

    /// Looks once just after a step, which tells an early fence apart, and once at the end.
    fn tick(&mut self, now: u64) {
        self.now = now;
        let mut ended = Vec::new();
        for ((due, id), mut watch) in std::mem::take(&mut self.watches) {
            let looks = due <= now || !watch.looked_again;
            let result = if looks { self.look_again(&mut watch) } else { Ok(()) };
            if due <= now || result.is_err() {
                ended.push((watch, result));
            } else {
                self.watches.insert((due, id), watch);
            }
        }
        ended.into_iter().for_each(|(watch, result)| self.end_watch(watch, result));
        let later = self.loads.split_off(&(now + 1, 0));
        for (job, claims) in std::mem::replace(&mut self.loads, later).into_values() {
            claims.iter().for_each(|claim| self.claims.remove(claim));
            job.finish(Ok(()));
        }
    }

    fn end_watch(&mut self, watch: Watch, result: Result<()>) {
        watch.claims.iter().for_each(|(claim, _)| self.claims.remove(claim));
        let result = self.outbox.send_with(&watch.job).and(result);
        watch.job.finish(result);
    }

    /// Writes at once, so that whatever else writes there before the verdict leaves its mark.
    fn fill(&mut self, job: &mut LoadJob, order: &Order, claims: &[Claim]) -> Result<()> {
        let rivals: Vec<_> = claims.iter().filter_map(|claim| self.claims.add(claim)).collect();
        if !rivals.is_empty() {
            rivals.into_iter().for_each(|finding| self.outbox.add(finding));
            return self.outbox.send_with(job).and(Err(error!(Misuse, "its blocks are in use")));
        }
        for claim in claims {
            let Cell { group, place, ref tokens, .. } = claim.cell;
            let kept = order.slot.and_then(|slot| self.slots.get(&slot)?.get(&(group, place)));
            let (stored, bytes) = kept
                .ok_or_else(|| error!(Unavailable, "this rank has no copy of tokens {tokens:?}"))?;
            job.write(&self.packings[group.index()], tokens.clone(), bytes, stored.clone())?;
            if tokens == stored {
                self.records.add(claim, checksum(bytes));
            }
        }
        Ok(())
    }
}

impl WorkerConnector for Watcher {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.packings = packings(pools.layout())?;
        (self.records, self.slots) = Default::default();
        Ok(Payload::default())
    }

    fn load(&mut self, mut job: LoadJob) {
        let located = job
            .payload()
            .decode()
            .and_then(|order: Order| Ok((self.locate(&job, &order, true)?, order)));
        let (claims, order) = match located {
            Ok(located) => located,
            Err(error) => return job.finish(Err(error)),
        };
        let result = self.fill(&mut job, &order, &claims);
        // It stays on after an abort too, as a DMA would: that is when engines reuse too soon.
        if result.is_ok() && order.due > self.now {
            job.count("loads_held", 1);
            self.loads.insert((order.due, order.id), (job, claims));
        } else {
            claims.iter().for_each(|claim| self.claims.remove(claim));
            job.finish(result);
        }
    }

    fn save(&mut self, job: SaveJob) {
        let seen = job
            .payload()
            .decode()
            .and_then(|order: Order| Ok((self.first_look(&job, &order)?, order)));
        match seen {
            Ok((claims, order)) if order.due > self.now => {
                self.watches
                    .insert((order.due, order.id), Watch { job, claims, looked_again: false });
            }
            Ok((claims, _)) => self.end_watch(Watch { job, claims, looked_again: false }, Ok(())),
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
            Message::ForgetSlot(slot) => drop(self.slots.remove(&slot)),
            Message::ForgetRequest(request) => self.records.forget(request),
        }
    }
}
