//! A transport like RDMA, whose reads the prefiller never sees. Only the confirmation can tell
//! that one came too late.

#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use kvrelay::memory::HostBuffer;
use kvrelay::plan::Fabric;
use kvrelay::registry::Role;
use kvrelay::{Coverage, FinishReason, Result, Stack};
use kvrelay_handoff::{
    Channel, HandoffConfig, HandoffConnector, Read, RemoteRank, StoppedRead, Transport,
    TransportContext,
};
use kvrelay_testing_handoff::engine::{Engine, MODEL, prompt};
use pretty_assertions::assert_eq;
use tokio::sync::Notify;

/// Holds a read back until the test lets it through.
#[derive(Default)]
pub(crate) struct Gate {
    reached: AtomicBool,
    opened: Notify,
}

/// Both engines are in this process, so a pool's address is all that a peer needs.
struct SharedMemory {
    base: usize,
    gate: Arc<Gate>,
}

#[async_trait]
impl Transport for SharedMemory {
    fn fabric(&self) -> Fabric {
        Fabric::Stream
    }

    fn description(&self) -> Vec<u8> {
        self.base.to_le_bytes().to_vec()
    }

    fn register_buffer(&self, _: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        Ok(Box::new(()))
    }

    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>> {
        let base = usize::from_le_bytes(peer.description().try_into().unwrap());
        Ok(Box::new(Self { base, gate: self.gate.clone() }))
    }
}

#[async_trait]
impl Channel for SharedMemory {
    async fn read(&self, read: Read) -> StoppedRead {
        self.gate.reached.store(true, Ordering::SeqCst);
        self.gate.opened.notified().await;
        for run in read.runs() {
            let source = (self.base + run.offset as usize) as *const u8;
            // SAFETY: the run lies in the pool of a prefiller that outlives the load, and `read`
            // gives the right to write its target.
            unsafe { source.copy_to_nonoverlapping(run.local as *mut u8, run.len as usize) };
        }
        // SAFETY: the copies above have ended.
        unsafe { read.stopped(Ok(())) }
    }
}

pub(crate) fn engine(gate: Arc<Gate>) -> Engine {
    let open = move |context: &TransportContext<'_>| {
        let (base, _) = context.pools.regions().next().unwrap();
        Ok(Box::new(SharedMemory { base, gate: gate.clone() }) as Box<dyn Transport>)
    };
    let connector =
        HandoffConnector::new("SharedMemoryConnector", HandoffConfig::default(), Role::Both, open);
    Engine::with_stack(MODEL, &Stack::new(connector.unwrap()))
}

#[test]
fn a_read_counts_only_if_the_lease_still_stands_afterwards() {
    for lease_ends in [false, true] {
        let gate = Arc::new(Gate::default());
        let (mut prefiller, mut decoder) = (engine(gate.clone()), engine(gate.clone()));
        let admitted = decoder.admit(prompt(1), &prefiller.prefill(prompt(1)));
        let hit = decoder.lookup(&admitted, &Coverage::default());
        assert!(decoder.start_load(&admitted, hit));
        decoder.until(|_| gate.reached.load(Ordering::SeqCst).then_some(()));
        if lease_ends {
            prefiller.clock.advance(Duration::from_secs(3600));
            prefiller.until_unpinned();
        }
        gate.opened.notify_one();

        if lease_ends {
            let error = decoder.verdict().unwrap_err().to_string();
            assert!(error.ends_with("the lease has expired or was released"), "{error}");
            assert_eq!(decoder.serve(admitted), 0);
        } else {
            assert_eq!(decoder.verdict(), Ok(39));
            decoder.complete(admitted, 39);
        }
        assert_eq!(decoder.scheduler.stats().remote_prefills_missed, u64::from(lease_ends));
    }
}

#[test]
fn a_read_that_cannot_be_cancelled_keeps_its_blocks_in_quarantine_until_it_stops() {
    for drains in [false, true] {
        let gate = Arc::new(Gate::default());
        let (mut prefiller, mut decoder) = (engine(gate.clone()), engine(gate.clone()));
        let admitted = decoder.admit(prompt(1), &prefiller.prefill(prompt(1)));
        let hit = decoder.lookup(&admitted, &Coverage::default());
        assert!(decoder.start_load(&admitted, hit));
        decoder.until(|_| gate.reached.load(Ordering::SeqCst).then_some(()));
        if drains {
            decoder.scheduler.drain(Duration::from_secs(1));
        }
        decoder.clock.advance(Duration::from_secs(59));
        decoder.step();
        assert_eq!(decoder.scheduler.stats().jobs_in_quarantine, 0);
        decoder.clock.advance(Duration::from_secs(1));
        assert!(decoder.verdict().is_err());
        let _no_pins =
            decoder.scheduler.request_finished(admitted.request, FinishReason::Aborted, &(), &[]);

        // The prefiller need not wait for it.
        prefiller.until_unpinned();
        decoder.step();
        let stats = decoder.scheduler.stats();
        assert_eq!((stats.pins, stats.jobs_in_quarantine), (3, 1));
        assert!(decoder.scheduler.has_pending_work());
        gate.opened.notify_one();
        decoder.until_unpinned();
        assert_eq!(decoder.scheduler.stats().jobs_in_quarantine, 0);
    }
}
