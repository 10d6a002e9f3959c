use std::collections::BTreeMap;
use std::mem::take;

use kvrelay::connector::Placeholder;
use kvrelay::{FinishReason, TransferParams};
use kvrelay_metrics::BufferedRecorder;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::bridge::{Bridge, Progress, Tables};
use crate::events::Event;
use crate::prompt::PromptFields;
use crate::recorder::{self, Sample};
use crate::slot::Slot;
use crate::weights::Weights;
use crate::wire::{self, decode_all};

/// The driver beside vLLM's scheduler. [`Bridge`] documents the calls.
#[pyclass(frozen, module = "kvrelay._native")]
pub(crate) struct Scheduler {
    bridge: Slot<Bridge>,
    samples: BufferedRecorder,
}

#[pymethods]
impl Scheduler {
    #[new]
    fn new(
        py: Python<'_>,
        config: &str,
        handshakes: Vec<PyBackedBytes>,
        hash_block_size: Option<u32>,
    ) -> PyResult<Self> {
        let samples = BufferedRecorder::default();
        let start = || Bridge::start(config, decode_all(&handshakes)?, hash_block_size);
        let bridge = Slot::fill(py, || metrics::with_local_recorder(&samples, start))?;
        Ok(Self { bridge, samples })
    }

    fn awaited_peer(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.bridge.with(py, |bridge| bridge.awaited_peer())
    }

    fn add_request(
        &self,
        py: Python<'_>,
        name: String,
        prompt: PromptFields,
        params: &str,
    ) -> PyResult<(u32, Option<u32>)> {
        self.bridge.with(py, |bridge| {
            bridge.add_request(name, prompt.prompt(), TransferParams::from_json(params))
        })
    }

    fn placeholders(&self, py: Python<'_>, name: &str) -> PyResult<Vec<(u32, u32, String)>> {
        let fields = |Placeholder { tokens, digest, .. }| {
            (tokens.start, tokens.end, String::from_utf8_lossy(&digest).into_owned())
        };
        self.bridge
            .with(py, |bridge| Ok(bridge.placeholders(name)?.into_iter().map(fields).collect()))
    }

    fn set_block_hashes(
        &self,
        py: Python<'_>,
        name: &str,
        hashes: Vec<PyBackedBytes>,
    ) -> PyResult<()> {
        self.bridge.with(py, |bridge| bridge.set_block_hashes(name, &hashes))
    }

    fn reject(&self, py: Python<'_>, params: &str) -> PyResult<()> {
        self.bridge.with(py, |bridge| {
            bridge.driver.reject(TransferParams::from_json(params));
            Ok(())
        })
    }

    fn lookup(
        &self,
        py: Python<'_>,
        name: &str,
        new_tokens: Vec<u32>,
        local: u32,
        may_load: bool,
        may_reach_stop: bool,
    ) -> PyResult<Option<u32>> {
        self.bridge
            .with(py, |bridge| bridge.lookup(name, &new_tokens, local, may_load, may_reach_stop))
    }

    fn first_whole_blocks(
        &self,
        py: Python<'_>,
        name: &str,
        external: u32,
    ) -> PyResult<BTreeMap<u32, u32>> {
        self.bridge.with(py, |bridge| Ok(bridge.first_whole_blocks(name, external)))
    }

    fn admit(
        &self,
        py: Python<'_>,
        name: &str,
        external: u32,
        tables: Tables,
    ) -> PyResult<BTreeMap<String, u64>> {
        self.bridge.with(py, |bridge| bridge.admit(name, external, &tables))
    }

    fn tokens_on_offer(&self, py: Python<'_>, name: &str) -> PyResult<BTreeMap<String, u64>> {
        self.bridge.with(py, |bridge| Ok(bridge.tokens_on_offer(name)))
    }

    fn resume(&self, py: Python<'_>, name: &str, local: u32, tokens: u32) -> PyResult<()> {
        self.bridge.with(py, |bridge| bridge.resume(name, local, tokens))
    }

    fn has_blocks(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.bridge.with(py, |bridge| bridge.has_blocks(name))
    }

    fn preempt(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.bridge.with(py, |bridge| bridge.preempt(name))
    }

    fn step(
        &self,
        py: Python<'_>,
        preempted: Vec<String>,
        progress: Vec<Progress>,
    ) -> PyResult<Vec<u8>> {
        self.bridge.with(py, |bridge| wire::encode(&bridge.step(&preempted, &progress)?))
    }

    fn handle_reports(&self, py: Python<'_>, reports: Vec<PyBackedBytes>) -> PyResult<()> {
        self.bridge.with(py, |bridge| decode_all(&reports).map(|all| bridge.handle_reports(all)))
    }

    fn finish(
        &self,
        py: Python<'_>,
        progress: Progress,
        completed: bool,
    ) -> PyResult<Option<String>> {
        let reason = if completed { FinishReason::Completed } else { FinishReason::Aborted };
        self.bridge.with(py, |bridge| Ok(bridge.finish(&progress, reason)?.map(|it| it.to_json())))
    }

    fn reset(&self, py: Python<'_>, same_weights: Option<bool>) -> PyResult<()> {
        self.bridge.with(py, |bridge| {
            bridge.reset(Weights::from(same_weights));
            Ok(())
        })
    }

    fn take_pins(&self) -> PyResult<(Vec<u32>, Vec<u32>)> {
        self.bridge.peek(|bridge| (take(&mut bridge.pins), take(&mut bridge.unpins)))
    }

    fn take_received(&self) -> PyResult<Vec<String>> {
        self.bridge.peek(|bridge| take(&mut bridge.received))
    }

    fn take_refusal(&self) -> PyResult<Option<String>> {
        self.bridge.peek(|bridge| bridge.refusal.take())
    }

    fn take_events(&self) -> PyResult<Vec<Event>> {
        self.bridge
            .peek(|bridge| bridge.driver.take_events().into_iter().filter_map(Event::of).collect())
    }

    fn take_samples(&self) -> Vec<Sample> {
        recorder::take_samples(&self.samples)
    }

    fn has_pending_work(&self) -> PyResult<bool> {
        self.bridge.peek(|bridge| bridge.has_pending_work())
    }

    fn frees_expected(&self) -> PyResult<bool> {
        self.bridge.peek(|bridge| bridge.driver.frees_expected())
    }

    fn give_up_decoder_leases(&self, py: Python<'_>, blocks: usize) -> PyResult<()> {
        self.bridge.with(py, |bridge| {
            bridge.driver.give_up_decoder_leases(blocks);
            Ok(())
        })
    }

    fn reply_chunk(&self) -> PyResult<Option<u32>> {
        self.bridge.peek(|bridge| bridge.capabilities.reply_chunk())
    }

    fn hands_back(&self) -> PyResult<bool> {
        self.bridge.peek(|bridge| bridge.capabilities.decoder_lease().is_some())
    }

    fn close(&self, py: Python<'_>) {
        self.bridge.close(py);
    }
}
