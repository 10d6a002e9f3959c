//! Runs one decode rank's part of a load. For each prefill rank that holds some of its bytes, it
//! opens the lease, reads, and then has the lease confirmed.

use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use kvrelay_core::job::{LoadJob, Piece};
use kvrelay_core::memory::{DeviceKind, Pools};
use kvrelay_core::plan::{Fabric, PeerPlan, RemoteBlocks, Route, Run};
use kvrelay_core::{Clock, Key, RankId, Result, error};
use parking_lot::{Mutex, Once};
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tracing::Instrument;

use super::device_staging::DeviceStagingPool;
use super::peer_table::PeerTable;
use super::staging::{STAGE_BYTES, StagingPool};
use crate::config::HandoffSettings;
use crate::fallback::{self, Fallback};
use crate::handle::LeaseRef;
use crate::metrics;
use crate::transport::{Destination, StagingBuffer, StopSignal};
use crate::wire::{Address, Client, EngineDescription, RankDescription, RankRequest};
use crate::{Channel, Read, RemoteRank, StoppedRead, Transport};

/// The most reads in flight from one prefill rank, which bounds the buffers that a frozen prefiller
/// can tie up.
const READS_PER_RANK: usize = 4;
const RUNS_PER_READ: u64 = 32_768;

/// What the scheduler connector tells each rank about a load.
#[derive(Serialize, Deserialize)]
pub(crate) struct PullPayload {
    pub(crate) from: LeaseRef,
    /// The key of the prompt, as the decoder computed it. The key in the handle is not used,
    /// because without a shared secret a client can forge it.
    pub(crate) prefix: Key,
    /// Picks among prefill ranks that hold copies of the same shard. It is equal on all ranks of a
    /// decoder and random between decoders, which spreads their reads over the copies.
    pub(crate) spread: u16,
}

struct PrefillRank {
    remote: RemoteRank,
    channel: OnceCell<Arc<dyn Channel>>,
    permits: Arc<Semaphore>,
    /// What the transport says of its link to this rank.
    fabric: Fabric,
    fabric_logged: Once,
}

/// The channel that was chosen for one read.
struct ChosenChannel {
    channel: Arc<dyn Channel>,
    /// Whether it is kvrelay's own TCP path instead of the transport's channel.
    is_fallback: bool,
}

/// What a decode rank keeps for one prefiller: the copy plan, and a channel to each of its ranks.
struct Prefiller {
    plan: PeerPlan,
    ranks: Vec<PrefillRank>,
}

/// Runs the loads of one decode rank.
pub(crate) struct Puller {
    rank: RankId,
    peers: PeerTable<Prefiller>,
    staging: StagingPool,
    device_staging: DeviceStagingPool,
    transport: Arc<dyn Transport>,
    /// Carries the reads that fall back to TCP.
    fallback: Box<dyn Transport>,
    pools: Pools,
}

impl Puller {
    pub(crate) fn new(
        rank: RankId,
        pools: Pools,
        transport: Box<dyn Transport>,
        fallback: Box<dyn Transport>,
        settings: Arc<HandoffSettings>,
        clock: Clock,
    ) -> Self {
        let transport: Arc<dyn Transport> = transport.into();
        Self {
            rank,
            peers: PeerTable::new(settings, clock),
            staging: StagingPool::new(pools.clone(), transport.clone()),
            device_staging: DeviceStagingPool::new(pools.clone(), transport.clone()),
            transport,
            fallback,
            pools,
        }
    }

    pub(crate) async fn forget_idle_peers(self: Arc<Self>) {
        self.peers.forget_idle().await;
    }

    /// Runs `job` to its end. Each read is a task of its own, so cancelling the load drops no
    /// `InFlight` guard, which would quarantine its blocks. A cancelled job ends when its last read
    /// has stopped.
    pub(crate) async fn run(self: Arc<Self>, job: LoadJob) {
        let stop = job.until_stop_requested().boxed().shared();
        let job = Mutex::new(job);
        let result = tokio::select! {
            result = self.pull(&job, &stop) => result,
            () = stop.clone() => Err(error!(Stopped, "the load was cancelled")),
        };
        job.into_inner().finish(result);
    }

    async fn pull(self: &Arc<Self>, job: &Mutex<LoadJob>, stop: &StopSignal) -> Result<()> {
        let PullPayload { from, prefix, spread } = job.lock().payload().decode()?;
        let pieces = job.lock().pieces().to_vec();
        let peer = self.peers.get(&from.address, from.incarnation);
        let (this, engine) = (self.clone(), from.address.clone());
        let prefiller = self
            .peers
            .fetch_info(&peer, move |description| this.plan(&engine, description, spread))
            .await?;

        let needed = |route: &&Route| pieces.iter().any(|piece| piece.group() == route.group());
        let routes: Vec<_> = prefiller.plan.routes().iter().filter(needed).collect();
        let reads = routes.chunk_by(|a, b| a.source_rank() == b.source_rank()).map(|routes| {
            let rank = &prefiller.ranks[routes[0].source_rank().index()];
            RankPull { puller: self, job, stop, from: &from, prefix, rank }.run(routes, &pieces)
        });
        // After a lost connection the transport needs a new channel, even if the peer is alive.
        // Forgetting the peer makes the next load connect again.
        try_join_all(reads).await.map(drop).inspect_err(|error| {
            if error.is_retryable() {
                self.peers.forget(&peer);
            }
        })
    }

    fn plan(&self, engine: &Address, peer: EngineDescription, spread: u16) -> Result<Prefiller> {
        peer.check_prefiller()?;
        let layouts = peer.layout.ranks();
        let fabric_to = |rank: &RankDescription| self.transport.fabric_to(&rank.transport);
        let fabric = match peer.ranks.first().map_or(self.transport.fabric(), fabric_to) {
            // That price assumes staging on the GPU. Staging on the host would take TCP.
            Fabric::CudaIpc if !self.pools.can_stage_on_device() => Fabric::Descriptors,
            fabric => fabric,
        };
        let plan = PeerPlan::for_rank(
            &peer.layout,
            self.pools.layout(),
            self.rank.index() + usize::from(spread),
            fabric,
        )?;
        let ranks = peer.ranks.into_iter().zip(layouts).map(|(rank, layout)| PrefillRank {
            fabric: fabric_to(&rank),
            fabric_logged: Once::new(),
            remote: RemoteRank {
                engine: engine.clone(),
                description: rank.transport,
                regions: layout.regions().to_vec(),
                client: Arc::new(Client::new(rank.address, self.peers.settings.clone())),
                fallback: Fallback::default(),
            },
            channel: OnceCell::new(),
            permits: Arc::new(Semaphore::new(READS_PER_RANK)),
        });
        Ok(Prefiller { plan, ranks: ranks.collect() })
    }
}

/// The reads that one job makes from one prefill rank.
struct RankPull<'a> {
    puller: &'a Puller,
    /// Shared by the load's concurrent reads. The lock is never held across an await.
    job: &'a Mutex<LoadJob>,
    stop: &'a StopSignal,
    from: &'a LeaseRef,
    prefix: Key,
    rank: &'a PrefillRank,
}

impl RankPull<'_> {
    async fn run(self, routes: &[&Route], pieces: &[Piece]) -> Result<()> {
        let client = &self.rank.remote.client;
        let remote: Vec<RemoteBlocks> =
            client.call(&RankRequest::Open { lease: self.from.id, prefix: self.prefix }).await?;
        for route in routes {
            for piece in pieces.iter().filter(|piece| piece.group() == route.group()) {
                let legs = route.legs(piece.tokens()).map(|leg| self.read_leg(route, leg, &remote));
                try_join_all(legs).await.map_err(|error| client.add_peer_to(error))?;
            }
        }
        client.call(&RankRequest::Confirm { lease: self.from.id }).await
    }

    /// Reads one of [`Route::legs`], either straight into the cache or through staging buffers.
    async fn read_leg(
        &self,
        route: &Route,
        tokens: Range<u32>,
        remote: &[RemoteBlocks],
    ) -> Result<()> {
        // The transport decides while it connects which reads fall back to TCP.
        self.connect().await?;
        let must_stage = self.puller.pools.device() != DeviceKind::Host && !self.reaches_device();
        let cost = if must_stage { route.staged_cost(&tokens)? } else { route.cost(&tokens) };
        if cost.bytes == 0 {
            return Ok(());
        }
        // `Route::stages` cuts a range by bytes, so convert the limit on runs into a limit on
        // bytes.
        let max_read_bytes = route.buffer_bytes(&tokens) / cost.runs.div_ceil(RUNS_PER_READ).max(1);
        let limit = if cost.staged { max_read_bytes.min(STAGE_BYTES) } else { max_read_bytes };
        let ranges = route.stages(tokens, limit).filter(|tokens| route.bytes(tokens) > 0);
        if cost.staged {
            try_join_all(ranges.map(|tokens| self.read_staged(route, tokens, remote))).await?;
        } else {
            try_join_all(ranges.map(|tokens| self.read_direct(route, tokens, remote))).await?;
        }
        Ok(())
    }

    /// Whether reads can write to the memory of a device other than the host. The CPU receives a stream, and
    /// cannot write it there.
    fn reaches_device(&self) -> bool {
        let device = self.puller.pools.device();
        device != DeviceKind::Host
            && ![self.puller.transport.fabric(), self.rank.fabric].contains(&Fabric::Stream)
            && !self.rank.remote.fallback.covers(device)
    }

    async fn read_direct(
        &self,
        route: &Route,
        tokens: Range<u32>,
        remote: &[RemoteBlocks],
    ) -> Result<()> {
        let permit = self.wait_for_permit().await?;
        let channel = self.choose_channel(self.puller.pools.device()).await?;
        let in_flight = self.job.lock().start_transfer(route, tokens, remote)?;
        self.read(channel, permit, Destination::Cache(in_flight)).await?.0.result
    }

    async fn read_staged(
        &self,
        route: &Route,
        tokens: Range<u32>,
        remote: &[RemoteBlocks],
    ) -> Result<()> {
        let Puller { staging, device_staging, pools, .. } = self.puller;
        let (permit, bytes) = (self.wait_for_permit().await?, route.buffer_bytes(&tokens));
        let on_device = if self.reaches_device() { device_staging.take(bytes).await } else { None };
        let (channel, buffer) = match on_device {
            Some(buffer) => {
                (self.choose_channel(pools.device()).await?, StagingBuffer::Device(buffer))
            }
            None => (
                self.choose_channel(DeviceKind::Host).await?,
                StagingBuffer::Host(staging.take(bytes).await?),
            ),
        };
        let mut runs = route.staging_runs(&tokens, remote)?;
        for run in &mut runs {
            run.local += buffer.address();
        }

        let (StoppedRead { result, buffer }, _permit) =
            self.read(channel, permit, Destination::Buffer(buffer, runs)).await?;
        result?;
        match buffer.ok_or_else(|| error!(Misuse, "the transport answered with another read"))? {
            StagingBuffer::Host(buffer) => {
                let copy = self.job.lock().submit_write_staged(route, tokens, buffer)?;
                staging.give_back(copy.await?).await;
            }
            StagingBuffer::Device(buffer) => {
                let copy = buffer.submit_write(&self.job.lock(), route, tokens)?;
                copy.await?;
            }
        }
        Ok(())
    }

    async fn connect(&self) -> Result<&Arc<dyn Channel>> {
        let connect =
            || async { self.puller.transport.connect(&self.rank.remote).await.map(Arc::from) };
        self.rank.channel.get_or_try_init(connect).await
    }

    async fn choose_channel(&self, destination: DeviceKind) -> Result<ChosenChannel> {
        let remote = &self.rank.remote;
        let is_fallback = remote.fallback.covers(destination);
        let channel = if is_fallback {
            self.puller.fallback.connect(remote).await?.into()
        } else {
            self.connect().await?.clone()
        };
        Ok(ChosenChannel { channel, is_fallback })
    }

    /// Waits until fewer than [`READS_PER_RANK`] reads are in flight.
    async fn wait_for_permit(&self) -> Result<OwnedSemaphorePermit> {
        let permit = self.rank.permits.clone().acquire_owned().await;
        permit.map_err(|_| error!(Stopped, "the connector has shut down"))
    }

    /// Spawns the read at once, and returns a future of its result. This is not an `async fn`,
    /// because cancelling one before the spawn would drop `destination` and quarantine its memory.
    fn read(
        &self,
        ChosenChannel { channel, is_fallback }: ChosenChannel,
        permit: OwnedSemaphorePermit,
        destination: Destination,
    ) -> impl Future<Output = Result<(StoppedRead, OwnedSemaphorePermit)>> {
        let read = Read::new(
            self.from.id,
            self.rank.remote.client.clone(),
            destination,
            self.stop.clone(),
        );
        let bytes = self.count_pulled(read.runs());
        let task =
            tokio::spawn(async move { (channel.read(read).await, permit) }.in_current_span());
        task.map(move |ended| {
            let (stopped, permit) = ended
                .map_err(|cause| error!(Panicked, "the transport failed").with_source(cause))?;
            // Count only successful reads: a transport may also fall back because the peer has just
            // died, and then this read fails too.
            if stopped.result.is_ok() {
                self.report_transport(is_fallback, bytes);
            }
            Ok((stopped, permit))
        })
    }

    /// Counts `bytes` that have arrived by their transport, and logs each transport once.
    fn report_transport(&self, is_fallback: bool, bytes: u64) {
        let PrefillRank { remote, fabric, fabric_logged, .. } = self.rank;
        let peer = remote.client.address();
        let (transport, counter) =
            metrics::transport_of(if is_fallback { Fabric::Stream } else { *fabric });
        self.job.lock().count(counter, bytes);
        if is_fallback {
            remote.fallback.log_once(peer);
            self.job.lock().count(fallback::COUNTER, bytes);
        } else {
            fabric_logged
                .call_once(|| tracing::info!(%peer, transport, "reading this prefill rank"));
        }
    }

    /// Adds `runs` to the counters, and returns their total size.
    fn count_pulled(&self, runs: &[Run]) -> u64 {
        let (job, bytes) = (self.job.lock(), runs.iter().map(|run| run.len).sum());
        job.count("bytes_pulled", bytes);
        job.count("runs_pulled", runs.len() as u64);
        bytes
    }
}
