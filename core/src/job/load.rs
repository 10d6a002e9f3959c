#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::pending::CheckedCopy;
use super::row_plans::RowPlans;
use super::{InFlight, Job, JobOrder, PendingCopy};
use crate::memory::{DeviceBuffer, End, PooledBuffer, WriteArea};
use crate::plan::{Blocks, Moves, Packing, RemoteBlocks, Route, Row, RowSet, Rows, RunList};
use crate::{GroupId, Result, ensure};

/// One load on one rank: the right to write some [pieces](super::Piece) of the cache, and the
/// duty to fill them.
///
/// A job that reports success without having written every byte fails all the same. Under context
/// parallelism a rank owes only its own tokens, and each copy leaves the others out.
///
/// Each kind of buffer has a `submit_` method, which takes the buffer and returns at once, and a
/// method that borrows the buffer and blocks. Never call a blocking one on a thread of the
/// [runtime](crate::connector::Runtime). Copies that share a row of a block run one after the
/// other, in any order, and all others may run at once.
#[derive(Debug)]
#[must_use = "dropping a job fails it"]
pub struct LoadJob {
    job: Job,
    plans: RowPlans,
}

impl LoadJob {
    pub(crate) fn new(order: JobOrder) -> Option<Self> {
        Job::new(order, true).map(|job| Self { job, plans: RowPlans::default() })
    }

    /// The driver's own job: zeroes the pieces. Opaque pages moved whole, and are left alone.
    pub(crate) fn zero(order: JobOrder) {
        let Some(job) = Job::new(order, false) else { return };
        let result = submit_zeroing(&job);
        job.finish(result);
    }

    /// Starts to copy `tokens` into the cache from `buffer`, which a
    /// [`SaveJob::submit_read`](super::SaveJob::submit_read) of the tokens `stored` has filled.
    ///
    /// The buffer may be a `Vec<u8>`, a [`CopyBuffer`](crate::memory::CopyBuffer), or an `Arc` of
    /// either.
    pub fn submit_write<B: Deref<Target: AsRef<[u8]>> + Send + 'static>(
        &self,
        packing: &Packing,
        tokens: Range<u32>,
        buffer: B,
        stored: Range<u32>,
    ) -> Result<PendingCopy<B>> {
        self.submit(buffer, |bytes| {
            self.check_packed(packing, tokens, |it| End::source(bytes, it), stored)
        })
    }

    /// Like [`submit_write`](Self::submit_write), from a buffer of a tier's pool.
    pub fn submit_write_pooled(
        &self,
        packing: &Packing,
        tokens: Range<u32>,
        buffer: Arc<PooledBuffer>,
        stored: Range<u32>,
    ) -> Result<PendingCopy<Arc<PooledBuffer>>> {
        let copy = self.check_packed(
            packing,
            tokens,
            |blocks| End::Pooled { blocks, buffer: &buffer },
            stored,
        )?;
        // SAFETY: the copy is this job's, and reads memory that `buffer` owns. A save can write that
        // memory only if it has the buffer to itself.
        Ok(unsafe { copy.submit(&self.job.state, Box::new(buffer)) })
    }

    /// Starts to copy `tokens` of `group` into the cache from `rows` of `buffer`, which hold the
    /// tokens `stored`. The rows of a rank may come in several calls.
    pub fn submit_write_rows<B: Deref<Target: AsRef<[u8]>> + Send + 'static>(
        &self,
        group: GroupId,
        tokens: Range<u32>,
        rows: &[Row],
        buffer: B,
        stored: Range<u32>,
    ) -> Result<PendingCopy<B>> {
        self.submit(buffer, |bytes| self.check_rows(group, tokens, rows, bytes, stored))
    }

    /// Starts to copy `tokens` into the cache from `buffer`, which [`Route::staging_runs`] have
    /// filled.
    pub fn submit_write_staged<B: Deref<Target: AsRef<[u8]>> + Send + 'static>(
        &self,
        route: &Route,
        tokens: Range<u32>,
        buffer: B,
    ) -> Result<PendingCopy<B>> {
        self.submit(buffer, |bytes| {
            self.check_staged(route, tokens, bytes.as_ptr() as usize, bytes.len())
        })
    }

    /// Like [`submit_write_staged`](Self::submit_write_staged), from a buffer on the pools' device. The
    /// copy fails unless the device [can stage](crate::memory::Pools::can_stage_on_device).
    ///
    /// # Safety
    /// The buffer is memory of the pools' device, and nothing writes to it until the copy has ended.
    pub unsafe fn submit_write_staged_on_device<
        B: Deref<Target = DeviceBuffer> + Send + 'static,
    >(
        &self,
        route: &Route,
        tokens: Range<u32>,
        buffer: B,
    ) -> Result<PendingCopy<B>> {
        let copy =
            self.check_staged(route, tokens, buffer.as_ptr() as usize, buffer.size() as usize)?;
        // SAFETY: the copy is this job's, and reads memory that `buffer` owns and our caller vouches for.
        Ok(unsafe { copy.within_device().submit(&self.job.state, Box::new(buffer)) })
    }

    /// Like [`submit_write`](Self::submit_write), but blocks until the copy is done.
    pub fn write(
        &mut self,
        packing: &Packing,
        tokens: Range<u32>,
        buffer: &[u8],
        stored: Range<u32>,
    ) -> Result<()> {
        self.run(buffer, |bytes| {
            self.check_packed(packing, tokens, |it| End::source(bytes, it), stored)
        })
    }

    /// Like [`submit_write_rows`](Self::submit_write_rows), but blocks until the copy is done.
    /// Several threads may call it at once.
    pub fn write_rows(
        &self,
        group: GroupId,
        tokens: Range<u32>,
        rows: &[Row],
        buffer: &[u8],
        stored: Range<u32>,
    ) -> Result<()> {
        self.run(buffer, |bytes| self.check_rows(group, tokens, rows, bytes, stored))
    }

    /// Like [`submit_write_staged`](Self::submit_write_staged), but blocks until the copy is done.
    pub fn write_staged(&mut self, route: &Route, tokens: Range<u32>, buffer: &[u8]) -> Result<()> {
        self.run(buffer, |bytes| {
            self.check_staged(route, tokens, bytes.as_ptr() as usize, bytes.len())
        })
    }

    /// Gives out the addresses at which a transport is to write `tokens` from a peer's `remote`
    /// blocks, straight into the cache. The job does not end while the guard lives.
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
        Ok(InFlight::new(self.job.state.clone(), route, tokens, runs.merge()?))
    }

    /// Ends the job on this rank, as soon as its submitted copies and its transfers have stopped.
    /// An error cancels the copies that have not started.
    pub fn finish(self, result: Result<()>) {
        self.job.finish(result);
    }

    fn submit<B: Deref<Target: AsRef<[u8]>> + Send + 'static>(
        &self,
        buffer: B,
        check: impl FnOnce(&[u8]) -> Result<CheckedCopy>,
    ) -> Result<PendingCopy<B>> {
        // Boxed first, because the bytes may lie inside `B` and must not move.
        let owner = Box::new(buffer);
        let copy = check(B::deref(&owner).as_ref())?;
        // SAFETY: the copy is this job's, and reads bytes that were borrowed from `owner`.
        Ok(unsafe { copy.submit(&self.job.state, owner) })
    }

    fn run(&self, buffer: &[u8], check: impl FnOnce(&[u8]) -> Result<CheckedCopy>) -> Result<()> {
        // SAFETY: the copy is this job's, and reads the borrowed buffer.
        unsafe { check(buffer)?.run(&self.job.state) }
    }

    fn check_packed<'a>(
        &self,
        packing: &Packing,
        tokens: Range<u32>,
        buffer: impl FnOnce(Blocks<'a>) -> End<'a>,
        stored: Range<u32>,
    ) -> Result<CheckedCopy> {
        check_stored(&tokens, &stored)?;
        let cache = self.job.blocks(&packing.layout, packing.group, &tokens)?;
        let source = buffer(packing.blocks(&stored));
        self.bind(&packing.unpack, source, cache, (packing.group, None), tokens)
    }

    fn check_rows(
        &self,
        group: GroupId,
        tokens: Range<u32>,
        rows: &[Row],
        buffer: &[u8],
        stored: Range<u32>,
    ) -> Result<CheckedCopy> {
        check_stored(&tokens, &stored)?;
        let layout = self.job.memory().layout();
        let cache = self.job.blocks(layout, group, &tokens)?;
        let checked = Rows::new(layout, group, rows, &stored, buffer.len() as u64)?;
        let moves = self.plans.get_or_compile(rows, buffer.len(), || checked.unpack())?;
        let source = End::source(buffer, Blocks::Rows { first_token: stored.start });
        self.bind(&moves, source, cache, (group, Some(Row::set_of(rows))), tokens)
    }

    fn check_staged(
        &self,
        route: &Route,
        tokens: Range<u32>,
        address: usize,
        len: usize,
    ) -> Result<CheckedCopy> {
        let cache = self.job.blocks(&route.layout, route.group, &tokens)?;
        let source = End::Buffer { blocks: route.staged_blocks(&tokens), address, len };
        self.bind(&route.unpack, source, cache, (route.group, Some(route.rows.clone())), tokens)
    }

    /// Binds `moves`, which fill `rows` of `group`, or all its rows, to addresses.
    fn bind(
        &self,
        moves: &Moves,
        source: End<'_>,
        cache: Blocks<'_>,
        (group, rows): (GroupId, Option<RowSet>),
        tokens: Range<u32>,
    ) -> Result<CheckedCopy> {
        let memory = self.job.memory();
        let copies = memory.copies(moves, &tokens, source, End::Cache(cache))?;
        let blocks = memory.layout().group(group)?.table_span(&tokens);
        Ok(CheckedCopy::load(&self.job.state, copies, WriteArea { group, blocks, rows }, tokens))
    }
}

fn submit_zeroing(job: &Job) -> Result<()> {
    let (memory, mut copies) = (job.memory(), Vec::new());
    for piece in job.pieces() {
        let cache = End::Cache(job.blocks(memory.layout(), piece.group(), &piece.tokens())?);
        let moves = memory.footprint(piece.group()).without_opaque();
        copies.extend(memory.copies(&moves, &piece.tokens(), cache, cache)?);
    }
    // SAFETY: the copies are this job's, and have no buffer.
    unsafe { CheckedCopy::zero(&job.state, copies).submit(&job.state, Box::new(())) };
    Ok(())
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
