//! Reads the Valkey client's settings from the URL.

use kvrelay_core::{Result, ensure, error};
use redis::io::tcp::TcpSettings;
use redis::{
    ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo,
    TlsCertificates,
};

use crate::Location;
use crate::server::address::{Address, is_made_of};

const OPTIONS: &[&str] =
    &["ca_file", "cert_file", "cluster", "key_file", "password_file", "prefix", "ttl_s"];
const DEFAULT_PORT: u16 = 6379;

pub(super) struct Settings {
    /// At least one, and only one unless it is a cluster.
    pub(super) nodes: Vec<ConnectionInfo>,
    pub(super) cluster: bool,
    pub(super) tls: Option<TlsCertificates>,
    pub(super) password: Option<String>,
    pub(super) prefix: String,
    pub(super) ttl_s: Option<u32>,
}

impl Settings {
    pub(super) fn parse(location: &Location) -> Result<Self> {
        let address = Address::parse(location, OPTIONS)?;
        let (cluster, password) = (address.flag("cluster")?, password(&address)?);
        let tls = certificates(&address, matches!(location.scheme(), "valkeys" | "rediss"))?;

        let database = if address.path.is_empty() { Ok(0) } else { address.path.parse::<u32>() };
        let database = database.map_err(|_| error!(Config, "the database is not a number"))?;
        ensure!(!cluster || database == 0, Config, "a cluster is used with database 0 only");
        let mut login = RedisConnectionInfo::default().set_db(database.into());
        if let Some(user) = &address.user {
            ensure!(password.is_some(), Config, "a user has no password: write [USER]:PASSWORD@");
            login = login.set_username(user);
        }
        if let Some(password) = &password {
            login = login.set_password(password);
        }

        let nodes = address.authority.split(',').map(|text| node(text, tls.is_some(), &login));
        let nodes = nodes.collect::<Result<Vec<_>>>()?;
        ensure!(cluster || nodes.len() == 1, Config, "several hosts need `cluster=true`");

        // Anything else might be a pattern to SCAN, or a hash tag that puts all keys on one node.
        let prefix = address.option("prefix").unwrap_or("kvrelay:").to_owned();
        ensure!(is_made_of(&prefix, "-_.:/"), Config, "`prefix` takes letters, digits and -_.:/");
        let ttl_s = address.option("ttl_s").map(|text| {
            let seconds = text.parse().ok().filter(|seconds| *seconds > 0);
            seconds.ok_or_else(|| error!(Config, "`ttl_s` is not a whole number from 1 to 2^32-1"))
        });
        Ok(Self { nodes, cluster, tls, password, prefix, ttl_s: ttl_s.transpose()? })
    }
}

fn node(text: &str, tls: bool, login: &RedisConnectionInfo) -> Result<ConnectionInfo> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|port| *port > 0)),
        None => (text, Some(DEFAULT_PORT)),
    };
    let port = port.ok_or_else(|| error!(Config, "a port is not a number from 1 to 65535"))?;
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(host) => host.parse::<std::net::Ipv6Addr>().is_ok().then_some(host),
        None => (!host.is_empty() && is_made_of(host, "-_.")).then_some(host),
    };
    let host = host.ok_or_else(|| error!(Config, "a host is missing or malformed"))?.to_owned();
    let place = match tls {
        true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        false => ConnectionAddr::Tcp(host, port),
    };
    let node = place
        .into_connection_info()
        .map_err(|cause| error!(Config, "a host is malformed").with_source(cause))?;
    let tcp = TcpSettings::default().set_nodelay(true);
    Ok(node.set_redis_settings(login.clone()).set_tcp_settings(tcp))
}

fn password(address: &Address<'_>) -> Result<Option<String>> {
    let Some(bytes) = address.file("password_file")? else { return Ok(address.password.clone()) };
    ensure!(address.password.is_none(), Config, "it has both a password and `password_file`");
    let text = str::from_utf8(&bytes).unwrap_or_default().trim_end_matches(['\r', '\n']);
    ensure!(!text.is_empty(), Config, "`password_file` is empty or is not text");
    Ok(Some(text.to_owned()))
}

fn certificates(address: &Address<'_>, tls: bool) -> Result<Option<TlsCertificates>> {
    ensure!(
        tls || ["ca_file", "cert_file", "key_file"]
            .iter()
            .all(|name| address.option(name).is_none()),
        Config,
        "certificates need TLS: use the scheme `valkeys` or `rediss`"
    );
    let client_tls = match (address.certificates("cert_file")?, address.file("key_file")?) {
        (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig { client_cert, client_key }),
        (None, None) => None,
        _ => return Err(error!(Config, "`cert_file` and `key_file` go together")),
    };
    let root_cert = address.certificates("ca_file")?;
    Ok(tls.then_some(TlsCertificates { client_tls, root_cert }))
}
