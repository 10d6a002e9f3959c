//! A store's server on loopback, which ends with the row.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::Outcome;

pub(super) struct Server {
    process: Child,
    pub(super) port: u16,
}

impl Server {
    /// `configure` gets the port that the server is to listen on.
    pub(super) fn start(name: &str, configure: impl FnOnce(&mut Command, u16)) -> Outcome<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let installed =
            Path::new(&std::env::var_os("KVRELAY_SERVERS").unwrap_or_default()).join(name);
        let mut command = Command::new(if installed.is_file() { installed } else { name.into() });
        configure(command.stdout(Stdio::null()), port);
        let process = command.spawn().map_err(|cause| format!("cannot start {name}: {cause}"))?;
        let mut server = Self { process, port };
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            if let Some(status) = server.process.try_wait()? {
                return Err(format!("{name} has ended with {status}").into());
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _already_ended = self.process.kill().and_then(|()| self.process.wait());
    }
}
