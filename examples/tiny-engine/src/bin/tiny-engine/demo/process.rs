//! An engine in a child process.

use std::env;
use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tiny_engine::{Ended, Event, Request};

use crate::serve::READY;

pub(super) struct Reply {
    pub(super) tokens: Vec<u32>,
    pub(super) logprobs: Vec<f32>,
    /// The time from writing the request to reading its first token.
    pub(super) ttft: Duration,
    pub(super) ended: Ended,
}

/// An engine in a child process. The child is killed when this is dropped, or when this process
/// dies.
pub(super) struct EngineProcess {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl EngineProcess {
    /// Returns once the engine has loaded the model.
    pub(super) fn start(model: &Path, block_size: u32, config: &Value) -> Result<Self> {
        let mut child = Command::new(env::current_exe()?)
            .args(["serve", "--end-with-parent", "--model"])
            .arg(model)
            .args(["--block-size", &block_size.to_string()])
            .args(["--kv-transfer-config", &config.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start an engine")?;
        let output = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let mut engine = Self { child, output };
        let greeting = engine.next_line()?;
        ensure!(greeting == READY, "an engine began with `{greeting}`");
        Ok(engine)
    }

    pub(super) fn generate(&mut self, request: &Request) -> Result<Reply> {
        let line = serde_json::to_string(request)?;
        let sent = Instant::now();
        let input = self.child.stdin.as_mut().expect("it is piped");
        writeln!(input, "{line}").context("an engine has stopped")?;

        let (mut tokens, mut logprobs, mut ttft) = (Vec::new(), Vec::new(), None);
        loop {
            match serde_json::from_str(&self.next_line()?)? {
                Event::Token { token, logprob, .. } => {
                    ttft.get_or_insert(sent.elapsed());
                    tokens.push(token);
                    logprobs.push(logprob);
                }
                Event::End { ended: Ended { error: Some(error), .. }, .. } => {
                    bail!("a request failed: {error}");
                }
                Event::End { ended, .. } => {
                    let ttft = ttft.context("a request ended without a token")?;
                    return Ok(Reply { tokens, logprobs, ttft, ended });
                }
            }
        }
    }

    /// Closes the engine's input, which makes it finish its saves and exit.
    pub(super) fn stop(mut self) -> Result<()> {
        drop(self.child.stdin.take());
        let status = self.child.wait()?;
        ensure!(status.success(), "an engine ended with {status}");
        Ok(())
    }

    fn next_line(&mut self) -> Result<String> {
        Ok(self.output.next().context("an engine has stopped")??)
    }
}

impl Drop for EngineProcess {
    fn drop(&mut self) {
        // These fail only if the child has exited already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
