#![allow(unsafe_code)]

use kvrelay::memory::{Host, RankMemory};
use kvrelay::{Fence, RankId, Result, Stack, error};
use kvrelay_cuda::Cuda;
use pyo3::prelude::*;

use crate::description;
use crate::slot::Slot;
use crate::wire::{self, Handshake};

/// The requests whose loads failed, those whose loads were short, and the latter's bad blocks.
type Failures = (Vec<String>, Vec<String>, Vec<u32>);

struct Rank {
    driver: kvrelay::Worker,
    cache: description::Cache,
    cuda: Option<Cuda>,
    fence: Option<Fence>,
}

impl Rank {
    fn start(
        config: &str,
        description: &str,
        rank: u32,
        gpu: Option<u32>,
        tensors: Py<PyAny>,
    ) -> Result<Self> {
        let described: description::Rank = serde_json::from_str(description)
            .map_err(|cause| error!(Config, "the cache's description is malformed: {cause}"))?;
        let cache = described.cache.spec()?;
        let stack = Stack::from_json(config, &cache)?;
        let bases: Vec<_> = described.regions.iter().map(|(base, _)| *base as *mut u8).collect();
        let (layout, cuda) = (described.layout(&cache)?, gpu.map(Cuda::new).transpose()?);
        // SAFETY: the regions are spans of `tensors`, which are on this device, and the plugin
        // keeps the engine's duties: it puts each pin on vLLM's block, parks a request while it
        // loads, and ends a step only after its forward pass.
        let memory = unsafe {
            match cuda.clone() {
                Some(cuda) => RankMemory::new(layout, cuda, &bases, tensors),
                None => RankMemory::new(layout, Host, &bases, tensors),
            }
        }?;
        let driver = kvrelay::Worker::new(&stack, &cache, RankId::new(rank), memory)?;
        Ok(Self { driver, cache: described.cache, cuda, fence: None })
    }

    fn begin_step(&mut self, step: &[u8]) -> Result<Failures> {
        self.fence = Some(self.driver.begin_step(wire::decode(step)?));
        let (mut failed, mut short, mut blocks) = Failures::default();
        for load in self.driver.failed_loads() {
            if load.short.is_some() {
                short.push(load.request.clone());
                blocks.extend(load.blocks.iter().map(|pin| pin.block.get()));
            } else {
                failed.push(load.request.clone());
            }
        }
        Ok((failed, short, blocks))
    }

    fn end_step(&mut self, stream: usize) -> Result<()> {
        match (self.fence.take(), &self.cuda) {
            (None, _) => {}
            (Some(fence), None) => self.driver.end_step(fence),
            (Some(fence), Some(cuda)) => {
                // SAFETY: it is PyTorch's current stream on the cache's GPU, and those never end.
                let marker = unsafe { cuda.mark_stream(stream) };
                self.driver.end_step_after(fence, move || marker?.wait());
            }
        }
        Ok(())
    }
}

/// The driver on one of vLLM's workers.
#[pyclass(frozen, module = "kvrelay._native")]
pub(crate) struct Worker(Slot<Rank>);

#[pymethods]
impl Worker {
    #[new]
    fn new(
        py: Python<'_>,
        config: &str,
        description: &str,
        rank: u32,
        gpu: Option<u32>,
        tensors: Py<PyAny>,
    ) -> PyResult<Self> {
        Slot::fill(py, || Rank::start(config, description, rank, gpu, tensors)).map(Self)
    }

    fn handshake(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.0.with(py, |rank| {
            wire::encode(&Handshake { cache: rank.cache.clone(), hello: rank.driver.hello() })
        })
    }

    fn begin_step(&self, py: Python<'_>, step: &[u8]) -> PyResult<Failures> {
        self.0.with(py, |rank| rank.begin_step(step))
    }

    fn end_step(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        self.0.with(py, |rank| rank.end_step(stream))
    }

    fn take_report(&self) -> PyResult<Option<Vec<u8>>> {
        let report = self.0.peek(|rank| rank.driver.take_report())?;
        report.as_ref().map(wire::encode).transpose().map_err(crate::raise)
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}
