//! The demo's results.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;
use tiny_engine::Usage;

use super::process::Reply;
use crate::chat::Chat;

pub(super) const METHOD: &str = "\
ttft_ms runs from sending a newly started decoder the request to reading its first token, in one run.
It includes the lookup and the transfer, and leaves out loading the model. The handoff's also leaves
out the prefiller's work, prefill_ms. The store's files were just written, so the OS has them cached.";

#[derive(Serialize)]
pub(super) struct Answer {
    text: String,
    ttft_ms: f64,
    /// The cold run's time to the first token, divided by this run's.
    times_sooner: f64,
    #[serde(flatten)]
    usage: Usage,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

impl Answer {
    pub(super) fn new(reply: Reply, cold_ttft: Duration, chat: &Chat) -> Result<Self> {
        Ok(Self {
            text: chat.text(&reply.tokens)?,
            ttft_ms: milliseconds(reply.ttft),
            times_sooner: cold_ttft.div_duration_f64(reply.ttft),
            usage: reply.ended.usage,
            tokens: reply.tokens,
            logprobs: reply.logprobs,
        })
    }
}

pub(super) fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

#[derive(Serialize)]
pub(super) struct Report<'a> {
    pub(super) cold: Answer,
    pub(super) handoff: Answer,
    pub(super) store: Answer,
    pub(super) prefill_ms: f64,
    pub(super) method: &'static str,
    // What another implementation needs to answer the same question.
    pub(super) model_folder: &'a Path,
    pub(super) messages: Value,
    pub(super) prompt: &'a [u32],
}

impl Report<'_> {
    /// An engine recomputes what fails to arrive, so equal answers alone would prove nothing.
    pub(super) fn check(&self) -> Result<()> {
        for (name, answer) in [("handoff", &self.handoff), ("store", &self.store)] {
            ensure!(answer.tokens == self.cold.tokens, "the {name} gave another answer");
            ensure!(answer.usage.external_kv_transfer > 0, "the {name} loaded nothing");
        }
        let left = self.handoff.usage.local_compute;
        ensure!(left == 1, "the handoff left the decoder {left} tokens to compute");
        Ok(())
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ways = [("cold", &self.cold), ("handoff", &self.handoff), ("store", &self.store)];
        writeln!(f, "          ttft_ms  times_sooner  prompt_tokens  external_kv_transfer  text")?;
        for (name, Answer { text, ttft_ms, times_sooner, usage, .. }) in ways {
            let Usage { prompt_tokens: all, external_kv_transfer: loaded, .. } = usage;
            writeln!(f, "{name:8}{ttft_ms:9.0}{times_sooner:14.1}{all:15}{loaded:22}  {text:?}")?;
        }
        writeln!(f, "\nprefill_ms {:.0}\n\n{}", self.prefill_ms, self.method)
    }
}
