//! `NixlConnector`: the prefill-to-decode handoff over NVIDIA's NIXL.
//!
//! NIXL is loaded at run time. Without it the connector fails to start, with an error that says
//! how to install it.
//!
//! UCX's emulation of reads over TCP lets a dying decoder abort its prefiller. So where UCX has
//! neither RDMA nor shared memory to a prefiller, the bytes take kvrelay's own TCP path, and the
//! log and the health say so.

mod agent;
mod channel;
mod descriptors;
mod library;
mod reach;
mod remote;
mod remotes;
mod settings;
mod stop;
#[cfg(test)]
mod tests;
mod transport;

use std::collections::BTreeMap;
use std::path::PathBuf;

use kvrelay_core::config::Json;
use kvrelay_core::registry::{FromConfig, Registration, Role};
use kvrelay_core::{Result, ensure};
use kvrelay_handoff::{HandoffConfig, HandoffConnector, Transport, TransportContext};
use serde::Deserialize;

const NAME: &str = "NixlConnector";

kvrelay_core::register!(NixlConnector::REGISTRATION);

/// The `kv_connector_extra_config` of a [`NixlConnector`]: a [`HandoffConfig`], and `backends`,
/// `ucx_backend_params`, `ucx_tcp_emulation` and `library_path`.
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
    /// NIXL's backends.
    #[cfg_attr(feature = "schemars", schemars(default = "default_backends", length(min = 1)))]
    backends: Vec<String>,
    /// Strings passed to the UCX backend.
    #[cfg_attr(feature = "schemars", schemars(default))]
    ucx_backend_params: BTreeMap<String, String>,
    /// Lets UCX emulate reads over TCP, in the place of kvrelay's own TCP path. A decoder that dies
    /// can then abort its prefiller.
    #[cfg_attr(feature = "schemars", schemars(default))]
    ucx_tcp_emulation: bool,
    /// libnixl_capi.so, or its folder. By default KVRELAY_NIXL_LIBRARY, or the system's search path.
    library_path: Option<PathBuf>,
}

fn default_backends() -> Vec<String> {
    vec![agent::UCX.to_owned()]
}

impl TryFrom<Json> for NixlConfig {
    type Error = kvrelay_core::Error;

    fn try_from(mut json: Json) -> Result<Self> {
        Ok(Self {
            backends: json.take("backends")?.unwrap_or_else(default_backends),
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
    /// For [`Registry::register`](kvrelay_core::registry::Registry::register).
    pub const REGISTRATION: Registration = Registration::building::<Self, HandoffConnector>(NAME);

    /// Opens its transport on one rank, to be wrapped and given to [`HandoffConnector::new`].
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
