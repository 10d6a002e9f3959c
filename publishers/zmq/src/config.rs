use std::net::TcpListener;

use kvrelay_core::config::{Bounded, Json};
use kvrelay_core::{Result, error};
use serde::Deserialize;

/// The settings of a [`Publisher`](crate::Publisher): its endpoints, its topic and how many batches
/// it keeps. A setting that vLLM's `--kv-events-config` also has uses the same key.
/// `docs/events.md` lists them.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PublisherConfig {
    pub(crate) endpoint: String,
    pub(crate) connect: bool,
    pub(crate) replay_endpoint: Option<String>,
    pub(crate) topic: String,
    pub(crate) buffer_steps: Bounded<1, { 1 << 30 }>,
    pub(crate) buffer_bytes: Bounded<1, { 1 << 40 }>,
    pub(crate) int_block_hashes: bool,
    pub(crate) data_parallel_rank: u16,
}

impl Default for PublisherConfig {
    fn default() -> Self {
        Self {
            endpoint: "tcp://127.0.0.1:5557".to_owned(),
            connect: false,
            replay_endpoint: None,
            topic: String::new(),
            buffer_steps: Bounded::of::<10_000>(),
            buffer_bytes: Bounded::of::<{ 64 << 20 }>(),
            int_block_hashes: true,
            data_parallel_rank: 0,
        }
    }
}

impl PublisherConfig {
    /// Reads the settings from a JSON object. An error names the key that caused it.
    pub fn from_json(json: &str) -> Result<Self> {
        Json::parse(json)?.read()
    }

    /// Sets `data_parallel_rank`, which every batch carries and which is added to both ports.
    #[must_use]
    pub fn with_data_parallel_rank(self, rank: u16) -> Self {
        Self { data_parallel_rank: rank, ..self }
    }

    /// Parses `endpoint` into a host and a port, and adds `data_parallel_rank` to the port unless
    /// it is 0.
    pub(crate) fn address(&self, endpoint: &str) -> Result<(String, u16)> {
        let (host, port) = endpoint
            .strip_prefix("tcp://")
            .and_then(|rest| rest.rsplit_once(':'))
            .and_then(|(host, port)| {
                Some((host.trim_matches(['[', ']']), port.parse::<u16>().ok()?))
            })
            .filter(|(host, _)| !host.is_empty())
            .ok_or_else(|| error!(Config, "`{endpoint}` is not tcp://HOST:PORT"))?;
        let rank = self.data_parallel_rank;
        let port = port.checked_add(if port == 0 { 0 } else { rank });
        let port =
            port.ok_or_else(|| error!(Config, "`{endpoint}` has no port for rank {rank}"))?;
        Ok((host.to_owned(), port))
    }

    pub(crate) fn listen(&self, endpoint: &str) -> Result<TcpListener> {
        let (host, port) = self.address(endpoint)?;
        TcpListener::bind((if host == "*" { "0.0.0.0" } else { &host }, port))
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
            .map_err(|cause| error!(Config, "cannot listen on {host}:{port}").with_source(cause))
    }
}
