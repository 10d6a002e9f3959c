//! A real NIXL decoder against prefillers whose descriptions are malformed, or lead nowhere.
//!
//! Metadata is only ever cut short or replaced whole, so that it holds no address but our own.

mod disconnects;
mod namespaces;

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use kvrelay::Stack;
use kvrelay_core::config::Json;
use kvrelay_core::memory::{
    Device, DeviceBuffer, DeviceKind, Direction, Host, HostBuffer, StridedCopy,
};
use kvrelay_core::plan::Fabric;
use kvrelay_core::registry::Role;
use kvrelay_core::{Coverage, Result};
use kvrelay_handoff::{Channel, HandoffConnector, RemoteRank, Transport, TransportContext};
use kvrelay_testing::Kit;
use kvrelay_testing_handoff::engine::{Engine, MODEL, prompt};
use nixl_sys::{Agent, AgentConfig, NotificationMap};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::local_agent::{
    AgentDescription, LocalAgent, MemoryLocation, UCX, create_backend, register,
};
use crate::transport::NixlTransport;
use crate::ucx_settings::UcxSettings;
use crate::{NAME, NixlConfig, NixlConnector};

/// NIXL's transport, which gives its peers a different description.
struct Misdescribed(NixlTransport, Vec<u8>);

#[async_trait]
impl Transport for Misdescribed {
    fn fabric(&self) -> Fabric {
        self.0.fabric()
    }

    fn fabric_to(&self, description: &[u8]) -> Fabric {
        self.0.fabric_to(description)
    }

    fn description(&self) -> Vec<u8> {
        self.1.clone()
    }

    fn register_buffer(&self, buffer: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        self.0.register_buffer(buffer)
    }

    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>> {
        self.0.connect(peer).await
    }
}

fn engine(describe: impl Fn(Vec<u8>) -> Vec<u8> + Send + Sync + 'static) -> Engine {
    engine_over(json!({}), move |transport| describe(transport.description()))
}

/// An engine with the keys in `extra`, and its agent.
pub(crate) fn inspected(extra: Value) -> (Engine, Arc<LocalAgent>) {
    let opened = Arc::new(OnceLock::new());
    let slot = opened.clone();
    let engine = engine_over(extra, move |transport| {
        slot.get_or_init(|| transport.local.clone());
        transport.description()
    });
    (engine, opened.wait().clone())
}

fn engine_over(
    extra: Value,
    describe: impl Fn(&NixlTransport) -> Vec<u8> + Send + Sync + 'static,
) -> Engine {
    let config = NixlConfig::try_from(Json::parse(&extra.to_string()).unwrap()).unwrap();
    let handoff = config.handoff.clone();
    let open = move |context: &TransportContext<'_>| {
        let transport = NixlTransport::open(&config, context)?;
        let description = describe(&transport);
        Ok(Box::new(Misdescribed(transport, description)) as Box<dyn Transport>)
    };
    let connector = HandoffConnector::new(NAME, handoff, Role::Both, open).unwrap();
    Engine::with_stack(MODEL, &Stack::new(connector))
}

type Damage = fn(&mut AgentDescription);

fn damaged(description: &[u8], damage: Damage) -> Vec<u8> {
    let mut description = rmp_serde::from_slice(description).unwrap();
    damage(&mut description);
    rmp_serde::to_vec(&description).unwrap()
}

#[track_caller]
fn assert_costs_a_recompute(decoder: &mut Engine, mut prefiller: Engine, cause: &str) {
    let admitted = decoder.admit(prompt(1), &prefiller.prefill(prompt(1)));
    let error = decoder.load(&admitted).unwrap_err().to_string();
    assert!(error.contains(cause), "{cause}: {error}");
    assert_eq!(decoder.serve(admitted), 0);
    decoder.until_unpinned();
    prefiller.until_unpinned();
}

#[test]
fn a_malformed_description_costs_a_recompute_and_leaves_other_peers_alone() {
    const NOT_LOADED: &str = "NIXL could not load the peer's metadata";
    let (mut healthy, mut decoder) = (engine(|same| same), engine(|same| same));
    assert_costs_a_recompute(
        &mut decoder,
        engine(|_| b"text".to_vec()),
        "description is malformed",
    );
    let cases: [(Damage, &str); 9] = [
        (|it| it.metadata.clear(), NOT_LOADED),
        (|it| it.metadata.fill(b'x'), NOT_LOADED),
        (|it| it.metadata.truncate(20), NOT_LOADED),
        (|it| it.metadata.truncate(90), NOT_LOADED),
        (|it| it.metadata.truncate(it.metadata.len() / 2), NOT_LOADED),
        (|it| it.metadata.truncate(it.metadata.len() - 10), NOT_LOADED),
        (|it| it.bases.clear(), "0 addresses for 1 regions"),
        (|it| it.bases[0] = u64::MAX, "overflows"),
        (|it| it.bases[0] = 4096, "NIXL could not prepare a read"),
    ];
    for (damage, cause) in cases {
        assert_costs_a_recompute(&mut decoder, engine(move |whole| damaged(&whole, damage)), cause);
        assert_eq!(decoder.decode(prompt(2), &healthy.prefill(prompt(2))), 39);
    }
}

/// An engine, and the description that it gives to its peers.
fn described() -> (Engine, Vec<u8>) {
    let given = Arc::new(Mutex::new(Vec::new()));
    let copy = given.clone();
    let engine = engine(move |description| {
        copy.lock().clone_from(&description);
        description
    });
    let description = given.lock().clone();
    (engine, description)
}

#[test]
fn without_rdma_a_gpu_is_read_into_the_host_over_our_own_tcp_path() {
    let mut prefiller = engine(|whole| damaged(&whole, |it| it.location = MemoryLocation::Gpu(3)));
    let mut decoder = engine(|same| same);
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    assert_eq!(decoder.counter("bytes_pulled_over_tcp"), 39 * MODEL.token_bytes() as u64);
}

#[test]
fn damaged_metadata_under_the_name_of_a_peer_in_use_does_not_invalidate_that_peer() {
    let (mut healthy, genuine) = described();
    let mut decoder = engine(|same| same);
    assert_eq!(decoder.decode(prompt(2), &healthy.prefill(prompt(2))), 39);

    let cut = damaged(&genuine, |it| it.metadata.truncate(it.metadata.len() - 10));
    assert_costs_a_recompute(&mut decoder, engine(move |_| cut.clone()), "NIXL");
    assert_eq!(decoder.decode(prompt(3), &healthy.prefill(prompt(3))), 39);
}

/// Without a progress thread, an agent takes a connection and answers only when it is polled.
fn silent_agent() -> Agent {
    crate::library::load(None).unwrap();
    let settings = AgentConfig { enable_prog_thread: false, ..AgentConfig::default() };
    let silent = Agent::new_configured("silent", &settings).unwrap();
    let config = NixlConfig::try_from(Json::default()).unwrap();
    create_backend(&silent, UCX, &UcxSettings::from_environment(&config, true)).unwrap();
    silent
}

/// A prefiller whose pools are read through `agent`.
fn behind(agent: Agent) -> Engine {
    let registrations = Mutex::new(Vec::new());
    engine_over(json!({}), move |transport| {
        let regions = transport.local.pools.regions();
        let local =
            regions.map(|(base, bytes)| register(&agent, MemoryLocation::Host, base, bytes));
        registrations.lock().extend(local.map(Result::unwrap));
        let own: AgentDescription = rmp_serde::from_slice(&transport.description()).unwrap();
        rmp_serde::to_vec(&AgentDescription { metadata: agent.get_local_md().unwrap(), ..own })
            .unwrap()
    })
}

#[test]
fn a_peer_that_is_silent_as_it_connects_holds_no_block_and_one_thread_and_serves_once_it_answers() {
    let (mut decoder, local) = inspected(json!({}));
    let channels = || local.loaded_agents.channels_to("silent");
    let silent = silent_agent();
    let mut prefiller = behind(silent.clone());

    for text in 1..=3 {
        let admitted = decoder.admit(prompt(text), &prefiller.prefill(prompt(text)));
        let hit = decoder.lookup(&admitted, &Coverage::default());
        let before = channels();
        assert!(decoder.start_load(&admitted, hit));
        decoder.until(|_| (channels() > before).then_some(()));
        // The first load's read must be posted before that load is given up.
        decoder.until(|_| local.loaded_agents.is_connecting_to("silent").then_some(()));
        decoder.clock.advance(Duration::from_secs(60));
        assert!(decoder.verdict().is_err());
        assert_eq!(decoder.serve(admitted), 0);
        decoder.until_unpinned();
        // The read that is under way keeps the peer loaded, since UCX still needs its keys.
        decoder.until(|_| (channels() == 1).then_some(()));
    }
    assert_eq!(decoder.counter("bytes_pulled"), 0);

    decoder.idle = Box::new(move || {
        silent.get_notifications(&mut NotificationMap::new().unwrap(), None).unwrap();
    });
    assert_eq!(decoder.decode(prompt(4), &prefiller.prefill(prompt(4))), 39);
}

/// The description of the first release, which encodes it without its fields' names.
#[derive(Serialize, Deserialize)]
struct FirstDescription {
    #[serde(with = "serde_bytes")]
    metadata: Vec<u8>,
    bases: Vec<u64>,
    place: MemoryLocation,
}

#[test]
fn the_first_release_reads_our_description_and_its_own_serves_us_on_either_path() {
    let mut prefiller = engine(|ours| {
        rmp_serde::to_vec(&rmp_serde::from_slice::<FirstDescription>(&ours).unwrap()).unwrap()
    });
    for (text, transports) in [(1, "all"), (2, "tcp")] {
        let params = json!({"engine_config": format!("TLS={transports}")});
        let (mut decoder, _) = inspected(json!({"ucx_backend_params": params}));
        assert_eq!(decoder.decode(prompt(text), &prefiller.prefill(prompt(text))), 39);
        assert_eq!(decoder.counter("bytes_pulled_over_tcp") > 0, transports == "tcp");
    }
}

#[test]
fn an_agent_can_read_from_itself_to_progress_its_worker() {
    for extra in [
        json!({}),
        json!({"ucx_tcp_emulation": true, "ucx_backend_params": {"engine_config": "TLS=tcp"}}),
    ] {
        let (_engine, agent) = inspected(extra);
        agent.read_from_itself().unwrap();
    }
}

#[test]
fn posting_threads_read_the_right_bytes_and_the_transport_is_counted() {
    let threads = || json!({"num_threads": 2, "ucx_backend_params": {"split_batch_size": "1"}});
    let ((mut prefiller, _), (mut decoder, local)) = (inspected(threads()), inspected(threads()));
    assert_eq!(local.split_size, Some(1));
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    assert_eq!(decoder.counter("bytes_by_shared_memory"), 39 * MODEL.token_bytes() as u64);
    decoder.assert_free_blocks_untouched();
}

/// Host memory that claims to be another kind of device.
#[derive(Debug)]
struct FakeKind(DeviceKind);

// SAFETY: its memory is the host's, which serves for any kind, and it forwards to `Host`.
#[allow(unsafe_code)]
unsafe impl Device for FakeKind {
    fn kind(&self) -> DeviceKind {
        self.0
    }

    fn allocate(&self, bytes: u64) -> Result<DeviceBuffer> {
        Host.allocate(bytes)
    }

    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: our caller's promise is the one that it needs.
        unsafe { Host.copy(direction, copies) }
    }

    unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: our caller's promise is the one that it needs.
        unsafe { Host.zero(copies) }
    }
}

/// UCX refuses host memory only if it is registered as VRAM.
#[test]
fn a_gpus_pools_are_registered_as_vram_and_another_devices_are_refused() {
    let start = |kind| {
        let config = NixlConfig::try_from(Json::default()).unwrap();
        let kit = Kit::transport(move |context| NixlConnector::transport(&config, context));
        kit.on_device(FakeKind(kind)).try_to_start().map_err(|error| error.to_string())
    };
    start(DeviceKind::Host).unwrap();
    let error = start(DeviceKind::Cuda { ordinal: 1 }).unwrap_err();
    assert!(error.contains("NIXL could not register GPU memory"), "{error}");
    let error = start(DeviceKind::Other).unwrap_err();
    assert!(error.contains("it needs pools in host or CUDA memory"), "{error}");
}
