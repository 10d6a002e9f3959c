//! A copy to or from the cache, however long it takes, delays no renewal and no confirmation.
//!
//! The slow engine's copies block until the test releases them, so these tests check the order of
//! events and not their speed. That engine has one I/O thread, which a single blocked copy would stall.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use kvrelay::connector::Runtime;
use kvrelay::memory::{Device, DeviceBuffer, DeviceKind, Direction, Host, StridedCopy};
use kvrelay::{Coverage, ManualClock, Result, Stack};
use kvrelay_testing_handoff::engine::{Engine, MODEL, prompt};
use kvrelay_testing_handoff::wire::{
    Connection, EngineDescription, EngineRequest, Handle, LeaseRef, NO_SECRET, RankRequest,
};
use parking_lot::{Condvar, Mutex};
use pretty_assertions::assert_eq;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::runtime::Builder;

#[derive(Debug, Default)]
struct Gate {
    state: Mutex<GateState>,
    opened: Condvar,
}

#[derive(Debug, Default)]
struct GateState {
    is_open: bool,
    /// The direction of each copy that has reached the gate.
    arrivals: Vec<Direction>,
}

/// Opens the gate when it is dropped, so that a test that fails does not hang.
struct OpenOnDrop(Arc<Gate>);

impl Drop for OpenOnDrop {
    fn drop(&mut self) {
        self.0.state.lock().is_open = true;
        self.0.opened.notify_all();
    }
}

/// An accelerator whose copies wait until its gate opens.
#[derive(Debug)]
struct SlowDevice(Arc<Gate>);

// SAFETY: its memory is the host's, which serves for any kind, and it forwards to `Host`.
unsafe impl Device for SlowDevice {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Other
    }

    fn allocate(&self, bytes: u64) -> Result<DeviceBuffer> {
        Host.allocate(bytes)
    }

    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()> {
        let mut state = self.0.state.lock();
        state.arrivals.push(direction);
        self.0.opened.wait_while(&mut state, |state| !state.is_open);
        drop(state);
        // SAFETY: our caller's promise is the one that it needs.
        unsafe { Host.copy(direction, copies) }
    }

    unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: our caller's promise is the one that it needs.
        unsafe { Host.zero(copies) }
    }
}

/// Claims are renewed every 20 ms. No lease expires, since the engines' clocks stand still.
fn config() -> Value {
    json!({"kv_lease_duration": 0.06, "peer_timeout_s": 600})
}

/// Asks the prefiller's rank whether `lease` is still valid, as a decoder does after a read.
fn confirm(lease: &LeaseRef) -> Result<(), String> {
    let connect = async |address: &str| {
        let stream = TcpStream::connect(address).await.unwrap();
        Connection::as_client(Box::new(stream), NO_SECRET).await.unwrap()
    };
    let ask = async {
        let mut scheduler = connect(&lease.address).await;
        let engine: EngineDescription = scheduler.call(&EngineRequest::Describe).await?;
        let mut rank = connect(&engine.ranks[0].address).await;
        rank.call(&RankRequest::Confirm { lease: lease.id }).await
    };
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let answer =
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), ask).await });
    answer.expect("the confirmation waits for the copy")
}

fn serves_on_during_a_copy(direction: Direction) {
    let io = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let stack = json!({"kv_connector": "TcpConnector", "kv_connector_extra_config": config()});
    let stack = Stack::from_json(&stack.to_string(), &MODEL.describe().0).unwrap();
    let stack = stack.with_runtime(io.block_on(async { Runtime::current() }).unwrap());
    let gate = Arc::new(Gate::default());
    let device = SlowDevice(gate.clone());
    let mut slow = Engine::start_on(device, MODEL, &stack, ManualClock::default()).unwrap();
    let mut other = Engine::tcp(config());
    let closed_gate = OpenOnDrop(gate.clone());

    let lease_on_slow = Handle::of(&slow.prefill(prompt(3))).lease;
    let (prefiller, decoder) = match direction {
        Direction::FromCache => (&mut slow, &mut other),
        Direction::ToCache => (&mut other, &mut slow),
    };
    let [loading, queued] =
        [1, 2].map(|text| decoder.admit(prompt(text), &prefiller.prefill(prompt(text))));
    let hit = decoder.lookup(&loading, &Coverage::default());
    assert!(decoder.start_load(&loading, hit));
    decoder.until(|_| (gate.state.lock().arrivals == [direction]).then_some(()));

    // Each of the two claims may have one renewal that was answered before the copy began.
    let renewed = decoder.counter("claims_renewed") + 2;
    decoder.until(|decoder| (decoder.counter("claims_renewed") > renewed).then_some(()));
    assert_eq!(confirm(&lease_on_slow), Ok(()));

    drop(closed_gate);
    assert_eq!(decoder.verdict(), Ok(39));
    decoder.complete(loading, 39);
    assert_eq!(decoder.serve(queued), 39);
}

#[test]
fn a_prefiller_answers_renewals_and_confirmations_during_a_copy_out_of_its_cache() {
    serves_on_during_a_copy(Direction::FromCache);
}

#[test]
fn a_decoder_renews_its_claims_and_answers_confirmations_during_a_copy_into_its_cache() {
    serves_on_during_a_copy(Direction::ToCache);
}
