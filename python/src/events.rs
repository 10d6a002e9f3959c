//! Cache events as dictionaries, of which `kvrelay/vllm/_events.py` makes vLLM's.

use kvrelay::events::{BlockHash, CacheEvent, Change};
use pyo3::IntoPyObject;

#[derive(Default, IntoPyObject)]
pub(crate) struct Event {
    change: &'static str,
    connector: String,
    medium: &'static str,
    group: u32,
    hashes: Vec<Vec<u8>>,
    parent: Option<Vec<u8>>,
    tokens: Vec<u32>,
    lookahead: Vec<u32>,
}

impl Event {
    /// `None` for a change that vLLM has no event for.
    pub(crate) fn of(event: CacheEvent) -> Option<Self> {
        let bytes = |hash: &BlockHash| hash.as_bytes().to_vec();
        let base = Self {
            connector: event.connector.to_string(),
            medium: event.medium.as_str(),
            ..Self::default()
        };
        Some(match event.change {
            Change::Stored(stored) => Self {
                change: "stored",
                group: stored.group.get(),
                hashes: stored.hashes.iter().map(bytes).collect(),
                parent: stored.parent.as_ref().map(bytes),
                tokens: stored.tokens,
                lookahead: stored.lookahead,
                ..base
            },
            Change::Removed(removed) => Self {
                change: "removed",
                group: removed.group.get(),
                hashes: removed.hashes.iter().map(bytes).collect(),
                ..base
            },
            Change::Cleared => Self { change: "cleared", ..base },
            _ => return None,
        })
    }
}
