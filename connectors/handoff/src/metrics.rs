//! The handoff's own metrics.

use kvrelay_core::connector::{Link, Metric};
use kvrelay_core::plan::Fabric;

const COUNTERS: [(&str, Metric); 10] = [
    (
        "leases_granted",
        Metric::new("kvrelay_leases_granted_total", "Leases that a prefiller granted."),
    ),
    (
        "leases_expired",
        Metric::new("kvrelay_leases_expired_total", "Leases that no decoder released in time."),
    ),
    (
        "decoder_leases_granted",
        Metric::new(
            "kvrelay_decoder_leases_granted_total",
            "Finished requests that a decoder kept for the next turn.",
        ),
    ),
    (
        "decoder_leases_expired",
        Metric::new(
            "kvrelay_decoder_leases_expired_total",
            "Decoder leases that no prefiller had read within decoder_kv_blocks_ttl.",
        ),
    ),
    (
        "decoder_leases_given_up",
        Metric::new(
            "kvrelay_decoder_leases_given_up_total",
            "Decoder leases that ended early, because the decoder needed the blocks or drained.",
        ),
    ),
    (
        "decoder_leases_missed",
        Metric::new(
            "kvrelay_decoder_leases_missed_total",
            "Prefills that came with a decoder's handle, and could not read its lease.",
        ),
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
        "bytes_streamed",
        Metric::new(
            "kvrelay_handoff_streamed_bytes_total",
            "Bytes that reached a decoder before the prefiller had computed the whole prompt.",
        ),
    ),
    (
        "runs_pulled",
        Metric::new(
            "kvrelay_handoff_pulled_runs_total",
            "The contiguous runs that the pulled bytes lay in.",
        ),
    ),
];

const RECEIVED: Metric = Metric::new(
    "kvrelay_handoff_received_bytes_total",
    "Pulled bytes that have arrived, by the transport that carried them.",
);

/// The label `transport` of bytes that arrive over `fabric`, and their counter.
pub(crate) fn transport_of(fabric: Fabric) -> (&'static str, &'static str) {
    match fabric {
        Fabric::Stream => ("tcp", "bytes_by_tcp"),
        Fabric::Rdma => ("rdma", "bytes_by_rdma"),
        Fabric::SharedMemory => ("shared_memory", "bytes_by_shared_memory"),
        Fabric::CudaIpc => ("cuda_ipc", "bytes_by_cuda_ipc"),
        _ => ("other", "bytes_by_other"),
    }
}

pub(crate) fn export(link: &Link) {
    let fabrics =
        [Fabric::Stream, Fabric::Rdma, Fabric::SharedMemory, Fabric::CudaIpc, Fabric::Descriptors];
    for (transport, counter) in fabrics.map(transport_of) {
        link.export(counter, RECEIVED.labelled("transport", transport));
    }
    for (counter, metric) in COUNTERS {
        link.export(counter, metric);
    }
    crate::fallback::export(link);
}
