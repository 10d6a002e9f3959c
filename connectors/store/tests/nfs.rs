//! A directory on a network file system, which fails in calls where a local one does not.
//!
//! This program defines the C library's `close`, `open64`, `pread64` and `statx` itself. They behave
//! as on NFS for files under a folder whose name says so, and pass every other call on to the kernel.
#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs;
use std::path::Path;

use kvrelay::registry::Registry;
use kvrelay_store::{ObjectName, Read};
use kvrelay_testing::{Launcher, RunReport, Scenario};
use pretty_assertions::assert_eq;
use serde_json::json;

const OVER_QUOTA: &str = "over-quota";
const STALE_AT_OPEN: &str = "stale-at-open";
const STALE_AT_READ: &str = "stale-at-read";
const STALE_MOUNT: &str = "stale-mount";
const HUNG: &str = "hung-mount";

fn is_under(folder: &str, fd: c_int) -> bool {
    let path = fs::read_link(format!("/proc/self/fd/{fd}"));
    path.is_ok_and(|path| path.iter().any(|part| part == folder))
}

fn fail_with(error: c_int) -> c_int {
    // SAFETY: the C library gives the address of this thread's `errno`.
    unsafe { *libc::__errno_location() = error };
    -1
}

/// The server refuses the bytes only when the client sends them, which is now.
#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: c_int) -> c_int {
    let is_written = || {
        let file = fs::metadata(format!("/proc/self/fd/{fd}"));
        file.is_ok_and(|file| file.is_file() && file.len() > 1024)
    };
    let refused = is_under(OVER_QUOTA, fd) && is_written();
    // SAFETY: these are the caller's arguments to the same call.
    let result = unsafe { libc::syscall(libc::SYS_close, fd) };
    if refused { fail_with(libc::EDQUOT) } else { result as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller gives a C string.
    let text = unsafe { CStr::from_ptr(path) }.to_string_lossy();
    if text.contains(HUNG) {
        loop {
            std::thread::park();
        }
    }
    if text.contains(STALE_AT_OPEN) && text.ends_with(".kv") {
        return fail_with(libc::ESTALE);
    }
    // SAFETY: these are the caller's arguments to the same call.
    unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path, flags, mode) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pread64(fd: c_int, buffer: *mut c_void, len: usize, offset: i64) -> isize {
    if is_under(STALE_AT_READ, fd) {
        return fail_with(libc::ESTALE) as isize;
    }
    // SAFETY: these are the caller's arguments to the same call.
    unsafe { libc::syscall(libc::SYS_pread64, fd, buffer, len, offset) as isize }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn statx(
    folder: c_int,
    path: *const c_char,
    flags: c_int,
    mask: c_uint,
    out: *mut c_void,
) -> c_int {
    // SAFETY: the caller gives a C string, or null to learn whether the call exists.
    if !path.is_null() && unsafe { CStr::from_ptr(path) }.to_string_lossy().contains(STALE_MOUNT) {
        return fail_with(libc::ESTALE);
    }
    // SAFETY: these are the caller's arguments to the same call.
    unsafe { libc::syscall(libc::SYS_statx, folder, path, flags, mask, out) as c_int }
}

/// Serves a prompt of one chunk twice.
fn serve(store: &Path, max_bytes: Option<u64>) -> RunReport {
    let keys = json!({"url": store, "max_bytes": max_bytes, "lookup_timeout_s": 60});
    let scenario = json!({
        "model": {"name": "dense", "layers": [{"kind": "attention", "kv_heads": 4, "head_dim": 8}]},
        "decode": {"prefix_caching": false, "kv_transfer_config": {"kv_connector": "StoreConnector", "kv_connector_extra_config": keys}},
        "workload": {"requests": vec![json!({"text": 1, "prompt_tokens": 257}); 2]},
    });
    let scenario = Scenario::from_json(&scenario.to_string()).unwrap();
    let launcher = Launcher::threads(Registry::linked().unwrap());
    let report = kvrelay_testing::run(&scenario, &launcher, |_| {}).unwrap();
    assert!(report.is_ok() && report.warnings.is_empty(), "{report:#?}");
    report
}

fn loaded(report: &RunReport) -> u64 {
    report.engines.decode.external_kv_transfer
}

#[test]
fn an_error_at_close_fails_the_save_and_publishes_nothing() {
    for max_bytes in [None, Some(1 << 30)] {
        let root = tempfile::tempdir().unwrap();
        let store = root.path().join(OVER_QUOTA);
        let report = serve(&store, max_bytes);
        let counts = ["objects_written", "jobs_failed"].map(|name| report.counter(name));
        assert_eq!((loaded(&report), counts), (0, [0, 2]));
        let names = |folder: &Path| {
            Vec::from_iter(fs::read_dir(folder).unwrap().map(|child| child.unwrap().file_name()))
        };
        assert_eq!(names(&store), ["incoming"]);
        assert!(names(&store.join("incoming")).iter().all(|name| name == "kvrelay.tally"));
    }
}

#[test]
fn an_object_that_another_client_has_evicted_is_a_miss() {
    for stale in [STALE_AT_OPEN, STALE_AT_READ] {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(loaded(&serve(&root.path().join("sound"), None)), 256);
        fs::rename(root.path().join("sound"), root.path().join(stale)).unwrap();
        let report = serve(&root.path().join(stale), None);
        let counts = ["lookups_failed", "store_errors", "objects_damaged", "objects_written"];
        let counts = counts.map(|name| report.counter(name));
        assert_eq!((loaded(&report), counts), (0, [0, 0, 0, 2]), "{stale}");
    }
}

#[tokio::test]
async fn a_stale_mount_is_an_error_and_no_miss() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join(STALE_MOUNT);
    fs::create_dir_all(folder.join("incoming")).unwrap();
    let store = kvrelay_store::open(folder.to_str().unwrap()).unwrap();
    let read = Read::new(ObjectName::from_bytes([7; 32]), 0..1);
    let error = store.get(&[read]).await.unwrap_err().to_string();
    assert!(error.contains("Stale"), "{error}");
}

#[test]
fn a_mount_that_hangs_does_not_stop_start_up() {
    let root = tempfile::tempdir().unwrap();
    kvrelay_store::open(root.path().join(HUNG).to_str().unwrap()).unwrap();
}
