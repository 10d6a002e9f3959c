//! Passes a replica's metrics on to the recorder of the process that runs the scenario.

use std::collections::HashMap;

use kvrelay_metrics::{Change, Update};
use kvrelay_testing_engine::Side;
use metrics::{
    Gauge, Label, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};

/// Forwards the metrics of one replica. Counters keep rising across a restart, as the report's do.
#[derive(Default)]
pub(super) struct MetricsForwarder {
    gauges: HashMap<(String, Vec<Label>), Gauge>,
}

impl MetricsForwarder {
    pub(super) fn record(&mut self, side: Side, replica: usize, update: Update) {
        let Update { name, help, labels: own_labels, change, .. } = update;
        let mut labels = vec![
            Label::new("engine", side.to_string()),
            Label::new("replica", replica.to_string()),
        ];
        labels.extend(own_labels.into_iter().map(|(label, value)| Label::new(label, value)));
        match change {
            Change::Counter(rise) => {
                describe_counter!(name.clone(), help);
                counter!(name, labels).increment(rise);
            }
            Change::Gauge(value) => {
                describe_gauge!(name.clone(), help);
                let new = |(name, labels): &(String, Vec<_>)| gauge!(name.clone(), labels.clone());
                self.gauges.entry((name, labels)).or_insert_with_key(new).set(value);
            }
            Change::Histogram(samples) => {
                describe_histogram!(name.clone(), help);
                let histogram = histogram!(name, labels);
                for sample in samples {
                    histogram.record(sample);
                }
            }
        }
    }

    /// Zeroes the gauges: a dead replica pins nothing, and is not healthy.
    pub(super) fn replica_died(&self) {
        for gauge in self.gauges.values() {
            gauge.set(0);
        }
    }
}
