//! A proxy on loopback that makes a server distant.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const SLOW_DOWN: &str = "HTTP/1.1 503 Slow Down\r\nContent-Length: 36\r\nConnection: close\r\n\r\n\
                         <Error><Code>SlowDown</Code></Error>";

/// What the proxy does, and what it has seen.
#[derive(Default)]
pub(crate) struct Link {
    /// Each answer is this much later.
    pub(crate) delay_ms: AtomicU64,
    /// The most bytes that one connection gets in a second, unless it is 0.
    pub(crate) rate: AtomicU64,
    /// So many more HTTP requests are refused with `SlowDown`.
    pub(crate) slow_downs: AtomicU64,
    /// The most connections that have been open at once.
    pub(crate) most_connections: AtomicU64,
    connections: AtomicU64,
    is_closed: AtomicBool,
}

pub(crate) struct Proxy {
    pub(crate) port: u16,
    pub(crate) link: Arc<Link>,
}

impl Proxy {
    pub(crate) fn to(server_port: u16) -> Self {
        let (listener, link) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Link>::default());
        let proxy = Self { port: listener.local_addr().unwrap().port(), link: link.clone() };
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !link.is_closed.load(Relaxed))
            {
                let link = link.clone();
                thread::spawn(move || link.serve(client, server_port));
            }
        });
        proxy
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.link.is_closed.store(true, Relaxed);
        let _wakes_the_listener = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl Link {
    fn serve(&self, client: TcpStream, server_port: u16) -> std::io::Result<()> {
        let server = TcpStream::connect(("127.0.0.1", server_port))?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        self.most_connections.fetch_max(self.connections.fetch_add(1, Relaxed) + 1, Relaxed);
        let (sender, answers) = mpsc::sync_channel(64);
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = self.pass_requests(&client, &server);
                server.shutdown(Shutdown::Both)
            });
            scope.spawn(|| read_answers(&server, sender));
            let _ = self.pass_answers(answers, &client);
            let _ = client.shutdown(Shutdown::Both);
        });
        self.connections.fetch_sub(1, Relaxed);
        Ok(())
    }

    fn pass_requests(&self, mut client: &TcpStream, mut server: &TcpStream) -> std::io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        while let len @ 1.. = client.read(&mut buffer)? {
            let is_request = buffer.starts_with(b"GET /") || buffer.starts_with(b"PUT /");
            if is_request
                && self
                    .slow_downs
                    .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1))
                    .is_ok()
            {
                client.write_all(SLOW_DOWN.as_bytes())?;
                return std::io::copy(&mut client, &mut std::io::sink()).map(drop);
            }
            server.write_all(&buffer[..len])?;
        }
        Ok(())
    }

    fn pass_answers(
        &self,
        answers: mpsc::Receiver<(Instant, Vec<u8>)>,
        mut client: &TcpStream,
    ) -> std::io::Result<()> {
        let mut due = Instant::now();
        for (arrival, bytes) in answers {
            due = due.max(arrival + Duration::from_millis(self.delay_ms.load(Relaxed)));
            let nanoseconds =
                (bytes.len() as u64 * 1_000_000_000).checked_div(self.rate.load(Relaxed));
            due += Duration::from_nanos(nanoseconds.unwrap_or(0));
            thread::sleep(due.saturating_duration_since(Instant::now()));
            client.write_all(&bytes)?;
        }
        Ok(())
    }
}

fn read_answers(mut server: &TcpStream, answers: mpsc::SyncSender<(Instant, Vec<u8>)>) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(len @ 1..) = server.read(&mut buffer)
        && answers.send((Instant::now(), buffer[..len].to_vec())).is_ok()
    {}
}
