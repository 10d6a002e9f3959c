//! A [`Channel`] that reads from one remote agent.

#![allow(unsafe_code)]

use std::sync::Arc;

use async_trait::async_trait;
use kvrelay_handoff::{Channel, Read, StoppedRead};

use crate::failed_reads::{Stop, confirm_stopped};
use crate::remote_agent::{ReadFailure, RemoteAgent};

/// Over shared memory, posting a read does the whole copy while holding the agent's lock. Shorter
/// posts let other reads in between.
const RUNS_PER_POST: usize = 8192;

pub(crate) struct NixlChannel(pub(crate) Arc<RemoteAgent>);

#[async_trait]
impl Channel for NixlChannel {
    async fn read(&self, read: Read) -> StoppedRead {
        let remote = self.0.clone();
        let transfer = tokio::task::spawn_blocking(move || {
            let result = read.runs().chunks(RUNS_PER_POST).try_for_each(|runs| remote.read(runs));
            let Err(ReadFailure { error, posted }) = result else {
                // SAFETY: the backend has completed every post.
                return Ok(unsafe { read.stopped(Ok(())) });
            };
            let stop = posted.map_or(Stop::Now, |posted| confirm_stopped(&remote, posted));
            if stop == Stop::Now {
                // SAFETY: the earlier posts have completed, and the one that failed either never
                // reached the backend or is confirmed to have stopped.
                Ok(unsafe { read.stopped(Err(error)) })
            } else {
                Err(Box::new((read, error, stop)))
            }
        });
        match transfer.await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(Ok(stopped)) => stopped,
            Ok(Err(unconfirmed)) => {
                let (read, error, stop) = *unconfirmed;
                if stop == Stop::Never {
                    kvrelay_core::warn_limited!(%error, "a read on NIXL's posting threads has failed, so its blocks stay in quarantine until the engine restarts. With num_threads 0 they would be freed");
                    return read.may_never_stop(error).await;
                }
                // SAFETY: `confirm_stopped` has waited for this process's own copies. All other
                // writes are answers from the peer's process, or from memory that it registered.
                unsafe { read.stopped_with_peer(error) }.await
            }
            // The read was dropped, which has quarantined its memory. The caller's task reports it.
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            Err(Err(_runtime_is_shutting_down)) => std::future::pending().await,
        }
    }
}
