//! Work of a given size. It fails unless every token arrives, and no block leaks.

use std::time::{Duration, Instant};

use kvrelay::TransferParams;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::thin::{Order, Thin};
use crate::Outcome;
use crate::measure::{median, timed};

/// One chunk, and the token that a decoder computes.
pub(super) const SHORT: usize = 257;
const CHUNK: usize = 256;
/// A short prompt's blocks.
const SHORT_ROOM: usize = SHORT.next_multiple_of(16);
const PROBES: usize = 101;
/// The store sheds saves past 4,096.
const WRITTEN_AT_ONCE: usize = 1000;
/// A chunk's KV with what the tier charges for keeping it, rounded up.
const ENTRY_BYTES: usize = 6 << 10;
const CHUNKS_PER_PROMPT: usize = 50;

pub(super) struct Sample {
    pub(super) tokens_loaded: usize,
    pub(super) time: Duration,
    /// The process's peak memory, less its memory just after the engines had started.
    pub(super) bytes: u64,
    /// The time of a probe: one more short request, served beside all the others.
    pub(super) one_more: Duration,
}

pub(super) fn child(connector: &str, store: &TempDir) -> Value {
    let extra = match connector {
        "OffloadingConnector" => json!({"cpu_bytes_to_use": 1e9}),
        "StoreConnector" => json!({"url": store.path()}),
        _ => json!({}),
    };
    json!({"kv_connector": connector, "kv_connector_extra_config": extra})
}

fn config(connector: &str, store: &TempDir) -> Value {
    let mut config = child(connector, store);
    // A request may be the last of thousands, and must not go ahead without its hit.
    config["kv_connector_extra_config"]["lookup_timeout_s"] = 60.into();
    config
}

/// Engines that make KV, and the one that loads it. A tier's engine does both.
pub(super) struct Fleet {
    prefillers: Vec<Thin>,
    pub(super) engine: Thin,
    texts: u32,
    owed: usize,
}

impl Fleet {
    pub(super) fn start(config: &Value, prefillers: usize, tokens: usize) -> Outcome<Self> {
        let start = |_| Thin::start(config, tokens + SHORT_ROOM);
        let prefillers = (0..prefillers).map(start).collect::<Outcome<_>>()?;
        Ok(Self { prefillers, engine: start(0)?, texts: 0, owed: 0 })
    }

    /// Makes the KV of new prompts, and returns the requests that will load it.
    pub(super) fn make(&mut self, on: usize, count: usize, tokens: usize) -> Outcome<Vec<Order>> {
        let texts = self.texts..self.texts + count as u32;
        self.texts = texts.end;
        let orders = |params: TransferParams| {
            Vec::from_iter(texts.map(|text| Order { text, tokens, params: params.clone() }))
        };
        if let Some(prefiller) = self.prefillers.get_mut(on) {
            self.owed += count * (tokens - 1);
            return prefiller.serve(orders(TransferParams::for_prefill()));
        }
        self.owed += count * (tokens / CHUNK * CHUNK).min(tokens - 1);
        let orders = orders(TransferParams::default());
        for some in orders.chunks(WRITTEN_AT_ONCE) {
            self.engine.serve(some.to_vec())?;
            self.engine.settle();
        }
        Ok(orders)
    }

    fn one_more(&mut self) -> Outcome<Duration> {
        let one = |_| {
            timed(|| {
                let order = self.make(0, 1, SHORT)?;
                self.engine.serve(order).map(drop)
            })
        };
        Ok(median((0..PROBES).map(one).collect::<Outcome<_>>()?))
    }

    pub(super) fn check(&mut self) -> Outcome<()> {
        self.engine.check_loaded(self.owed)?;
        self.prefillers.iter_mut().try_for_each(|prefiller| prefiller.check_loaded(0))
    }

    /// `work` calls [`Watch::probe`] where the most is in flight.
    fn sample(
        mut self,
        work: impl FnOnce(&mut Self, &mut Watch) -> Outcome<()>,
    ) -> Outcome<Sample> {
        let (before, mut watch) = (memory("VmRSS:")?, Watch::default());
        let time = timed(|| work(&mut self, &mut watch).and_then(|()| self.check()))?;
        Ok(Sample {
            tokens_loaded: self.owed - watch.tokens,
            time: time - watch.spent,
            bytes: memory("VmHWM:")? - before,
            one_more: watch.slowest,
        })
    }
}

/// Times the probes, which do not count as part of the work.
#[derive(Default)]
struct Watch {
    spent: Duration,
    tokens: usize,
    slowest: Duration,
}

impl Watch {
    fn probe(&mut self, fleet: &mut Fleet) -> Outcome<()> {
        let (started, owed) = (Instant::now(), fleet.owed);
        self.slowest = self.slowest.max(fleet.one_more()?);
        self.spent += started.elapsed();
        self.tokens += fleet.owed - owed;
        Ok(())
    }
}

fn memory(field: &str) -> Outcome<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(kib.ok_or("the kernel does not say how much memory is in use")?.trim().parse::<u64>()? << 10)
}

/// `count` prompts from each of `peers` are made, and then all are loaded at once.
fn load_at_once(connector: &str, peers: usize, count: usize, tokens: usize) -> Outcome<Sample> {
    let store = tempfile::tempdir()?;
    let prefillers = if matches!(connector, "NixlConnector" | "TcpConnector") { peers } else { 0 };
    let room = peers * count * tokens.next_multiple_of(16);
    Fleet::start(&config(connector, &store), prefillers, room)?.sample(|fleet, watch| {
        let mut all = Vec::new();
        for peer in 0..peers {
            for order in fleet.make(peer, count, tokens)? {
                all.push(fleet.engine.add(order)?);
            }
        }
        let loaded = fleet.engine.load(&all)?;
        watch.probe(fleet)?;
        fleet.engine.compute(&all, loaded)?;
        fleet.engine.finish(all).map(drop)
    })
}

pub(super) fn prompt(connector: &str, tokens: usize) -> Outcome<Sample> {
    load_at_once(connector, 1, 1, tokens)
}

pub(super) fn requests(connector: &str, count: usize) -> Outcome<Sample> {
    load_at_once(connector, 1, count, SHORT)
}

pub(super) fn peers(connector: &str, count: usize) -> Outcome<Sample> {
    load_at_once(connector, count, 1, SHORT)
}

/// The probe runs while the others only wait, each with its lease and its claim.
pub(super) fn leases(connector: &str, count: usize) -> Outcome<Sample> {
    let store = tempfile::tempdir()?;
    Fleet::start(&config(connector, &store), 1, count * SHORT_ROOM)?.sample(|fleet, watch| {
        let orders = fleet.make(0, count, SHORT)?;
        let all = fleet.engine.add_all(orders)?;
        // This request's claim queues behind the others', so all have been made once it is served.
        let last = fleet.make(0, 1, SHORT)?;
        fleet.engine.serve(last)?;
        watch.probe(fleet)?;
        fleet.engine.run(&all)?;
        fleet.engine.finish(all).map(drop)
    })
}

/// The probe evicts from a full tier, whose oldest half `count` requests keep pinned.
pub(super) fn pins(connector: &str, count: usize) -> Outcome<Sample> {
    let mut config = config(connector, &tempfile::tempdir()?);
    config["kv_connector_extra_config"]["cpu_bytes_to_use"] = (2 * count * ENTRY_BYTES).into();
    Fleet::start(&config, 0, 2 * count * SHORT_ROOM)?.sample(|fleet, watch| {
        let orders = fleet.make(0, count, SHORT)?;
        let all = fleet.engine.add_all(orders)?;
        let loaded = fleet.engine.load(&all)?;
        for _ in 0..2 * count / CHUNKS_PER_PROMPT {
            let orders = fleet.make(0, CHUNKS_PER_PROMPT, SHORT)?;
            fleet.engine.serve(orders)?;
        }
        watch.probe(fleet)?;
        fleet.engine.compute(&all, loaded)?;
        fleet.engine.finish(all).map(drop)
    })
}

/// Twice `count` chunks go through a tier with room for about `count`, and each is loaded once.
pub(super) fn chunks(connector: &str, count: usize) -> Outcome<Sample> {
    let store = tempfile::tempdir()?;
    let (mut config, tokens) = (config(connector, &store), CHUNKS_PER_PROMPT * CHUNK + 1);
    if connector == "OffloadingConnector" {
        config["kv_connector_extra_config"]["cpu_bytes_to_use"] = (count * ENTRY_BYTES).into();
    }
    Fleet::start(&config, 0, tokens)?.sample(|fleet, watch| {
        for _ in 0..2 * count / CHUNKS_PER_PROMPT {
            let order = fleet.make(0, 1, tokens)?;
            fleet.engine.serve(order)?;
        }
        watch.probe(fleet)
    })
}
