//! One question, three ways: cold, by handoff, and from a store after a restart.

mod process;
mod report;

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use process::EngineProcess;
use report::{Answer, Report};
use serde_json::{Value, json};
use tiny_engine::Request;

use crate::chat::{Chat, SYSTEM};

const DOCUMENT: &str = include_str!("document.txt");
const QUESTION: &str = "Who built the lighthouse on Harrow Skerry, and in what year?";
const PREFILLER_BLOCK: u32 = 32;
const DECODER_BLOCK: u32 = 16;
/// A store keeps only whole chunks, and the engine computes the rest of the prompt. With the
/// default chunk that is up to 255 tokens, which on a CPU would take most of the measured time.
const STORE_CHUNK: u32 = 16;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Use only the document's first two paragraphs
    #[arg(long)]
    short: bool,
}

pub(crate) fn run(model: &Path, options: &Options) -> Result<()> {
    let paragraphs = DOCUMENT.trim().split("\n\n").take(if options.short { 2 } else { usize::MAX });
    let message = format!("{}\n\n{QUESTION}", Vec::from_iter(paragraphs).join("\n\n"));
    let chat = Chat::load(model)?;
    let prompt = chat.prompt(&message)?;
    let request = |max_tokens, kv_transfer_params| Request {
        id: 0,
        prompt: prompt.clone(),
        max_tokens,
        kv_transfer_params,
    };
    let question = |params| request(32, params);
    let stores = tempfile::TempDir::with_prefix("kvrelay-demo-")?;
    let start = |block_size, store| {
        EngineProcess::start(model, block_size, &stack(&stores.path().join(store)))
    };

    // The cold decoder gets a separate store, so that the later runs cannot hit what it saves.
    eprintln!("cold: a decoder computes all {} tokens", prompt.len());
    let mut decoder = start(DECODER_BLOCK, "cold")?;
    let cold = decoder.generate(&question(Value::Null))?;
    decoder.stop()?;

    eprintln!("handoff: a prefiller computes them, and a new decoder pulls them");
    let mut prefiller = start(PREFILLER_BLOCK, "shared")?;
    let mut decoder = start(DECODER_BLOCK, "shared")?;
    let prefill = prefiller.generate(&request(1, json!({"do_remote_decode": true})))?;
    let handoff = decoder.generate(&question(prefill.ended.kv_transfer_params))?;
    decoder.stop()?;
    prefiller.stop()?;

    eprintln!("store: both have exited, and a new decoder reads what they saved");
    let mut decoder = start(DECODER_BLOCK, "shared")?;
    let store = decoder.generate(&question(Value::Null))?;
    decoder.stop()?;

    let cold_ttft = cold.ttft;
    let report = Report {
        cold: Answer::new(cold, cold_ttft, &chat)?,
        handoff: Answer::new(handoff, cold_ttft, &chat)?,
        store: Answer::new(store, cold_ttft, &chat)?,
        prefill_ms: report::milliseconds(prefill.ttft),
        method: report::METHOD,
        model_folder: model,
        messages: json!([{"role": "system", "content": SYSTEM}, {"role": "user", "content": message}]),
        prompt: &prompt,
    };
    if options.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    } else {
        write!(io::stdout(), "\n{QUESTION}\n\n{report}")?;
    }
    report.check()
}

/// Lists TCP before the store. The first child that has some tokens loads them, so the handoff run
/// then reads from the prefiller, and not from what the prefiller has saved.
fn stack(store: &Path) -> Value {
    let connector = |name, extra| json!({"kv_connector": name, "kv_connector_extra_config": extra});
    let connectors = [
        connector("OffloadingConnector", json!({"cpu_bytes_to_use": 256e6})),
        connector("TcpConnector", json!({})),
        connector(
            "StoreConnector",
            json!({"url": store.to_string_lossy(), "block_size": STORE_CHUNK}),
        ),
    ];
    // On a busy machine, waiting for the store still beats computing the prompt.
    connector("MultiConnector", json!({"connectors": connectors, "lookup_timeout_s": 10}))
}
