//! `kvrelay run`.

use std::ffi::OsString;
use std::io::stdout;
use std::path::PathBuf;
use std::time::Duration;

use kvrelay::registry::Registry;
use kvrelay::{Result, error};
use kvrelay_testing::{Launcher, RunReport, Scenario};

use crate::number::{seconds, whole};
use crate::{Exit, metrics, print, progress_bar, show};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The scenario file.
    scenario: PathBuf,
    /// A Mooncake trace that takes the place of the scenario's requests.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Stops after this many requests.
    #[arg(long, value_name = "N", value_parser = whole::<1, { u64::MAX }>)]
    limit: Option<u64>,
    /// Serves Prometheus metrics at /metrics on this address, as in localhost:9400.
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// After the report, waits at most this long for one more scrape.
    #[arg(long, value_name = "SECONDS", default_value = "60", requires = "metrics", value_parser = seconds)]
    metrics_wait: Duration,
    /// Prints the report as JSON.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args, launcher: Launcher) -> Result<Exit> {
    let mut scenario = Scenario::from_file(&args.scenario)?;
    if let Some(limit) = args.limit {
        scenario = scenario.limit(limit);
    }
    if let Some(trace) = &args.trace {
        scenario = scenario.trace(trace)?;
    }

    let metrics = args.metrics.as_deref().map(metrics::Server::start).transpose()?;
    let launcher = if metrics.is_some() { launcher.with_metrics() } else { launcher };

    let report = serve(&scenario, &launcher, args.json);
    if let Some(metrics) = &metrics {
        metrics.run_has_ended();
    }

    let report = report.map_err(|error| error.context(args.scenario.display()))?;
    let status = conclude(&report, args.json)?;
    if let Some(metrics) = metrics {
        metrics.await_final_scrape(args.metrics_wait);
    }
    Ok(status)
}

/// Starts each replica as a process of this command.
pub(crate) fn launcher(registry: Registry, start_again: &[OsString]) -> Result<Launcher> {
    if let [program, arguments @ ..] = start_again {
        return Ok(Launcher::processes(
            registry,
            program,
            arguments.iter().cloned().chain(["replica".into()]),
        ));
    }
    let program = std::env::current_exe().map_err(|cause| {
        error!(Unavailable, "cannot find this program to start its replicas").with_source(cause)
    })?;
    Ok(Launcher::processes(registry, program, ["replica"]))
}

pub(crate) fn serve(scenario: &Scenario, launcher: &Launcher, quietly: bool) -> Result<RunReport> {
    let bar = progress_bar(scenario.requests(), "requests", quietly);
    let report = kvrelay_testing::run(scenario, launcher, |ended| bar.set_position(ended));
    bar.finish_and_clear();
    report
}

/// Prints the report, and gives the exit status that it calls for.
pub(crate) fn conclude(report: &RunReport, json: bool) -> Result<Exit> {
    show(stdout(), report, json, print::report)?;
    for warning in &report.warnings {
        eprintln!("warning: {warning}");
    }
    for error in &report.errors {
        eprintln!("error: {error}");
    }
    Ok(if report.is_ok() { Exit::Success } else { Exit::FaultFound })
}
