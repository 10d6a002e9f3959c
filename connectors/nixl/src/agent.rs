//! One rank's NIXL agent, with its pools registered.

#![allow(unsafe_code)]

use std::hash::{BuildHasher, RandomState};

use kvrelay_core::memory::{DeviceBuffer, DeviceKind, HostBuffer, Pools};
use kvrelay_core::{Error, Result, error};
use kvrelay_handoff::TransportContext;
use nixl_sys::{
    Agent, AgentConfig, MemType, MemoryRegion, NixlDescriptor, NixlError, RegistrationHandle,
    ThreadSync,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::reach::{Hardware, Reach};
use crate::remote::{Span, post, prepare, wait};
use crate::remotes::Remotes;
use crate::settings::UcxSettings;
use crate::stop::Writer;
use crate::{NixlConfig, descriptors, library};

pub(crate) const UCX: &str = "UCX";
pub(crate) const LIBFABRIC: &str = "LIBFABRIC";
/// These reach files or object stores, so they never carry a read from a peer.
const STORAGE_BACKENDS: [&str; 7] =
    ["POSIX", "GDS", "GDS_MT", "OBJ", "HF3FS", "GUSLI", "AZURE_BLOB"];

pub(crate) fn failed(operation: &str) -> impl FnOnce(NixlError) -> Error {
    move |cause| error!(Unavailable, "NIXL could not {operation}: {cause}")
}

/// It is encoded with its fields' names, so that an older release skips those that it lacks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    #[serde(with = "serde_bytes")]
    pub(crate) metadata: Vec<u8>,
    /// The address of each region.
    pub(crate) bases: Vec<u64>,
    pub(crate) place: Place,
    #[serde(default)]
    pub(crate) reach: Option<Reach>,
}

/// Whose memory an address is: the host's, or that of the GPU with this ordinal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Place {
    Host,
    Gpu(u32),
}

impl Place {
    fn of(pools: &Pools) -> Result<Self> {
        match pools.device() {
            DeviceKind::Host => Ok(Self::Host),
            DeviceKind::Cuda { ordinal } => Ok(Self::Gpu(ordinal)),
            other => Err(error!(
                Incompatible,
                "it needs pools in host or CUDA memory, and these are {other:?}"
            )),
        }
    }

    pub(crate) fn mem_type(self) -> MemType {
        if self == Self::Host { MemType::Dram } else { MemType::Vram }
    }

    /// NIXL finds a registration by this and the address.
    pub(crate) fn device_id(self) -> u64 {
        match self {
            Self::Host => 0,
            Self::Gpu(ordinal) => ordinal.into(),
        }
    }
}

#[derive(Debug)]
struct Region {
    place: Place,
    address: usize,
    bytes: usize,
}

impl MemoryRegion for Region {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.address as *const u8
    }

    fn size(&self) -> usize {
        self.bytes
    }
}

impl NixlDescriptor for Region {
    fn mem_type(&self) -> MemType {
        self.place.mem_type()
    }

    fn device_id(&self) -> u64 {
        self.place.device_id()
    }
}

/// Fields drop in order: memory is deregistered before it may be freed.
pub(crate) struct Registered {
    _registrations: Vec<RegistrationHandle>,
    pub(crate) agent: Agent,
    pub(crate) remotes: Remotes,
    pub(crate) reach: Reach,
    pub(crate) writer: Writer,
    pub(crate) may_emulate_over_tcp: bool,
    pub(crate) place: Place,
    pub(crate) pools: Pools,
    /// Where reads of one byte land. Nothing uses what they bring.
    host_scratch: HostBuffer,
    gpu_scratch: Option<DeviceBuffer>,
    #[cfg(test)]
    pub(crate) posts: std::sync::atomic::AtomicUsize,
}

impl Registered {
    /// Starts an agent, and returns with it what a peer needs to read its pools.
    pub(crate) fn open(
        config: &NixlConfig,
        context: &TransportContext<'_>,
    ) -> Result<(Self, Description)> {
        let pools = context.pools;
        let place = Place::of(pools)?;
        let mut ucx = UcxSettings::from_environment(config, context.loopback_only);
        let backends = network_backends(config);
        let reach = Reach::new(&ucx, backends == [UCX], &Hardware::detect());
        // Over RDMA, UCX needs emulation for short reads into a GPU, and without GPUDirect.
        if !reach.rdma && !config.ucx_tcp_emulation && ucx.may_emulate_over_tcp() {
            ucx.forbid_emulation();
        }
        // UCX chooses its devices, and registers memory, for the thread's CUDA context.
        let _device = pools.enter_device()?;
        let agent = start_agent(config, &ucx)?;

        let mut registrations: Vec<_> = pools
            .regions()
            .map(|(address, bytes)| register(&agent, place, address, bytes))
            .collect::<Result<_>>()?;
        let metadata = agent.get_local_md().map_err(failed("describe the agent"))?;
        // After the metadata, so that peers do not learn of them.
        let host_scratch = HostBuffer::new(2)?;
        let gpu_scratch = (place != Place::Host).then(|| pools.device_buffer(1)).transpose()?;
        let address = host_scratch.as_ptr() as usize;
        registrations.push(register(&agent, Place::Host, address, host_scratch.size())?);
        if let Some(scratch) = &gpu_scratch {
            registrations.push(register(&agent, place, scratch.as_ptr() as usize, scratch.size())?);
        }
        let description = Description {
            metadata,
            bases: pools.regions().map(|(address, _)| address as u64).collect(),
            place,
            reach: Some(reach.clone()),
        };
        let registered = Self {
            _registrations: registrations,
            remotes: Remotes::new(agent.clone()),
            agent,
            writer: Writer::new(&backends, &ucx, reach.rdma),
            may_emulate_over_tcp: ucx.may_emulate_over_tcp(),
            reach,
            place,
            pools: pools.clone(),
            host_scratch,
            gpu_scratch,
            #[cfg(test)]
            posts: 0.into(),
        };
        Ok((registered, description))
    }

    /// A read lands in the pools or in a buffer on the host, and CUDA keeps their addresses apart.
    pub(crate) fn place_of(&self, address: u64) -> Place {
        let holds = |(base, bytes): (usize, u64)| address.wrapping_sub(base as u64) < bytes;
        if self.pools.regions().any(holds) { self.place } else { Place::Host }
    }

    /// The address of a spare byte on the host, or in the pools' GPU.
    pub(crate) fn scratch_in(&self, place: Place) -> u64 {
        let on_gpu = self.gpu_scratch.as_ref().filter(|_| place != Place::Host);
        on_gpu.map_or(self.host_scratch.as_ptr(), DeviceBuffer::as_ptr) as u64
    }

    /// Has NIXL copy one spare byte to another.
    pub(crate) fn read_from_itself(&self) -> Result<()> {
        let _device = self.pools.enter_device()?;
        let to = self.scratch_in(Place::Host);
        let byte = Span { from: to + 1, to, len: 1 };
        let request = prepare(&self.agent, &self.agent.name(), Place::Host, Place::Host, [byte])?;
        post(&self.agent, &request)?;
        wait(&self.agent, &request).map_err(failed("finish a read"))
    }
}

fn network_backends(config: &NixlConfig) -> Vec<String> {
    let is_storage = |name: &&String| STORAGE_BACKENDS.contains(&name.as_str());
    config.backends.iter().filter(|name| !is_storage(name)).cloned().collect()
}

fn start_agent(config: &NixlConfig, ucx: &UcxSettings) -> Result<Agent> {
    // Ranks that are threads of one process must not all count on the same free descriptors.
    static STARTING: Mutex<()> = Mutex::new(());
    let _turn = STARTING.lock();
    descriptors::check_enough_are_free()?;
    library::load(config.library_path.as_deref())?;

    // NIXL refuses a peer that comes back under its old name, so no name is used twice.
    let name = format!(
        "kvrelay-{:016x}{:016x}",
        RandomState::new().hash_one(0),
        RandomState::new().hash_one(1)
    );
    let settings = AgentConfig {
        thread_sync: ThreadSync::Strict,
        pthr_delay_us: progress_delay_us(&network_backends(config)),
        ..AgentConfig::default()
    };
    let agent = Agent::new_configured(&name, &settings).map_err(failed("create an agent"))?;
    for backend in &config.backends {
        create_backend(&agent, backend, ucx).map_err(|cause| {
            error!(Config, "backends: NIXL could not start `{backend}`: {cause}")
        })?;
    }
    Ok(agent)
}

/// How long an idle progress thread pauses. With 0 it spins on a whole core.
///
/// An event ends UCX's pause early. LIBFABRIC sleeps through its own, and posts reads only after it.
fn progress_delay_us(backends: &[String]) -> u64 {
    if backends == [UCX] { 100_000 } else { 10 }
}

pub(crate) fn create_backend(
    agent: &Agent,
    backend: &str,
    ucx: &UcxSettings,
) -> Result<(), NixlError> {
    let (_, mut params) = agent.get_plugin_params(backend)?;
    if backend == UCX {
        for (key, value) in ucx.params() {
            params.set(key, value)?;
        }
    }
    agent.create_backend(backend, &params).map(drop)
}

pub(crate) fn register(
    agent: &Agent,
    place: Place,
    address: usize,
    bytes: u64,
) -> Result<RegistrationHandle> {
    let operation = match place {
        Place::Host => "register memory",
        Place::Gpu(_) => "register GPU memory, which needs a NIXL for this version of CUDA",
    };
    let region = Region { place, address, bytes: bytes as usize };
    agent.register_memory(&region, None).map_err(failed(operation))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_backend_that_waits_for_events_gets_a_long_progress_delay() {
        let [ucx, libfabric] = [UCX, LIBFABRIC].map(str::to_owned);
        let both = [ucx, libfabric];
        assert_eq!([&both[..1], &both[1..], &both].map(progress_delay_us), [100_000, 10, 10]);
    }
}
