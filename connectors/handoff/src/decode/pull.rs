//! One rank's part of a load: open the lease on each rank that it reads, read, then confirm.

use std::ops::Range;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use kvrelay_core::job::{LoadJob, Piece};
use kvrelay_core::memory::{DeviceKind, Pools};
use kvrelay_core::plan::{Fabric, PeerPlan, RemoteBlocks, Route, Run};
use kvrelay_core::{Clock, Key, RankId, Result, error};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tracing::Instrument;

use super::peers::Peers;
use super::staging::{STAGE_BYTES, StagingPool};
use super::trap::Trap;
use crate::config::Settings;
use crate::fallback::{self, Fallback};
use crate::handle::LeaseRef;
use crate::transport::{StopSignal, Target};
use crate::wire::{Client, Description, RankRequest};
use crate::{Channel, Read, RemoteRank, StoppedRead, Transport};

/// Reads in flight from one of a peer's ranks. A frozen peer ties up no more buffers than this.
const READS_PER_RANK: usize = 4;
const RUNS_PER_READ: u64 = 32_768;

/// The payload of a load.
#[derive(Serialize, Deserialize)]
pub(crate) struct PullOrder {
    pub(crate) from: LeaseRef,
    /// The decoder's own key for the prompt. Without a secret, the handle's could be anyone's.
    pub(crate) prefix: Key,
    /// The same on all of a decoder's ranks, and different between decoders.
    pub(crate) spread: u16,
}

struct SourceRank {
    remote: RemoteRank,
    channel: OnceCell<Arc<dyn Channel>>,
    turns: Arc<Semaphore>,
}

/// The channel that one read takes.
struct Carrier {
    channel: Arc<dyn Channel>,
    /// It is kvrelay's own TCP path, in the place of the transport's.
    is_fallback: bool,
}

struct Source {
    plan: PeerPlan,
    ranks: Vec<SourceRank>,
}

pub(crate) struct Puller {
    rank: RankId,
    peers: Peers<Source>,
    staging: StagingPool,
    transport: Box<dyn Transport>,
    pools: Pools,
}

impl Puller {
    pub(crate) fn new(
        rank: RankId,
        pools: Pools,
        transport: Box<dyn Transport>,
        settings: Arc<Settings>,
        clock: Clock,
    ) -> Self {
        Self {
            rank,
            pools,
            peers: Peers::new(settings, clock),
            staging: StagingPool::default(),
            transport,
        }
    }

    pub(crate) async fn forget_idle_peers(self: Arc<Self>) {
        self.peers.forget_idle().await;
    }

    /// Reads run as tasks of their own, so giving up here drops no guard. The job then ends when
    /// the last of them has stopped.
    pub(crate) async fn run(self: Arc<Self>, job: LoadJob) {
        let stop = job.until_stop_requested().boxed().shared();
        let job = Mutex::new(job);
        let result = tokio::select! {
            result = self.pull(&job, &stop) => result,
            () = stop.clone() => Err(error!(Stopped, "the load was called off")),
        };
        job.into_inner().finish(result);
    }

    async fn pull(self: &Arc<Self>, job: &Mutex<LoadJob>, stop: &StopSignal) -> Result<()> {
        let PullOrder { from, prefix, spread } = job.lock().payload().decode()?;
        let pieces = job.lock().pieces().to_vec();
        let peer = self.peers.get(&from.address, from.incarnation);
        let this = self.clone();
        let source =
            self.peers.learn(&peer, move |description| this.plan(description, spread)).await?;

        let needed = |route: &&Route| pieces.iter().any(|piece| piece.group() == route.group());
        let routes: Vec<_> = source.plan.routes().iter().filter(needed).collect();
        let reads = routes.chunk_by(|a, b| a.source_rank() == b.source_rank()).map(|routes| {
            let rank = &source.ranks[routes[0].source_rank().index()];
            RankPull { puller: self, job, stop, from: &from, prefix, rank }.run(routes, &pieces)
        });
        // A transport that has lost its peer needs a new channel, even if the peer lives.
        try_join_all(reads).await.map(drop).inspect_err(|error| {
            if error.is_retryable() {
                self.peers.forget(&peer);
            }
        })
    }

    fn plan(&self, peer: Description, spread: u16) -> Result<Source> {
        peer.check_prefiller()?;
        let layouts = peer.layout.ranks();
        let plan = PeerPlan::for_rank(
            &peer.layout,
            self.pools.layout(),
            self.rank.index() + usize::from(spread),
            self.transport.fabric(),
        )?;
        let ranks = peer.ranks.into_iter().zip(layouts).map(|(rank, layout)| SourceRank {
            remote: RemoteRank {
                description: rank.transport,
                regions: layout.regions().to_vec(),
                client: Arc::new(Client::new(rank.address, self.peers.settings.clone())),
                fallback: Fallback::default(),
            },
            channel: OnceCell::new(),
            turns: Arc::new(Semaphore::new(READS_PER_RANK)),
        });
        Ok(Source { plan, ranks: ranks.collect() })
    }
}

/// What one job reads from one of the peer's ranks.
struct RankPull<'a> {
    puller: &'a Puller,
    job: &'a Mutex<LoadJob>,
    stop: &'a StopSignal,
    from: &'a LeaseRef,
    prefix: Key,
    rank: &'a SourceRank,
}

impl RankPull<'_> {
    async fn run(self, routes: &[&Route], pieces: &[Piece]) -> Result<()> {
        let client = &self.rank.remote.client;
        let remote: Vec<RemoteBlocks> =
            client.call(&RankRequest::Open { lease: self.from.lease, prefix: self.prefix }).await?;
        for route in routes {
            for piece in pieces.iter().filter(|piece| piece.group() == route.group()) {
                let legs = route.legs(piece.tokens()).map(|leg| self.read_leg(route, leg, &remote));
                try_join_all(legs).await.map_err(|error| client.locate(error))?;
            }
        }
        client.call(&RankRequest::Confirm { lease: self.from.lease }).await
    }

    async fn read_leg(
        &self,
        route: &Route,
        tokens: Range<u32>,
        remote: &[RemoteBlocks],
    ) -> Result<()> {
        // Connecting decides which reads fall back to TCP.
        self.connect().await?;
        let device = self.puller.pools.device();
        // A stream is received by the host, which cannot write to a device's memory.
        let is_stream = self.puller.transport.fabric() == Fabric::Stream
            || self.rank.remote.fallback.covers(device);
        let must_stage = is_stream && device != DeviceKind::Host;
        let cost = if must_stage { route.staged_cost(&tokens)? } else { route.cost(&tokens) };
        if cost.bytes == 0 {
            return Ok(());
        }
        // The buffer's size is the measure in which a route cuts a range.
        let few_enough_runs =
            route.buffer_bytes(&tokens) / cost.runs.div_ceil(RUNS_PER_READ).max(1);
        if cost.staged {
            let stages = route.stages(tokens, few_enough_runs.min(STAGE_BYTES));
            try_join_all(stages.map(|tokens| self.read_staged(route, tokens, remote))).await?;
        } else {
            let stages = route.stages(tokens, few_enough_runs);
            try_join_all(stages.map(|tokens| self.read_direct(route, tokens, remote))).await?;
        }
        Ok(())
    }

    async fn read_direct(
        &self,
        route: &Route,
        tokens: Range<u32>,
        remote: &[RemoteBlocks],
    ) -> Result<()> {
        let (carrier, turn) = self.take_turn(self.puller.pools.device()).await?;
        let in_flight = self.job.lock().start_transfer(route, tokens, remote)?;
        self.read(carrier, turn, Target::Cache(in_flight)).await?.0.result
    }

    async fn read_staged(
        &self,
        route: &Route,
        tokens: Range<u32>,
        remote: &[RemoteBlocks],
    ) -> Result<()> {
        let (carrier, turn) = self.take_turn(DeviceKind::Host).await?;
        let Puller { staging, pools, transport, .. } = self.puller;
        let buffer = staging.take(route.buffer_bytes(&tokens), pools, &**transport)?;
        let mut runs = route.staging_runs(&tokens, remote)?;
        runs.iter_mut().for_each(|run| run.local += buffer.memory.as_ptr() as u64);

        let (StoppedRead { result, buffer }, _turn) =
            self.read(carrier, turn, Target::Buffer(buffer, runs)).await?;
        result?;
        let mut buffer =
            buffer.ok_or_else(|| error!(Misuse, "the transport answered with another read"))?;
        self.job.lock().write_staged(route, tokens, buffer.memory.bytes_mut())?;
        staging.give_back(buffer);
        Ok(())
    }

    async fn connect(&self) -> Result<&Arc<dyn Channel>> {
        let connect =
            || async { self.puller.transport.connect(&self.rank.remote).await.map(Arc::from) };
        self.rank.channel.get_or_try_init(connect).await
    }

    async fn take_turn(&self, landing: DeviceKind) -> Result<(Carrier, OwnedSemaphorePermit)> {
        let remote = &self.rank.remote;
        let is_fallback = remote.fallback.covers(landing);
        let channel =
            if is_fallback { remote.tcp_channel().into() } else { self.connect().await?.clone() };
        let turn = self
            .rank
            .turns
            .clone()
            .acquire_owned()
            .await
            .map_err(|_| error!(Stopped, "the connector has shut down"))?;
        Ok((Carrier { channel, is_fallback }, turn))
    }

    /// Starts the read before it returns, so that no await lies between a guard and its task.
    fn read(
        &self,
        Carrier { channel, is_fallback }: Carrier,
        turn: OwnedSemaphorePermit,
        target: Target,
    ) -> impl Future<Output = Result<(StoppedRead, OwnedSemaphorePermit)>> {
        let read =
            Read::new(self.from.lease, self.rank.remote.client.clone(), target, self.stop.clone());
        let bytes = self.count(read.runs());
        let trap = Trap::take_for(&self.from.address);
        let landed = async move {
            match trap {
                None => (channel.read(read).await, turn),
                Some(trap) => (trap.read(&*channel, read).await, turn),
            }
        };
        let task = tokio::spawn(landed.in_current_span());
        task.map(move |ended| {
            let (stopped, turn) =
                ended.map_err(|cause| error!(Panicked, "the transport failed: {cause}"))?;
            // A transport may fall back because the peer has just died, and then this read fails.
            if is_fallback && stopped.result.is_ok() {
                self.rank.remote.fallback.log_once(self.rank.remote.client.address());
                self.job.lock().count(fallback::COUNTER, bytes);
            }
            Ok((stopped, turn))
        })
    }

    /// Returns the bytes of `runs`.
    fn count(&self, runs: &[Run]) -> u64 {
        let (job, bytes) = (self.job.lock(), runs.iter().map(|run| run.len).sum());
        job.count("bytes_pulled", bytes);
        job.count("runs_pulled", runs.len() as u64);
        bytes
    }
}
