//! Runs one decode rank's part of a load. For each prefill rank that holds some of its bytes, it
//! opens the lease, reads, and then has the lease confirmed. Of a streamed lease it first reads the parts.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use kvrelay_core::job::{LoadJob, Piece};
use kvrelay_core::memory::{DeviceKind, Pools};
use kvrelay_core::plan::{Fabric, PeerPlan, RemoteBlocks, Route, Run};
use kvrelay_core::{Clock, Key, RankId, Result, Retention, ensure, error};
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
use crate::secret::Nonce;
use crate::transport::{Destination, StagingBuffer, StopSignal};
use crate::wire::{Address, Client, EngineDescription, RankDescription, RankRequest, StreamState};
use crate::{Channel, Read, RemoteRank, StoppedRead, Transport};

/// The most reads in flight from one prefill rank, which bounds the buffers that a frozen prefiller
/// can tie up.
const READS_PER_RANK: usize = 4;
/// A stream is cut into no shorter reads than this, to spread it over its connections.
const MIN_STREAM_READ_BYTES: u64 = 4 << 20;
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
    /// The prefiller may still be computing.
    pub(crate) is_streamed: bool,
}

struct PrefillRank {
    remote: RemoteRank,
    channel: OnceCell<Arc<dyn Channel>>,
    permits: Arc<Semaphore>,
    /// For [`RankRequest::Follow`], which must not take the connections that reads need.
    follower: Client,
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
        let PullPayload { from, prefix, spread, is_streamed } = job.lock().payload().decode()?;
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
            RankPull { puller: self, job, stop, lease: from.id, prefix, rank }.run(
                routes,
                &pieces,
                is_streamed,
            )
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
            follower: Client::for_waits(rank.address.clone(), self.peers.settings.clone()),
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
#[derive(Clone, Copy)]
struct RankPull<'a> {
    puller: &'a Puller,
    /// Shared by the load's concurrent reads. The lock is never held across an await.
    job: &'a Mutex<LoadJob>,
    stop: &'a StopSignal,
    lease: Nonce,
    prefix: Key,
    rank: &'a PrefillRank,
}

impl RankPull<'_> {
    async fn run(self, routes: &[&Route], pieces: &[Piece], is_streamed: bool) -> Result<()> {
        let mut wanted = Vec::new();
        for route in routes {
            let pieces = pieces.iter().filter(|piece| piece.group() == route.group());
            wanted.extend(pieces.map(|piece| (*route, piece.tokens())));
        }
        if is_streamed {
            self.read_parts(&mut wanted).await?;
        }
        let (client, lease) = (&self.rank.remote.client, self.lease);
        let remote: Vec<RemoteBlocks> =
            client.call(&RankRequest::Open { lease, prefix: self.prefix }).await?;
        self.read_all(&wanted, &remote).await?;
        client.call(&RankRequest::Confirm { lease }).await
    }

    /// Reads each part as it is computed, until the prefill has finished. Takes those tokens out of `wanted`.
    async fn read_parts(self, wanted: &mut [(&Route, Range<u32>)]) -> Result<()> {
        let (Self { lease, prefix, rank, .. }, layout) = (self, self.puller.pools.layout());
        let comes_in_parts = |(route, tokens): &(&Route, Range<u32>)| {
            let group = layout.groups().get(route.group().index());
            !tokens.is_empty() && group.is_some_and(|group| group.retention() == Retention::Full)
        };
        self.connect().await?;
        loop {
            let starts =
                wanted.iter().filter(|it| comes_in_parts(it)).map(|(_, tokens)| tokens.start);
            let from = starts.min().unwrap_or(u32::MAX);
            let (part, end, blocks) =
                match rank.follower.call(&RankRequest::Follow { lease, prefix, from }).await? {
                    StreamState::Finished => return Ok(()),
                    StreamState::Waiting => {
                        // A faulty peer may answer without waiting.
                        kvrelay_core::time::sleep(Duration::from_millis(1)).await;
                        continue;
                    }
                    StreamState::Part { part, tokens, blocks } => (part, tokens.end, blocks),
                };
            ensure!(
                from < end,
                Protocol,
                "the peer offers a part that ends at token {end}, and {from} is next"
            );
            let mut in_part = Vec::new();
            for (route, tokens) in
                wanted.iter_mut().filter(|it| comes_in_parts(it) && it.1.start < end)
            {
                in_part.push((*route, tokens.start..tokens.end.min(end)));
                tokens.start = tokens.end.min(end);
            }
            Self { lease: part, ..self }.read_all(&in_part, &blocks).await?;
            if rank.remote.client.call(&RankRequest::ConfirmPart { lease, part }).await? {
                let bytes = in_part.iter().map(|(route, tokens)| route.bytes(tokens)).sum();
                self.job.lock().count("bytes_streamed", bytes);
            }
        }
    }

    async fn read_all(
        self,
        wanted: &[(&Route, Range<u32>)],
        remote: &[RemoteBlocks],
    ) -> Result<()> {
        for (route, tokens) in wanted.iter().filter(|(_, tokens)| !tokens.is_empty()) {
            let legs = route.legs(tokens.clone()).map(|leg| self.read_leg(route, leg, remote));
            try_join_all(legs).await.map_err(|error| self.rank.remote.client.add_peer_to(error))?;
        }
        Ok(())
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
        let bytes = route.buffer_bytes(&tokens);
        let mut max_read_bytes = bytes / cost.runs.div_ceil(RUNS_PER_READ).max(1);
        // Each read has a connection of its own, and one TCP connection cannot fill a fast link.
        if self.rank.fabric == Fabric::Stream || self.rank.remote.fallback.covers(DeviceKind::Host)
        {
            max_read_bytes = max_read_bytes
                .min(bytes.div_ceil(READS_PER_RANK as u64).max(MIN_STREAM_READ_BYTES));
        }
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
        let read =
            Read::new(self.lease, self.rank.remote.client.clone(), destination, self.stop.clone());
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
