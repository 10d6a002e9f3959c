//! Valkey or Redis, alone and as a cluster of three.

use std::process::Command;

use redis::{FromRedisValue, RedisResult};

use super::process::program;
use super::{Certificates, Process, SECRET, SECRET_IN_URL, Server, free_port};

pub(crate) struct Valkey {
    process: Process,
    pub(crate) port: u16,
    locked: bool,
}

impl Valkey {
    pub(crate) fn start() -> Self {
        Self::with(false, &[])
    }

    pub(crate) fn with_password() -> Self {
        Self::with(true, &[])
    }

    /// It has a password, and wants a client's certificate on the port that is returned.
    pub(crate) fn with_tls(certificates: &Certificates) -> (Self, u16) {
        let port = free_port();
        (Self::with(true, &tls(certificates, port)), port)
    }

    fn with(locked: bool, settings: &[(&str, String)]) -> Self {
        let (mut command, port) =
            (Command::new(program(&["valkey-server", "redis-server"])), free_port());
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
        command.args(["--requirepass", if locked { SECRET } else { "" }]);
        for (name, value) in settings {
            command.arg(format!("--{name}")).arg(value);
        }
        let process = Process::start(command, tempfile::tempdir().unwrap());
        let mut server = Self { process, port, locked };
        server.wait_until_ready();
        server
    }

    /// Runs `command`, whose words are between spaces.
    pub(crate) fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        ask(&self.address(), command).unwrap()
    }

    /// Runs many commands in one pipeline.
    pub(crate) fn ask_all(&self, commands: impl Iterator<Item = String>) {
        let mut pipeline = redis::pipe();
        for command in commands {
            pipeline.add_command(redis::Cmd::new()).arg(command.split(' ').collect::<Vec<_>>());
        }
        let client = redis::Client::open(self.address()).unwrap();
        pipeline.exec(&mut client.get_connection().unwrap()).unwrap();
    }

    fn address(&self) -> String {
        let login = if self.locked { format!(":{SECRET_IN_URL}@") } else { String::new() };
        format!("redis://{login}127.0.0.1:{}", self.port)
    }
}

fn tls(certificates: &Certificates, port: u16) -> Vec<(&'static str, String)> {
    let files = ["tls-ca-cert-file", "tls-cert-file", "tls-key-file"].into_iter();
    files.zip(certificates.files()).chain([("tls-port", port.to_string())]).collect()
}

fn ask<T: FromRedisValue>(address: &str, command: &str) -> RedisResult<T> {
    let mut connection = redis::Client::open(address)?.get_connection()?;
    redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut connection)
}

impl Server for Valkey {
    fn url(&self, prefix: &str) -> String {
        format!("{}?prefix={prefix}:", self.address())
    }

    fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    fn wait_until_ready(&mut self) {
        let address = self.address();
        self.process.wait_until(|| ask::<()>(&address, "PING").is_ok());
    }
}

/// Its nodes have a password.
pub(crate) struct Cluster {
    pub(crate) nodes: Vec<Valkey>,
    /// The URL, without a prefix.
    address: String,
}

impl Cluster {
    pub(crate) fn start() -> Self {
        Self::with(None)
    }

    pub(crate) fn with(certificates: Option<&Certificates>) -> Self {
        let (mut nodes, mut hosts, mut meetings) = (Vec::new(), Vec::new(), Vec::new());
        for (index, slots) in ["0 5000", "5001 11000", "11001 16383"].into_iter().enumerate() {
            let (bus, tls_port) = (free_port(), free_port());
            let mut settings =
                vec![("cluster-enabled", "yes".into()), ("cluster-port", bus.to_string())];
            if let Some(certificates) = certificates {
                settings.extend(tls(certificates, tls_port));
                settings.push(("tls-cluster", "yes".into()));
            }
            let node = Valkey::with(true, &settings);
            node.ask::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
            node.ask::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            meetings.iter().for_each(|meeting: &String| node.ask::<()>(meeting));
            let port = if certificates.is_some() { tls_port } else { node.port };
            meetings.push(format!("CLUSTER MEET 127.0.0.1 {port} {bus}"));
            hosts.push(format!("127.0.0.1:{port}"));
            nodes.push(node);
        }
        // The client must find the third node by itself.
        let place = format!(":{SECRET_IN_URL}@{}?cluster=true", hosts[..2].join(","));
        let address = match certificates.map(Certificates::files) {
            Some([ca, cert, key]) => {
                format!("valkeys://{place}&ca_file={ca}&cert_file={cert}&key_file={key}")
            }
            None => format!("valkey://{place}"),
        };
        let mut cluster = Self { nodes, address };
        cluster.wait_until_ready();
        cluster
    }
}

impl Server for Cluster {
    fn url(&self, prefix: &str) -> String {
        format!("{}&prefix={prefix}:", self.address)
    }

    fn process(&mut self) -> &mut Process {
        &mut self.nodes[0].process
    }

    fn wait_until_ready(&mut self) {
        for node in &mut self.nodes {
            let address = node.address();
            let info = || ask::<String>(&address, "CLUSTER INFO").unwrap_or_default();
            node.process.wait_until(|| info().contains("cluster_state:ok"));
        }
    }
}
