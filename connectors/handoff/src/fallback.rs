//! Which of a peer rank's reads go over kvrelay's own TCP path in the place of the transport.

use std::sync::OnceLock;

use kvrelay_core::connector::{Link, Metric};
use kvrelay_core::memory::DeviceKind;
use parking_lot::Once;

use crate::wire::Address;

/// The part of `bytes_pulled` that arrived over the TCP path.
pub(crate) const COUNTER: &str = "bytes_pulled_over_tcp";
const METRIC: Metric = Metric::new(
    "kvrelay_handoff_tcp_fallback_bytes_total",
    "Pulled bytes that arrived over kvrelay's own TCP path in the place of the transport.",
);
const REMARK: &str = "KV has been read over kvrelay's own TCP path, because the transport has no \
    safe path to a prefiller. The log names the prefiller and the reason";

/// For each kind of memory that a read may land in, why the transport does not serve it.
#[derive(Default)]
pub(crate) struct Fallback {
    into_host: OnceLock<String>,
    into_device: OnceLock<String>,
    logged: Once,
}

impl Fallback {
    pub(crate) fn set(&self, landing: DeviceKind, reason: &str) {
        self.reason(landing).get_or_init(|| reason.to_owned());
    }

    pub(crate) fn covers(&self, landing: DeviceKind) -> bool {
        self.reason(landing).get().is_some()
    }

    /// Called by each read that the TCP path has served. A fallback that no read needs is not logged.
    pub(crate) fn log_once(&self, peer: &Address) {
        self.logged.call_once(|| {
            let reason = self.into_host.get().map(String::as_str);
            kvrelay_core::warn_limited!(%peer, reason, "reading this prefill rank over kvrelay's own TCP path");
        });
    }

    fn reason(&self, landing: DeviceKind) -> &OnceLock<String> {
        if landing == DeviceKind::Host { &self.into_host } else { &self.into_device }
    }
}

/// Has the connector's health and a metric show that its ranks have taken the TCP path.
pub(crate) fn export(link: &Link) {
    link.export(COUNTER, METRIC);
    link.remark_once_counted(COUNTER, REMARK);
}
