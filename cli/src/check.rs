//! `kvrelay check`.

use std::io::stdout;
use std::path::PathBuf;

use kvrelay::registry::Registry;
use kvrelay::{Result, error};
use kvrelay_testing::Scenario;

use crate::number::whole;
use crate::{print, show};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The scenario file.
    #[arg(
        required_unless_present = "model",
        conflicts_with_all = ["model", "prefill", "decode", "drafter", "speculative_tokens"]
    )]
    scenario: Option<PathBuf>,
    /// A Hugging Face config.json, instead of a scenario.
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Turns on speculative decoding, with so many tokens drafted in a step. Without --drafter, the
    /// model's own MTP layers draft.
    #[arg(long, value_name = "N", value_parser = whole::<1, 64>)]
    speculative_tokens: Option<u64>,
    /// The config.json of an EAGLE drafter or a draft model, which turns on speculative decoding.
    #[arg(long, value_name = "FILE")]
    drafter: Option<PathBuf>,
    /// The prefill engine's keys, as in tp=4,block_size=32.
    #[arg(long, value_name = "KEYS")]
    prefill: Option<String>,
    /// The decode engine's keys, as in tp=1,block_size=16.
    #[arg(long, value_name = "KEYS")]
    decode: Option<String>,
    /// The prompt length to give figures for [default: the scenario's longest, or 2000].
    #[arg(long, value_name = "N", value_parser = whole::<1, { 1 << 24 }>)]
    tokens: Option<u64>,
    /// Prints the plan as JSON.
    #[arg(long)]
    json: bool,
}

pub(crate) fn check(args: Args, registry: &Registry) -> Result<()> {
    let tokens = args.tokens.map(|tokens| tokens as u32);
    let plan = match (&args.scenario, &args.model) {
        (Some(path), _) => kvrelay_testing::check(&Scenario::from_file(path)?, registry, tokens)
            .map_err(|error| error.context(path.display()))?,
        (None, Some(model)) => {
            let mut scenario = Scenario::from_pair(
                model,
                &args.prefill.unwrap_or_default(),
                &args.decode.unwrap_or_default(),
            )?;
            if args.drafter.is_some() || args.speculative_tokens.is_some() {
                let speculative_tokens = args.speculative_tokens.unwrap_or(1) as u32;
                scenario = scenario.drafter(args.drafter.as_deref(), speculative_tokens)?;
            }
            kvrelay_testing::check(&scenario, registry, tokens)?
        }
        (None, None) => return Err(error!(Config, "give a scenario, or --model")),
    };
    show(stdout(), &plan, args.json, print::plan)
}
