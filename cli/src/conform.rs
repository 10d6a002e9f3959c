//! `kvrelay conform`.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use indicatif::ProgressIterator;
use kvrelay::registry::Registry;
use kvrelay::{Result, ensure, error};
use kvrelay_testing::Kit;
use kvrelay_testing::kit::Conformance;

use crate::number::whole;
use crate::{Exit, print, progress_bar, show};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file with the JSON of vLLM's --kv-transfer-config.
    #[arg(required_unless_present = "store")]
    config: Option<PathBuf>,
    /// Tests the backend of this store instead: alone, and under a StoreConnector with faults injected.
    #[arg(long, value_name = "URL", conflicts_with = "config")]
    store: Option<String>,
    /// Runs only the cases whose names contain this.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Runs each case in 4 setups instead of 32.
    #[arg(long)]
    quick: bool,
    /// Chooses the tokens, the order of messages and the random traffic [default: KVRELAY_SEED, or 0].
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Serves this many random requests under faults, instead of running the cases.
    #[arg(long, value_name = "N", conflicts_with_all = ["only", "quick"], value_parser = whole::<1, { u64::MAX }>)]
    soak: Option<u64>,
    /// Where the engines keep their KV.
    #[arg(long, value_enum, default_value_t = Memory::Host)]
    device: Memory,
    /// Prints the report as JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Memory {
    Host,
    /// An accelerator whose memory the host cannot address, and whose copies end late.
    Simulated,
    /// The first GPU that this process sees.
    Cuda,
}

impl Memory {
    fn give_to(self, kit: Kit) -> Result<Kit> {
        match self {
            Self::Host => Ok(kit),
            Self::Simulated => Ok(kit.on_simulated_device()),
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(kit.on_device(kvrelay_cuda::Cuda::new(0)?)),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda => Err(error!(Config, "CUDA is not in this build: add `--features cuda`")),
        }
    }
}

pub(crate) fn conform(args: Args, registry: Registry) -> Result<Exit> {
    let (mut kit, subject) = match (&args.config, args.store) {
        (Some(path), _) => (Kit::config_file(path, registry)?, path.display().to_string()),
        (None, url) => {
            let url = url.unwrap_or_default();
            (Kit::store(move || kvrelay_store::open(&url)), "--store".to_owned())
        }
    };
    if let Some(seed) = args.seed {
        kit = kit.seed(seed);
    }
    let kit = args.device.give_to(if args.quick { kit.quick() } else { kit })?;
    let (cases, output) = (cases_with(args.only.as_deref())?, take_stdout()?);
    kit.try_to_start().map_err(|error| error.context(subject))?;

    let passed = if let Some(requests) = args.soak {
        let bar = progress_bar(requests, "requests", args.json);
        let moved = bar.clone();
        let soak = kit.soak(requests, move |ended| moved.set_position(ended))?;
        bar.finish_and_clear();
        show(output, &soak, args.json, print::soak)?;
        soak.failure.is_none()
    } else {
        let report = run_cases(&kit, &cases, args.json)?;
        show(output, &report, args.json, print::conformance)?;
        report.failed == 0
    };
    Ok(if passed { Exit::Success } else { Exit::FaultFound })
}

pub(crate) fn cases_with(text: Option<&str>) -> Result<Vec<&'static str>> {
    let text = text.unwrap_or_default();
    let cases: Vec<_> = Kit::cases().filter(|case| case.contains(text)).collect();
    ensure!(!cases.is_empty(), Config, "--only: no case has `{text}` in its name");
    Ok(cases)
}

pub(crate) fn run_cases(kit: &Kit, cases: &[&str], quietly: bool) -> Result<Conformance> {
    let bar = progress_bar(cases.len() as u64, "cases", quietly);
    cases.iter().progress_with(bar).map(|case| kit.run_case(case)).collect()
}

/// Keeps the standard output for the report alone. UCX logs there when a peer is killed.
pub(crate) fn take_stdout() -> Result<File> {
    let take = || {
        let output = std::io::stdout().as_fd().try_clone_to_owned()?;
        rustix::stdio::dup2_stdout(std::io::stderr())?;
        std::io::Result::Ok(output.into())
    };
    take()
        .map_err(|cause| error!(Unavailable, "cannot keep the standard output").with_source(cause))
}
