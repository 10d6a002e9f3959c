//! The subcommands, and their help.

use std::ffi::OsString;
use std::io::stdout;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use kvrelay::Result;
use kvrelay::registry::Registry;

use crate::Exit;
use crate::output::write_out;
use crate::{check, conform, connectors, demo, run, schema, store, sweep};

/// Tries a KV cache deployment on this machine, with a reference engine that checks every byte.
#[derive(Parser)]
#[command(
    name = "kvrelay",
    version,
    after_help = "\
Examples:
  kvrelay demo
  kvrelay demo --scenario > scenario.json
  kvrelay run scenario.json
  kvrelay check --model config.json --prefill tp=4 --decode tp=1

Exit status:
  0  All is well
  1  A request or a case failed, a byte was wrong or a block leaked
  2  The input or the pairing is refused

Environment:
  KVRELAY_LOG  The log filter, as in debug [default: warn, and off for the conformance kit]"
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Runs a prefiller and a decoder with host offload and TCP. It needs no file.
    #[command(after_help = "\
Examples:
  kvrelay demo
  kvrelay demo --scenario > scenario.json")]
    Demo(demo::Args),
    /// Starts a scenario's engines, serves its requests, and reports tokens by source.
    #[command(after_help = "\
Examples:
  kvrelay run scenario.json
  kvrelay run scenario.json --trace trace.jsonl --limit 1e3 --json")]
    Run(run::Args),
    /// Says whether two engines pair and shows the plan, without allocating a cache.
    #[command(after_help = "\
Examples:
  kvrelay check scenario.json
  kvrelay check --model config.json --prefill tp=4,block_size=32 --decode tp=1")]
    Check(check::Args),
    /// Runs the conformance kit on a kv_transfer_config, or on a store.
    #[command(after_help = "\
Examples:
  kvrelay conform stack.json --quick
  kvrelay conform stack.json --soak 1e4 --seed 7
  kvrelay conform --store valkey://127.0.0.1:6379")]
    Conform(conform::Args),
    /// Runs the conformance kit and a bandwidth benchmark on an NVIDIA GPU.
    #[cfg(feature = "cuda")]
    #[command(after_help = "\
Examples:
  kvrelay gpu --ordinal 1 --json")]
    Gpu(crate::gpu::Args),
    /// Lists, checks or prunes a StoreConnector's store.
    #[command(after_help = "\
Examples:
  kvrelay store verify kv-store
  kvrelay store prune kv-store --older-than 7d --dry-run")]
    Store(store::Args),
    /// Shows how much of a trace a cache serves, by capacity and eviction policy.
    #[command(after_help = "\
Examples:
  kvrelay sweep trace.jsonl
  kvrelay sweep trace.jsonl --chunks 1e3,1e4 --policy lru,learned --svg hits.svg")]
    Sweep(sweep::Args),
    /// Lists the connectors, store schemes and eviction policies of this build.
    #[command(after_help = "\
Examples:
  kvrelay connectors --json")]
    Connectors(connectors::Args),
    /// Prints the JSON Schema of a kv_transfer_config or of a scenario.
    #[command(after_help = "\
Examples:
  kvrelay schema > config.schema.json
  kvrelay schema scenario > scenario.schema.json")]
    Schema(schema::Args),
    /// Prints a script that completes this command in a shell.
    #[command(after_help = "\
Examples:
  kvrelay completions bash > ~/.local/share/bash-completion/completions/kvrelay
  kvrelay completions fish > ~/.config/fish/completions/kvrelay.fish")]
    Completions {
        /// The shell.
        shell: Shell,
    },
    /// One replica of a run.
    #[command(hide = true)]
    Replica,
}

impl Command {
    pub(crate) fn run(self, registry: Registry, start_again: &[OsString]) -> Result<Exit> {
        let succeeded = |()| Exit::Success;
        match self {
            Self::Demo(args) => demo::demo(args, &run::launcher(registry, start_again)?),
            Self::Run(args) => run::run(args, run::launcher(registry, start_again)?),
            Self::Check(args) => check::check(args, &registry).map(succeeded),
            Self::Conform(args) => conform::conform(args, registry),
            #[cfg(feature = "cuda")]
            Self::Gpu(args) => crate::gpu::gpu(args, &registry),
            Self::Store(args) => store::store(args),
            Self::Sweep(args) => sweep::sweep(args),
            Self::Connectors(args) => connectors::connectors(args, &registry).map(succeeded),
            Self::Schema(args) => schema::schema(args, &registry).map(succeeded),
            Self::Completions { shell } => completions(shell).map(succeeded),
            Self::Replica => kvrelay_testing::serve_replica(&registry).map(succeeded),
        }
    }
}

fn completions(shell: Shell) -> Result<()> {
    // Writing straight to a closed pipe would panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kvrelay", &mut script);
    write_out(stdout(), String::from_utf8_lossy(&script).trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_and_each_of_them_parses() {
        let root = Cli::command();
        for command in root.get_subcommands().chain([&root]).filter(|it| !it.is_hide_set()) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> =
                help.lines().filter(|line| line.starts_with("  kvrelay ")).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples {
                let words = example.split_whitespace().take_while(|word| *word != ">");
                assert_eq!(Cli::try_parse_from(words).err().map(|it| it.to_string()), None);
            }
        }
    }
}
