//! Serves a run's metrics for Prometheus. The exporter's own listener cannot say when the final
//! figures have been fetched, and would bring a whole HTTP stack.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use kvrelay::{Result, error};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

/// Every histogram measures seconds.
const BUCKETS: [f64; 13] =
    [1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0];
const MAX_REQUEST_BYTES: u64 = 16 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Server {
    run_is_over: Arc<AtomicBool>,
    final_scrapes: Receiver<()>,
}

impl Server {
    /// Becomes the process's recorder. `address` is a host's name or IP address, and a port.
    pub(crate) fn start(address: &str) -> Result<Self> {
        let refusal = |cause: Box<dyn std::error::Error + Send + Sync>| {
            error!(Config, "--metrics: cannot serve on {address}").with_source(cause)
        };
        let resolved = address.to_socket_addrs().map_err(|cause| {
            refusal(format!("{cause}. Give HOST:PORT, as in localhost:9400").into())
        })?;
        // Only one address of a name is bound, and a scraper is more likely to reach the IPv4 one.
        let mut resolved: Vec<_> = resolved.collect();
        resolved.sort_by_key(SocketAddr::is_ipv6);
        let first = resolved.first().ok_or_else(|| refusal("the name has no address".into()))?;
        let listener = TcpListener::bind(first).map_err(|cause| refusal(cause.into()))?;
        let bound = listener.local_addr().map_err(|cause| refusal(cause.into()))?;
        let metrics = PrometheusBuilder::new()
            .set_buckets(&BUCKETS)
            .and_then(PrometheusBuilder::install_recorder)
            .map_err(|cause| refusal(cause.into()))?;
        let (run_is_over, (scraped, final_scrapes)) =
            (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let is_over = run_is_over.clone();
        let serve = move || {
            for client in listener.incoming().flatten() {
                if answer(&client, &metrics, &is_over).is_ok_and(|was_final| was_final) {
                    let _ = scraped.send(());
                }
            }
        };
        std::thread::Builder::new().spawn(serve).map_err(|cause| refusal(cause.into()))?;
        eprintln!("metrics: http://{bound}/metrics");
        Ok(Self { run_is_over, final_scrapes })
    }

    /// From now on the figures are final.
    pub(crate) fn run_has_ended(&self) {
        self.run_is_over.store(true, Ordering::Release);
    }

    pub(crate) fn await_final_scrape(&self, within: Duration) {
        if !within.is_zero() {
            eprintln!("metrics: waiting up to {} s for a last scrape", within.as_secs_f64());
            if self.final_scrapes.recv_timeout(within).is_err() {
                eprintln!("warning: nobody fetched the final metrics");
            }
        }
    }
}

/// Answers one HTTP request. Returns whether the client got the final figures.
fn answer(
    mut client: &TcpStream,
    metrics: &PrometheusHandle,
    run_is_over: &AtomicBool,
) -> io::Result<bool> {
    client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let mut lines = BufReader::new(client.take(MAX_REQUEST_BYTES)).lines();
    let request = lines.next().transpose()?.unwrap_or_default();
    // Closing with headers unread would reset the connection.
    while lines.next().transpose()?.is_some_and(|header| !header.is_empty()) {}

    let is_scrape = request.split([' ', '?']).take(2).eq(["GET", "/metrics"]);
    let is_final = is_scrape && run_is_over.load(Ordering::Acquire);
    let (status, body) = match is_scrape {
        true => ("200 OK", metrics.render()),
        false => ("404 Not Found", "GET /metrics\n".to_owned()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    client.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).map(|()| is_final)
}
