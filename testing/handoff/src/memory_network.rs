//! A network inside the process. Whatever address it is given, it opens no socket.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::poll_fn;
use kvrelay_handoff::unstable::{BoundPort, Network, Stream};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

const FIRST_FREE_PORT: u16 = 1000;
const WINDOW_BYTES: usize = 64 << 10;

/// A network of one machine, to which every host name and address leads.
#[derive(Debug, Default)]
pub struct MemoryNetwork {
    ports: Mutex<HashMap<u16, UnboundedSender<io::Result<Stream>>>>,
    dialled: Mutex<Vec<(String, u16)>>,
    /// Each open end of a connection holds a clone of one of these.
    client_ends: Arc<()>,
    server_ends: Arc<()>,
}

impl MemoryNetwork {
    /// Every host and port that was connected to or resolved since the last call.
    pub fn take_dialled(&self) -> Vec<(String, u16)> {
        std::mem::take(&mut self.dialled.lock())
    }

    /// The number of connections that the side which opened them has not closed.
    pub fn open_client_ends(&self) -> usize {
        Arc::strong_count(&self.client_ends) - 1
    }

    /// The number of connections that the side which accepted them has not closed.
    pub fn open_server_ends(&self) -> usize {
        Arc::strong_count(&self.server_ends) - 1
    }

    /// Makes one `accept` on `port` fail, as it does when a process is out of file descriptors.
    pub fn fail_an_accept(&self, port: u16) {
        self.ports.lock()[&port].send(Err(io::Error::other("too many open files"))).unwrap();
    }
}

#[async_trait]
impl Network for MemoryNetwork {
    fn bind(&self, _: &str, port: u16) -> io::Result<BoundPort> {
        let mut ports = self.ports.lock();
        let mut wanted = if port == 0 { FIRST_FREE_PORT..=u16::MAX } else { port..=port };
        let number = wanted.find(|port| ports.get(port).is_none_or(UnboundedSender::is_closed));
        let number = number.ok_or(ErrorKind::AddrInUse)?;
        let (sender, mut queue) = unbounded_channel();
        ports.insert(number, sender);
        let from = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
        let incoming =
            poll_fn(move |context| queue.poll_recv(context)).map(move |stream| Ok((stream?, from)));
        Ok(BoundPort { number, listen: Box::new(|| Ok(incoming.boxed())) })
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<Stream> {
        self.dialled.lock().push((host.to_owned(), port));
        let (client, server) = tokio::io::duplex(WINDOW_BYTES);
        let server = Box::new(CountedEnd { stream: server, _count: self.server_ends.clone() });
        let queued = self.ports.lock().get(&port).and_then(|port| port.send(Ok(server)).ok());
        queued.ok_or(ErrorKind::ConnectionRefused)?;
        Ok(Box::new(CountedEnd { stream: client, _count: self.client_ends.clone() }))
    }

    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<String>> {
        self.dialled.lock().push((host.to_owned(), port));
        Ok(vec![host.to_owned()])
    }
}

struct CountedEnd {
    stream: DuplexStream,
    _count: Arc<()>,
}

impl AsyncRead for CountedEnd {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for CountedEnd {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
