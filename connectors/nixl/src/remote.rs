//! Blocking reads from one remote agent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvrelay_core::plan::Run;
use kvrelay_core::{Error, Result, ensure};
use nixl_sys::{Agent, NixlError, XferDescList, XferOp, XferRequest};

use crate::agent::{Description, Place, Registered, failed};
use crate::remotes::{Connecting, ConnectionNumber};

const LONGEST_POLL_PAUSE: Duration = Duration::from_millis(10);

/// Bytes at an address of the peer's, and the address of ours where they land.
pub(crate) struct Span {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) len: u64,
}

/// A read that failed after it was handed to the backend, and so may still be writing.
pub(crate) struct Posted {
    pub(crate) request: XferRequest,
    pub(crate) connection: ConnectionNumber,
    pub(crate) landing: Place,
    /// The backend gave the error as the read's status, after a complete post.
    pub(crate) is_backend_status: bool,
}

pub(crate) struct Failure {
    pub(crate) error: Error,
    pub(crate) posted: Option<Posted>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, posted: None }
    }
}

pub(crate) struct Remote {
    pub(crate) name: String,
    bases: Vec<u64>,
    place: Place,
    connecting: Connecting,
    pub(crate) local: Arc<Registered>,
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _device = self.local.pools.enter_device();
        self.local.remotes.release(&self.name);
    }
}

impl Remote {
    pub(crate) fn new(local: Arc<Registered>, peer: Description) -> Result<Self> {
        let Description { metadata, bases, place, .. } = peer;
        let _device = local.pools.enter_device()?;
        let (name, connecting) = local.remotes.acquire(&metadata)?;
        Ok(Self { name, bases, place, connecting, local })
    }

    /// Reads one byte into `landing`, because UCX connects in the background and only a read shows
    /// that it has. A connection that never comes about then holds no block of the cache.
    pub(crate) fn connect(
        &self,
        landing: Place,
        is_wanted: impl Fn() -> bool,
    ) -> Result<(), Failure> {
        let _device = self.local.pools.enter_device()?;
        // One at a time, so that a mute peer keeps one thread however many loads have tried it.
        let take_turn = || loop {
            ensure!(is_wanted(), Stopped, "nobody waits for the connection any more");
            if let Some(turn) = self.connecting.try_lock_for(LONGEST_POLL_PAUSE) {
                return Result::<_>::Ok(turn);
            }
        };
        let _turn = take_turn()?;
        self.local.remotes.reload_if_invalidated(&self.name)?;
        self.read_one_byte(landing)
    }

    pub(crate) fn read_one_byte(&self, landing: Place) -> Result<(), Failure> {
        let Some(&from) = self.bases.first() else { return Ok(()) };
        self.transfer(landing, [Span { from, to: self.local.scratch_in(landing), len: 1 }])
    }

    pub(crate) fn read(&self, runs: &[Run]) -> Result<(), Failure> {
        // All the runs of a read land in one kind of memory.
        let landing = runs.first().map_or(Place::Host, |run| self.local.place_of(run.local));
        let spans = runs.iter().map(|run| Span {
            from: self.bases[run.region.index()] + run.offset,
            to: run.local,
            len: run.len,
        });
        self.transfer(landing, spans)
    }

    fn transfer(
        &self,
        landing: Place,
        spans: impl IntoIterator<Item = Span>,
    ) -> Result<(), Failure> {
        let Registered { agent, remotes, pools, .. } = &*self.local;
        let _device = pools.enter_device()?;
        let (connection, request) = remotes
            .on_connection(&self.name, || prepare(agent, &self.name, self.place, landing, spans));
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
        Err(Failure {
            error,
            posted: Some(Posted { request, connection, landing, is_backend_status }),
        })
    }
}

/// Makes a request to read `spans` from the memory `source` of the agent `name`.
pub(crate) fn prepare(
    agent: &Agent,
    name: &str,
    source: Place,
    landing: Place,
    spans: impl IntoIterator<Item = Span>,
) -> Result<XferRequest> {
    let list = |place: Place| {
        XferDescList::new(place.mem_type()).map_err(failed("make a descriptor list"))
    };
    let (mut local, mut remote) = (list(landing)?, list(source)?);
    for Span { from, to, len } in spans {
        local.add_desc(to as usize, len as usize, landing.device_id());
        remote.add_desc(from as usize, len as usize, source.device_id());
    }
    let request = agent.create_xfer_req(XferOp::Read, &local, &remote, name, None);
    request.map_err(failed("prepare a read"))
}

/// Says whether `request` is still in progress.
pub(crate) fn post(agent: &Agent, request: &XferRequest) -> Result<bool> {
    agent.post_xfer_req(request, None).map_err(failed("start a read"))
}

/// Returns only when NIXL has ended `request`, so a frozen peer keeps this thread until it thaws or
/// dies. UCX cannot cancel a read, and uses the peer's keys until that has ended.
pub(crate) fn wait(agent: &Agent, request: &XferRequest) -> Result<(), NixlError> {
    let started = Instant::now();
    while !agent.get_xfer_status(request)?.is_success() {
        // Pausing for a share of the time so far costs that share in latency at most.
        std::thread::sleep((started.elapsed() / 16).min(LONGEST_POLL_PAUSE));
    }
    Ok(())
}
