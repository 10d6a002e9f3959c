//! A network inside the process. Whatever address it is given, nothing leaves.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::poll_fn;
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::wire::network::{Network, Port, Stream};
use crate::wire::{Address, Strangers};

const FIRST_FREE_PORT: u16 = 1000;
const WINDOW_BYTES: usize = 64 << 10;

/// One machine, which has every name and address.
#[derive(Debug, Default)]
pub(crate) struct MemoryNetwork {
    ports: Mutex<HashMap<u16, UnboundedSender<io::Result<DuplexStream>>>>,
    dialled: Mutex<Vec<Address>>,
    strangers: Strangers,
}

impl MemoryNetwork {
    /// Every address that was dialled or resolved since the last call.
    pub(crate) fn take_dialled(&self) -> Vec<Address> {
        std::mem::take(&mut self.dialled.lock())
    }

    #[cfg(test)]
    pub(crate) fn fail_an_accept(&self, port: u16) {
        self.ports.lock()[&port].send(Err(io::Error::other("too many open files"))).unwrap();
    }
}

#[async_trait]
impl Network for MemoryNetwork {
    fn strangers(&self) -> &Strangers {
        &self.strangers
    }

    fn bind(&self, _: &str, port: u16) -> io::Result<Port> {
        let mut ports = self.ports.lock();
        let mut wanted = if port == 0 { FIRST_FREE_PORT..=u16::MAX } else { port..=port };
        let number = wanted.find(|port| ports.get(port).is_none_or(UnboundedSender::is_closed));
        let number = number.ok_or(ErrorKind::AddrInUse)?;
        let (sender, mut queue) = unbounded_channel();
        ports.insert(number, sender);
        let from = SocketAddr::from((Ipv4Addr::LOCALHOST, 1));
        let incoming = poll_fn(move |context| queue.poll_recv(context))
            .map(move |stream| Ok((Box::new(stream?) as Stream, from)));
        Ok(Port { number, listen: Box::new(|| Ok(incoming.boxed())) })
    }

    async fn connect(&self, address: &Address) -> io::Result<Stream> {
        self.dialled.lock().push(address.clone());
        let (ours, theirs) = tokio::io::duplex(WINDOW_BYTES);
        let queued =
            self.ports.lock().get(&address.port).and_then(|port| port.send(Ok(theirs)).ok());
        queued.ok_or(ErrorKind::ConnectionRefused)?;
        Ok(Box::new(ours))
    }

    async fn resolve(&self, name: &Address) -> io::Result<Vec<Address>> {
        self.dialled.lock().push(name.clone());
        Ok(vec![name.clone()])
    }
}
