//! A connector's metrics, on the `metrics` facade.

use metrics::{Label, Unit, describe_counter, describe_gauge};

/// A metric's name and what it means. [`Link`](super::Link) labels it with its connector.
///
/// Name it as Prometheus does: a prefix of your own, then `_bytes` if that is the unit, and
/// `_total` for a counter.
#[derive(Clone, Copy, Debug)]
pub struct Metric {
    name: &'static str,
    help: &'static str,
    label: Option<(&'static str, &'static str)>,
}

impl Metric {
    /// The metric `name`, which the sentence `help` explains.
    pub const fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help, label: None }
    }

    /// The series of this metric whose label `key` is `value`.
    #[must_use]
    pub const fn labelled(self, key: &'static str, value: &'static str) -> Self {
        Self { label: Some((key, value)), ..self }
    }

    pub(super) fn counter(self, connector: String) -> metrics::Counter {
        describe_counter!(self.name, self.unit(), self.help);
        metrics::counter!(self.name, self.labels(connector))
    }

    pub(super) fn gauge(self, connector: String) -> Gauge {
        describe_gauge!(self.name, self.unit(), self.help);
        Gauge(metrics::gauge!(self.name, self.labels(connector)))
    }

    fn labels(self, connector: String) -> Vec<Label> {
        let own = self.label.map(|(key, value)| Label::new(key, value));
        [Label::new("connector", connector)].into_iter().chain(own).collect()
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
