use kvrelay::{Fence, Result};
use pyo3::prelude::*;

use crate::rank::Rank;
use crate::slot::Slot;
use crate::wire::{self, Handshake};

/// The requests whose loads failed, those whose loads were short, and the latter's bad blocks.
type Failures = (Vec<String>, Vec<String>, Vec<u32>);

struct State {
    driver: kvrelay::Worker,
    rank: Rank,
    fence: Option<Fence>,
}

impl State {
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
        match (self.fence.take(), &self.rank.cuda) {
            (None, _) => {}
            (Some(fence), None) => self.driver.end_step(fence),
            (Some(fence), Some(_)) => {
                self.driver.end_step_after(fence, self.rank.wait_for(&[stream]))
            }
        }
        Ok(())
    }
}

/// The driver on one of vLLM's workers.
#[pyclass(frozen, module = "kvrelay._native")]
pub(crate) struct Worker(Slot<State>);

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
        let start = || {
            let (rank, driver) = Rank::start(config, description, rank, gpu, tensors)?;
            Ok(State { driver, rank, fence: None })
        };
        Slot::fill(py, start).map(Self)
    }

    fn handshake(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.0.with(py, |State { driver, rank, .. }| {
            wire::encode(&Handshake { cache: rank.described.clone(), hello: driver.hello() })
        })
    }

    fn begin_step(&self, py: Python<'_>, step: &[u8]) -> PyResult<Failures> {
        self.0.with(py, |state| state.begin_step(step))
    }

    fn end_step(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        self.0.with(py, |state| state.end_step(stream))
    }

    fn take_report(&self) -> PyResult<Option<Vec<u8>>> {
        let report = self.0.peek(|state| state.driver.take_report())?;
        report.as_ref().map(wire::encode).transpose().map_err(crate::raise)
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}
