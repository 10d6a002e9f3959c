//! Answers the requests that decoders send to one prefill rank.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::job::SaveJob;
use kvrelay_core::memory::DeviceKind;
use kvrelay_core::{Error, Key, Payload, RegionId, Result, ensure, error};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::rank_table::RankTable;
use super::stream::{LeaseOrder, StreamNotice};
use crate::blocking::run_blocking;
use crate::secret::Nonce;
use crate::wire::{Connection, RankRequest, Service, StreamState};

const SEND_BUFFER_BYTES: u64 = 256 << 10;
/// Each copy from a device ends with a synchronization, so fewer and larger copies are faster.
const DEVICE_SEND_BUFFER_BYTES: u64 = 2 << 20;

/// Serves the leased blocks of one prefill rank.
pub(crate) struct RankServer {
    table: Mutex<RankTable>,
    changes: Notify,
    /// How long a request waits for its lease to arrive.
    max_wait: Duration,
}

impl RankServer {
    pub(crate) fn new(peer_timeout: Duration) -> Self {
        // Give up a little before the decoder does, so that the decoder learns the reason.
        Self {
            table: Mutex::default(),
            changes: Notify::new(),
            max_wait: peer_timeout.mul_f32(0.9),
        }
    }

    /// Starts serving `job` as a lease. The returned future ends the lease when the driver asks the
    /// job to stop, and resolves once the lease has ended for any reason.
    pub(crate) fn add(
        self: &Arc<Self>,
        order: LeaseOrder,
        job: SaveJob,
    ) -> impl Future<Output = ()> + use<> {
        let (lease, stop, rank_server) =
            (order.lease, job.until_stop_requested(), Arc::downgrade(self));
        let dropped = self.table.lock().add(order, job);
        self.changes.notify_waiters();
        async move {
            tokio::select! {
                biased;
                // `StreamNotice::Ended` finishes the job, and the driver never stops a finished job.
                _ = dropped => {}
                () = stop => {
                    if let Some(rank_server) = rank_server.upgrade() {
                        rank_server.end(lease);
                    }
                }
            }
        }
    }

    /// Takes a message of the scheduler connector.
    pub(crate) fn take_notice(&self, notice: &Payload) -> Result<()> {
        match notice.decode()? {
            StreamNotice::Began { lease, prefix } => self.table.lock().begin_stream(lease, prefix),
            StreamNotice::Ended(lease) => self.end(lease),
        }
        self.changes.notify_waiters();
        Ok(())
    }

    fn end(&self, lease: Nonce) {
        let _dropped_without_the_lock = self.table.lock().end(lease);
    }

    fn with_job<T>(&self, lease: Nonce, work: impl FnOnce(&SaveJob) -> Result<T>) -> Result<T> {
        let served = self.table.lock().get(lease)?;
        work(served.job.as_ref().ok_or_else(|| error!(Misuse, "the lease has no job"))?)
    }

    /// The first answer of `ask` within `limit`. A handle can reach a decoder before its job reaches this rank.
    async fn wait_for<T>(
        &self,
        limit: Duration,
        ask: impl Fn(&RankTable) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let answer = async {
            loop {
                let changed = self.changes.notified();
                if let Some(answer) = ask(&self.table.lock())? {
                    return Ok(Some(answer));
                }
                changed.await;
            }
        };
        kvrelay_core::time::timeout(limit, answer).await.unwrap_or(Ok(None))
    }

    fn late_error(&self) -> Error {
        error!(TimedOut, "the lease did not reach this rank within {:?}", self.max_wait)
    }

    async fn follow(&self, lease: Nonce, prefix: Key, from: u32) -> Result<StreamState> {
        let ask = |table: &RankTable| table.follow(lease, prefix, from);
        let is_known = ask(&self.table.lock())?.is_some();
        // A chunk may take longer than the decoder waits for an answer, so answer well before that.
        let limit = if is_known { self.max_wait / 2 } else { self.max_wait };
        let readable = |table: &RankTable| {
            Ok(ask(table)?.filter(|it| !is_known || !matches!(it, StreamState::Waiting)))
        };
        let was_preempted = self.table.lock().is_preempted(lease);
        let state = self.wait_for(limit, readable).await?;
        // The prefill may be waiting for blocks that are leased to the decoder's queue, which waits for this load's.
        let is_stuck = state.is_none() && was_preempted && self.table.lock().is_preempted(lease);
        ensure!(
            !is_stuck,
            Unavailable,
            "the prefill request was preempted, and has not run for {limit:?}"
        );
        state.or(is_known.then_some(StreamState::Waiting)).ok_or_else(|| self.late_error())
    }

    /// Sends the bytes of `runs`, one buffer at a time. The lease can end between two buffers, so a
    /// decoder that stops reading keeps no block pinned.
    async fn stream(
        &self,
        lease: Nonce,
        mut runs: VecDeque<(RegionId, u64, u64)>,
        connection: &mut Connection,
    ) -> Result<()> {
        let total = runs.iter().fold(0, |total: u64, run| total.saturating_add(run.2));
        let pools = self.with_job(lease, |job| Ok(job.pools()))?;
        let is_host = pools.device() == DeviceKind::Host;
        let limit = if is_host { SEND_BUFFER_BYTES } else { DEVICE_SEND_BUFFER_BYTES };
        let allocate = move || {
            let buffer = pools.copy_buffer(total.min(limit));
            // A decoder that stops reading must not keep the engine's memory alive.
            drop(pools);
            buffer
        };
        // A device's buffer is pinned, and pinning memory can wait for the device.
        let mut buffer = if is_host { allocate() } else { run_blocking(allocate).await }?;
        while !runs.is_empty() {
            let (mut batch, mut filled) = (Vec::new(), 0);
            while filled < limit
                && let Some((region, offset, len)) = runs.pop_front()
            {
                let taken = len.min(limit - filled);
                if taken < len {
                    runs.push_front((region, offset.saturating_add(taken), len - taken));
                }
                batch.push((region, offset, taken));
                filled += taken;
            }
            buffer = self.with_job(lease, |job| job.submit_read_runs(batch, buffer))?.await?;
            connection.write(&buffer[..filled as usize]).await?;
        }
        Ok(())
    }
}

impl Service for RankServer {
    type Request = RankRequest;

    async fn answer(&self, request: RankRequest, connection: &mut Connection) -> Result<()> {
        match request {
            RankRequest::Ping => connection.reply(Ok(())).await,
            RankRequest::Open { lease, prefix } => {
                let blocks = self.wait_for(self.max_wait, |table| table.open(lease, prefix)).await;
                connection
                    .reply(blocks.and_then(|blocks| blocks.ok_or_else(|| self.late_error())))
                    .await
            }
            RankRequest::Follow { lease, prefix, from } => {
                connection.reply(self.follow(lease, prefix, from).await).await
            }
            RankRequest::ConfirmPart { lease, part } => {
                let is_computing = self.table.lock().confirm_part(lease, part);
                connection.reply(is_computing).await
            }
            RankRequest::Confirm { lease } => {
                connection.reply(self.with_job(lease, |_| Ok(()))).await
            }
            RankRequest::Read { lease, runs } => {
                let valid = self.with_job(lease, |_| Ok(()));
                connection.reply(valid.clone()).await?;
                if valid.is_ok() {
                    self.stream(lease, runs.into(), connection).await
                } else {
                    Ok(())
                }
            }
        }
    }
}
