//! Finds out when a read that NIXL has failed has also stopped writing, so that its memory can be
//! reused.
//!
//! An error from NIXL does not prove that the writes have stopped, because:
//!
//! - A post that fails midway abandons the operations that it has already issued.
//! - After a disconnect, NIXL fails all other reads from that peer without asking the backend.
//! - Each of NIXL's posting threads has endpoints of its own, which no call can flush.
//! - Copies over CUDA IPC go on after their endpoint has closed.

#![allow(unsafe_code)]

use std::time::Duration;

use libloading::Library;

use crate::local_agent::{LIBFABRIC, LocalAgent, MemoryLocation, UCX};
use crate::remote_agent::{PostedRead, RemoteAgent};
use crate::ucx_settings::UcxSettings;

const CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: i32 = 900;
const CAPTURE_PAUSE: Duration = Duration::from_millis(10);

/// What writes the bytes of an agent's reads. Each mechanism needs a different proof that a read
/// has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteMechanism {
    /// UCX with neither RDMA nor emulation, so that this process makes every copy itself.
    ThisProcess,
    /// UCX, where a NIC or the peer's messages may write.
    UcxEndpoint {
        /// NIXL reports a disconnect only for an endpoint whose operations UCX has all cancelled.
        cancels_on_disconnect: bool,
    },
    /// LIBFABRIC, which gives a read's status only when all of the read's operations have
    /// completed.
    Libfabric,
    /// Another backend, or several.
    Unknown,
}

impl WriteMechanism {
    pub(crate) fn new(backends: &[String], ucx: &UcxSettings, has_rdma: bool) -> Self {
        match backends {
            [only] if only == UCX && !has_rdma && !ucx.may_emulate() => Self::ThisProcess,
            // NIXL also reports a disconnect when UCX refuses to emulate a read, so with emulation
            // off a disconnect proves nothing.
            [only] if only == UCX => Self::UcxEndpoint {
                cancels_on_disconnect: ucx.handles_peer_failure() && ucx.may_emulate(),
            },
            [only] if only == LIBFABRIC => Self::Libfabric,
            _ => Self::Unknown,
        }
    }
}

/// From when on a failed read writes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Now,
    WhenThePeerEnds,
    /// A posting thread stops polling once any part of its read has failed. It writes out the answers
    /// that it has received only during some later read, however long ago their sender ended.
    Never,
}

/// Waits for any copies that this process is making for `failed`, and says what else may write.
pub(crate) fn confirm_stopped(remote: &RemoteAgent, failed: PostedRead) -> Stop {
    if failed.is_split {
        std::mem::forget(failed.request);
        return Stop::Never;
    }
    let local = &remote.local;
    let has_stopped = match local.write_mechanism {
        WriteMechanism::ThisProcess => true,
        WriteMechanism::UcxEndpoint { cancels_on_disconnect } => {
            let is_disconnected =
                || !local.loaded_agents.is_current(&remote.name, failed.connection);
            // NIXL ends each read with a flush, which waits for the endpoint's earlier operations.
            let is_flushed = !is_disconnected()
                && remote.read_one_byte(MemoryLocation::Host).is_ok()
                && !is_disconnected();
            is_flushed || (cancels_on_disconnect && is_disconnected())
        }
        WriteMechanism::Libfabric => failed.is_backend_status,
        WriteMechanism::Unknown => false,
    };
    if !has_stopped {
        // The backend's completions may still refer to the request.
        std::mem::forget(failed.request);
    }
    if local.write_mechanism != WriteMechanism::Libfabric {
        run_queued_work(local);
    }
    if failed.destination != MemoryLocation::Host {
        wait_for_the_gpu(local);
    }
    if has_stopped { Stop::Now } else { Stop::WhenThePeerEnds }
}

/// Makes UCX run its queued shared-memory copies and cancel the operations of failed endpoints,
/// which it does only when its worker is progressed. NIXL has no call for that, but it progresses
/// the worker until idle whenever it posts a read. So the agent reads a byte from itself.
fn run_queued_work(local: &LocalAgent) {
    if let Err(error) = local.read_from_itself() {
        // UCX then has no path into host memory, and so no copy into it is queued.
        tracing::debug!(%error, "the agent cannot read from itself");
    }
}

/// UCX copies over CUDA IPC on streams of its own, so this waits for the whole context.
fn wait_for_the_gpu(local: &LocalAgent) {
    // No copy can be running if there is no context or no driver, or if the context has failed.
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
    use crate::ucx_settings::tests::settings;

    #[test]
    fn a_disconnect_proves_a_stop_only_where_ucx_then_cancels_every_operation() {
        let write_mechanism = |backends: &[&str], params, has_rdma| {
            let backends = Vec::from_iter(backends.iter().map(|name| name.to_string()));
            WriteMechanism::new(&backends, &settings(params, false, &[]), has_rdma)
        };
        let endpoint =
            |cancels_on_disconnect| WriteMechanism::UcxEndpoint { cancels_on_disconnect };
        let no_emulation = r#"{"engine_config": "PROTO_EMULATION_ENABLE=No"}"#;
        assert_eq!(write_mechanism(&[UCX], no_emulation, false), WriteMechanism::ThisProcess);
        assert_eq!(write_mechanism(&[UCX], no_emulation, true), endpoint(false));
        assert_eq!(write_mechanism(&[UCX], "{}", true), endpoint(true));
        assert_eq!(
            write_mechanism(&[UCX], r#"{"ucx_error_handling_mode": "none"}"#, true),
            endpoint(false)
        );
        assert_eq!(write_mechanism(&[LIBFABRIC], "{}", true), WriteMechanism::Libfabric);
        assert_eq!(write_mechanism(&[UCX, LIBFABRIC], "{}", true), WriteMechanism::Unknown);
    }
}
