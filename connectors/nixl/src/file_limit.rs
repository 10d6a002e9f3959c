//! Checks for free file descriptors, because UCX aborts the process if it runs out as it starts.

use kvrelay_core::{Result, ensure, error};
use rustix::process::{Resource, getrlimit};

/// UCX opens about 15 on loopback, and several more for each network device.
const NEEDED: u64 = 64;
/// Each posting thread has a UCX worker of its own.
const NEEDED_PER_THREAD: u64 = 32;

pub(crate) fn check_enough_are_free(threads: u64) -> Result<()> {
    let needed = threads.saturating_mul(NEEDED_PER_THREAD).saturating_add(NEEDED);
    let Some(limit) = getrlimit(Resource::Nofile).current else { return Ok(()) };
    let open = std::fs::read_dir("/proc/self/fd").map_err(|cause| {
        error!(Unavailable, "cannot count the open files, of which `ulimit -n` allows {limit}")
            .with_source(cause)
    })?;
    let free = limit.saturating_sub(open.count() as u64);
    ensure!(
        free >= needed,
        Unavailable,
        "NIXL needs {needed} free file descriptors to start, and this process has {free} left of \
         {limit}: raise `ulimit -n`"
    );
    Ok(())
}
