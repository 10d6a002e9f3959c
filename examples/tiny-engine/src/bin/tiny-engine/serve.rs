//! Runs an engine until its input ends, and lets it sleep whenever it can.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tiny_engine::{Engine, Event, Llama, Options, Request};

/// The first line that `serve` writes, once it can take a request.
pub(crate) const READY: &str = r#"{"event":"ready"}"#;
/// How long saves and leases may go on after the last request.
const DRAIN: Duration = Duration::from_secs(10);

enum Input {
    Request(Request),
    /// kvrelay's waker was called, as when a transfer has ended.
    Wake,
    End(Result<()>),
}

pub(crate) struct Server {
    engine: Engine,
    sender: Sender<Input>,
    inbox: Receiver<Input>,
}

impl Server {
    pub(crate) fn new(model: Arc<Llama>, options: &Options) -> Result<Self> {
        let (sender, inbox) = mpsc::channel();
        let waker = sender.clone();
        let engine = Engine::new(model, options, move || drop(waker.send(Input::Wake)))?;
        Ok(Self { engine, sender, inbox })
    }

    pub(crate) fn serve_one(
        mut self,
        request: Request,
        emit: impl FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        self.engine.add(request);
        self.run(Some(Ok(())), emit)
    }

    /// Serves the requests on standard input. A line that is not a valid request ends the input,
    /// but the requests before it are still served.
    pub(crate) fn serve_standard_streams(self) -> Result<()> {
        let sender = self.sender.clone();
        thread::spawn(move || drop(sender.send(Input::End(read_requests(&sender)))));
        writeln!(io::stdout(), "{READY}")?;
        self.run(None, |event| Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&event)?)?))
    }

    fn run(
        mut self,
        mut end: Option<Result<()>>,
        mut emit: impl FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        let mut draining = false;
        loop {
            self.engine.step()?.into_iter().try_for_each(&mut emit)?;
            if let Some(result) = end.take_if(|_| self.engine.is_idle()) {
                return result;
            }
            if end.is_some() && !self.engine.has_requests() && !draining {
                self.engine.drain(DRAIN);
                draining = true;
            }
            let first = self.inbox.recv_timeout(self.engine.max_sleep());
            for input in first.into_iter().chain(self.inbox.try_iter()) {
                match input {
                    Input::Request(request) => self.engine.add(request),
                    Input::Wake => {}
                    Input::End(result) => end = Some(result),
                }
            }
        }
    }
}

fn read_requests(sender: &Sender<Input>) -> Result<()> {
    for (number, line) in (1..).zip(io::stdin().lines()) {
        let request = serde_json::from_str(&line?);
        let request =
            request.with_context(|| format!("line {number} of the input is no request"))?;
        // Sending fails only when the server has stopped.
        drop(sender.send(Input::Request(request)));
    }
    Ok(())
}
