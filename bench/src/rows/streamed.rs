//! A handoff in push mode against one in pull mode, from the request to the decoder's first token.
//!
//! The rows run inside `bench/linked`, with the prefiller as a second process in the other namespace.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use kvrelay::TransferParams;
use serde_json::{Value, json};

use super::PROMPT_BYTES;
use crate::Outcome;
use crate::engine::Engine;
use crate::measure::Times;
use crate::pool::{Pool, Shape, TOKENS};

const CHUNKS: u32 = 8;
const STEP: Duration = Duration::from_millis(300);
const PREFILLER_HOST: &str = "192.0.2.1";
const PUSH_PORT: u32 = 5600;

/// The link takes as long for the prompt's KV as the prefiller does.
pub(super) fn limited() -> Outcome<Times> {
    let rate = PROMPT_BYTES as f64 / (STEP * CHUNKS).as_secs_f64();
    let limit = concat!(env!("CARGO_MANIFEST_DIR"), "/limit-link");
    if !Command::new(limit).arg(format!("{rate:.0}")).status()?.success() {
        return Err("the link cannot be limited".into());
    }
    unlimited()
}

pub(super) fn unlimited() -> Outcome<Times> {
    let prefiller = RefCell::new(Prefiller::start()?);
    let pool = Pool::filled(Shape::PLAIN, 2)?;
    let peers = [format!("{PREFILLER_HOST}:{PUSH_PORT}")];
    let mut pushed =
        Engine::start(&pool, "TcpConnector", json!({"transfer_mode": "push", "peers": peers}))?;
    let mut pulled = Engine::start(&pool, "TcpConnector", json!({}))?;
    let mut round = 0;
    let push = || {
        round += 1;
        let (id, mut prefiller) = (format!("round-{round}"), prefiller.borrow_mut());
        let route = || {
            prefiller.send(&id)?;
            Ok(TransferParams::default()
                .with_flag(TransferParams::DO_REMOTE_PREFILL, true)
                .with_text(TransferParams::TRANSFER_ID, &id)
                .with_text("remote_host", PREFILLER_HOST)
                .with_number("remote_port", PUSH_PORT))
        };
        let time = pushed.load_routed(0, route, TOKENS - 1)?;
        prefiller.answer().map(|_| time)
    };
    let pull = || {
        let mut prefiller = prefiller.borrow_mut();
        pulled.load_routed(0, || prefiller.send("").and_then(|()| prefiller.answer()), TOKENS - 1)
    };
    Times::compare(push, pull)
}

/// The process that runs [`serve`].
struct Prefiller {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Prefiller {
    fn start() -> Outcome<Self> {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", "prefill"]).arg(std::env::current_exe()?).arg("prefiller");
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().ok_or("the prefiller has no output")?);
        let mut prefiller = Self { process, answers };
        prefiller.answer().map(|_| prefiller)
    }

    fn send(&mut self, transfer_id: &str) -> Outcome<()> {
        Ok(writeln!(
            self.process.stdin.as_ref().ok_or("the prefiller has no input")?,
            "{transfer_id}"
        )?)
    }

    fn answer(&mut self) -> Outcome<TransferParams> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        serde_json::from_str(&line).map_err(|_| "the prefiller has ended".into())
    }
}

impl Drop for Prefiller {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Prefills the prompt for each line of input, which is a transfer id or else empty for pull mode. Prints
/// empty params once it has started, and then each prefill's.
pub(crate) fn serve() -> Outcome<()> {
    let pool = Pool::filled(Shape::PLAIN, 1)?;
    let start = |mut extra: Value| {
        extra["bind_host"] = PREFILLER_HOST.into();
        Engine::start(&pool, "TcpConnector", extra)
    };
    let (mut push, mut pull) =
        (start(json!({"transfer_mode": "push", "port": PUSH_PORT}))?, start(json!({}))?);
    println!("{{}}");
    for transfer_id in std::io::stdin().lines() {
        let transfer_id = transfer_id?;
        let engine = if transfer_id.is_empty() { &mut pull } else { &mut push };
        let params =
            TransferParams::for_prefill().with_text(TransferParams::TRANSFER_ID, &transfer_id);
        let params = engine.prefill(params, CHUNKS, STEP)?.kv_transfer_params;
        println!("{}", serde_json::to_string(&params.ok_or("the prefiller gave no handle")?)?);
        engine.settle();
    }
    Ok(())
}
