//! A CUDA stream with a pinned bounce buffer, which runs the copies of one call of the device. The
//! host reshapes one half of the buffer while the GPU moves the other half.

#![allow(unsafe_code)]

use std::sync::Arc;

use kvrelay_core::Result;
use kvrelay_core::memory::{Device, Direction, Host, HostBuffer, StridedCopy};

use crate::driver::{Context, Event, Stream};
use crate::lower::{Limits, Lowered, Round, lower};
use crate::pinned::Arena;

const HALF_BYTES: u64 = 4 << 20;

pub(crate) struct CopyStream {
    stream: Stream,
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
        batches: bool,
    ) -> Result<()> {
        let Lowered { direct, rounds } = lower(direction, copies, is_pinned, &self.limits);
        // SAFETY: lowering touches our caller's runs and the bounce buffer, and nothing else.
        let queued = unsafe {
            self.stream.transfer(direction, &direct, batches).and_then(|()| match direction {
                Direction::ToCache => self.upload(&rounds, batches),
                Direction::FromCache => self.download(&rounds, batches),
            })
        };
        self.finish(queued)
    }

    /// Copies zeros. A memset would take a call for each run, and compete with the engine's kernels.
    ///
    /// # Safety
    /// As for [`Device::zero`].
    pub(crate) unsafe fn zero(&mut self, copies: &[StridedCopy], batches: bool) -> Result<()> {
        let rounds = lower(Direction::ToCache, copies, |_, _| false, &self.limits).rounds;
        let used = rounds.iter().map(|round| round.bytes).max().unwrap_or(0) as usize;
        for half in self.bounce.bytes_mut().chunks_mut(HALF_BYTES as usize).take(rounds.len()) {
            half[..used].fill(0);
        }
        let queued = rounds.iter().try_for_each(|round| {
            // SAFETY: the transfers read the bounce buffer, and write our caller's runs.
            unsafe { self.stream.transfer(Direction::ToCache, &round.transfers, batches) }
        });
        self.finish(queued)
    }

    /// # Safety
    /// The rounds' runs are valid and not in use, until the stream has finished.
    unsafe fn upload(&self, rounds: &[Round], batches: bool) -> Result<()> {
        for (round, done) in rounds.iter().zip(self.done.iter().cycle()) {
            done.wait()?;
            // SAFETY: the GPU has finished with this half, and our caller vouches for the rest.
            unsafe {
                Host.copy(Direction::ToCache, &round.reshapes)?;
                self.stream.transfer(Direction::ToCache, &round.transfers, batches)?;
            }
            done.record(&self.stream)?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`upload`](Self::upload).
    unsafe fn download(&self, rounds: &[Round], batches: bool) -> Result<()> {
        for next in 0..=rounds.len() {
            if let Some(round) = rounds.get(next) {
                // SAFETY: the host has emptied this half, and our caller vouches for the rest.
                unsafe { self.stream.transfer(Direction::FromCache, &round.transfers, batches) }?;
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

    /// Waits for the stream. It does so after a failure too, because the transfers that were queued
    /// before the failure still run, and must end before the caller has its memory back.
    fn finish(&self, queued: Result<()>) -> Result<()> {
        let [done, _] = &self.done;
        let ended = queued.and_then(|()| done.record(&self.stream)).and_then(|()| done.wait());
        ended.inspect_err(|_| self.stream.drain())
    }
}
