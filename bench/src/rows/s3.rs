//! A load from MinIO behind a proxy that makes it distant, against bare GETs of the same objects.

#[allow(dead_code)]
#[path = "../../../connectors/store/tests/servers/rig/proxy.rs"]
mod proxy;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kvrelay::TransferParams;
use kvrelay_store::Inventory;
use object_store::aws::AmazonS3Builder;
use object_store::signer::Signer;
use proxy::Proxy;

use super::KEPT_TOKENS;
use super::server::Server;
use super::store::{ROOM, in_parallel, written};
use crate::Outcome;
use crate::measure::{Times, timed};
use crate::pool::{Pool, Shape, dense};

const KEYS: [&str; 2] = ["bench", "benchbench"];
const DELAY_MS: u64 = 30;
/// Low enough that the proxy, and not the machine's two cores, is what limits a few connections.
const BYTES_PER_SECOND: u64 = 10_000_000;
/// As many as the connector uses with its default `batch_bytes`.
const CONNECTIONS: usize = 64;
/// The size of a range in the AWS command line's own downloads.
const RANGE_BYTES: usize = 8 << 20;

pub(super) fn load() -> Outcome<Times> {
    let (pool, folder, [id, secret]) = (Pool::filled(Shape::PLAIN, 1)?, tempfile::tempdir()?, KEYS);
    std::fs::create_dir_all(folder.path().join("data/bucket"))?;
    let server = Server::start("minio", |command, port| {
        command.env_clear().env("HOME", folder.path()).current_dir(&folder);
        command.envs([("MINIO_ROOT_USER", id), ("MINIO_ROOT_PASSWORD", secret)]);
        // It would ask its makers for a newer version, set aside gigabytes, and queue few requests.
        command.envs([
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_CI_CD", "on"),
            ("MINIO_API_REQUESTS_MAX", "1000"),
        ]);
        command.args(["server", "--quiet", "--address", &format!("127.0.0.1:{port}"), "data"]);
    })?;
    while !get(
        &TcpStream::connect(("127.0.0.1", server.port))?,
        "/minio/health/cluster",
        "",
        &mut [],
    )
    .is_ok_and(|status| status == 200)
    {
        std::thread::sleep(Duration::from_millis(100));
    }
    let proxy = Proxy::to(server.port);
    let endpoint = format!("http://127.0.0.1:{}", proxy.port);
    let url = format!("s3://{id}:{secret}@bucket?endpoint={endpoint}");
    let mut engine = written(&pool, &url)?;
    let (objects, (mut buffer, _)) = (signed_objects(&url, &endpoint)?, dense(1, ROOM)?);
    proxy.link.delay_ms.store(DELAY_MS, Relaxed);
    proxy.link.rate.store(BYTES_PER_SECOND, Relaxed);

    let streams = (0..CONNECTIONS).map(|_| TcpStream::connect(("127.0.0.1", proxy.port)));
    let streams = streams.collect::<Result<Vec<_>, _>>()?;
    let baseline = || {
        let (mut room, mut gets) = (buffer.bytes_mut(), Vec::new());
        for (path, size) in &objects {
            // Equal ranges, so that no connection is left with a few bytes.
            let each = size.div_ceil((size / RANGE_BYTES).max(1));
            let ranges = room.split_off_mut(..*size).ok_or("no room")?.chunks_mut(each).enumerate();
            gets.extend(ranges.map(|(nth, into)| (path, nth * each, into)));
        }
        let (gets, streams) = (Mutex::new(gets), Mutex::new(streams.iter()));
        let next = || gets.lock().ok()?.pop();
        let work = || {
            let stream = streams.lock().ok().and_then(|mut it| it.next()).ok_or("no connection")?;
            while let Some((path, start, into)) = next() {
                let range = format!("Range: bytes={start}-{}\r\n", start + into.len() - 1);
                match get(stream, path, &range, into)? {
                    206 => {}
                    status => return Err(format!("a GET has ended with {status}").into()),
                }
            }
            Ok(())
        };
        timed(|| in_parallel(CONNECTIONS, work))
    };
    Times::compare(|| engine.load(0, TransferParams::default(), KEPT_TOKENS), baseline)
}

/// Each object's path with a signature, and its size.
fn signed_objects(url: &str, endpoint: &str) -> Outcome<Vec<(String, usize)>> {
    let inventory = Inventory::open(url)?;
    let client = AmazonS3Builder::new().with_access_key_id(KEYS[0]).with_secret_access_key(KEYS[1]);
    let client =
        client.with_endpoint(endpoint).with_allow_http(true).with_bucket_name("bucket").build()?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut signed = Vec::new();
        for object in inventory.objects().await? {
            let path = format!("{:02x}/{}.kv", object.name.as_bytes()[0], object.name).into();
            let url = client.signed_url("GET".parse()?, &path, Duration::from_secs(3600)).await?;
            signed
                .push((url.as_str().trim_start_matches(endpoint).to_owned(), object.size as usize));
        }
        Ok(signed)
    })
}

/// Returns the status. The body of a 206 is read into `into`.
fn get(mut stream: &TcpStream, path: &str, headers: &str, into: &mut [u8]) -> Outcome<u16> {
    let request = format!("GET {path} HTTP/1.1\r\nHost: {}\r\n{headers}\r\n", stream.peer_addr()?);
    stream.write_all(request.as_bytes())?;
    let (mut answer, mut head) = (BufReader::new(stream), String::new());
    while answer.read_line(&mut head)? > 2 {}
    let status = head.split(' ').nth(1).ok_or("the server has closed the connection")?.parse()?;
    if status == 206 {
        answer.read_exact(into)?;
    }
    Ok(status)
}
