//! A [`metrics`] recorder that keeps what changes until its owner collects it.
//!
//! It is for a host whose exporter lives elsewhere: the wheel hands the updates to vLLM's Python,
//! and a replica of `kvrelay run` sends them to the process that started it. The
//! `DebuggingRecorder` of `metrics-util` does not fit, because each snapshot zeroes its gauges.
//!
//! ```
//! use kvrelay_metrics::{BufferedRecorder, Change};
//!
//! let recorder = BufferedRecorder::default();
//! let (loads, pins) = metrics::with_local_recorder(&recorder, || {
//!     (metrics::counter!("loads"), metrics::gauge!("pins"))
//! });
//! let changes = || Vec::from_iter(recorder.take_updates().into_iter().map(|it| it.change));
//!
//! loads.increment(2);
//! pins.set(5);
//! assert_eq!(changes(), [Change::Counter(2), Change::Gauge(5.0)]);
//! loads.increment(1);
//! assert_eq!(changes(), [Change::Counter(1)]);
//! pins.decrement(1);
//! assert_eq!(changes(), [Change::Gauge(4.0)]);
//! ```

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use metrics::{
    Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What has happened to one series since the last [`BufferedRecorder::take_updates`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Update {
    /// The metric's name.
    pub name: String,
    /// The metric's description, or an empty string.
    pub help: String,
    /// The series' labels and their values.
    pub labels: Vec<(String, String)>,
    /// The kind of metric, and its new figures.
    pub change: Change,
}

/// The figures of an [`Update`], for each of the three kinds of metric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// A counter has risen by this much.
    Counter(u64),
    /// A gauge now has this value.
    Gauge(f64),
    /// A histogram has these new observations.
    Histogram(Vec<f64>),
}

/// Buffers metrics. A histogram's observations pile up, so take the updates regularly.
#[derive(Debug, Default)]
pub struct BufferedRecorder {
    help: Mutex<HashMap<String, String>>,
    series: Mutex<BTreeMap<Key, Series>>,
}

impl BufferedRecorder {
    /// The series that are new or have changed since the last call, in order of name.
    pub fn take_updates(&self) -> Vec<Update> {
        let (help, mut all) = (self.help.lock(), self.series.lock());
        let updates = all.iter_mut().filter_map(|(key, series)| {
            Some(Update {
                change: series.take_change()?,
                name: key.name().to_owned(),
                help: help.get(key.name()).cloned().unwrap_or_default(),
                labels: key.labels().map(|it| (it.key().into(), it.value().into())).collect(),
            })
        });
        updates.collect()
    }

    fn describe(&self, name: KeyName, help: SharedString) {
        self.help.lock().insert(name.as_str().to_owned(), help.into_owned());
    }

    fn register(&self, key: &Key, kind: Kind) -> Series {
        let new = || Series { kind, value: Arc::default(), samples: Arc::default(), taken: None };
        self.series.lock().entry(key.clone()).or_insert_with(new).clone()
    }
}

impl Recorder for BufferedRecorder {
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
        Counter::from_arc(self.register(key, Kind::Counter).value)
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.register(key, Kind::Gauge).value)
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(self.register(key, Kind::Histogram).samples)
    }
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Counter,
    Gauge,
    Histogram,
}

#[derive(Clone, Debug)]
struct Series {
    kind: Kind,
    /// A counter's total, or the bits of a gauge's `f64`.
    value: Arc<AtomicU64>,
    samples: Arc<Samples>,
    /// `value` at the last update, or `None` before the first.
    taken: Option<u64>,
}

impl Series {
    fn take_change(&mut self) -> Option<Change> {
        let value = self.value.load(Ordering::Relaxed);
        let samples = std::mem::take(&mut *self.samples.0.lock());
        let before = self.taken.replace(value);
        if before == Some(value) && samples.is_empty() {
            return None;
        }
        Some(match self.kind {
            Kind::Counter => Change::Counter(value.saturating_sub(before.unwrap_or(0))),
            Kind::Gauge => Change::Gauge(f64::from_bits(value)),
            Kind::Histogram => Change::Histogram(samples),
        })
    }
}

#[derive(Debug, Default)]
struct Samples(Mutex<Vec<f64>>);

impl HistogramFn for Samples {
    fn record(&self, value: f64) {
        self.0.lock().push(value);
    }
}
