//! Carries a replica's metrics to the recorder of the process that runs the scenario.

use std::collections::HashMap;
use std::sync::Arc;

use kvrelay_testing_engine::Side;
use metrics::{
    Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Label, Metadata,
    Recorder, SharedString, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What has happened to a series since it was last sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Change {
    Added(u64),
    Became(f64),
    Sampled(Vec<f64>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Update {
    name: String,
    labels: Vec<(String, String)>,
    /// With the first update.
    help: Option<String>,
    change: Change,
}

struct Series(Mutex<(Change, bool)>);

impl Series {
    fn change(&self, how: impl FnOnce(&mut Change)) {
        let (change, unsent) = &mut *self.0.lock();
        how(change);
        *unsent = true;
    }

    fn take(&self) -> Option<Change> {
        let (change, unsent) = &mut *self.0.lock();
        std::mem::take(unsent).then(|| match change {
            Change::Added(amount) => Change::Added(std::mem::take(amount)),
            Change::Became(value) => Change::Became(*value),
            Change::Sampled(samples) => Change::Sampled(std::mem::take(samples)),
        })
    }

    fn change_gauge(&self, to: impl FnOnce(f64) -> f64) {
        self.change(|change| {
            if let Change::Became(value) = change {
                *value = to(*value);
            }
        });
    }
}

impl CounterFn for Series {
    fn increment(&self, value: u64) {
        self.change(|change| {
            if let Change::Added(amount) = change {
                *amount = amount.saturating_add(value);
            }
        });
    }

    fn absolute(&self, _: u64) {
        tracing::warn!("a run does not pass on a counter that is set to a total");
    }
}

impl GaugeFn for Series {
    fn increment(&self, value: f64) {
        self.change_gauge(|old| old + value);
    }

    fn decrement(&self, value: f64) {
        self.change_gauge(|old| old - value);
    }

    fn set(&self, value: f64) {
        self.change_gauge(|_| value);
    }
}

impl HistogramFn for Series {
    fn record(&self, value: f64) {
        self.change(|change| {
            if let Change::Sampled(samples) = change {
                samples.push(value);
            }
        });
    }
}

/// A replica's recorder.
#[derive(Default)]
pub(super) struct Collector {
    series: Mutex<HashMap<Key, Arc<Series>>>,
    unsent_help: Mutex<HashMap<String, String>>,
}

impl Collector {
    pub(super) fn take_updates(&self) -> Vec<Update> {
        let update = |(key, series): (&Key, &Arc<Series>)| {
            let change = series.take()?;
            let labels = key.labels().map(|label| (label.key().into(), label.value().into()));
            let help = self.unsent_help.lock().remove(key.name());
            Some(Update { name: key.name().to_owned(), labels: labels.collect(), help, change })
        };
        self.series.lock().iter().filter_map(update).collect()
    }

    fn describe(&self, name: KeyName, help: SharedString) {
        self.unsent_help.lock().insert(name.as_str().to_owned(), help.into_owned());
    }

    fn series(&self, key: &Key, empty: Change) -> Arc<Series> {
        let new = || Arc::new(Series(Mutex::new((empty, true))));
        self.series.lock().entry(key.clone()).or_insert_with(new).clone()
    }
}

impl Recorder for Collector {
    fn describe_counter(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.describe(name, help);
    }

    fn describe_gauge(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.describe(name, help);
    }

    fn describe_histogram(&self, name: KeyName, _: Option<Unit>, help: SharedString) {
        self.describe(name, help);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.series(key, Change::Added(0)))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.series(key, Change::Became(0.0)))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(self.series(key, Change::Sampled(Vec::new())))
    }
}

/// The router's end, for one replica. Its counters run on across a restart, as the report's do.
#[derive(Default)]
pub(super) struct Relay {
    gauges: HashMap<(String, Vec<Label>), Gauge>,
}

impl Relay {
    pub(super) fn record(&mut self, side: Side, replica: usize, update: Update) {
        let Update { name, labels, help, change } = update;
        let place =
            [Label::new("engine", side.to_string()), Label::new("replica", replica.to_string())];
        let own = labels.into_iter().map(|(label, value)| Label::new(label, value));
        let labels: Vec<_> = place.into_iter().chain(own).collect();
        match change {
            Change::Added(amount) => {
                help.into_iter().for_each(|help| describe_counter!(name.clone(), help));
                counter!(name, labels).increment(amount);
            }
            Change::Became(value) => {
                help.into_iter().for_each(|help| describe_gauge!(name.clone(), help));
                let new = |(name, labels): &(String, Vec<_>)| gauge!(name.clone(), labels.clone());
                self.gauges.entry((name, labels)).or_insert_with_key(new).set(value);
            }
            Change::Sampled(samples) => {
                help.into_iter().for_each(|help| describe_histogram!(name.clone(), help));
                let histogram = histogram!(name, labels);
                samples.into_iter().for_each(|sample| histogram.record(sample));
            }
        }
    }

    /// A dead replica holds nothing, and is not healthy.
    pub(super) fn replica_died(&self) {
        self.gauges.values().for_each(|gauge| gauge.set(0));
    }
}
