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

    /// Each replica is a process of `program`, which must call
    /// [`serve_replica`](crate::serve_replica) with the same connectors when given `arguments`.
    #[doc(hidden)]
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
    /// `engine` and `replica`. They move whenever a request ends.
    #[must_use]
    #[doc(hidden)]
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
    ) -> Result<Launched> {
        let launch = || {
            let (ours, theirs) = UnixStream::pair()?;
            let (commands, queue) = mpsc::channel();
            let (writer, reader) = (ours.try_clone()?, ours.try_clone()?);
            let launched = Launched { body: Some(self.start(theirs)?), socket: ours, commands };
            // A frozen replica reads nothing, and must not block the router.
            Builder::new()
                .spawn(move || queue.into_iter().all(|command: Command| send(&writer, &command)))?;
            Builder::new()
                .spawn(move || receive(reader).map(Some).chain([None]).for_each(deliver))?;
            Ok(launched)
        };
        launch().map_err(|cause: io::Error| error!(Unavailable, "cannot start a replica: {cause}"))
    }

    fn start(&self, socket: UnixStream) -> io::Result<Body> {
        let Some((program, arguments)) = &self.program else {
            let registry = self.registry.clone();
            return Builder::new()
                .name("replica".to_owned())
                .spawn(move || super::replica::serve(&socket, &registry))
                .map(Body::Thread);
        };
        let mut command = std::process::Command::new(program);
        // UCX logs to standard output, which is for the report alone.
        command.args(arguments).stdin(OwnedFd::from(socket)).stdout(io::stderr());
        // A run stays on free loopback ports, wherever a real engine here would listen.
        for variable in ["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"] {
            command.env_remove(variable);
        }
        command.env("UCX_NET_DEVICES", "lo").spawn().map(Body::Process)
    }
}

enum Body {
    Thread(JoinHandle<()>),
    Process(Child),
}

/// A running replica. Dropping it ends it, and waits until it has gone.
pub(super) struct Launched {
    body: Option<Body>,
    socket: UnixStream,
    commands: Sender<Command>,
}

impl Launched {
    pub(super) fn send(&self, command: Command) {
        // If it has gone, its reader says so.
        let _ = self.commands.send(command);
    }

    /// Returns when every thread has stopped, or the process has gone.
    pub(super) fn freeze(&self) {
        if let Some(Body::Process(child)) = &self.body
            && kill_process(Pid::from_child(child), Signal::STOP).is_ok()
        {
            // With `NOWAIT` the child is still ours to reap.
            let changes = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ = waitid(WaitId::Pid(Pid::from_child(child)), changes);
        }
    }

    pub(super) fn thaw(&self) {
        if let Some(Body::Process(child)) = &self.body {
            let _ = kill_process(Pid::from_child(child), Signal::CONT);
        }
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        match self.body.take() {
            Some(Body::Process(mut child)) => drop((child.kill(), child.wait())),
            Some(Body::Thread(thread)) => {
                drop((self.socket.shutdown(Shutdown::Both), thread.join()))
            }
            None => {}
        }
    }
}
