//! Compiles `libcuda.rs` with the kernel's source, for the tests here and those of the command.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// A folder with the stand-in as `libcuda.so`. Each test program has its own.
pub(crate) fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let name = concat!("cuda-stand-in-", env!("CARGO_PKG_NAME"));
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        // Tests may run in several processes, so the library gets its name only when it is whole.
        let scratch = folder.join(std::process::id().to_string());
        std::fs::create_dir_all(&scratch).unwrap();
        std::fs::write(scratch.join("cuda.rs"), include_str!("libcuda.rs")).unwrap();
        std::fs::write(scratch.join("copy.cu"), include_str!("../../src/kernel/copy.cu")).unwrap();
        std::fs::write(scratch.join("kernel.cc"), include_str!("kernel_on_host.cc")).unwrap();
        let options = ["-std=c++17", "-O2", "-fPIC", "-fno-exceptions", "-fno-strict-aliasing"];
        let compiled = Command::new("c++")
            .args(options)
            .args(["-c", "kernel.cc"])
            .current_dir(&scratch)
            .status();
        assert!(compiled.unwrap().success(), "the kernel does not compile for the host");
        let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "--crate-type=cdylib", "-Copt-level=1", "--out-dir"]);
        rustc.arg(&scratch).arg("-Clink-arg=-Wl,-soname,libcuda.so").arg(scratch.join("cuda.rs"));
        rustc.arg(format!("-Clink-arg={}", scratch.join("kernel.o").display()));
        assert!(rustc.status().unwrap().success(), "the stand-in driver does not compile");
        std::fs::rename(scratch.join("libcuda.so"), folder.join("libcuda.so")).unwrap();
        std::fs::remove_dir_all(scratch).unwrap();
        folder
    })
}
