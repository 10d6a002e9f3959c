//! A [`kvrelay::Replica`] for `kvrelay/engine/_replica.py`, which documents the calls.

use kvrelay::{BlockId, Outcome, Result, TransferId, TransferParams, Worker, error};
use kvrelay_metrics::BufferedRecorder;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::prompt::PromptFields;
use crate::rank::Rank;
use crate::recorder::{self, Sample};
use crate::slot::Slot;
use crate::wire::{self, Handshake};

/// The id of a lookup and its load, or of a save.
#[pyclass(frozen, eq, hash, from_py_object, module = "kvrelay._native")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Transfer(TransferId);

/// A call's id, then a lookup's tokens or an error.
type Ended = (Transfer, Option<u32>, Option<String>);

struct State {
    /// Until the ranks have exchanged their handshakes.
    worker: Option<Worker>,
    replica: Option<kvrelay::Replica>,
    rank: Rank,
}

impl State {
    fn replica(&mut self) -> Result<&mut kvrelay::Replica> {
        self.replica.as_mut().ok_or_else(|| error!(Misuse, "the replica has not joined the others"))
    }
}

#[pyclass(frozen, module = "kvrelay._native")]
pub(crate) struct Replica {
    state: Slot<State>,
    samples: BufferedRecorder,
}

#[pymethods]
impl Replica {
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
            let (rank, worker) = Rank::start(config, description, rank, gpu, tensors)?;
            Ok(State { worker: Some(worker), replica: None, rank })
        };
        Ok(Self { state: Slot::fill(py, start)?, samples: BufferedRecorder::default() })
    }

    fn handshake(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.state.with(py, |State { worker, rank, .. }| {
            let hello = worker.as_ref().ok_or_else(joined)?.hello();
            wire::encode(&Handshake { cache: rank.described.clone(), hello })
        })
    }

    fn join(&self, py: Python<'_>, handshakes: Vec<PyBackedBytes>) -> PyResult<()> {
        self.state.with(py, |State { worker, replica, rank }| {
            let handshakes: Vec<Handshake> = wire::decode_all(&handshakes)?;
            let hellos = handshakes.into_iter().map(|handshake| handshake.hello).collect();
            let worker = worker.take().ok_or_else(joined)?;
            let start = || kvrelay::Replica::new(&rank.stack, &rank.cache, worker, hellos);
            *replica = Some(metrics::with_local_recorder(&self.samples, start)?);
            Ok(())
        })
    }

    fn lookup(
        &self,
        py: Python<'_>,
        name: &str,
        prompt: PromptFields,
        params: &str,
        local_tokens: u32,
        at_most: u32,
    ) -> PyResult<Transfer> {
        let params = TransferParams::from_json(params);
        self.call(py, |it| {
            Transfer(it.lookup(name, prompt.prompt(), params, local_tokens, at_most))
        })
    }

    fn load(&self, py: Python<'_>, id: Transfer, blocks: Vec<Vec<u32>>) -> PyResult<()> {
        self.call(py, |replica| replica.load(id.0, &block_ids(blocks)))
    }

    fn release(&self, py: Python<'_>, id: Transfer) -> PyResult<()> {
        self.call(py, |replica| replica.release(id.0))
    }

    fn save(
        &self,
        py: Python<'_>,
        name: &str,
        prompt: PromptFields,
        generated: Vec<u32>,
        tokens: u32,
        blocks: Vec<Vec<u32>>,
    ) -> PyResult<Transfer> {
        self.call(py, |replica| {
            Transfer(replica.save(name, prompt.prompt(), &generated, tokens, &block_ids(blocks)))
        })
    }

    fn hand_off(
        &self,
        py: Python<'_>,
        name: &str,
        prompt: PromptFields,
        params: &str,
        tokens: u32,
        blocks: Vec<Vec<u32>>,
    ) -> PyResult<(Transfer, Option<String>)> {
        self.call(py, |replica| {
            let (params, blocks) = (TransferParams::from_json(params), block_ids(blocks));
            let (id, params) = replica.hand_off(name, prompt.prompt(), params, tokens, &blocks);
            (Transfer(id), params.map(|params| params.to_json()))
        })
    }

    fn reset(&self, py: Python<'_>) -> PyResult<()> {
        self.state.with(py, |state| {
            let identity = state.rank.cache.identity().clone().private();
            state.replica().map(|replica| replica.reset(identity))
        })
    }

    fn has_pending_work(&self) -> PyResult<bool> {
        self.state.peek(|state| state.replica().is_ok_and(|replica| replica.has_pending_work()))
    }

    fn begin_round(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.state.with(py, |state| wire::encode(&state.replica()?.begin_round()))
    }

    fn end_round(
        &self,
        py: Python<'_>,
        messages: Vec<PyBackedBytes>,
        streams: Vec<usize>,
    ) -> PyResult<Vec<Ended>> {
        self.state.with(py, |state| {
            let wait = state.rank.wait_for(&streams);
            let outcomes = state.replica()?.end_round(wire::decode_all(&messages)?, wait)?;
            let ended = outcomes.into_iter().map(|(id, outcome)| match outcome {
                Outcome::Hit(tokens) => (Transfer(id), Some(tokens), None),
                Outcome::LoadFailed(error) | Outcome::SaveRefused(error) => {
                    (Transfer(id), None, Some(error.to_string()))
                }
                _ => (Transfer(id), None, None),
            });
            Ok(ended.collect())
        })
    }

    fn take_samples(&self) -> Vec<Sample> {
        recorder::take_samples(&self.samples)
    }

    fn close(&self, py: Python<'_>) {
        self.state.close(py);
    }
}

impl Replica {
    fn call<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut kvrelay::Replica) -> R + Send,
    ) -> PyResult<R> {
        self.state.with(py, |state| state.replica().map(work))
    }
}

fn joined() -> kvrelay::Error {
    error!(Misuse, "the replica has already joined the others")
}

fn block_ids(blocks: Vec<Vec<u32>>) -> Vec<Vec<BlockId>> {
    blocks.into_iter().map(|group| group.into_iter().map(BlockId::new).collect()).collect()
}
