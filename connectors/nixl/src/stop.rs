//! Finds out when a read that NIXL has failed has also stopped writing.
//!
//! An error from NIXL does not say so. A post that fails midway abandons what it has issued. After
//! a disconnect NIXL invalidates the peer, and fails the peer's other reads without asking the
//! backend. Copies over CUDA IPC outlive their endpoint.

#![allow(unsafe_code)]

use std::time::Duration;

use libloading::Library;

use crate::agent::{LIBFABRIC, Place, Registered, UCX};
use crate::remote::{Posted, Remote};
use crate::settings::UcxSettings;

const CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: i32 = 900;
const CAPTURE_PAUSE: Duration = Duration::from_millis(10);

/// What writes the bytes of an agent's reads, which decides what proves that one has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writer {
    /// UCX with neither RDMA nor emulation, so every copy is this process's own.
    ThisProcess,
    /// UCX, where a NIC or the peer's messages may write.
    UcxEndpoint {
        /// NIXL reports a disconnect only for an endpoint whose operations UCX has all cancelled.
        cancels_on_disconnect: bool,
    },
    /// It gives a read's status only when all of the read's operations have completed.
    Libfabric,
    /// Another backend, or several.
    Unknown,
}

impl Writer {
    pub(crate) fn new(backends: &[String], ucx: &UcxSettings, has_rdma: bool) -> Self {
        match backends {
            [only] if only == UCX && !has_rdma && !ucx.may_emulate() => Self::ThisProcess,
            // NIXL also takes UCX's refusal to emulate a read for a disconnect.
            [only] if only == UCX => Self::UcxEndpoint {
                cancels_on_disconnect: ucx.handles_peer_failure() && ucx.may_emulate(),
            },
            [only] if only == LIBFABRIC => Self::Libfabric,
            _ => Self::Unknown,
        }
    }
}

/// Waits for the copies that this process makes for `failed`, and says whether nothing else can
/// write for it. If something can, only the end of the peer's process stops that.
pub(crate) fn confirm(remote: &Remote, failed: Posted) -> bool {
    let local = &remote.local;
    let is_known = match local.writer {
        Writer::ThisProcess => true,
        Writer::UcxEndpoint { cancels_on_disconnect } => {
            let is_disconnected = || !local.remotes.is_current(&remote.name, failed.connection);
            // NIXL ends each read with a flush, which waits for the endpoint's earlier operations.
            let is_flushed = !is_disconnected()
                && remote.read_one_byte(Place::Host).is_ok()
                && !is_disconnected();
            is_flushed || (cancels_on_disconnect && is_disconnected())
        }
        Writer::Libfabric => failed.is_backend_status,
        Writer::Unknown => false,
    };
    if !is_known {
        // The backend's completions may still refer to the request.
        std::mem::forget(failed.request);
    }
    if local.writer != Writer::Libfabric {
        run_queued_work(local);
    }
    if failed.landing != Place::Host {
        wait_for_the_gpu(local);
    }
    is_known
}

/// UCX makes its shared-memory copies, and cancels a failed endpoint's operations, only as its
/// worker progresses. NIXL has no call for that, but progresses the worker until it is idle when it
/// posts a read, so the agent reads a byte from itself.
fn run_queued_work(local: &Registered) {
    if let Err(error) = local.read_from_itself() {
        // UCX then has no path into host memory, and so no copy into it is queued.
        tracing::debug!(%error, "the agent cannot read from itself");
    }
}

/// UCX copies over CUDA IPC on streams of its own, so this waits for the whole context.
fn wait_for_the_gpu(local: &Registered) {
    // Without a context or a driver no copy runs, and none does in a context that has failed.
    let Ok(_device) = local.pools.enter_device() else { return };
    // SAFETY: the driver is loaded already, since the pools are in a GPU's memory.
    let Ok(driver) = (unsafe { Library::new("libcuda.so.1") }) else { return };
    // SAFETY: this is the function's signature in CUDA's driver API.
    let found = unsafe { driver.get::<unsafe extern "C" fn() -> i32>(b"cuCtxSynchronize") };
    let Ok(synchronize) = found else { return };
    // SAFETY: it takes no argument, and the pools' context is current on this thread.
    while unsafe { synchronize() } == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED {
        std::thread::sleep(CAPTURE_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::settings;

    #[test]
    fn a_disconnect_proves_a_stop_only_where_ucx_then_cancels_every_operation() {
        let writer = |backends: &[&str], params, has_rdma| {
            let backends = Vec::from_iter(backends.iter().map(|name| name.to_string()));
            Writer::new(&backends, &settings(params, false, &[]), has_rdma)
        };
        let endpoint = |cancels_on_disconnect| Writer::UcxEndpoint { cancels_on_disconnect };
        let no_emulation = r#"{"engine_config": "PROTO_EMULATION_ENABLE=No"}"#;
        assert_eq!(writer(&[UCX], no_emulation, false), Writer::ThisProcess);
        assert_eq!(writer(&[UCX], no_emulation, true), endpoint(false));
        assert_eq!(writer(&[UCX], "{}", true), endpoint(true));
        assert_eq!(writer(&[UCX], r#"{"ucx_error_handling_mode": "none"}"#, true), endpoint(false));
        assert_eq!(writer(&[LIBFABRIC], "{}", true), Writer::Libfabric);
        assert_eq!(writer(&[UCX, LIBFABRIC], "{}", true), Writer::Unknown);
    }
}
