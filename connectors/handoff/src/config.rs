//! The handoff's config keys, and the settings that result from them and from the environment.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::config::{Bounded, Seconds};
use kvrelay_core::registry::Role;
use kvrelay_core::{RankId, Result, ensure, error};
use serde::Deserialize;

use crate::secret::{SECRET_VARIABLE, Secrets};
use crate::wire::network::{Network, Sockets};
use crate::wire::{Address, UnauthenticatedConnections, is_loopback};

const HOST_VARIABLE: &str = "VLLM_NIXL_SIDE_CHANNEL_HOST";
const PORT_VARIABLE: &str = "VLLM_NIXL_SIDE_CHANNEL_PORT";
/// Stands for "no timeout". No engine runs for these thirty years, and adding them to another time
/// does not overflow.
const NEVER: Duration = Duration::from_secs(1 << 30);
const ENGINE_TTL_S: f64 = 3600.0;

/// The keys that every handoff connector has in its `kv_connector_extra_config`.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schemars", schemars(description = "Prefill-to-decode handoff."))]
#[serde(default, deny_unknown_fields)]
pub struct HandoffConfig {
    /// With push, a router may send the prefill request and the decode request at once, and each chunk
    /// moves as soon as it is computed. Set it on both engines, and list the prefillers in peers.
    transfer_mode: TransferMode,
    /// In push mode, how long a decoder waits for a prefill that the prefiller has queued.
    push_registration_timeout: Seconds,
    /// How long a lease lasts after it was granted, or after a decoder last claimed or renewed it.
    kv_lease_duration: Seconds,
    /// How long a lease lasts at most, however often it is renewed. By default 600, or
    /// kv_lease_duration if that is more.
    kv_lease_max_duration: Option<Seconds>,
    /// A decoder keeps each finished request's KV, and the prefiller of the conversation's next turn
    /// reads it. Set it on both.
    bidirectional_kv_xfer: bool,
    /// How long a decoder keeps that KV, unless it needs the blocks sooner.
    decoder_kv_blocks_ttl: Seconds,
    /// A prefiller reads that KV only if it would otherwise compute at least so many more tokens.
    kv_recompute_threshold: Bounded<0, { 1 << 30 }>,
    /// How long to wait for each answer from a peer.
    peer_timeout_s: Seconds,
    /// How long the connections and copy plans of an unused peer are kept. With 0 or less, they are
    /// kept for ever.
    engine_ttl: f64,
    /// The address to listen on. By default VLLM_NIXL_SIDE_CHANNEL_HOST, or 127.0.0.1.
    bind_host: Option<String>,
    /// The address that peers connect to. By default bind_host.
    advertised_host: Option<String>,
    /// The scheduler's port. By default VLLM_NIXL_SIDE_CHANNEL_PORT, or a free one.
    port: Option<Bounded<0, 65535>>,
    /// Prefill rank N listens on this port plus N. By default each rank takes a free port.
    first_rank_port: Option<Bounded<1, 65535>>,
    /// This engine's data-parallel rank. It is added to a fixed port, and first_rank_port is raised
    /// by data_parallel_index times ranks_per_engine.
    data_parallel_index: Bounded<0, 65535>,
    /// The number of ranks in one data-parallel engine: its tensor-parallel size times its pipeline
    /// stages.
    ranks_per_engine: Bounded<1, 1024>,
    /// The host:port of each engine that must be reachable and compatible before the connector
    /// reports healthy.
    #[cfg_attr(feature = "schemars", schemars(with = "Vec<String>"))]
    peers: Vec<Address>,
    /// A file that holds the shared secret. By default the secret is read from
    /// KVRELAY_SHARED_SECRET.
    pub(crate) shared_secret_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema, serde::Serialize), schemars(inline))]
#[serde(rename_all = "lowercase")]
enum TransferMode {
    Pull,
    Push,
}

impl Default for HandoffConfig {
    fn default() -> Self {
        Self {
            transfer_mode: TransferMode::Pull,
            push_registration_timeout: Seconds::of_millis::<480_000>(),
            kv_lease_duration: Seconds::of_millis::<30_000>(),
            kv_lease_max_duration: None,
            bidirectional_kv_xfer: false,
            decoder_kv_blocks_ttl: Seconds::of_millis::<480_000>(),
            kv_recompute_threshold: Bounded::of::<64>(),
            peer_timeout_s: Seconds::of_millis::<10_000>(),
            engine_ttl: ENGINE_TTL_S,
            bind_host: None,
            advertised_host: None,
            port: None,
            first_rank_port: None,
            data_parallel_index: Bounded::of::<0>(),
            ranks_per_engine: Bounded::of::<1>(),
            peers: Vec::new(),
            shared_secret_file: None,
        }
    }
}

/// A checked [`HandoffConfig`], with the defaults and the environment variables applied.
#[derive(Debug)]
pub(crate) struct HandoffSettings {
    /// The connector's registered name, such as `TcpConnector`.
    pub(crate) transport: &'static str,
    pub(crate) role: Role,
    pub(crate) is_push: bool,
    /// The longest wait for a prefill to start.
    pub(crate) queue_timeout: Duration,
    pub(crate) lease_duration: Duration,
    pub(crate) max_lease_duration: Duration,
    pub(crate) bidirectional: bool,
    pub(crate) decoder_lease_duration: Duration,
    pub(crate) recompute_threshold: u32,
    pub(crate) peer_timeout: Duration,
    pub(crate) peer_ttl: Duration,
    /// How long a silent peer counts as alive. This is `peer_ttl`, unless `engine_ttl` turns that
    /// off: the connections of a dead peer, and the quarantine of its reads, must still end.
    pub(crate) max_silence: Duration,
    pub(crate) bind_host: String,
    pub(crate) advertised_host: String,
    /// The scheduler's port, or 0 for a free one.
    pub(crate) port: u16,
    /// The port of rank 0 of this data-parallel engine.
    first_rank_port: Option<u64>,
    data_parallel_index: u64,
    pub(crate) peers: Vec<Address>,
    pub(crate) secrets: Secrets,
    pub(crate) network: Arc<dyn Network>,
    pub(crate) unauthenticated: Arc<UnauthenticatedConnections>,
}

impl HandoffSettings {
    /// Whether the engine may grant leases, so that its ranks must listen.
    pub(crate) fn grants_leases(&self) -> bool {
        self.role != Role::Consumer || self.bidirectional
    }

    pub(crate) fn rank_port(&self, rank: RankId) -> Result<u16> {
        let port = self.first_rank_port.map_or(0, |first| first + u64::from(rank.get()));
        u16::try_from(port).map_err(|_| {
            error!(
                Config,
                "first_rank_port gives rank {rank} of data-parallel engine {} the port {port}, above 65535",
                self.data_parallel_index
            )
        })
    }

    /// Appends the data-parallel index to the config's `engine_id`, unless vLLM already has.
    pub(crate) fn engine_id(&self, given: &str) -> String {
        let suffix = format!("_dp{}", self.data_parallel_index);
        if self.data_parallel_index == 0 || given.ends_with(&suffix) {
            given.to_owned()
        } else {
            format!("{given}{suffix}")
        }
    }

    /// Without a secret a client can forge a handle, so in push mode its address must be a listed peer's.
    /// A decoder that lists none cannot stream, and takes handles as in pull mode.
    pub(crate) fn check_handles_address(&self, address: &Address) -> Result<()> {
        // All peers are then on loopback, for which a name such as `localhost` stands.
        let is_same = |peer: &Address| {
            peer == address
                || (peer.port == address.port
                    && [peer, address].iter().any(|it| it.host == "localhost"))
        };
        ensure!(
            !self.is_push
                || self.peers.is_empty()
                || self.secrets.are_set()
                || self.peers.iter().any(is_same),
            Config,
            "the handle names the prefiller {:.300}, and in push mode a decoder dials only those in its peers",
            address.to_string()
        );
        Ok(())
    }

    /// How long to wait for the sibling of a request to arrive. Siblings are the requests that one
    /// API call makes when it has several prompts or `n > 1`.
    pub(crate) fn sibling_wait(&self) -> Duration {
        (self.lease_duration / 4).min(Duration::from_secs(2))
    }

    pub(crate) fn resolve(
        transport: &'static str,
        config: HandoffConfig,
        role: Role,
        environment: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let variable = |name: &str| environment(name).filter(|value| !value.is_empty());
        let lease = config.kv_lease_duration.get();
        let max_lease_duration =
            config.kv_lease_max_duration.map_or(lease.max(Duration::from_secs(600)), Seconds::get);
        ensure!(
            max_lease_duration >= lease,
            Config,
            "kv_lease_max_duration is {max_lease_duration:?}, below kv_lease_duration, {lease:?}"
        );

        let host = variable(HOST_VARIABLE).map(without_brackets);
        let bind_host = config.bind_host.map(without_brackets).or(host.clone());
        let bind_host = bind_host.unwrap_or_else(|| "127.0.0.1".to_owned());
        let is_wildcard =
            |host: &str| host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_unspecified());
        let advertised_host = config
            .advertised_host
            .map(without_brackets)
            .or(host.filter(|_| is_wildcard(&bind_host)))
            .unwrap_or_else(|| bind_host.clone());
        ensure!(
            !is_wildcard(&advertised_host) && !advertised_host.is_empty(),
            Config,
            "peers cannot dial `{advertised_host}`: set advertised_host, or {HOST_VARIABLE}, to this machine's address"
        );

        let base_port = match (config.port, variable(PORT_VARIABLE)) {
            (Some(port), _) => port.get(),
            (None, Some(text)) => text
                .parse::<u16>()
                .map_err(|_| error!(Config, "{PORT_VARIABLE} is `{text}`, which is not a port"))?
                .into(),
            (None, None) => 0,
        };
        let data_parallel_index = config.data_parallel_index.get();
        let earlier_ranks = data_parallel_index * config.ranks_per_engine.get();
        let port = if base_port == 0 { 0 } else { base_port + data_parallel_index };
        let port = u16::try_from(port)
            .map_err(|_| error!(Config, "port plus data_parallel_index is {port}, above 65535"))?;

        let secrets =
            Secrets::load(config.shared_secret_file.as_deref(), variable(SECRET_VARIABLE))?;
        let hosts = [("bind_host", &bind_host), ("advertised_host", &advertised_host)];
        for (key, host) in
            hosts.into_iter().chain(config.peers.iter().map(|peer| ("peers", &peer.host)))
        {
            ensure!(
                secrets.are_set() || is_loopback(host),
                Config,
                "{key} has `{host}`, and beyond loopback a shared secret is required: set shared_secret_file or {SECRET_VARIABLE}"
            );
        }
        Ok(Self {
            transport,
            role,
            is_push: config.transfer_mode == TransferMode::Push,
            queue_timeout: config.push_registration_timeout.get(),
            lease_duration: lease,
            max_lease_duration,
            bidirectional: config.bidirectional_kv_xfer,
            decoder_lease_duration: config.decoder_kv_blocks_ttl.get(),
            recompute_threshold: config.kv_recompute_threshold.get_u32(),
            peer_timeout: config.peer_timeout_s.get(),
            peer_ttl: peer_ttl(config.engine_ttl),
            max_silence: peer_ttl(if config.engine_ttl > 0.0 {
                config.engine_ttl
            } else {
                ENGINE_TTL_S
            }),
            bind_host,
            advertised_host,
            port,
            first_rank_port: config.first_rank_port.map(|first| first.get() + earlier_ranks),
            data_parallel_index,
            peers: config.peers,
            secrets,
            network: Arc::new(Sockets),
            unauthenticated: UnauthenticatedConnections::of_this_process(),
        })
    }
}

/// vLLM puts the host into a URL, so deployments write an IPv6 address as `[::1]`.
fn without_brackets(host: String) -> String {
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    bare.map(str::to_owned).unwrap_or(host)
}

/// vLLM accepts any number for `engine_ttl`, and never evicts a peer if it is 0 or less.
fn peer_ttl(seconds: f64) -> Duration {
    match Duration::try_from_secs_f64(seconds) {
        Ok(ttl) if seconds > 0.0 => ttl.clamp(Duration::from_millis(1), NEVER),
        _ => NEVER,
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use kvrelay_core::config::Json;
    use pretty_assertions::assert_eq;

    use super::*;

    pub(crate) fn resolve(json: &str, variables: &[(&str, &str)]) -> Result<HandoffSettings> {
        let environment = |name: &str| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned())
        };
        HandoffSettings::resolve(
            "TcpConnector",
            Json::parse(json)?.read()?,
            Role::Both,
            &environment,
        )
    }

    #[test]
    fn the_default_is_a_free_port_on_loopback() {
        let settings = resolve("{}", &[]).unwrap();
        assert_eq!(
            (&*settings.bind_host, &*settings.advertised_host, settings.port),
            ("127.0.0.1", "127.0.0.1", 0)
        );
    }

    #[test]
    fn vllm_s_variables_are_honoured() {
        let variables = [
            (HOST_VARIABLE, "node.example"),
            (PORT_VARIABLE, "5600"),
            (SECRET_VARIABLE, "sixteen-or-more-bytes"),
        ];
        let settings =
            resolve(r#"{"bind_host": "0.0.0.0", "data_parallel_index": 3}"#, &variables).unwrap();
        assert_eq!(
            (&*settings.bind_host, &*settings.advertised_host, settings.port),
            ("0.0.0.0", "node.example", 5603)
        );
        assert!(!format!("{settings:?}").contains("sixteen"));
    }

    #[test]
    fn ranks_listen_on_free_ports_or_on_consecutive_ones() {
        let port = |json, rank| resolve(json, &[]).unwrap().rank_port(RankId::new(rank)).ok();
        let fixed = r#"{"first_rank_port": 65533}"#;
        assert_eq!([port("{}", 2), port(fixed, 2), port(fixed, 3)], [Some(0), Some(65535), None]);
    }

    #[test]
    fn data_parallel_engines_share_no_port_and_no_id() {
        let engine = |index| {
            let keys = r#""port": 5600, "first_rank_port": 5700, "ranks_per_engine": 4"#;
            resolve(&format!(r#"{{{keys}, "data_parallel_index": {index}}}"#), &[]).unwrap()
        };
        let ports = |index| [0, 3].map(|rank| engine(index).rank_port(RankId::new(rank)).unwrap());
        assert_eq!([0, 1, 2].map(ports), [[5700, 5703], [5704, 5707], [5708, 5711]]);
        assert_eq!([0, 1].map(|index| engine(index).engine_id("p")), ["p", "p_dp1"]);
        assert_eq!(engine(1).engine_id("p_dp1"), "p_dp1");
    }

    #[test]
    fn an_ipv6_address_may_have_brackets() {
        let hosts = |json, variables| {
            let settings = resolve(json, variables).unwrap();
            [settings.bind_host, settings.advertised_host]
        };
        assert_eq!(hosts("{}", &[(HOST_VARIABLE, "[::1]")]), ["::1", "::1"]);
        assert_eq!(
            hosts(
                r#"{"bind_host": "[::]", "advertised_host": "[::1]"}"#,
                &[(SECRET_VARIABLE, "sixteen-or-more-bytes")]
            ),
            ["::", "::1"]
        );
    }

    #[test]
    fn an_engine_ttl_of_zero_or_less_keeps_peers_for_good() {
        let settings = resolve(r#"{"engine_ttl": 0}"#, &[]).unwrap();
        assert_eq!(settings.max_silence, Duration::from_secs(3600));
        let ttl = |value| resolve(&format!(r#"{{"engine_ttl": {value}}}"#), &[]).unwrap().peer_ttl;
        assert_eq!(["0", "-1", "-0.5", "1e300"].map(ttl), [NEVER; 4]);
        assert_eq!(ttl("1000000"), Duration::from_secs(1_000_000));
    }

    #[test]
    fn unusable_addresses_are_refused_by_key() {
        for (json, cause) in [
            (r#"{"bind_host": "0.0.0.0"}"#, "set advertised_host"),
            (
                r#"{"advertised_host": "node.example"}"#,
                "advertised_host has `node.example`, and beyond loopback a shared secret is required",
            ),
            (r#"{"peers": ["node.example:5600"]}"#, "peers has `node.example`"),
            (r#"{"peers": ["localhost"]}"#, "peers[0]: `localhost` is not host:port"),
            (r#"{"port": 65535, "data_parallel_index": 1}"#, "65536, above 65535"),
            (r#"{"kv_lease_duration": 0}"#, "kv_lease_duration: 0 is outside"),
        ] {
            let error = resolve(json, &[]).unwrap_err().to_string();
            assert!(error.contains(cause), "{json}: {error}");
        }
    }
}
