use std::fmt;
use std::net::IpAddr;

use kvrelay_core::{Error, Result, error};
use serde::{Deserialize, Serialize};

/// `host:port`, where the host is a name or an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Address {
    pub(crate) host: String,
    pub(crate) port: u16,
}

/// Whether `host` is a loopback address. Names other than `localhost` are not resolved, because a
/// DNS query would let an untrusted client cause traffic beyond loopback.
pub(crate) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let parts = text
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host.trim_matches(['[', ']']), port.parse().ok()?)));
        let (host, port) = parts
            .filter(|(host, port)| !host.is_empty() && *port != 0)
            .ok_or_else(|| error!(Config, "`{text:.300}` is not host:port"))?;
        Ok(Self { host: host.to_owned(), port })
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
