//! As much of ZeroMQ's wire protocol, ZMTP 3.0 without security, as a publisher needs.
//!
//! The `zeromq` crate does not fit: when a subscriber stops reading, its PUB socket queues without
//! limit, and its XPUB socket stalls the other subscribers. libzmq would need a C++ build.

use std::io::{Error, ErrorKind, Result};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;
/// Peers send only subscriptions, sequence numbers and handshake commands, which are all short.
const MAX_MESSAGE_BYTES: usize = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) enum Incoming {
    Message(Vec<Vec<u8>>),
    /// A ZMTP command: one byte for the length of its name, the name, and then its data.
    Command(Vec<u8>),
}

pub(crate) struct Connection {
    stream: TcpStream,
    unread: Vec<u8>,
}

fn invalid_data(why: &str) -> Error {
    Error::new(ErrorKind::InvalidData, why)
}

impl Connection {
    /// Does the ZMTP handshake as a socket of type `kind`, such as `PUB`. The peer's type is not
    /// checked here, because a peer of an incompatible type closes the connection itself.
    pub(crate) async fn open(stream: TcpStream, kind: &str) -> Result<Self> {
        stream.set_nodelay(true)?;
        let mut connection = Self { stream, unread: Vec::new() };
        tokio::time::timeout(HANDSHAKE_TIMEOUT, connection.greet(kind)).await??;
        Ok(connection)
    }

    async fn greet(&mut self, kind: &str) -> Result<()> {
        let mut ours = [0; 64];
        (ours[0], ours[9], ours[10]) = (0xff, 0x7f, 3);
        ours[12..16].copy_from_slice(b"NULL");
        self.stream.write_all(&ours).await?;
        let mut theirs = [0; 64];
        self.stream.read_exact(&mut theirs).await?;
        if theirs[0] != 0xff || theirs[10] < 3 || theirs[12..32] != ours[12..32] {
            return Err(invalid_data("it does not speak ZMTP 3 with the NULL mechanism"));
        }
        let length = (kind.len() as u32).to_be_bytes();
        self.command(&[b"\x05READY\x0bSocket-Type", &length[..], kind.as_bytes()].concat()).await?;
        match self.receive().await? {
            Incoming::Command(command) if command.starts_with(b"\x05READY") => Ok(()),
            _ => Err(invalid_data("it did not say that it is ready")),
        }
    }

    /// Reads the next message or command. It is cancel-safe: partial input stays in `unread`.
    pub(crate) async fn receive(&mut self) -> Result<Incoming> {
        loop {
            if let Some((incoming, bytes)) = parse(&self.unread) {
                self.unread.drain(..bytes);
                return Ok(incoming);
            } else if self.unread.len() > MAX_MESSAGE_BYTES {
                return Err(invalid_data("its message is too long"));
            } else if self.stream.read_buf(&mut self.unread).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }

    pub(crate) async fn send(&mut self, frames: &[&[u8]]) -> Result<()> {
        let mut bytes = Vec::new();
        for (count, frame) in (1..).zip(frames) {
            put_frame(&mut bytes, if count < frames.len() { MORE } else { 0 }, frame);
        }
        self.stream.write_all(&bytes).await
    }

    /// Answers a `PING` with a `PONG`. A peer that sends heartbeats disconnects if it gets no
    /// answer.
    pub(crate) async fn answer_if_ping(&mut self, command: &[u8]) -> Result<()> {
        match command.strip_prefix(b"\x04PING").and_then(|ping| ping.get(2..)) {
            Some(context) => self.command(&[b"\x04PONG", context].concat()).await,
            None => Ok(()),
        }
    }

    async fn command(&mut self, command: &[u8]) -> Result<()> {
        let mut bytes = Vec::new();
        put_frame(&mut bytes, COMMAND, command);
        self.stream.write_all(&bytes).await
    }
}

fn put_frame(bytes: &mut Vec<u8>, flags: u8, body: &[u8]) {
    match u8::try_from(body.len()) {
        Ok(length) => bytes.extend([flags, length]),
        Err(_) => bytes.extend([flags | LONG].into_iter().chain((body.len() as u64).to_be_bytes())),
    }
    bytes.extend_from_slice(body);
}

/// Parses the first message or command in `bytes`, and returns it with the number of bytes that it
/// took. `None` if it is incomplete.
fn parse(bytes: &[u8]) -> Option<(Incoming, usize)> {
    let (mut frames, mut rest) = (Vec::new(), bytes);
    loop {
        let (flags, after) = rest.split_first()?;
        let (length, after) = after.split_at_checked(if flags & LONG == 0 { 1 } else { 8 })?;
        let length = length.iter().fold(0, |length, byte| length << 8 | u64::from(*byte));
        let (body, after) = after.split_at_checked(length.try_into().ok()?)?;
        rest = after;
        if flags & COMMAND != 0 {
            return Some((Incoming::Command(body.to_vec()), bytes.len() - rest.len()));
        }
        frames.push(body.to_vec());
        if flags & MORE == 0 {
            return Some((Incoming::Message(frames), bytes.len() - rest.len()));
        }
    }
}
