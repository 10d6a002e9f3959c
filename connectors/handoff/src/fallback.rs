//! Records which reads from a prefill rank use kvrelay's own TCP path instead of the transport.

use std::sync::OnceLock;

use kvrelay_core::connector::{Link, Metric};
use kvrelay_core::memory::DeviceKind;
use parking_lot::Once;

use crate::wire::Address;

/// Counts the part of `bytes_pulled` that arrived over the TCP path.
pub(crate) const COUNTER: &str = "bytes_pulled_over_tcp";
const METRIC: Metric = Metric::new(
    "kvrelay_handoff_tcp_fallback_bytes_total",
    "Pulled bytes that arrived over kvrelay's own TCP path in the place of the transport.",
);
const REMARK: &str = "KV has been read over kvrelay's own TCP path, because the transport has no \
    safe path to a prefiller. The log names the prefiller and the reason";

/// For each kind of destination memory, the reason why reads into it fall back to TCP, if they do.
#[derive(Default)]
pub(crate) struct Fallback {
    into_host: OnceLock<String>,
    into_device: OnceLock<String>,
    logged: Once,
}

impl Fallback {
    pub(crate) fn set(&self, destination: DeviceKind, reason: &str) {
        self.reason(destination).get_or_init(|| reason.to_owned());
    }

    pub(crate) fn covers(&self, destination: DeviceKind) -> bool {
        self.reason(destination).get().is_some()
    }

    /// Call this after each successful read over the TCP path. A fallback that is never used is
    /// thus never logged.
    pub(crate) fn log_once(&self, peer: &Address) {
        self.logged.call_once(|| {
            let reason = self.into_host.get().map(String::as_str);
            kvrelay_core::warn_limited!(%peer, reason, "reading this prefill rank over kvrelay's own TCP path");
        });
    }

    fn reason(&self, destination: DeviceKind) -> &OnceLock<String> {
        if destination == DeviceKind::Host { &self.into_host } else { &self.into_device }
    }
}

/// Makes use of the TCP path visible as a metric, and as a remark in the connector's health.
pub(crate) fn export(link: &Link) {
    link.export(COUNTER, METRIC);
    link.remark_once_counted(COUNTER, REMARK);
}
