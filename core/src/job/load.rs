#![allow(unsafe_code)]

use std::ops::{Deref, Range};

use super::row_plans::RowPlans;
use super::writers::{Claim, Writers};
use super::written::Target;
use super::{InFlight, Job, JobOrder};
use crate::memory::{Direction, End};
use crate::plan::{Blocks, Moves, Packing, RemoteBlocks, Route, Row, Rows, RunList};
use crate::{GroupId, Result, ensure};

/// The right to write some pieces on one rank, and the duty to fill them.
///
/// A job that reports success without having written every byte fails all the same.
#[derive(Debug)]
#[must_use = "dropping a job fails it"]
pub struct LoadJob {
    job: Job,
    writers: Writers,
    plans: RowPlans,
}

impl LoadJob {
    pub(crate) fn new(order: JobOrder) -> Option<Self> {
        Job::new(order, true).map(|job| Self {
            job,
            writers: Writers::default(),
            plans: RowPlans::default(),
        })
    }

    /// The driver's own job: zeroes the pieces. Opaque pages moved whole, and are left alone.
    pub(crate) fn zero(order: JobOrder) {
        let Some(job) = Job::new(order, false) else { return };
        let memory = job.memory();
        let result = job.pieces().iter().try_for_each(|piece| {
            let cache = End::Cache(job.blocks(memory.layout(), piece.group(), &piece.tokens())?);
            let copies = memory.copies(
                &memory.footprint(piece.group()).without_opaque(),
                &piece.tokens(),
                cache,
                cache,
            )?;
            // SAFETY: the copies are bounds-checked, and lie in pieces that only this job may touch.
            unsafe { memory.device().zero(&copies) }
        });
        job.finish(result);
    }

    /// Copies `tokens` into the cache from `buffer`, which a [`SaveJob::read`](super::SaveJob::read)
    /// of `stored` has filled.
    pub fn write(
        &mut self,
        packing: &Packing,
        tokens: Range<u32>,
        buffer: &[u8],
        stored: Range<u32>,
    ) -> Result<()> {
        check_stored(&tokens, &stored)?;
        let cache = self.job.blocks(&packing.layout, packing.group, &tokens)?;
        self.unpack(&packing.unpack, &tokens, (buffer, packing.blocks(&stored)), cache)?;
        self.job.shared.record_write(Target::Group(packing.group), tokens);
        Ok(())
    }

    /// Copies `tokens` of `group` into the cache from `rows` of `buffer`, which hold `stored`.
    /// The rows of a rank may come in several calls, and from several threads. Calls that share a
    /// row of a block take turns, and the others copy at once.
    pub fn write_rows(
        &self,
        group: GroupId,
        tokens: Range<u32>,
        rows: &[Row],
        buffer: &[u8],
        stored: Range<u32>,
    ) -> Result<()> {
        check_stored(&tokens, &stored)?;
        let layout = self.job.memory().layout();
        let cache = self.job.blocks(layout, group, &tokens)?;
        let claim = Claim::new(rows, layout.group(group)?.table_span(&tokens));
        let key = (rows.to_vec(), buffer.len());
        let checked = Rows::new(layout, group, rows, &stored, buffer.len() as u64)?;
        let blocks = Blocks::Rows { first_token: stored.start };
        let moves = self.plans.get_or_compile(key, || checked.unpack())?;
        let _turn = self.writers.enter(claim);
        self.unpack(&moves, &tokens, (buffer, blocks), cache)?;
        for row in rows {
            self.job.shared.record_write(Target::Row(row.holding, row.nth), tokens.clone());
        }
        Ok(())
    }

    /// Copies `tokens` into the cache from `buffer`, which [`Route::staging_runs`] have filled.
    pub fn write_staged(&mut self, route: &Route, tokens: Range<u32>, buffer: &[u8]) -> Result<()> {
        let cache = self.job.blocks(&route.layout, route.group, &tokens)?;
        self.unpack(&route.unpack, &tokens, (buffer, route.staged_blocks(&tokens)), cache)?;
        self.job.shared.record_write(Target::Route(route.rows.clone()), tokens);
        Ok(())
    }

    /// Gives out the addresses at which a device is to write `tokens` from a peer's `remote`
    /// blocks. The job does not end while the guard lives.
    pub fn start_transfer(
        &mut self,
        route: &Route,
        tokens: Range<u32>,
        remote: &[RemoteBlocks],
    ) -> Result<InFlight> {
        let cache = self.job.blocks(&route.layout, route.group, &tokens)?;
        let mut runs = RunList::default();
        let mut outcome = Ok(());
        let memory = self.job.memory();
        route.direct.bind(&tokens, route.remote_blocks(&tokens, remote)?, cache, |copy| {
            let (_, span) = copy.nest.spans();
            match memory.address(copy.dst_region, copy.dst, span) {
                Ok(address) => runs.add(&copy, address as u64),
                Err(error) => outcome = Err(error),
            }
        });
        outcome?;
        Ok(InFlight::new(self.job.shared.clone(), route, tokens, runs.merge()?))
    }

    /// Ends the job on this rank.
    pub fn finish(self, result: Result<()>) {
        self.job.finish(result);
    }

    fn unpack(
        &self,
        moves: &Moves,
        tokens: &Range<u32>,
        (buffer, blocks): (&[u8], Blocks<'_>),
        cache: Blocks<'_>,
    ) -> Result<()> {
        let memory = self.job.memory();
        let source = End::Buffer { blocks, address: buffer.as_ptr() as usize, len: buffer.len() };
        let copies = memory.copies(moves, tokens, source, End::Cache(cache))?;
        // SAFETY: the copies are bounds-checked. They read a borrowed buffer, and write pieces that
        // only this job may touch, which our callers borrow exclusively or have their turn at.
        unsafe { memory.device().copy(Direction::ToCache, &copies) }
    }
}

fn check_stored(tokens: &Range<u32>, stored: &Range<u32>) -> Result<()> {
    ensure!(
        stored.start <= tokens.start && tokens.end <= stored.end,
        Misuse,
        "the buffer holds tokens {stored:?}, not {tokens:?}"
    );
    Ok(())
}

impl Deref for LoadJob {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}
