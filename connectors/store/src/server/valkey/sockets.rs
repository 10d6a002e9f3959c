//! Connections of our own for a load's large reads, from one server without TLS.
//!
//! The client library copies each reply into newly allocated memory, and faulting those pages in
//! costs more than the transfer. These connections read into one reused buffer instead. They report
//! no fault: a read that they fail to answer is retried through the client library.

use std::io::{self, ErrorKind};

use parking_lot::Mutex;
use redis::{ConnectionAddr, Pipeline, pipe};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::settings::Settings;
use crate::delivery::INLINE_BYTES;
use crate::{Delivery, Read};

/// Smaller reads go through the client library, because the allocator reuses memory for them
/// anyway.
const LEAST_BYTES: u64 = 128 << 10;
/// With two reads in flight, the server prepares one reply while the previous one is checked and
/// copied.
const READS_AT_ONCE: usize = 2;
/// Enough for a sign, any number and the line's end.
const LINE_BYTES: u64 = 32;

/// A pool of plain TCP connections to one server.
pub(super) struct Sockets {
    address: (String, u16),
    login: Pipeline,
    idle: Mutex<Vec<Socket>>,
}

impl Sockets {
    pub(super) fn new(settings: &Settings) -> Option<Self> {
        let node = settings.nodes.first().filter(|_| !settings.cluster)?;
        let ConnectionAddr::Tcp(host, port) = node.addr() else { return None };
        let (user, mut login) = (node.redis_settings(), pipe());
        if let Some(password) = user.password() {
            login.cmd("AUTH").arg(user.username()).arg(password);
        }
        if user.db() != 0 {
            login.cmd("SELECT").arg(user.db());
        }
        Some(Self { address: (host.clone(), *port), login, idle: Mutex::default() })
    }

    /// Answers the delivery's reads, unless their size does not suit these connections. `read_commands`
    /// returns the three commands for a read, whose replies are a flag, the bytes and a flag.
    pub(super) async fn answer(
        &self,
        delivery: &mut Delivery,
        read_commands: impl Fn(&Read) -> Pipeline,
    ) -> io::Result<()> {
        let largest = delivery.reads().iter().map(Read::most_bytes).max().unwrap_or(0);
        if !(LEAST_BYTES..=INLINE_BYTES).contains(&largest) {
            return Ok(());
        }
        let (idle, mut guard) = (self.idle.lock().pop(), CloseIdleGuard(Some(self)));
        let mut socket = match idle {
            Some(socket) => socket,
            None => self.connect().await?,
        };
        let (mut asked, mut has_all) = (0, true);
        while !delivery.reads().is_empty() {
            let due = delivery.reads().iter().take(READS_AT_ONCE).skip(asked);
            let commands =
                Vec::from_iter(due.map(|read| read_commands(read).get_packed_pipeline()));
            socket.stream.write_all(&commands.concat()).await?;
            asked = asked + commands.len() - 1;
            let bytes = socket.next_answer(largest).await?;
            has_all &= bytes.is_some();
            delivery.answer(bytes);
            // Lookups may share this thread.
            tokio::task::yield_now().await;
        }
        // Keep the socket only if every object was found. After a failover, the client library may
        // have moved to a server that has what this one lacks.
        if asked == 0 && has_all {
            guard.0 = None;
            self.idle.lock().push(socket);
        }
        Ok(())
    }

    async fn connect(&self) -> io::Result<Socket> {
        let stream = TcpStream::connect((self.address.0.as_str(), self.address.1)).await?;
        stream.set_nodelay(true)?;
        let mut socket = Socket { stream: BufReader::new(stream), buffer: Vec::new() };
        socket.stream.write_all(&self.login.get_packed_pipeline()).await?;
        for _ in 0..self.login.len() {
            socket.line('+').await?;
        }
        Ok(socket)
    }
}

/// Unless it is disarmed, dropping this guard closes the idle sockets. If one socket has failed or
/// hung, the others probably will too, and each would cost a load.
struct CloseIdleGuard<'a>(Option<&'a Sockets>);

impl Drop for CloseIdleGuard<'_> {
    fn drop(&mut self) {
        if let Some(sockets) = self.0 {
            sockets.idle.lock().clear();
        }
    }
}

struct Socket {
    stream: BufReader<TcpStream>,
    buffer: Vec<u8>,
}

impl Socket {
    async fn next_answer(&mut self, most: u64) -> io::Result<Option<&[u8]>> {
        let before = self.number(':', 1).await?;
        let len = self.number('$', most).await? as usize;
        self.buffer.resize(self.buffer.len().max(len + 2), 0);
        self.stream.read_exact(&mut self.buffer[..len + 2]).await?;
        let after = self.number(':', 1).await?;
        Ok(super::exists(before == 1, len, after == 1).then_some(&self.buffer[..len]))
    }

    async fn number(&mut self, sign: char, most: u64) -> io::Result<u64> {
        let number = self.line(sign).await?.parse::<u64>().ok();
        number.filter(|number| *number <= most).ok_or(ErrorKind::InvalidData.into())
    }

    /// What is between `sign` and the line's end. The error never quotes the server.
    async fn line(&mut self, sign: char) -> io::Result<String> {
        let mut line = String::new();
        (&mut self.stream).take(LINE_BYTES).read_line(&mut line).await?;
        let text = line.strip_prefix(sign).and_then(|text| text.strip_suffix("\r\n"));
        text.map(str::to_owned).ok_or(ErrorKind::InvalidData.into())
    }
}
