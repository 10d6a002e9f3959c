//! Every call to CUDA's driver. Each handle keeps its context alive, and frees itself.

#![allow(unsafe_code)]

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), sys::$function($($argument),*) as u32)
    };
}

mod context;
mod function;
mod library;
mod memory;
mod stream;

pub(crate) use context::Context;
pub(crate) use function::Function;
use kvrelay_core::{Result, error};
pub(crate) use memory::{Pinned, Registration, Vram};
pub(crate) use stream::{Event, Stream};

/// A `CUresult` as a number, since a newer driver has codes that `cudarc`'s enum lacks.
fn check(function: &str, code: u32) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    Err(match library::error_name(code) {
        Some(name) => error!(Unavailable, "{function} failed with {name}"),
        None => error!(Unavailable, "{function} failed with CUDA error {code}"),
    })
}
