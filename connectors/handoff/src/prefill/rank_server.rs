//! Answers the requests that decoders send to one prefill rank.
//!
//! The rank gets each lease as a save job, which keeps the leased blocks pinned. The lease is valid
//! on this rank until the driver asks that job to stop.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::job::{Piece, SaveJob};
use kvrelay_core::memory::DeviceKind;
use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{Error, Key, RegionId, RemoteBlockId, Result, ensure, error};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::blocking::run_blocking;
use crate::secret::Nonce;
use crate::wire::{Connection, RankRequest, Service};

/// How many ended leases are remembered. A late reader of one is refused at once, instead of
/// waiting for the lease to arrive.
const ENDED_REMEMBERED: usize = 4096;
const SEND_BUFFER_BYTES: u64 = 256 << 10;
/// Each copy from a device ends with a synchronization, so fewer and larger copies are faster.
const DEVICE_SEND_BUFFER_BYTES: u64 = 2 << 20;

/// A lease on this rank. Dropping it finishes the job.
struct ServedLease {
    /// The keys of the prefixes that may be read.
    prefixes: Vec<Key>,
    job: Option<SaveJob>,
}

impl Drop for ServedLease {
    fn drop(&mut self) {
        if let Some(job) = self.job.take() {
            job.finish(Ok(()));
        }
    }
}

#[derive(Default)]
struct Table {
    valid: HashMap<Nonce, Arc<ServedLease>>,
    ended: VecDeque<Nonce>,
}

/// Serves the leased blocks of one prefill rank.
pub(crate) struct RankServer {
    table: Mutex<Table>,
    arrivals: Notify,
    /// How long an `Open` waits for its lease to arrive.
    max_wait: Duration,
}

fn lease_ended_error() -> Error {
    error!(Unavailable, "the lease has expired or was released")
}

impl RankServer {
    pub(crate) fn new(peer_timeout: Duration) -> Self {
        // Give up a little before the decoder does, so that the decoder learns the reason.
        Self {
            table: Mutex::default(),
            arrivals: Notify::new(),
            max_wait: peer_timeout.mul_f32(0.9),
        }
    }

    /// Starts serving `job` as `lease`. The returned future ends the lease when the driver asks the
    /// job to stop.
    pub(crate) fn add(
        self: &Arc<Self>,
        (lease, prefixes): (Nonce, Vec<Key>),
        job: SaveJob,
    ) -> impl Future<Output = ()> + use<> {
        let (stop, rank_server) = (job.until_stop_requested(), Arc::downgrade(self));
        self.table.lock().valid.insert(lease, Arc::new(ServedLease { prefixes, job: Some(job) }));
        self.arrivals.notify_waiters();
        async move {
            stop.await;
            if let Some(rank_server) = rank_server.upgrade() {
                rank_server.end(lease);
            }
        }
    }

    fn end(&self, lease: Nonce) {
        let mut table = self.table.lock();
        if table.ended.len() == ENDED_REMEMBERED {
            table.ended.pop_front();
        }
        table.ended.push_back(lease);
        let served = table.valid.remove(&lease);
        // Finishing the job calls the engine's waker, which must not run under this lock.
        drop(table);
        drop(served);
    }

    fn with_job<T>(&self, lease: Nonce, work: impl FnOnce(&SaveJob) -> Result<T>) -> Result<T> {
        let served = self.table.lock().valid.get(&lease).cloned();
        served
            .as_ref()
            .and_then(|served| served.job.as_ref())
            .ok_or_else(lease_ended_error)
            .and_then(work)
    }

    /// Returns the lease's blocks on this rank. It may have to wait, because the handle can reach a
    /// decoder before the job reaches this rank.
    async fn open(&self, lease: Nonce, prefix: Key) -> Result<Vec<RemoteBlocks>> {
        let remote = |piece: &Piece| {
            RemoteBlocks::new(
                piece.group(),
                piece.tokens(),
                piece.blocks().iter().map(|block| RemoteBlockId::new(block.get())).collect(),
            )
        };
        let arrival = async {
            loop {
                let arrived = self.arrivals.notified();
                let fits =
                    self.table.lock().valid.get(&lease).map(|it| it.prefixes.contains(&prefix));
                ensure!(fits != Some(false), Protocol, "the lease is for another prompt");
                if fits.is_some() || self.table.lock().ended.contains(&lease) {
                    return self
                        .with_job(lease, |job| Ok(job.pieces().iter().map(remote).collect()));
                }
                arrived.await;
            }
        };
        let answer = kvrelay_core::time::timeout(self.max_wait, arrival).await;
        answer.unwrap_or_else(|_| {
            Err(error!(TimedOut, "the lease did not reach this rank within {:?}", self.max_wait))
        })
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
                connection.reply(self.open(lease, prefix).await).await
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
