//! The Rust side of `scripts/bench`.

mod engine;
mod measure;
mod pool;
mod rows;
mod scaling;
mod scheduler_time;

use std::process::ExitCode;

use kvrelay_handoff as _;
use kvrelay_nixl as _;
use kvrelay_offload as _;
use kvrelay_store as _;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match run(&Vec::from_iter(arguments.iter().map(String::as_str))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kvrelay-bench {}: {error}", arguments.join(" "));
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Outcome<()> {
    if let ["scheduler", tokens] = arguments {
        return scheduler_time::serve(tokens.parse()?);
    }
    if arguments == ["prefiller"] {
        return rows::streamed::serve();
    }
    if let ["scaling", what @ ..] = arguments {
        println!("{}", scaling::measure(what)?);
        return Ok(());
    }
    let row = rows::ALL.iter().find(|(name, _)| arguments == [*name]);
    let (_, row) = row.ok_or("there is no such row; `scripts/bench --help` lists them")?;
    println!("{}", row()?.to_json());
    Ok(())
}
