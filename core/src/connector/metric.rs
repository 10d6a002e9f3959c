//! A connector's metrics, on the `metrics` facade.

use metrics::{Unit, describe_counter, describe_gauge};

/// A metric's name and what it means. [`Link`](super::Link) labels it with its connector.
///
/// Name it as Prometheus does: a prefix of your own, then `_bytes` if that is the unit, and
/// `_total` for a counter.
#[derive(Clone, Copy, Debug)]
pub struct Metric {
    name: &'static str,
    help: &'static str,
}

impl Metric {
    /// The metric `name`, which the sentence `help` explains.
    pub const fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help }
    }

    pub(super) fn counter(self, connector: String) -> metrics::Counter {
        describe_counter!(self.name, self.unit(), self.help);
        metrics::counter!(self.name, "connector" => connector)
    }

    pub(super) fn gauge(self, connector: String) -> Gauge {
        describe_gauge!(self.name, self.unit(), self.help);
        Gauge(metrics::gauge!(self.name, "connector" => connector))
    }

    fn unit(self) -> Unit {
        let in_bytes = self.name.trim_end_matches("_total").ends_with("_bytes");
        if in_bytes { Unit::Bytes } else { Unit::Count }
    }
}

/// A metric that goes up and down. Get one from [`Link::gauge`](super::Link::gauge).
#[derive(Clone, Debug)]
pub struct Gauge(metrics::Gauge);

impl Gauge {
    /// Sets the gauge.
    pub fn set(&self, value: u64) {
        self.0.set(value as f64);
    }
}
