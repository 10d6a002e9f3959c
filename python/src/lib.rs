//! `kvrelay._native`: the drivers for `kvrelay.engine`, and in the terms of vLLM's connector hooks.
//!
//! It is private to the wheel, and `kvrelay/_native.pyi` has its signatures. Every call that does
//! work releases the GIL.

mod bridge;
mod description;
mod events;
mod plugins;
mod prompt;
mod rank;
mod recorder;
mod replica;
mod scheduler;
mod slot;
mod store;
mod weights;
mod wire;
mod worker;

use std::ffi::OsString;

use kvrelay::registry::Registry;
use pyo3::prelude::*;
use tracing_subscriber::EnvFilter;

pyo3::create_exception!(
    kvrelay,
    Error,
    pyo3::exceptions::PyRuntimeError,
    "A configuration, a model or a call that kvrelay refuses. The message names the cause."
);

fn raise(error: kvrelay::Error) -> PyErr {
    Error::new_err(error.to_string())
}

/// The names that `kv_connector` may have.
#[pyfunction]
fn connectors() -> PyResult<Vec<&'static str>> {
    Ok(Registry::linked().map_err(raise)?.names().collect())
}

/// Runs the `kvrelay` command, and returns its exit status.
#[pyfunction]
fn command(py: Python<'_>, start_again: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| kvrelay_cli::main_with(&start_again, arguments))
}

/// Logs to the standard error, since connectors' threads must never wait for the GIL. The command has
/// other levels, so this happens when a driver starts and not at the import.
fn start_logging() {
    // The module `kvrelay::contained` stays at `warn`: at `info` it would format a span for every
    // call to a connector.
    let filter = EnvFilter::try_from_env("KVRELAY_LOG")
        .unwrap_or_else(|_| EnvFilter::new("warn,kvrelay=info,kvrelay::contained=warn"));
    let _set_by_an_earlier_driver =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).try_init();
}

#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add_function(wrap_pyfunction!(connectors, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(store::register_store, module)?)?;
    module.add_class::<store::Buffer>()?;
    module.add_class::<store::Call>()?;
    module.add_class::<store::Calls>()?;
    module.add_class::<replica::Replica>()?;
    module.add_class::<replica::Transfer>()?;
    module.add_class::<scheduler::Scheduler>()?;
    module.add_class::<worker::Worker>()
}
