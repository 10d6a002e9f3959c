//! Loads the NIXL library before `nixl-sys` tries to, because `nixl-sys` aborts the process if the
//! library or one of its symbols is missing.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use kvrelay_core::{Result, ensure, error};
use libloading::Library;
use parking_lot::Mutex;

const FILE_NAME: &str = "libnixl_capi.so";
const VARIABLE: &str = "KVRELAY_NIXL_LIBRARY";

/// Every NIXL function that this crate calls, without the prefix `nixl_capi_`.
const FUNCTIONS: &str = "create_configured_agent destroy_agent get_local_md load_remote_md invalidate_remote_md \
    check_remote_md get_plugin_params destroy_mem_list destroy_params params_add create_backend destroy_backend \
    create_opt_args destroy_opt_args create_reg_dlist destroy_reg_dlist reg_dlist_add_desc \
    reg_dlist_clear register_mem deregister_mem create_xfer_dlist destroy_xfer_dlist \
    xfer_dlist_add_desc xfer_dlist_clear create_xfer_req post_xfer_req get_xfer_status \
    release_xfer_req destroy_xfer_req";

/// Loads the library from `configured`, or else from the path in [`VARIABLE`], or else from the
/// system's search path. A process can have only one NIXL, so after one success later calls do
/// nothing.
pub(crate) fn load(configured: Option<&Path>) -> Result<()> {
    static LOADED: Mutex<bool> = Mutex::new(false);
    let mut loaded = LOADED.lock();
    if *loaded {
        return Ok(());
    }
    let named = configured
        .map(PathBuf::from)
        .or_else(|| std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from));
    let path = named.map_or(OsString::from(FILE_NAME), |path| {
        if path.is_dir() { path.join(FILE_NAME) } else { path }.into()
    });
    let library = open(&path).map_err(|cause| {
        error!(
            Config,
            "cannot load NIXL. Install it with `pip install --no-deps --target DIR nixl-cu12==1.5.1` and set {VARIABLE} (or \
             library_path) to DIR/.nixl_cu12.mesonpy.libs/{FILE_NAME}. In a checkout, `scripts/setup` and `. scripts/env` do both. \
             The cause"
        )
        .with_source(cause)
    })?;
    // Never unload the library: `nixl-sys` finds the loaded copy by its soname, and keeps pointers
    // into it.
    std::mem::forget(library);
    ensure!(
        !nixl_sys::is_stub(),
        Config,
        "{} is loaded, but not under the name {FILE_NAME}",
        path.display()
    );
    *loaded = true;
    Ok(())
}

fn open(path: &OsString) -> Result<Library, libloading::Error> {
    // SAFETY: loading runs the library's initialisers, and the operator has named it as NIXL.
    let library = unsafe { Library::new(path) }?;
    for function in FUNCTIONS.split_whitespace() {
        // SAFETY: the symbol is only looked for, and never called under this type.
        unsafe { library.get::<*const ()>(format!("nixl_capi_{function}").as_bytes()) }?;
    }
    Ok(library)
}
