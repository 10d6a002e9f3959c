//! The tier's own metrics.

use kvrelay_core::connector::{Gauge, Link, Metric};

/// Each counter, with its metric's name and help.
const COUNTERS: [(&str, &str, &str); 4] = [
    (
        "entries_erased",
        "kvrelay_offload_entries_erased_total",
        "Entries that were dropped with their cache salt.",
    ),
    (
        "tails_replaced",
        "kvrelay_tails_replaced_total",
        "Entries for the end of a prompt or a reply that a tier deleted after a later turn.",
    ),
    (
        "evictions",
        "kvrelay_evictions_total",
        "Entries or objects that a tier deleted to make room.",
    ),
    (
        "prompts_cut_short",
        "kvrelay_offload_prompts_cut_short_total",
        "Prompts whose tail found no room in host memory.",
    ),
];
const CAPACITY: Metric =
    Metric::new("kvrelay_offload_capacity_bytes", "The tier's cpu_bytes_to_use.");
const USED: Metric =
    Metric::new("kvrelay_offload_used_bytes", "How much of that its entries take now.");

/// Registers the metrics, and returns the gauge of the bytes in use.
pub(crate) fn export(link: &Link, budget: u64) -> Gauge {
    for (counter, name, help) in COUNTERS {
        link.export(counter, Metric::new(name, help));
    }
    link.gauge(CAPACITY).set(budget);
    link.gauge(USED)
}
