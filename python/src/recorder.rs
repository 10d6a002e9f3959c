//! A scheduler's metrics, in the form in which Python takes them.

use std::collections::BTreeMap;

use kvrelay_metrics::{BufferedRecorder, Change};

/// A metric's name, kind, help and labels, then a counter's rise, a gauge's value or a
/// histogram's observations.
pub(crate) type Sample = (String, &'static str, String, BTreeMap<String, String>, Vec<f64>);

/// The series that have changed since the last call. The first call gives all.
pub(crate) fn take_samples(recorder: &BufferedRecorder) -> Vec<Sample> {
    let samples = recorder.take_updates().into_iter().map(|update| {
        let (kind, values) = match update.change {
            Change::Counter(rise) => ("counter", vec![rise as f64]),
            Change::Gauge(value) => ("gauge", vec![value]),
            Change::Histogram(observations) => ("histogram", observations),
        };
        (update.name, kind, update.help, update.labels.into_iter().collect(), values)
    });
    samples.collect()
}
