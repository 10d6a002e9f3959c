//! A program that links the plugin, and selects it only through a config. The config may be given
//! as the first argument. The program exits with status 1 if the config's connector or backend is
//! not found.

use std::process::ExitCode;

use kvrelay::{CacheIdentity, CacheSpec, Dtype, Group, Result, Retention, Stack};
// Without this line the linker drops the plugin, and its registration with it.
use kvrelay_example_plugin as _;

const CONFIG: &str =
    r#"{"kv_connector": "StoreConnector", "kv_connector_extra_config": {"url": "memory://kv"}}"#;

fn build(config: &str) -> Result<Stack> {
    let identity = CacheIdentity::new("example", Dtype::Bf16);
    Stack::from_json(config, &CacheSpec::new(identity, [Group::new(Retention::Full, 16, 64)])?)
}

fn main() -> ExitCode {
    match build(std::env::args().nth(1).as_deref().unwrap_or(CONFIG)) {
        Ok(stack) => {
            println!("found {:?}", stack.connector());
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
