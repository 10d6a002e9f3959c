//! Starts replicas, as processes or as threads, and ends them.

use std::ffi::OsString;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Child;
use std::sync::mpsc::{self, Sender};
use std::thread::{Builder, JoinHandle};

use kvrelay::registry::Registry;
use kvrelay::{Result, error};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::protocol::{Command, Event, receive, send};

/// How a [`run`](crate::run) starts its replicas.
#[derive(Clone, Debug)]
pub struct Launcher {
    pub(super) registry: Registry,
    pub(super) metrics: bool,
    program: Option<(PathBuf, Vec<OsString>)>,
}

impl Launcher {
    /// Each replica is a thread of this process, with the connectors of `registry`. Such a run
    /// cannot have faults: those need `kvrelay run`, whose replicas are processes.
    pub fn threads(registry: Registry) -> Self {
        Self { registry, metrics: false, program: None }
    }

    /// Each replica is a process of `program`, started with `arguments`. The program must then call
    /// [`serve_replica`](crate::serve_replica) with the same connectors as `registry` has.
    pub fn processes(
        registry: Registry,
        program: impl Into<PathBuf>,
        arguments: impl IntoIterator<Item: Into<OsString>>,
    ) -> Self {
        Self {
            registry,
            metrics: false,
            program: Some((program.into(), arguments.into_iter().map(Into::into).collect())),
        }
    }

    /// Passes every replica's metrics on to this process's `metrics` recorder, with the labels
    /// `engine` and `replica`. They are updated whenever a request ends.
    #[must_use]
    pub fn with_metrics(self) -> Self {
        Self { metrics: true, ..self }
    }

    pub(super) fn starts_processes(&self) -> bool {
        self.program.is_some()
    }

    /// `deliver` is given each event, and `None` when the replica has gone.
    pub(super) fn launch(
        &self,
        deliver: impl Fn(Option<Event>) + Send + 'static,
    ) -> Result<ReplicaHandle> {
        let launch = || {
            let (ours, theirs) = UnixStream::pair()?;
            let (commands, queue) = mpsc::channel::<Command>();
            let (writer, reader) = (ours.try_clone()?, ours.try_clone()?);
            let launched =
                ReplicaHandle { execution: Some(self.start(theirs)?), socket: ours, commands };
            // A frozen replica reads nothing, and must not block the router.
            Builder::new().spawn(move || {
                while let Ok(command) = queue.recv()
                    && send(&writer, &command)
                {}
            })?;
            Builder::new().spawn(move || {
                for event in receive(reader) {
                    deliver(Some(event));
                }
                deliver(None);
            })?;
            Ok(launched)
        };
        launch().map_err(|cause: io::Error| {
            error!(Unavailable, "cannot start a replica").with_source(cause)
        })
    }

    fn start(&self, socket: UnixStream) -> io::Result<Execution> {
        let Some((program, arguments)) = &self.program else {
            let registry = self.registry.clone();
            return Builder::new()
                .name("replica".to_owned())
                .spawn(move || super::replica::serve(&socket, &registry))
                .map(Execution::Thread);
        };
        let mut command = std::process::Command::new(program);
        // UCX logs to standard output, which is for the report alone.
        command.args(arguments).stdin(OwnedFd::from(socket)).stdout(io::stderr());
        // A run stays on free loopback ports, wherever a real engine here would listen.
        for variable in ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"] {
            command.env_remove(variable);
        }
        command.env("UCX_NET_DEVICES", "lo").spawn().map(Execution::Process)
    }
}

enum Execution {
    Thread(JoinHandle<()>),
    Process(Child),
}

/// A running replica. Dropping it ends it, and waits until it has gone.
pub(super) struct ReplicaHandle {
    execution: Option<Execution>,
    socket: UnixStream,
    commands: Sender<Command>,
}

impl ReplicaHandle {
    pub(super) fn send(&self, command: Command) {
        // If the replica has gone, the thread that reads its events reports that.
        let _ = self.commands.send(command);
    }

    /// Returns when every thread has stopped, or the process has gone.
    pub(super) fn freeze(&self) {
        if let Some(Execution::Process(child)) = &self.execution
            && kill_process(Pid::from_child(child), Signal::STOP).is_ok()
        {
            // With `NOWAIT` the child is still ours to reap.
            let changes = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ = waitid(WaitId::Pid(Pid::from_child(child)), changes);
        }
    }

    pub(super) fn thaw(&self) {
        if let Some(Execution::Process(child)) = &self.execution {
            let _ = kill_process(Pid::from_child(child), Signal::CONT);
        }
    }
}

impl Drop for ReplicaHandle {
    fn drop(&mut self) {
        match self.execution.take() {
            Some(Execution::Process(mut child)) => {
                let _ = child.kill();
                let _ = child.wait();
            }
            Some(Execution::Thread(thread)) => {
                let _ = self.socket.shutdown(Shutdown::Both);
                let _ = thread.join();
            }
            None => {}
        }
    }
}
