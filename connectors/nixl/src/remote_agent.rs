//! Blocking reads from one remote agent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvrelay_core::plan::Run;
use kvrelay_core::{Error, Result, ensure};
use nixl_sys::{Agent, NixlError, XferDescList, XferOp, XferRequest};

use crate::loaded_agents::{ConnectLock, ConnectionNumber};
use crate::local_agent::{AgentDescription, LocalAgent, MemoryLocation, failed};

const LONGEST_POLL_PAUSE: Duration = Duration::from_millis(10);

/// `len` bytes to read from the peer's address `from` to the local address `to`.
pub(crate) struct ReadSpan {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) len: u64,
}

/// A read that failed after it was handed to the backend, and so may still be writing.
pub(crate) struct PostedRead {
    pub(crate) request: XferRequest,
    pub(crate) connection: ConnectionNumber,
    pub(crate) destination: MemoryLocation,
    /// The post itself succeeded, and the backend later gave the error as the read's status.
    pub(crate) is_backend_status: bool,
    /// NIXL has split the read over its posting threads.
    pub(crate) is_split: bool,
}

/// Why a read failed, and the read itself if it may still be writing.
pub(crate) struct ReadFailure {
    pub(crate) error: Error,
    pub(crate) posted: Option<PostedRead>,
}

impl From<Error> for ReadFailure {
    fn from(error: Error) -> Self {
        Self { error, posted: None }
    }
}

/// The NIXL agent of one prefill rank. NIXL keeps that agent's metadata loaded while this value
/// lives.
pub(crate) struct RemoteAgent {
    pub(crate) name: String,
    bases: Vec<u64>,
    location: MemoryLocation,
    connect_lock: ConnectLock,
    pub(crate) local: Arc<LocalAgent>,
}

impl Drop for RemoteAgent {
    fn drop(&mut self) {
        let _device = self.local.pools.enter_device();
        self.local.loaded_agents.release(&self.name);
    }
}

impl RemoteAgent {
    pub(crate) fn new(local: Arc<LocalAgent>, peer: AgentDescription) -> Result<Self> {
        let AgentDescription { metadata, bases, location, .. } = peer;
        let _device = local.pools.enter_device()?;
        let (name, connect_lock) = local.loaded_agents.acquire(&metadata)?;
        Ok(Self { name, bases, location, connect_lock, local })
    }

    /// Waits for the connection by reading one byte into `destination`: UCX connects in the
    /// background, and only a finished read shows that it has. If the connection hangs, it thus
    /// hangs on scratch memory and not on blocks of the cache.
    pub(crate) fn connect(
        &self,
        destination: MemoryLocation,
        is_wanted: impl Fn() -> bool,
    ) -> Result<(), ReadFailure> {
        let _device = self.local.pools.enter_device()?;
        // Only one thread at a time waits for the peer, so that a peer that never answers ties up
        // one thread however many loads try it.
        let lock_unless_cancelled = || loop {
            ensure!(is_wanted(), Stopped, "nobody waits for the connection any more");
            if let Some(guard) = self.connect_lock.try_lock_for(LONGEST_POLL_PAUSE) {
                return Result::<_>::Ok(guard);
            }
        };
        let _guard = lock_unless_cancelled()?;
        self.local.loaded_agents.reload_if_invalidated(&self.name)?;
        self.read_one_byte(destination)
    }

    pub(crate) fn read_one_byte(&self, destination: MemoryLocation) -> Result<(), ReadFailure> {
        let Some(&from) = self.bases.first() else { return Ok(()) };
        self.transfer(
            destination,
            [ReadSpan { from, to: self.local.scratch_in(destination), len: 1 }],
        )
    }

    pub(crate) fn read(&self, runs: &[Run]) -> Result<(), ReadFailure> {
        // All runs of a read write to the same kind of memory.
        let destination =
            runs.first().map_or(MemoryLocation::Host, |run| self.local.location_of(run.local));
        let spans = runs.iter().map(|run| ReadSpan {
            from: self.bases[run.region.index()] + run.offset,
            to: run.local,
            len: run.len,
        });
        self.transfer(destination, spans)
    }

    fn transfer(
        &self,
        destination: MemoryLocation,
        spans: impl IntoIterator<Item = ReadSpan, IntoIter: ExactSizeIterator>,
    ) -> Result<(), ReadFailure> {
        let LocalAgent { agent, loaded_agents, pools, split_size, .. } = &*self.local;
        let spans = spans.into_iter();
        let is_split = split_size.is_some_and(|size| spans.len() >= size);
        let _device = pools.enter_device()?;
        let (connection, request) = loaded_agents.on_connection(&self.name, || {
            prepare(agent, &self.name, self.location, destination, spans)
        });
        let request = request?;
        let posted = post(agent, &request);
        #[cfg(test)]
        self.local.posts.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        let ended =
            posted.map(|in_progress| if in_progress { wait(agent, &request) } else { Ok(()) });
        let (error, is_backend_status) = match ended {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(cause)) => {
                let is_backend_status = matches!(cause, NixlError::BackendError);
                (failed("finish a read")(cause), is_backend_status)
            }
            Err(error) => (error, false),
        };
        Err(ReadFailure {
            error,
            posted: Some(PostedRead {
                request,
                connection,
                destination,
                is_backend_status,
                is_split,
            }),
        })
    }
}

/// Makes a request to read `spans` from the memory `source` of the agent `name`.
pub(crate) fn prepare(
    agent: &Agent,
    name: &str,
    source: MemoryLocation,
    destination: MemoryLocation,
    spans: impl IntoIterator<Item = ReadSpan>,
) -> Result<XferRequest> {
    let list = |location: MemoryLocation| {
        XferDescList::new(location.mem_type()).map_err(failed("make a descriptor list"))
    };
    let (mut local, mut remote) = (list(destination)?, list(source)?);
    for ReadSpan { from, to, len } in spans {
        local.add_desc(to as usize, len as usize, destination.device_id());
        remote.add_desc(from as usize, len as usize, source.device_id());
    }
    let request = agent.create_xfer_req(XferOp::Read, &local, &remote, name, None);
    request.map_err(failed("prepare a read"))
}

/// Starts `request`, and returns whether it is still in progress.
pub(crate) fn post(agent: &Agent, request: &XferRequest) -> Result<bool> {
    agent.post_xfer_req(request, None).map_err(failed("start a read"))
}

/// Waits until NIXL has ended `request`, so a frozen peer ties up this thread until it resumes or
/// dies. There is no timeout, because UCX cannot cancel a read and uses the peer's memory keys
/// until the read has ended.
pub(crate) fn wait(agent: &Agent, request: &XferRequest) -> Result<(), NixlError> {
    let started = Instant::now();
    while !agent.get_xfer_status(request)?.is_success() {
        // Pausing for a sixteenth of the time so far adds at most a sixteenth to the latency.
        std::thread::sleep((started.elapsed() / 16).min(LONGEST_POLL_PAUSE));
    }
    Ok(())
}
