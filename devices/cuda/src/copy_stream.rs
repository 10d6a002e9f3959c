//! A CUDA stream with a pinned bounce buffer, which runs the copies of one call of the device. The
//! host reshapes one half of the buffer while the GPU moves the other half.

#![allow(unsafe_code)]

use std::sync::Arc;

use kvrelay_core::Result;
use kvrelay_core::memory::{Device, Direction, Host, HostBuffer, StridedCopy};

use crate::driver::{Context, Event, Stream};
use crate::kernel::{Kernel, SHORTEST_ENGINE_RUN, TileTable, is_dense_on_host};
use crate::lower::{Limits, Lowered, Round, Transfer, lower, orient};
use crate::pinned::Arena;

const HALF_BYTES: u64 = 4 << 20;

/// The fast paths that a call may take. With neither, it calls CUDA once for each run or 2D copy.
#[derive(Clone, Copy, Default)]
pub(crate) struct Paths<'a> {
    pub(crate) batches: bool,
    pub(crate) kernel: Option<&'a Kernel>,
    /// The kernel also takes the copies that the host is likely to reshape faster.
    pub(crate) any_shape: bool,
}

pub(crate) struct CopyStream {
    stream: Stream,
    tiles: TileTable,
    /// For each half, the end of the last transfers that used it.
    done: [Event; 2],
    bounce: HostBuffer,
    limits: Limits,
}

impl CopyStream {
    pub(crate) fn new(context: &Arc<Context>, pinned: &Arc<Arena>) -> Result<Self> {
        let bounce = pinned.take(2 * HALF_BYTES)?;
        Ok(Self {
            stream: Stream::new(context)?,
            tiles: TileTable::new(context, pinned)?,
            done: [Event::new(context)?, Event::new(context)?],
            limits: Limits::new(bounce.as_ptr() as usize, HALF_BYTES, context.max_pitch),
            bounce,
        })
    }

    /// # Safety
    /// As for [`Device::copy`].
    pub(crate) unsafe fn copy(
        &mut self,
        direction: Direction,
        copies: &[StridedCopy],
        is_pinned: impl Fn(usize, u64) -> bool,
        paths: Paths<'_>,
    ) -> Result<()> {
        let suits_kernel = |copy: &&StridedCopy| {
            let (_, host) = orient(direction, (copy.src(), copy.dst()));
            let (_, host_span) = orient(direction, copy.spans());
            paths.kernel.is_some()
                && copy.run_bytes() < SHORTEST_ENGINE_RUN
                && (paths.any_shape || is_dense_on_host(direction, copy))
                && is_pinned(host, host_span)
        };
        let (short, others): (Vec<_>, Vec<_>) = copies.iter().partition(suits_kernel);
        let Lowered { direct, rounds } = lower(direction, others, &is_pinned, &self.limits);
        // SAFETY: the kernel and lowering touch our caller's runs and the bounce buffer, and nothing else.
        let queue = || unsafe {
            if let Some(kernel) = paths.kernel {
                self.tiles.launch(kernel, &self.stream, direction, short)?;
            }
            self.stream.transfer(direction, &direct, paths.batches)?;
            match direction {
                Direction::ToCache => self.upload(&rounds, paths),
                Direction::FromCache => self.download(&rounds, paths),
            }
        };
        let queued = queue();
        self.finish(queued)
    }

    /// # Safety
    /// As for [`Device::copy_within`], and every run is shorter than 4 GiB.
    pub(crate) unsafe fn copy_within(
        &mut self,
        copies: &[StridedCopy],
        kernel: &Kernel,
    ) -> Result<()> {
        // The kernel takes any addresses. As in a load, neighbouring threads read neighbouring bytes.
        // SAFETY: our caller vouches for the runs.
        let queued = unsafe { self.tiles.launch(kernel, &self.stream, Direction::ToCache, copies) };
        self.finish(queued)
    }

    /// Copies zeros. A memset would take a call for each run.
    ///
    /// # Safety
    /// As for [`Device::zero`].
    pub(crate) unsafe fn zero(&mut self, copies: &[StridedCopy], paths: Paths<'_>) -> Result<()> {
        let rounds = lower(Direction::ToCache, copies, |_, _| false, &self.limits).rounds;
        let used = rounds.iter().map(|round| round.bytes).max().unwrap_or(0) as usize;
        for half in self.bounce.bytes_mut().chunks_mut(HALF_BYTES as usize).take(rounds.len()) {
            half[..used].fill(0);
        }
        let queued = rounds.iter().try_for_each(|round| {
            // SAFETY: the transfers read the bounce buffer, and write our caller's runs.
            unsafe { self.transfer(Direction::ToCache, &round.transfers, paths) }
        });
        self.finish(queued)
    }

    /// # Safety
    /// The rounds' runs are valid and not in use, until the stream has finished.
    unsafe fn upload(&mut self, rounds: &[Round], paths: Paths<'_>) -> Result<()> {
        for (number, round) in rounds.iter().enumerate() {
            self.done[number % 2].wait()?;
            // SAFETY: the GPU has finished with this half, and our caller vouches for the rest.
            unsafe {
                Host.copy(Direction::ToCache, &round.reshapes)?;
                self.transfer(Direction::ToCache, &round.transfers, paths)?;
            }
            self.done[number % 2].record(&self.stream)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`upload`](Self::upload).
    unsafe fn download(&mut self, rounds: &[Round], paths: Paths<'_>) -> Result<()> {
        for next in 0..=rounds.len() {
            if let Some(round) = rounds.get(next) {
                // SAFETY: the host has emptied this half, and our caller vouches for the rest.
                unsafe { self.transfer(Direction::FromCache, &round.transfers, paths) }?;
                self.done[next % 2].record(&self.stream)?;
            }
            if let Some(last) = next.checked_sub(1) {
                self.done[last % 2].wait()?;
                // SAFETY: the GPU has filled that half, and our caller vouches for the rest.
                unsafe { Host.copy(Direction::FromCache, &rounds[last].reshapes) }?;
            }
        }
        Ok(())
    }

    /// Queues transfers between the GPU and the bounce buffer.
    ///
    /// # Safety
    /// As for [`Stream::transfer`].
    unsafe fn transfer(
        &mut self,
        direction: Direction,
        transfers: &[Transfer],
        paths: Paths<'_>,
    ) -> Result<()> {
        let (short, long): (Vec<Transfer>, _) = transfers
            .iter()
            .partition(|it| paths.kernel.is_some() && it.width < SHORTEST_ENGINE_RUN);
        // SAFETY: our caller's promise is the one that each needs.
        unsafe {
            if let Some(kernel) = paths.kernel {
                let copies = Vec::from_iter(short.iter().map(|it| it.as_copy(direction)));
                self.tiles.launch(kernel, &self.stream, direction, &copies)?;
            }
            self.stream.transfer(direction, &long, paths.batches)
        }
    }

    /// Waits for the stream. It does so after a failure too, because the transfers that were queued
    /// before the failure still run, and must end before the caller has its memory back.
    fn finish(&mut self, queued: Result<()>) -> Result<()> {
        let [done, _] = &self.done;
        let ended = queued.and_then(|()| done.record(&self.stream)).and_then(|()| done.wait());
        if ended.is_err() {
            self.stream.drain();
        }
        self.tiles.clear();
        ended
    }
}
