//! `kvrelay sweep`: hit rate against capacity, for each eviction policy.

mod plot;
mod table;

use std::collections::{BTreeMap, HashSet};
use std::io::stdout;
use std::path::PathBuf;

use kvrelay::{Result, ensure, error};
use kvrelay_offload::eviction::{Policy, Replay};
use kvrelay_testing::TracePrompt;
use serde::Serialize;

use crate::Exit;
use crate::number::whole;

const CHUNK_TOKENS: u64 = TracePrompt::CHUNK_TOKENS as u64;
const DEFAULT_CAPACITIES: usize = 9;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A Mooncake trace.
    trace: PathBuf,
    /// Capacities in chunks of 512 tokens [default: steps of 1, 2, 5, up to room for the whole trace].
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = whole::<1, { 1 << 32 }>)]
    chunks: Vec<u64>,
    /// Eviction policies [default: all].
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    policy: Vec<String>,
    /// The model's KV bytes for a token, to give each capacity as cpu_bytes_to_use too.
    #[arg(long, value_name = "N", value_parser = whole::<1, { 1 << 32 }>)]
    token_bytes: Option<u64>,
    /// Stops after this many requests.
    #[arg(long, value_name = "N", value_parser = whole::<1, { u64::MAX }>)]
    limit: Option<u64>,
    /// Writes a plot to this file.
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Prints the table as JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Sweep {
    requests: usize,
    prompt_tokens: u64,
    chunk_tokens: u64,
    distinct_chunks: u64,
    /// What a cache that never evicts serves.
    unlimited: Served,
    /// Ascending, and never empty.
    capacities: Vec<Capacity>,
}

#[derive(Serialize)]
struct Capacity {
    chunks: u64,
    cpu_bytes_to_use: Option<u64>,
    policies: BTreeMap<&'static str, Served>,
}

#[derive(Serialize)]
struct Served {
    hit_tokens: u64,
    hit_rate: f64,
}

pub(crate) fn sweep(args: Args) -> Result<Exit> {
    let named: Result<Vec<_>> = args.policy.iter().map(|name| Policy::named(name)).collect();
    let named = named.map_err(|error| error.context("--policy"))?;
    let policies = if named.is_empty() { Policy::linked()? } else { named };
    if let Some(svg) = args.svg.as_ref().and_then(|path| path.canonicalize().ok()) {
        ensure!(
            args.trace.canonicalize().ok() != Some(svg),
            Config,
            "--svg names the trace itself"
        );
    }
    let prompts = TracePrompt::read_all(&args.trace, args.limit)?;
    let sweep = measure(&prompts, &policies, &args)?;
    if let Some(path) = &args.svg {
        std::fs::write(path, plot::svg(&sweep)).map_err(|cause| {
            error!(Config, "cannot write {}", path.display()).with_source(cause)
        })?;
    }
    crate::show(stdout(), &sweep, args.json, table::text).map(|()| Exit::Success)
}

fn measure(prompts: &[TracePrompt], policies: &[Policy], args: &Args) -> Result<Sweep> {
    let prompt_tokens = prompts.iter().map(|prompt| u64::from(prompt.tokens)).sum();
    let serve = |chunks_hit: &mut dyn FnMut(&[u64]) -> usize| {
        // An engine always computes the last token.
        let hit = |prompt: &TracePrompt| {
            (chunks_hit(&prompt.chunks) as u64 * CHUNK_TOKENS).min(u64::from(prompt.tokens) - 1)
        };
        let hit_tokens = prompts.iter().map(hit).sum();
        Served { hit_tokens, hit_rate: hit_tokens as f64 / prompt_tokens as f64 }
    };
    let mut seen = HashSet::new();
    let unlimited = serve(&mut |chunks| chunks.iter().filter(|id| !seen.insert(**id)).count());
    let distinct_chunks = seen.len() as u64;

    let mut sizes =
        if args.chunks.is_empty() { steps_to(distinct_chunks) } else { args.chunks.clone() };
    sizes.sort_unstable();
    sizes.dedup();
    let bar = crate::progress_bar((sizes.len() * policies.len()) as u64, "replays", args.json);
    let capacity = |chunks| {
        let mut capacity = Capacity { chunks, cpu_bytes_to_use: None, policies: BTreeMap::new() };
        for policy in policies {
            let mut tier =
                Replay::new(*policy, chunks, args.token_bytes.unwrap_or(1) * CHUNK_TOKENS)?;
            capacity.cpu_bytes_to_use = args.token_bytes.map(|_| tier.budget());
            capacity.policies.insert(policy.name(), serve(&mut |prompt| tier.serve(prompt)));
            bar.inc(1);
        }
        Ok(capacity)
    };
    let capacities: Result<_> = sizes.into_iter().map(capacity).collect();
    bar.finish_and_clear();
    Ok(Sweep {
        requests: prompts.len(),
        prompt_tokens,
        chunk_tokens: CHUNK_TOKENS,
        distinct_chunks,
        unlimited,
        capacities: capacities?,
    })
}

/// The last few of 1, 2, 5, 10, 20 and so on, up to the first that is `enough`.
fn steps_to(enough: u64) -> Vec<u64> {
    let mut steps: Vec<_> =
        (0..18).flat_map(|power| [1, 2, 5].map(|n| n * 10u64.pow(power))).collect();
    steps.truncate(steps.partition_point(|step| *step < enough) + 1);
    steps.split_off(steps.len().saturating_sub(DEFAULT_CAPACITIES))
}
