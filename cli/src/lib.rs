//! The `kvrelay` command. It is a library too, so that a plugin can have a command that knows it.
//!
//! This is the whole of such a program. Its `connectors` and `schema` then list the plugin, and its
//! `run` and `conform` can use it:
//!
//! ```no_run
//! # mod plugins { pub mod my_plugin {} }
//! # use plugins::my_plugin;
//! use my_plugin as _;
//!
//! fn main() -> std::process::ExitCode {
//!     kvrelay_cli::main()
//! }
//! ```

mod check;
mod command;
mod conform;
mod connectors;
mod demo;
#[cfg(feature = "cuda")]
mod gpu;
mod metrics;
mod number;
mod output;
mod print;
mod run;
mod schema;
mod store;
mod sweep;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use command::{Cli, Command};
use kvrelay::Result;
use kvrelay::registry::Registry;
use kvrelay_handoff as _;
#[cfg(feature = "nixl")]
use kvrelay_nixl as _;
use output::{progress_bar, show};
use tracing_subscriber::EnvFilter;

/// The command's exit status.
#[derive(Clone, Copy)]
enum Exit {
    Success = 0,
    FaultFound = 1,
    Refused = 2,
}

/// Does what the process's arguments say, with every plugin that is linked into the program.
///
/// Call it first in `main`, since a run starts this program again for each of its engines. It exits
/// the process after `--help`, `--version` or a bad argument.
pub fn main() -> ExitCode {
    ExitCode::from(main_with(&[], std::env::args_os()))
}

/// Like [`main`], for a command that is not a program of its own, as in the wheel. Returns the exit status.
///
/// `start_again` is what starts the command in a new process, such as `python -m kvrelay`. If it is
/// empty, that is this program. `arguments` begin with the command's name.
pub fn main_with(start_again: &[OsString], arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = Cli::parse_from(arguments).command;
    start_logging(&command);
    let exit = registry().and_then(|registry| command.run(registry, start_again));
    exit.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        Exit::Refused
    }) as u8
}

fn start_logging(command: &Command) {
    // The kit injects thousands of faults, and each would be a warning.
    let level = match command {
        Command::Conform(_) => "off",
        #[cfg(feature = "cuda")]
        Command::Gpu(_) => "off",
        _ => "warn",
    };
    let filter = EnvFilter::try_from_env("KVRELAY_LOG").unwrap_or_else(|_| EnvFilter::new(level));
    let _set_by_the_host =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).try_init();
}

fn registry() -> Result<Registry> {
    let mut registry = Registry::linked()?;
    if cfg!(not(feature = "nixl")) {
        registry.explain_absence(
            "NixlConnector",
            "build with `--features nixl`. In a checkout, `scripts/setup` and `. scripts/env` provide what that needs",
        );
    }
    Ok(registry)
}
