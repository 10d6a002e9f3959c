//! `kvrelay gpu`.

mod bandwidth;

use bandwidth::Bandwidth;
use clap::value_parser;
use kvrelay::registry::Registry;
use kvrelay::{Result, error};
use kvrelay_cuda::{Cuda, Verdict};
use kvrelay_testing::Kit;
use kvrelay_testing::kit::{CaseOutcome, Conformance};
use serde::Serialize;
use serde_json::json;

use crate::conform::{cases_with, run_cases, take_stdout};
use crate::{Exit, show};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The GPU, as this process numbers them.
    #[arg(long, value_name = "N", default_value_t = 0)]
    ordinal: u32,
    /// Runs only the cases whose names contain this.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// The MiB that each copy of the benchmark moves.
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u64).range(1..=16384))]
    mib: u64,
    /// Prints the report as JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    device: String,
    /// The error, if a fence fails to wait for the engine's CUDA stream.
    fence_failure: Option<String>,
    fast_paths: Vec<CheckedPath>,
    bandwidth: Vec<Bandwidth>,
    connectors: Vec<Tested>,
}

#[derive(Serialize)]
struct CheckedPath {
    name: &'static str,
    on_for_loads: bool,
    on_for_saves: bool,
    /// Whether the path has run and left the right bytes.
    right: bool,
    verdict: String,
}

#[derive(Serialize)]
struct Tested {
    name: &'static str,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Ran(Conformance),
    /// The connector does not start with host memory either, so this machine lacks something.
    Absent(String),
    /// The connector starts with host memory, but not on the GPU.
    Refused(String),
}

pub(crate) fn gpu(args: Args, registry: &Registry) -> Result<Exit> {
    let (cases, cuda) = (cases_with(args.only.as_deref())?, Cuda::new(args.ordinal)?);
    let output = take_stdout()?;
    let fast_paths = Vec::from_iter(cuda.fast_paths().into_iter().map(|path| CheckedPath {
        name: path.name,
        on_for_loads: path.on_for_loads,
        on_for_saves: path.on_for_saves,
        right: matches!(path.verdict, Verdict::Right { .. }),
        verdict: path.verdict.to_string(),
    }));
    let bandwidth = bandwidth::measure(&cuda, args.mib << 20)?;
    let fence_failure = cuda.check_markers(args.mib << 20).err().map(|error| error.to_string());

    let folder = tempfile::tempdir().map_err(|cause| {
        error!(Unavailable, "cannot make a folder for the store").with_source(cause)
    })?;
    let (path, mut connectors) = (folder.path().display().to_string(), Vec::new());
    let config = |name, extra| {
        let config = json!({"kv_connector": name, "kv_connector_extra_config": extra});
        (name, Kit::config(&config.to_string(), registry.clone()))
    };
    for (name, kit) in [
        config("OffloadingConnector", json!({"cpu_bytes_to_use": 20e6})),
        ("StoreConnector", Ok(Kit::store(move || kvrelay_store::open(&path)))),
        ("TcpConnector", Ok(Kit::transport(kvrelay_handoff::TcpConnector::transport))),
        config("NixlConnector", json!({})),
    ] {
        let on_host = kit.and_then(|kit| kit.try_to_start().map(|()| kit));
        let outcome = match on_host.map(|kit| kit.quick().on_device(cuda.clone())) {
            Err(error) => Outcome::Absent(error.to_string()),
            Ok(kit) => match kit.try_to_start() {
                Err(error) => Outcome::Refused(error.to_string()),
                Ok(()) => Outcome::Ran(run_cases(&kit, &cases, args.json)?),
            },
        };
        connectors.push(Tested { name, outcome });
    }

    let report =
        Report { device: cuda.to_string(), fence_failure, fast_paths, bandwidth, connectors };
    show(output, &report, args.json, Report::as_text)?;
    Ok(if report.passed() { Exit::Success } else { Exit::FaultFound })
}

impl Report {
    fn passed(&self) -> bool {
        let passed = |tested: &Tested| match &tested.outcome {
            Outcome::Ran(report) => report.failed == 0,
            // Only NIXL needs something that a machine may lack.
            Outcome::Absent(_) => tested.name == "NixlConnector",
            Outcome::Refused(_) => false,
        };
        self.fence_failure.is_none()
            && self.fast_paths.iter().all(|path| path.right)
            && self.bandwidth.iter().all(|row| row.bytes_wrong == 0)
            && self.connectors.iter().all(passed)
    }

    fn as_text(&self) -> String {
        let mut lines = vec![self.device.clone(), String::new()];
        lines
            .push(format!("{:44}{:>16}{:>16}", "GB/s, and ratio to the first row", "load", "save"));
        for Bandwidth { name, load, save, bytes_wrong } in &self.bandwidth {
            let [load, save] =
                [load, save].map(|it| format!("{:.1} {:.2}x", it.gb_per_s, it.ratio));
            let wrong = (*bytes_wrong > 0).then(|| format!("  FAILED: {bytes_wrong} wrong bytes"));
            lines.push(format!("{name:44}{load:>16}{save:>16}{}", wrong.unwrap_or_default()));
        }
        lines.push(String::new());
        for CheckedPath { name, on_for_loads, on_for_saves, right, verdict } in &self.fast_paths {
            let state = match (on_for_loads, on_for_saves) {
                _ if !right => "FAILED, and off",
                (true, true) => "on",
                (true, false) => "on for loads",
                (false, true) => "on for saves",
                (false, false) => "off",
            };
            lines.push(format!("{:22}{state}: {verdict}", format!("Fast path: {name}")));
        }
        let fences =
            self.fence_failure.as_ref().map_or("wait".to_owned(), |why| format!("FAILED: {why}"));
        lines.push(format!("{:22}{fences}", "Fences"));
        for Tested { name, outcome } in &self.connectors {
            match outcome {
                Outcome::Absent(why) => lines.push(format!("{name:22}not run: {why}")),
                Outcome::Refused(why) => lines.push(format!("{name:22}FAILED: {why}")),
                Outcome::Ran(Conformance { passed, failed, skipped, cases, .. }) => {
                    lines.push(format!(
                        "{name:22}{passed} passed, {failed} failed, {skipped} skipped"
                    ));
                    lines.extend(cases.iter().filter_map(|case| match &case.outcome {
                        CaseOutcome::Failed(failure) => Some(format!("{}\n{failure}", case.name)),
                        _ => None,
                    }));
                }
            }
        }
        lines.join("\n")
    }
}
