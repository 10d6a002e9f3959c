//! The handoff's own metrics.

use kvrelay_core::connector::{Link, Metric};

const COUNTERS: [(&str, Metric); 5] = [
    (
        "leases_granted",
        Metric::new("kvrelay_leases_granted_total", "Leases that a prefiller granted."),
    ),
    (
        "leases_expired",
        Metric::new("kvrelay_leases_expired_total", "Leases that no decoder released in time."),
    ),
    (
        "claims_renewed",
        Metric::new(
            "kvrelay_lease_renewals_total",
            "Renewals of a lease by a decoder whose request waits.",
        ),
    ),
    (
        "bytes_pulled",
        Metric::new(
            "kvrelay_handoff_pulled_bytes_total",
            "Bytes that a decoder asked its transport for.",
        ),
    ),
    (
        "runs_pulled",
        Metric::new(
            "kvrelay_handoff_pulled_runs_total",
            "The contiguous runs that those bytes lay in.",
        ),
    ),
];

pub(crate) fn export(link: &Link) {
    for (counter, metric) in COUNTERS {
        link.export(counter, metric);
    }
    crate::fallback::export(link);
}
