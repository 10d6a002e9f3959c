//! A server's process, with a folder of its own. It is killed when it is dropped.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(120);

/// It is below the ports that the kernel gives to clients, so it stays free through a restart.
pub(crate) fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..30_000).into());
    let ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    ports.take(100).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// The first of `names` that `scripts/setup` has installed, or else that is on the path.
pub(super) fn program(names: &[&str]) -> PathBuf {
    let lists = ["KVRELAY_SERVERS", "PATH"].map(|name| std::env::var_os(name).unwrap_or_default());
    let folders = lists.iter().flat_map(std::env::split_paths);
    let mut paths = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
    let found = paths.find(|path| path.is_file());
    found
        .unwrap_or_else(|| panic!("{} is missing: run scripts/setup and `. scripts/env`", names[0]))
}

pub(crate) struct Process {
    command: Command,
    child: Child,
    folder: TempDir,
}

impl Process {
    pub(super) fn start(mut command: Command, folder: TempDir) -> Self {
        let log = File::create(folder.path().join("log")).unwrap();
        command.current_dir(&folder).stdin(Stdio::null());
        command.stdout(log.try_clone().unwrap()).stderr(log);
        Self { child: command.spawn().unwrap(), command, folder }
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(super) fn wait_until(&mut self, mut ready: impl FnMut() -> bool) {
        let started = Instant::now();
        while !ready() {
            assert!(
                self.child.try_wait().unwrap().is_none() && started.elapsed() < PATIENCE,
                "{:?} did not start:\n{}",
                self.command,
                fs::read_to_string(self.folder().join("log")).unwrap_or_default()
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// On the same ports, with the files that it left.
    pub(crate) fn start_again(&mut self) {
        self.kill();
        self.child = self.command.spawn().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
