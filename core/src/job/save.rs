#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::OnceLock;

use super::{Job, JobOrder};
use crate::memory::{Direction, End, StridedCopy};
use crate::plan::{Blocks, Packing, Row, Rows};
use crate::{GroupId, RegionId, Result, ensure};

/// The right to read some pieces on one rank. The engine has finished computing them.
#[derive(Debug)]
#[must_use = "dropping a job fails it"]
pub struct SaveJob {
    job: Job,
    /// Its request has finished, so nothing writes to the rest of its pages either.
    sealed: bool,
    /// The bytes that may be read raw, as sorted spans that do not touch.
    pages: OnceLock<Vec<(RegionId, u64, u64)>>,
}

impl SaveJob {
    pub(crate) fn new(order: JobOrder, sealed: bool) -> Option<Self> {
        Job::new(order, false).map(|job| Self { job, sealed, pages: OnceLock::new() })
    }

    /// Copies `tokens` into `buffer`, which has [`Packing::buffer_bytes`]. Where the tokens fill
    /// only part of a page, the rest of the buffer stays as it was.
    pub fn read(&self, packing: &Packing, tokens: Range<u32>, buffer: &mut [u8]) -> Result<()> {
        let cache = End::Cache(self.job.blocks(&packing.layout, packing.group, &tokens)?);
        let target = End::Buffer {
            blocks: packing.blocks(&tokens),
            address: buffer.as_mut_ptr() as usize,
            len: buffer.len(),
        };
        self.copy_out(&self.job.memory().copies(&packing.pack, &tokens, cache, target)?)
    }

    /// Copies `tokens` of `group` into `rows` of `buffer`.
    pub fn read_rows(
        &self,
        group: GroupId,
        tokens: Range<u32>,
        rows: &[Row],
        buffer: &mut [u8],
    ) -> Result<()> {
        let memory = self.job.memory();
        let cache = End::Cache(self.job.blocks(memory.layout(), group, &tokens)?);
        let rows = Rows::new(memory.layout(), group, rows, &tokens, buffer.len() as u64)?;
        let target = End::Buffer {
            blocks: Blocks::Rows { first_token: tokens.start },
            address: buffer.as_mut_ptr() as usize,
            len: buffer.len(),
        };
        self.copy_out(&memory.copies(&rows.pack()?, &tokens, cache, target)?)
    }

    /// Copies raw runs, each a region, an offset and a length, end to end into `buffer`. This
    /// serves a peer that has a plan, so a run outside the pieces is an error. Once the request
    /// has finished, their whole kernel pages may be read.
    pub fn read_runs(
        &self,
        runs: impl IntoIterator<Item = (RegionId, u64, u64)>,
        buffer: &mut [u8],
    ) -> Result<()> {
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
        self.copy_out(&copies)
    }

    /// Ends the job on this rank.
    pub fn finish(self, result: Result<()>) {
        self.job.finish(result);
    }

    fn copy_out(&self, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: the copies are bounds-checked. They write a buffer that our callers borrow
        // exclusively, and read pinned bytes that the engine has declared final.
        unsafe { self.job.memory().device().copy(Direction::FromCache, copies) }?;
        self.job.shared.count(copies.iter().map(|copy| copy.nest.bytes()).sum());
        Ok(())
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
