#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::OnceLock;

use super::pending::CheckedCopy;
use super::row_plans::RowPlans;
use super::{Job, JobOrder, PendingCopy};
use crate::memory::{End, PooledBuffer, StridedCopy};
use crate::plan::{Blocks, Packing, Row, Rows};
use crate::{GroupId, RegionId, Result, ensure};

/// One save on one rank: the right to read some [pieces](super::Piece) of the cache, which the
/// engine has finished computing.
///
/// Each kind of buffer has a `submit_` method, which takes the buffer and returns at once, and a
/// method that borrows the buffer and blocks. Never call a blocking one on a thread of the
/// [runtime](crate::connector::Runtime).
#[derive(Debug)]
#[must_use = "dropping a job fails it"]
pub struct SaveJob {
    job: Job,
    /// The request has finished, so nothing writes to the rest of the pieces' pages either.
    sealed: bool,
    /// The bytes that a peer may ask for: sorted, separate spans, each a region, a start and an end.
    pages: OnceLock<Vec<(RegionId, u64, u64)>>,
    plans: RowPlans,
}

impl SaveJob {
    pub(crate) fn new(order: JobOrder, sealed: bool) -> Option<Self> {
        Job::new(order, false).map(|job| Self {
            job,
            sealed,
            pages: OnceLock::new(),
            plans: RowPlans::default(),
        })
    }

    /// Starts to copy `tokens` into `buffer`, which has [`Packing::buffer_bytes`]. Where the
    /// tokens fill only part of a page, the rest of the buffer stays as it was.
    ///
    /// The buffer may be a `Vec<u8>`, or a [`CopyBuffer`](crate::memory::CopyBuffer), which a GPU
    /// fills faster.
    pub fn submit_read<B: DerefMut<Target: AsMut<[u8]>> + Send + 'static>(
        &self,
        packing: &Packing,
        tokens: Range<u32>,
        buffer: B,
    ) -> Result<PendingCopy<B>> {
        self.submit(buffer, |bytes| self.check_packed(packing, tokens, |it| End::target(bytes, it)))
    }

    /// Like [`submit_read`](Self::submit_read), into a buffer of a tier's pool.
    pub fn submit_read_pooled(
        &self,
        packing: &Packing,
        tokens: Range<u32>,
        buffer: PooledBuffer,
    ) -> Result<PendingCopy<PooledBuffer>> {
        let copy =
            self.check_packed(packing, tokens, |blocks| End::Pooled { blocks, buffer: &buffer })?;
        // SAFETY: the copy is this job's, and writes memory that only `buffer` owns.
        Ok(unsafe { copy.submit(&self.job.state, Box::new(buffer)) })
    }

    /// Starts to copy `tokens` of `group` into `rows` of `buffer`.
    pub fn submit_read_rows<B: DerefMut<Target: AsMut<[u8]>> + Send + 'static>(
        &self,
        group: GroupId,
        tokens: Range<u32>,
        rows: &[Row],
        buffer: B,
    ) -> Result<PendingCopy<B>> {
        self.submit(buffer, |bytes| self.check_rows(group, tokens, rows, bytes))
    }

    /// Starts to copy raw runs, each a region, an offset and a length, end to end into `buffer`.
    ///
    /// This serves a peer that has planned the runs itself, so a run outside the job's pieces is
    /// an error. Once the request has finished, the pieces' whole kernel pages may be read. The
    /// peer is waiting, so the copy goes ahead of other saves' queued copies.
    pub fn submit_read_runs<B: DerefMut<Target: AsMut<[u8]>> + Send + 'static>(
        &self,
        runs: impl IntoIterator<Item = (RegionId, u64, u64)>,
        buffer: B,
    ) -> Result<PendingCopy<B>> {
        self.submit(buffer, |bytes| self.check_runs(runs, bytes))
    }

    /// Like [`submit_read`](Self::submit_read), but blocks until the copy is done.
    pub fn read(&self, packing: &Packing, tokens: Range<u32>, buffer: &mut [u8]) -> Result<()> {
        self.run(buffer, |bytes| self.check_packed(packing, tokens, |it| End::target(bytes, it)))
    }

    /// Like [`submit_read_rows`](Self::submit_read_rows), but blocks until the copy is done.
    pub fn read_rows(
        &self,
        group: GroupId,
        tokens: Range<u32>,
        rows: &[Row],
        buffer: &mut [u8],
    ) -> Result<()> {
        self.run(buffer, |bytes| self.check_rows(group, tokens, rows, bytes))
    }

    /// Like [`submit_read_runs`](Self::submit_read_runs), but blocks until the copy is done.
    pub fn read_runs(
        &self,
        runs: impl IntoIterator<Item = (RegionId, u64, u64)>,
        buffer: &mut [u8],
    ) -> Result<()> {
        self.run(buffer, |bytes| self.check_runs(runs, bytes))
    }

    /// Ends the job on this rank, as soon as its submitted copies have stopped. An error cancels
    /// the copies that have not started.
    pub fn finish(self, result: Result<()>) {
        self.job.finish(result);
    }

    fn submit<B: DerefMut<Target: AsMut<[u8]>> + Send + 'static>(
        &self,
        buffer: B,
        check: impl FnOnce(&mut [u8]) -> Result<CheckedCopy>,
    ) -> Result<PendingCopy<B>> {
        // Boxed first, because the bytes may lie inside `B` and must not move.
        let mut owner = Box::new(buffer);
        let copy = check(B::deref_mut(&mut owner).as_mut())?;
        // SAFETY: the copy is this job's, and writes bytes borrowed exclusively from `owner`.
        Ok(unsafe { copy.submit(&self.job.state, owner) })
    }

    fn run(
        &self,
        buffer: &mut [u8],
        check: impl FnOnce(&mut [u8]) -> Result<CheckedCopy>,
    ) -> Result<()> {
        let copy = check(buffer)?;
        // SAFETY: the copy is this job's, and writes the buffer that we borrow exclusively.
        unsafe { copy.run(&self.job.state) }
    }

    fn check_packed<'a>(
        &self,
        packing: &Packing,
        tokens: Range<u32>,
        buffer: impl FnOnce(Blocks<'a>) -> End<'a>,
    ) -> Result<CheckedCopy> {
        let cache = End::Cache(self.job.blocks(&packing.layout, packing.group, &tokens)?);
        let target = buffer(packing.blocks(&tokens));
        let copies = self.job.memory().copies(&packing.pack, &tokens, cache, target)?;
        Ok(CheckedCopy::save(&self.job.state, copies))
    }

    fn check_rows(
        &self,
        group: GroupId,
        tokens: Range<u32>,
        rows: &[Row],
        buffer: &mut [u8],
    ) -> Result<CheckedCopy> {
        let memory = self.job.memory();
        let cache = End::Cache(self.job.blocks(memory.layout(), group, &tokens)?);
        let checked = Rows::new(memory.layout(), group, rows, &tokens, buffer.len() as u64)?;
        let moves = self.plans.get_or_compile(rows, buffer.len(), || checked.pack())?;
        let target = End::target(buffer, Blocks::Rows { first_token: tokens.start });
        Ok(CheckedCopy::save(&self.job.state, memory.copies(&moves, &tokens, cache, target)?))
    }

    fn check_runs(
        &self,
        runs: impl IntoIterator<Item = (RegionId, u64, u64)>,
        buffer: &mut [u8],
    ) -> Result<CheckedCopy> {
        let pages = self.pages.get_or_init(|| self.list_pages());
        let (mut copies, mut filled) = (Vec::new(), 0);
        let (address, room) = (buffer.as_mut_ptr() as usize, buffer.len() as u64);
        for (region, offset, len) in runs {
            let span =
                pages[..pages.partition_point(|span| (span.0, span.1) <= (region, offset))].last();
            let held =
                span.is_some_and(|span| span.0 == region && offset.saturating_add(len) <= span.2);
            ensure!(
                held,
                Protocol,
                "{len} bytes at {offset} of region {region} are not in the blocks that are held"
            );
            ensure!(
                len <= room - filled,
                Misuse,
                "the buffer has {room} bytes, and the runs need more"
            );
            let src = self.job.memory().address(region, offset, len)?;
            copies.push(StridedCopy::new(region, src, address + filled as usize, len));
            filled += len;
        }
        Ok(CheckedCopy::save(&self.job.state, copies).for_peer())
    }

    fn list_pages(&self) -> Vec<(RegionId, u64, u64)> {
        let memory = self.job.memory();
        let mut spans = Vec::new();
        for piece in self.job.pieces() {
            let Ok(blocks) = self.job.blocks(memory.layout(), piece.group(), &piece.tokens())
            else {
                continue;
            };
            let group = &memory.layout().groups()[piece.group().index()];
            let tokens =
                if self.sealed { group.whole_pages(&piece.tokens()) } else { piece.tokens() };
            memory.footprint(piece.group()).bind(&tokens, blocks, blocks, |copy| {
                copy.nest.for_each_run(copy.src, 0, &mut |start, _| {
                    spans.push((copy.src_region, start, start + copy.nest.run))
                });
            });
        }
        spans.sort_unstable();
        spans.dedup_by(|next, span| {
            let touches = next.0 == span.0 && next.1 <= span.2;
            if touches {
                span.2 = span.2.max(next.2);
            }
            touches
        });
        spans
    }
}

impl Deref for SaveJob {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}
