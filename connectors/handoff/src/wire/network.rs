//! The only code that opens sockets and resolves names, so that tests and fuzzers can do neither.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{BoxStream, poll_fn};
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use super::limits::MAX_CONNECTIONS;
use super::{Address, Strangers};

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Duplex for T {}

pub(crate) type Stream = Box<dyn Duplex>;
pub(crate) type Incoming = BoxStream<'static, io::Result<(Stream, SocketAddr)>>;

/// A bound port. Binding needs no runtime, and listening does.
pub(crate) struct Port {
    pub(crate) number: u16,
    pub(crate) listen: Box<dyn FnOnce() -> io::Result<Incoming> + Send + Sync>,
}

#[async_trait]
pub(crate) trait Network: fmt::Debug + Send + Sync {
    /// Port 0 takes a free one.
    fn bind(&self, host: &str, port: u16) -> io::Result<Port>;

    async fn connect(&self, address: &Address) -> io::Result<Stream>;

    async fn resolve(&self, name: &Address) -> io::Result<Vec<Address>>;

    fn strangers(&self) -> &Strangers;
}

/// The system's TCP and resolver.
#[derive(Debug)]
pub(crate) struct Sockets;

fn without_delay(stream: TcpStream) -> io::Result<Stream> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

/// Without probes, a connection to a machine that has vanished would stay open for good.
fn with_keepalive(stream: TcpStream) -> io::Result<TcpStream> {
    const QUIET: Duration = Duration::from_secs(30);
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, QUIET)?;
    sockopt::set_tcp_keepintvl(&stream, QUIET)?;
    Ok(stream)
}

#[async_trait]
impl Network for Sockets {
    fn strangers(&self) -> &Strangers {
        static STRANGERS: LazyLock<Strangers> = LazyLock::new(|| {
            let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            Strangers::with_room_for((descriptors / 4).min(MAX_CONNECTIONS as u64) as usize)
        });
        &STRANGERS
    }

    fn bind(&self, host: &str, port: u16) -> io::Result<Port> {
        let socket = std::net::TcpListener::bind((host, port))?;
        socket.set_nonblocking(true)?;
        let number = socket.local_addr()?.port();
        let listen = move || {
            let listener = TcpListener::from_std(socket)?;
            let accepted = poll_fn(move |context| listener.poll_accept(context).map(Some));
            let prepare = |(stream, from)| Ok((without_delay(stream)?, from));
            Ok(accepted.map(move |accepted| accepted.and_then(prepare)).boxed())
        };
        Ok(Port { number, listen: Box::new(listen) })
    }

    async fn connect(&self, Address { host, port }: &Address) -> io::Result<Stream> {
        without_delay(with_keepalive(TcpStream::connect((host.as_str(), *port)).await?)?)
    }

    async fn resolve(&self, Address { host, port }: &Address) -> io::Result<Vec<Address>> {
        let sockets = tokio::net::lookup_host((host.as_str(), *port)).await?;
        Ok(sockets.map(|socket| Address { host: socket.ip().to_string(), port: *port }).collect())
    }
}
