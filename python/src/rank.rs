//! Starts a worker on Python's tensors, and waits for PyTorch's streams.
#![allow(unsafe_code)]

use kvrelay::memory::{Host, RankMemory};
use kvrelay::{CacheSpec, RankId, Result, Stack, Worker, error};
use kvrelay_cuda::Cuda;
use pyo3::prelude::*;

use crate::description;

/// What a rank's worker was started from.
pub(crate) struct Rank {
    pub(crate) described: description::Cache,
    pub(crate) cache: CacheSpec,
    pub(crate) stack: Stack,
    pub(crate) cuda: Option<Cuda>,
}

impl Rank {
    pub(crate) fn start(
        config: &str,
        description: &str,
        rank: u32,
        gpu: Option<u32>,
        tensors: Py<PyAny>,
    ) -> Result<(Self, Worker)> {
        let described: description::Rank = serde_json::from_str(description)
            .map_err(|cause| error!(Config, "the cache's description is malformed: {cause}"))?;
        let cache = described.cache.spec()?;
        let stack = Stack::from_json(config, &cache)?;
        let bases: Vec<_> = described.regions.iter().map(|(base, _)| *base as *mut u8).collect();
        let (layout, cuda) = (described.layout(&cache)?, gpu.map(Cuda::new).transpose()?);
        // SAFETY: the regions are spans of `tensors`, which are on this device. The Python engine
        // keeps the duties of `RankMemory::new`: it neither reuses nor reads a block under a transfer.
        let memory = unsafe {
            match cuda.clone() {
                Some(cuda) => RankMemory::new(layout, cuda, &bases, tensors),
                None => RankMemory::new(layout, Host, &bases, tensors),
            }
        }?;
        let worker = Worker::new(&stack, &cache, RankId::new(rank), memory)?;
        Ok((Self { described: described.cache, cache, stack, cuda }, worker))
    }

    /// A function that waits for the work that `streams` have now. On the host it returns at once.
    pub(crate) fn wait_for(&self, streams: &[usize]) -> impl FnOnce() -> Result<()> + use<> {
        let markers = self.cuda.iter().flat_map(|cuda| {
            // SAFETY: each is one of PyTorch's streams on the cache's GPU, and those never end.
            streams.iter().map(|stream| unsafe { cuda.mark_stream(*stream) })
        });
        let markers = Vec::from_iter(markers);
        move || markers.into_iter().try_for_each(|marker| marker?.wait())
    }
}
