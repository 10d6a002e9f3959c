use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use kvrelay_core::events::CacheEvent;
use kvrelay_core::{Result, ensure, error};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;
use tokio::sync::{Semaphore, oneshot};

use crate::PublisherConfig;
use crate::buffer::BatchBuffer;
use crate::format::Format;
use crate::serve::Socket;

const MAX_CONNECTIONS: usize = 256;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Publishes [cache events](kvrelay_core::events) to ZeroMQ subscribers in vLLM's format, and
/// replays recent batches on request. It does its I/O on a thread of its own. Dropping it closes
/// its sockets at once, so call [`flush`](Self::flush) first if the last batches matter.
#[derive(Debug)]
pub struct Publisher {
    buffer: Arc<BatchBuffer>,
    format: Format,
    address: Option<SocketAddr>,
    replay_address: Option<SocketAddr>,
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// Accepts or dials connections on the publisher's thread, and serves each from the buffer.
#[derive(Clone)]
struct Server {
    buffer: Arc<BatchBuffer>,
    topic: Arc<[u8]>,
}

impl Publisher {
    /// Opens the sockets and starts the thread. Fails if it cannot listen on a port. With
    /// `connect`, a subscriber that is not up yet is no error: the publisher keeps dialling.
    pub fn start(config: &PublisherConfig) -> Result<Self> {
        let at_endpoint = |error: kvrelay_core::Error| error.context("endpoint");
        let dialled = config.connect.then(|| config.address(&config.endpoint));
        let dialled = dialled.transpose().map_err(at_endpoint)?;
        ensure!(
            dialled.as_ref().is_none_or(|(host, port)| host != "*" && *port != 0),
            Config,
            "endpoint: with `connect`, it must name a host and a port"
        );
        let live = (!config.connect).then(|| config.listen(&config.endpoint));
        let live = live.transpose().map_err(at_endpoint)?;
        let replay = config.replay_endpoint.as_ref().map(|endpoint| config.listen(endpoint));
        let replay = replay.transpose().map_err(|error| error.context("replay_endpoint"))?;
        let [address, replay_address] =
            [&live, &replay].map(|each| each.as_ref()?.local_addr().ok());

        let limits = [config.buffer_steps.get(), config.buffer_bytes.get()];
        let [batches, bytes] = limits.map(|limit| limit.try_into().unwrap_or(usize::MAX));
        let buffer = Arc::new(BatchBuffer::new(batches, bytes));
        let server = Server { buffer: buffer.clone(), topic: config.topic.as_bytes().into() };
        let (stop, stopped) = oneshot::channel();
        let (report, started) = std::sync::mpsc::channel();
        // The runtime is built and dropped on the new thread. The caller may be inside another
        // tokio runtime, where doing so would panic.
        let run = move || {
            let runtime = Builder::new_current_thread().enable_all().build().and_then(|runtime| {
                runtime.block_on(async { server.start(live, dialled, replay) }).map(|()| runtime)
            });
            let _ = report.send(runtime.as_ref().map(drop).map_err(io::Error::kind));
            if let Ok(runtime) = runtime {
                let _ = runtime.block_on(stopped);
                // Dropping the runtime would wait for any DNS lookup that hangs.
                runtime.shutdown_background();
            }
        };
        let thread = std::thread::Builder::new().name("kvrelay-events".to_owned()).spawn(run);
        let thread = thread
            .and_then(|thread| Ok(started.recv().map_err(io::Error::other)?.map(|()| thread)?))
            .map_err(|cause| {
                error!(Unavailable, "cannot start the publisher's thread").with_source(cause)
            })?;
        let format =
            Format { int_hashes: config.int_block_hashes, rank: config.data_parallel_rank };
        Ok(Self { buffer, format, address, replay_address, thread: Some((stop, thread)) })
    }

    /// Publishes `events` as one batch, or does nothing if there are none. It returns at once,
    /// without waiting for subscribers.
    pub fn publish(&self, events: &[CacheEvent]) {
        if events.is_empty() {
            return;
        }
        match self.format.batch(events) {
            Ok(batch) => self.buffer.append(batch),
            Err(cause) => kvrelay_core::error_limited!(%cause, "cache events could not be encoded"),
        }
    }

    /// The address on which it listens for subscribers, or `None` with `connect`.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// The address on which it listens for replay requests, or `None` without `replay_endpoint`.
    pub fn replay_address(&self) -> Option<SocketAddr> {
        self.replay_address
    }

    /// Blocks until a subscriber has subscribed to the topic. Returns false if none did `within`
    /// that time.
    pub fn wait_for_subscriber(&self, within: Duration) -> bool {
        self.buffer.wait_for_subscriber(within)
    }

    /// Blocks until every batch has been sent to every subscriber. Returns false if that did not
    /// happen `within` that time.
    pub fn flush(&self, within: Duration) -> bool {
        self.buffer.wait_until_sent(within)
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Server {
    fn start(
        self,
        live: Option<std::net::TcpListener>,
        dialled: Option<(String, u16)>,
        replay: Option<std::net::TcpListener>,
    ) -> io::Result<()> {
        for (listener, socket) in [(live, Socket::Live), (replay, Socket::Replay)] {
            if let Some(listener) = listener {
                tokio::spawn(self.clone().accept(TcpListener::from_std(listener)?, socket));
            }
        }
        if let Some(subscriber) = dialled {
            tokio::spawn(self.dial(subscriber));
        }
        Ok(())
    }

    async fn accept(self, listener: TcpListener, socket: Socket) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY_PAUSE).await;
                continue;
            };
            let Self { buffer, topic } = self.clone();
            tokio::spawn(async move {
                socket.serve(stream, &buffer, &topic).await;
                drop(permit);
            });
        }
    }

    async fn dial(self, subscriber: (String, u16)) {
        loop {
            match TcpStream::connect(&subscriber).await {
                Ok(stream) => Socket::Live.serve(stream, &self.buffer, &self.topic).await,
                Err(cause) => {
                    tracing::debug!(%cause, "the subscriber to cache events is not there")
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}
