//! `kvrelay demo`.

use std::io::stdout;

use kvrelay::Result;
use kvrelay_testing::{Launcher, Scenario};

use crate::Exit;
use crate::output::write_out;
use crate::run::{conclude, serve};

const SCENARIO: &str = include_str!("demo.json");
const INTRODUCTION: &str = "\
A prefiller (TP 2, blocks of 32) and a decoder (TP 1, blocks of 16) run as two processes. The
decoder computes one prompt, and keeps it in host memory. A longer one then goes to the prefiller,
and the decoder takes its start from host memory and the rest over TCP.
";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Prints the demo's scenario instead, to edit and give to `kvrelay run`.
    #[arg(long, conflicts_with = "json")]
    scenario: bool,
    /// Prints the report as JSON.
    #[arg(long)]
    json: bool,
}

pub(crate) fn demo(args: Args, launcher: &Launcher) -> Result<Exit> {
    if args.scenario {
        return write_out(stdout(), SCENARIO.trim_end()).map(|()| Exit::Success);
    }
    if !args.json {
        write_out(stdout(), INTRODUCTION)?;
    }
    let report = serve(&Scenario::from_json(SCENARIO)?, launcher, args.json)?;
    conclude(&report, args.json)
}
