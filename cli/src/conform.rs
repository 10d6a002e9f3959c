//! `kvrelay conform`.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::value_parser;
use indicatif::ProgressIterator;
use kvrelay::registry::Registry;
use kvrelay::{Result, ensure, error};
use kvrelay_testing::Kit;
use kvrelay_testing::kit::Conformance;

use crate::{EXIT_FAULT_FOUND, print, progress_bar, show};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file with the JSON of vLLM's --kv-transfer-config.
    config: PathBuf,
    /// Runs only the cases whose names contain this.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Runs each case in 4 setups instead of 32.
    #[arg(long)]
    quick: bool,
    /// Chooses the tokens, the order of messages and the random traffic [default: KVRELAY_SEED, or 0].
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Serves so many random requests under faults, instead of running the cases.
    #[arg(long, value_name = "N", conflicts_with_all = ["only", "quick"], value_parser = value_parser!(u64).range(1..))]
    soak: Option<u64>,
    /// Prints the report as JSON.
    #[arg(long)]
    json: bool,
}

pub(crate) fn conform(args: Args, registry: Registry) -> Result<ExitCode> {
    let kit = args.seed.into_iter().fold(Kit::config_file(&args.config, registry)?, Kit::seed);
    let kit = if args.quick { kit.quick() } else { kit };
    let wanted = args.only.unwrap_or_default();
    let cases: Vec<_> = Kit::cases().filter(|case| case.contains(&wanted)).collect();
    ensure!(!cases.is_empty(), Config, "--only: no case has `{wanted}` in its name");
    let output = take_stdout()
        .map_err(|cause| error!(Unavailable, "cannot keep the standard output: {cause}"))?;
    kit.try_to_start().map_err(|error| error.context(args.config.display()))?;

    let passed = if let Some(requests) = args.soak {
        let bar = progress_bar(requests, "requests", args.json);
        let moved = bar.clone();
        let soak = kit.soak(requests, move |ended| moved.set_position(ended))?;
        bar.finish_and_clear();
        show(output, &soak, args.json, print::soak)?;
        soak.failure.is_none()
    } else {
        let cases =
            cases.iter().progress_with(progress_bar(cases.len() as u64, "cases", args.json));
        let report: Conformance = cases.map(|case| kit.run_case(case)).collect::<Result<_>>()?;
        show(output, &report, args.json, print::conformance)?;
        report.failed == 0
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::from(EXIT_FAULT_FOUND) })
}

/// Keeps the standard output for the report alone. UCX logs there when a peer is killed.
fn take_stdout() -> std::io::Result<File> {
    let output = std::io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(std::io::stderr())?;
    Ok(output.into())
}
