//! `NixlConnector`: the prefill-to-decode handoff over NVIDIA's NIXL.
//!
//! NIXL is loaded at run time. If it is missing, the connector fails to start with an error that
//! says how to install it.
//!
//! Where UCX, NIXL's default backend, has neither RDMA nor shared memory to a prefiller, it
//! emulates reads over TCP, and a decoder that dies during such a read can abort the prefiller. So
//! in that case the bytes take kvrelay's own TCP path instead, and the log and the connector's
//! health say so.

mod channel;
mod connectivity;
mod exit;
mod failed_reads;
mod file_limit;
mod library;
mod loaded_agents;
mod local_agent;
mod remote_agent;
#[cfg(test)]
mod tests;
mod transport;
mod ucx_settings;

use std::collections::BTreeMap;
use std::path::PathBuf;

use kvrelay_core::config::{Bounded, Json};
use kvrelay_core::registry::{FromConfig, Registration, Role};
use kvrelay_core::{Result, ensure};
use kvrelay_handoff::{HandoffConfig, HandoffConnector, Transport, TransportContext};
use serde::Deserialize;

const NAME: &str = "NixlConnector";

type Threads = Bounded<0, 64>;

kvrelay_core::register!(NixlConnector::REGISTRATION);

/// The `kv_connector_extra_config` of a [`NixlConnector`]: a [`HandoffConfig`], and `backends`,
/// `num_threads`, `ucx_backend_params`, `ucx_tcp_emulation` and `library_path`.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schemars", schemars(!try_from, deny_unknown_fields))]
#[cfg_attr(
    feature = "schemars",
    schemars(description = "Prefill-to-decode handoff over NVIDIA's NIXL.")
)]
#[serde(try_from = "Json")]
pub struct NixlConfig {
    #[cfg_attr(feature = "schemars", schemars(flatten))]
    handoff: HandoffConfig,
    /// The NIXL backends to start.
    #[cfg_attr(feature = "schemars", schemars(default = "default_backends", length(min = 1)))]
    backends: Vec<String>,
    /// UCX's threads for posting long reads. By default 0, since such a read that fails keeps its blocks
    /// until the engine restarts.
    #[cfg_attr(feature = "schemars", schemars(extend("default" = 0)))]
    num_threads: Option<Threads>,
    /// Parameters for the UCX backend.
    #[cfg_attr(feature = "schemars", schemars(default))]
    ucx_backend_params: BTreeMap<String, String>,
    /// Lets UCX emulate reads over TCP, instead of falling back to kvrelay's own TCP path. A
    /// decoder that dies can then abort its prefiller.
    #[cfg_attr(feature = "schemars", schemars(default))]
    ucx_tcp_emulation: bool,
    /// The path of libnixl_capi.so, or of its folder. By default KVRELAY_NIXL_LIBRARY, or else the
    /// system's search path.
    library_path: Option<PathBuf>,
}

fn default_backends() -> Vec<String> {
    vec![local_agent::UCX.to_owned()]
}

impl TryFrom<Json> for NixlConfig {
    type Error = kvrelay_core::Error;

    fn try_from(mut json: Json) -> Result<Self> {
        Ok(Self {
            backends: json.take("backends")?.unwrap_or_else(default_backends),
            num_threads: json.take("num_threads")?,
            ucx_backend_params: json.take("ucx_backend_params")?.unwrap_or_default(),
            ucx_tcp_emulation: json.take("ucx_tcp_emulation")?.unwrap_or_default(),
            library_path: json.take("library_path")?,
            handoff: json.read()?,
        })
    }
}

/// Prefill-to-decode handoff in which the decoder reads the prefiller's memory through NIXL.
/// It builds a [`HandoffConnector`].
#[derive(Debug)]
#[non_exhaustive]
pub struct NixlConnector;

impl NixlConnector {
    /// Pass this to [`Registry::register`](kvrelay_core::registry::Registry::register).
    pub const REGISTRATION: Registration = Registration::building::<Self, HandoffConnector>(NAME);

    /// Opens the NIXL transport on one rank. Use it to wrap the transport in one of your own, for
    /// [`HandoffConnector::new`].
    pub fn transport(
        config: &NixlConfig,
        context: &TransportContext<'_>,
    ) -> Result<Box<dyn Transport>> {
        Ok(Box::new(transport::NixlTransport::open(config, context)?))
    }
}

impl FromConfig<HandoffConnector> for NixlConnector {
    type Config = NixlConfig;

    #[cfg(feature = "schemars")]
    fn schema() -> Option<Json> {
        Some(Json::schema_of::<Self::Config>())
    }

    fn read_config(json: &Json) -> Result<NixlConfig> {
        json.clone().try_into()
    }

    fn from_config(config: NixlConfig, role: Role) -> Result<HandoffConnector> {
        ensure!(
            !config.backends.is_empty(),
            Config,
            "backends is empty, and needs at least one, such as UCX"
        );
        let handoff = config.handoff.clone();
        let open = move |context: &TransportContext<'_>| Self::transport(&config, context);
        HandoffConnector::new(NAME, handoff, role, open)
    }
}
