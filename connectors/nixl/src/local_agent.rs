//! This rank's NIXL agent, with the rank's pools registered.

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

use crate::connectivity::{Connectivity, Hardware};
use crate::exit::ExitGuard;
use crate::failed_reads::WriteMechanism;
use crate::loaded_agents::LoadedAgents;
use crate::remote_agent::{ReadSpan, post, prepare, wait};
use crate::ucx_settings::UcxSettings;
use crate::{NixlConfig, file_limit, library};

pub(crate) const UCX: &str = "UCX";
pub(crate) const LIBFABRIC: &str = "LIBFABRIC";
/// These backends access files or object stores, so they never carry a read from a peer.
const STORAGE_BACKENDS: [&str; 7] =
    ["POSIX", "GDS", "GDS_MT", "OBJ", "HF3FS", "GUSLI", "AZURE_BLOB"];

pub(crate) fn failed(operation: &str) -> impl FnOnce(NixlError) -> Error {
    move |cause| error!(Unavailable, "NIXL could not {operation}").with_source(cause)
}

/// What a peer needs to read this agent's pools. It is encoded as a map, so that an older release
/// skips the fields that it does not know. The fields' serialized names are part of the protocol.
#[derive(Serialize, Deserialize)]
pub(crate) struct AgentDescription {
    #[serde(with = "serde_bytes")]
    pub(crate) metadata: Vec<u8>,
    /// The address of each region.
    pub(crate) bases: Vec<u64>,
    #[serde(rename = "place")]
    pub(crate) location: MemoryLocation,
    #[serde(default, rename = "reach")]
    pub(crate) connectivity: Option<Connectivity>,
}

/// Where memory is: on the host, or on the GPU with this ordinal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MemoryLocation {
    Host,
    Gpu(u32),
}

impl MemoryLocation {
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

    /// NIXL looks up a registration by this id and the address.
    pub(crate) fn device_id(self) -> u64 {
        match self {
            Self::Host => 0,
            Self::Gpu(ordinal) => ordinal.into(),
        }
    }
}

#[derive(Debug)]
struct Region {
    location: MemoryLocation,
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
        self.location.mem_type()
    }

    fn device_id(&self) -> u64 {
        self.location.device_id()
    }
}

/// A started agent and its registered memory. Fields drop in order, so the memory is deregistered
/// before it can be freed.
pub(crate) struct LocalAgent {
    registrations: Vec<RegistrationHandle>,
    pub(crate) agent: Agent,
    pub(crate) loaded_agents: LoadedAgents,
    pub(crate) connectivity: Connectivity,
    pub(crate) write_mechanism: WriteMechanism,
    pub(crate) may_emulate_over_tcp: bool,
    /// See [`UcxSettings::split_size`].
    pub(crate) split_size: Option<usize>,
    pub(crate) location: MemoryLocation,
    pub(crate) pools: Pools,
    /// The address and the size of each staging buffer in the GPU's memory.
    pub(crate) gpu_buffers: Mutex<Vec<(usize, u64)>>,
    /// The destinations of the one-byte reads that test or flush a connection. Their contents are
    /// never used.
    host_scratch: HostBuffer,
    gpu_scratch: Option<DeviceBuffer>,
    #[cfg(test)]
    pub(crate) posts: std::sync::atomic::AtomicUsize,
    exit_guard: ExitGuard,
}

impl Drop for LocalAgent {
    fn drop(&mut self) {
        if !self.exit_guard.start_closing() {
            let registrations = std::mem::take(&mut self.registrations);
            std::mem::forget((registrations, self.agent.clone(), self.pools.clone()));
        }
    }
}

impl LocalAgent {
    /// Starts an agent. Returns it, and the description that peers need in order to read its pools.
    pub(crate) fn open(
        config: &NixlConfig,
        context: &TransportContext<'_>,
    ) -> Result<(Self, AgentDescription)> {
        let pools = context.pools;
        let location = MemoryLocation::of(pools)?;
        let mut ucx = UcxSettings::from_environment(config, context.loopback_only);
        let backends = network_backends(config);
        let connectivity = Connectivity::new(&ucx, backends == [UCX], &Hardware::detect());
        // With RDMA, emulation stays on: UCX needs it for short reads into a GPU, and where
        // GPUDirect is missing.
        if !connectivity.rdma && !config.ucx_tcp_emulation && ucx.may_emulate_over_tcp() {
            ucx.forbid_emulation();
        }
        if location != MemoryLocation::Host {
            ucx.tune_for_a_gpu();
        }
        // UCX chooses its devices, and registers memory, for the thread's CUDA context.
        let _device = pools.enter_device()?;
        let agent = start_agent(config, &ucx)?;

        let mut registrations: Vec<_> = pools
            .regions()
            .map(|(address, bytes)| register(&agent, location, address, bytes))
            .collect::<Result<_>>()?;
        let metadata = agent.get_local_md().map_err(failed("describe the agent"))?;
        // Register the scratch memory after taking the metadata, so that peers do not learn of it.
        let host_scratch = HostBuffer::new(2)?;
        let gpu_scratch =
            (location != MemoryLocation::Host).then(|| pools.device_buffer(1)).transpose()?;
        let address = host_scratch.as_ptr() as usize;
        registrations.push(register(&agent, MemoryLocation::Host, address, host_scratch.size())?);
        if let Some(scratch) = &gpu_scratch {
            registrations.push(register(
                &agent,
                location,
                scratch.as_ptr() as usize,
                scratch.size(),
            )?);
        }
        let description = AgentDescription {
            metadata,
            bases: pools.regions().map(|(address, _)| address as u64).collect(),
            location,
            connectivity: Some(connectivity.clone()),
        };
        let local = Self {
            registrations,
            loaded_agents: LoadedAgents::new(agent.clone()),
            agent,
            write_mechanism: WriteMechanism::new(&backends, &ucx, connectivity.rdma),
            may_emulate_over_tcp: ucx.may_emulate_over_tcp(),
            split_size: ucx.split_size().filter(|_| backends.iter().any(|name| name == UCX)),
            gpu_buffers: Mutex::default(),
            connectivity,
            location,
            pools: pools.clone(),
            host_scratch,
            gpu_scratch,
            #[cfg(test)]
            posts: 0.into(),
            exit_guard: ExitGuard::new(),
        };
        Ok((local, description))
    }

    /// Where the destination `address` of a read is. It is in the pools or in a staging buffer,
    /// and CUDA never gives host and GPU memory the same address.
    pub(crate) fn location_of(&self, address: u64) -> MemoryLocation {
        let holds = |(base, bytes): (usize, u64)| address.wrapping_sub(base as u64) < bytes;
        let is_staged = self.gpu_buffers.lock().iter().copied().any(holds);
        if is_staged || self.pools.regions().any(holds) {
            self.location
        } else {
            MemoryLocation::Host
        }
    }

    /// The address of a scratch byte at `location`.
    pub(crate) fn scratch_in(&self, location: MemoryLocation) -> u64 {
        let on_gpu = self.gpu_scratch.as_ref().filter(|_| location != MemoryLocation::Host);
        on_gpu.map_or(self.host_scratch.as_ptr(), DeviceBuffer::as_ptr) as u64
    }

    /// Makes NIXL copy one scratch byte to another.
    pub(crate) fn read_from_itself(&self) -> Result<()> {
        let _device = self.pools.enter_device()?;
        let to = self.scratch_in(MemoryLocation::Host);
        let byte = ReadSpan { from: to + 1, to, len: 1 };
        let request = prepare(
            &self.agent,
            &self.agent.name(),
            MemoryLocation::Host,
            MemoryLocation::Host,
            [byte],
        )?;
        post(&self.agent, &request)?;
        wait(&self.agent, &request).map_err(failed("finish a read"))
    }
}

fn network_backends(config: &NixlConfig) -> Vec<String> {
    let is_storage = |name: &&String| STORAGE_BACKENDS.contains(&name.as_str());
    config.backends.iter().filter(|name| !is_storage(name)).cloned().collect()
}

fn start_agent(config: &NixlConfig, ucx: &UcxSettings) -> Result<Agent> {
    // Start one agent at a time. Ranks that are threads of one process would otherwise all count
    // the same free file descriptors.
    static STARTING: Mutex<()> = Mutex::new(());
    let _guard = STARTING.lock();
    file_limit::check_enough_are_free(ucx.threads())?;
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
            error!(Config, "backends: NIXL could not start `{backend}`").with_source(cause)
        })?;
    }
    Ok(agent)
}

/// How long NIXL's progress thread pauses when it is idle. With 0 it spins on a whole core.
///
/// UCX wakes from the pause on any event, so a long pause costs nothing. LIBFABRIC always sleeps
/// for the whole pause, and posts reads only afterwards.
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
    location: MemoryLocation,
    address: usize,
    bytes: u64,
) -> Result<RegistrationHandle> {
    let operation = match location {
        MemoryLocation::Host => "register memory",
        MemoryLocation::Gpu(_) => {
            "register GPU memory, which needs a NIXL for this version of CUDA"
        }
    };
    let region = Region { location, address, bytes: bytes as usize };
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
