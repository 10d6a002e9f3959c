//! The connector's own metrics.

use kvrelay_core::connector::{Link, Metric};

/// Each counter, with its metric's name and help.
const COUNTERS: [(&str, &str, &str); 21] = [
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
        "store_bytes_read",
        "kvrelay_store_read_bytes_total",
        "Bytes read from the store, with headers and checks.",
    ),
    (
        "store_bytes_written",
        "kvrelay_store_written_bytes_total",
        "Bytes written to the store, with headers.",
    ),
    ("objects_written", "kvrelay_store_objects_written_total", "Objects written to the store."),
    ("store_errors", "kvrelay_store_errors_total", "Calls to the store that failed or panicked."),
    (
        "store_timeouts",
        "kvrelay_store_timeouts_total",
        "Calls to the store that passed io_timeout_s.",
    ),
    (
        "store_calls_skipped",
        "kvrelay_store_calls_skipped_total",
        "Calls not made, within retry_after_s of a timeout.",
    ),
    (
        "lookups_failed",
        "kvrelay_store_lookup_failures_total",
        "Lookups that a fault of the store turned into a miss.",
    ),
    (
        "probes_failed",
        "kvrelay_store_probe_failures_total",
        "Probes that found the store still failing.",
    ),
    (
        "offers_withheld",
        "kvrelay_store_offers_withheld_total",
        "Hits that were not offered, because a rank had failed to read the store.",
    ),
    (
        "objects_damaged",
        "kvrelay_store_objects_damaged_total",
        "Times that a damaged object was found.",
    ),
    (
        "objects_newer",
        "kvrelay_store_objects_newer_total",
        "Times that an object of a newer format was found.",
    ),
    (
        "older_objects_refused",
        "kvrelay_store_older_objects_refused_total",
        "Lookups that passed over objects without a fingerprint, which other weights have taken as theirs.",
    ),
    (
        "objects_lost",
        "kvrelay_store_objects_lost_total",
        "Objects that went or were replaced between a lookup and its load.",
    ),
    (
        "entries_incomplete",
        "kvrelay_store_entries_incomplete_total",
        "Entries that a lookup found with an object missing or truncated.",
    ),
    (
        "hits_lost_to_saves",
        "kvrelay_store_hits_lost_to_saves_total",
        "Requests that computed tokens which this engine was still saving.",
    ),
    (
        "objects_declined",
        "kvrelay_store_objects_declined_total",
        "Objects not written, because all that a full store could evict was newer or in use.",
    ),
    (
        "saves_timed_out",
        "kvrelay_store_saves_timed_out_total",
        "Saves that passed save_timeout_s on a rank.",
    ),
    ("saves_shed", "kvrelay_store_saves_shed_total", "Saves not made, because too many were open."),
    (
        "entries_retracted",
        "kvrelay_store_entries_retracted_total",
        "Entries announced as removed only to stay within max_announced_entries.",
    ),
];

pub(super) const PRIVATE: Metric = Metric::new(
    "kvrelay_store_private",
    "1 while the engine shares no KV through the store, because its weights have changed.",
);

pub(super) fn export(link: &Link) {
    for (counter, name, help) in COUNTERS {
        link.export(counter, Metric::new(name, help));
    }
}
