//! The only code that opens sockets and resolves names. Tests and fuzz targets replace it with a
//! network in memory.

// Only the feature `unstable` exports these items.
#![cfg_attr(not(feature = "unstable"), allow(unreachable_pub))]

use std::net::SocketAddr;
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, poll_fn};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Duplex for T {}

/// One end of a connection.
pub type Stream = Box<dyn Duplex>;
/// The connections that a port accepts, each with the address that it comes from.
pub type Incoming = BoxStream<'static, io::Result<(Stream, SocketAddr)>>;

/// A port that is bound, but accepts no connections yet.
pub struct BoundPort {
    /// The port's number.
    pub number: u16,
    /// Starts accepting connections. Unlike binding, this needs a tokio runtime.
    pub listen: Box<dyn FnOnce() -> io::Result<Incoming> + Send + Sync>,
}

/// The network that the handoff's protocol runs on.
#[async_trait]
pub trait Network: fmt::Debug + Send + Sync {
    /// Binds `port`, or a free port if that is 0.
    fn bind(&self, host: &str, port: u16) -> io::Result<BoundPort>;

    /// Opens a connection.
    async fn connect(&self, host: &str, port: u16) -> io::Result<Stream>;

    /// Returns the IP addresses of `host`.
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<String>>;
}

/// The system's TCP and resolver.
#[derive(Debug)]
pub(crate) struct Sockets;

fn without_delay(stream: TcpStream) -> io::Result<Stream> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

/// Without keepalive probes, a connection to a machine that has vanished would stay open for ever.
fn with_keepalive(stream: TcpStream) -> io::Result<TcpStream> {
    const QUIET: Duration = Duration::from_secs(30);
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, QUIET)?;
    sockopt::set_tcp_keepintvl(&stream, QUIET)?;
    Ok(stream)
}

#[async_trait]
impl Network for Sockets {
    fn bind(&self, host: &str, port: u16) -> io::Result<BoundPort> {
        let socket = std::net::TcpListener::bind((host, port))?;
        socket.set_nonblocking(true)?;
        let number = socket.local_addr()?.port();
        let listen = move || {
            let listener = TcpListener::from_std(socket)?;
            let accepted = poll_fn(move |context| listener.poll_accept(context).map(Some));
            let prepare = |(stream, from)| Ok((without_delay(stream)?, from));
            Ok(accepted.map(move |accepted| accepted.and_then(prepare)).boxed())
        };
        Ok(BoundPort { number, listen: Box::new(listen) })
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<Stream> {
        without_delay(with_keepalive(TcpStream::connect((host, port)).await?)?)
    }

    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<String>> {
        let sockets = tokio::net::lookup_host((host, port)).await?;
        Ok(sockets.map(|socket| socket.ip().to_string()).collect())
    }
}
