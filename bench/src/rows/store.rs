//! A store's load with its lookup and checksums, against reading the same objects into memory.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use kvrelay::TransferParams;
use serde_json::json;

use super::{KEPT_BYTES, KEPT_TOKENS};
use crate::Outcome;
use crate::engine::Engine;
use crate::measure::{Times, timed};
use crate::pool::{Pool, Shape, dense};

/// The number of calls that the connector's own load makes at once.
const THREADS: usize = 4;
/// The body and the checksums of all objects fit this.
const ROOM: usize = KEPT_BYTES as usize + (16 << 20);

fn written<'a>(pool: &'a Pool, url: &str) -> Outcome<Engine<'a>> {
    let extra = json!({"url": url, "lookup_timeout_s": 60, "io_timeout_s": 60});
    let mut engine = Engine::start(pool, "StoreConnector", extra)?;
    let _no_params = engine.compute(0, TransferParams::default())?;
    engine.settle();
    Ok(engine)
}

/// Objects, each with the memory that it is read into.
type Share<'a, Name> = Vec<(&'a Name, &'a mut [u8])>;

/// Deals the objects out to `threads`, and has each `read` its share into `room`.
fn read_in_shares<'a, Name: Sync>(
    objects: &'a [(Name, usize)],
    threads: usize,
    mut room: &'a mut [u8],
    read: impl Fn(usize, Share<'a, Name>) -> Outcome<()> + Sync,
) -> Outcome<()> {
    let bytes: usize = objects.iter().map(|(_, size)| size).sum();
    if (bytes as u64) < KEPT_BYTES {
        return Err(format!("the baseline would read {bytes} of {KEPT_BYTES} bytes").into());
    }
    let mut shares = Vec::from_iter((0..threads).map(|_| Share::new()));
    for (index, (name, size)) in objects.iter().enumerate() {
        shares[index % threads].push((name, room.split_off_mut(..*size).ok_or("no room")?));
    }
    let read = &read;
    thread::scope(|scope| {
        let start = |(nth, share)| scope.spawn(move || read(nth, share));
        let threads = Vec::from_iter(shares.into_iter().enumerate().map(start));
        threads.into_iter().try_for_each(|it| it.join().expect("reading does not panic"))
    })
}

/// Each round of the baseline is the faster of as many threads as the connector has, and half.
pub(super) fn directory() -> Outcome<Times> {
    let (pool, folder) = (Pool::filled(Shape::PLAIN, 1)?, tempfile::tempdir()?);
    let mut engine = written(&pool, &folder.path().to_string_lossy())?;
    let (files, (mut buffer, _)) = (files_under(folder.path())?, dense(1, ROOM)?);
    // Writing back would go on behind the first rounds.
    files.iter().try_for_each(|(path, _)| File::open(path)?.sync_all())?;
    let baseline = || {
        let mut time =
            |threads| timed(|| read_in_shares(&files, threads, buffer.bytes_mut(), pread_all));
        Ok(time(THREADS / 2)?.min(time(THREADS)?))
    };
    Times::compare(|| engine.load(0, TransferParams::default(), KEPT_TOKENS), baseline)
}

fn pread_all(_: usize, share: Share<'_, PathBuf>) -> Outcome<()> {
    Ok(share.into_iter().try_for_each(|(path, into)| File::open(path)?.read_exact_at(into, 0))?)
}

/// Largest first, so that the threads' shares are even.
fn files_under(folder: &Path) -> Outcome<Vec<(PathBuf, usize)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        match fs::metadata(&path)? {
            folder if folder.is_dir() => files.extend(files_under(&path)?),
            file => files.push((path, file.len() as usize)),
        }
    }
    files.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    Ok(files)
}

/// Each round of the baseline is the faster of one connection, and as many as the connector has.
pub(super) fn valkey() -> Outcome<Times> {
    let (pool, server) = (Pool::filled(Shape::PLAIN, 1)?, Valkey::start()?);
    let mut engine = written(&pool, &format!("redis://127.0.0.1:{}", server.port))?;
    let connect = |_| TcpStream::connect(("127.0.0.1", server.port));
    let streams = (0..THREADS).map(connect).collect::<Result<Vec<_>, _>>()?;
    streams.iter().try_for_each(|stream| stream.set_nodelay(true))?;
    let (objects, (mut buffer, _)) = (objects_in(&streams[0])?, dense(1, ROOM)?);
    let baseline = || {
        let mut time = |streams: &[TcpStream]| {
            timed(|| {
                let get_share = |nth, share| get_all(&streams[nth], share);
                read_in_shares(&objects, streams.len(), buffer.bytes_mut(), get_share)
            })
        };
        Ok(time(&streams[..1])?.min(time(&streams)?))
    };
    Times::compare(|| engine.load(0, TransferParams::default(), KEPT_TOKENS), baseline)
}

/// Each key with its trailing CRLF, and the size of its value.
fn objects_in(mut stream: &TcpStream) -> Outcome<Vec<(String, usize)>> {
    stream.write_all(b"KEYS *\r\n")?;
    let mut replies = BufReader::new(stream);
    let mut objects = vec![(String::new(), 0); length(&mut replies)?];
    for (key, _) in &mut objects {
        length(&mut replies)?;
        replies.read_line(key)?;
    }
    for (key, size) in &mut objects {
        stream.write_all(format!("STRLEN {key}").as_bytes())?;
        *size = length(&mut replies)?;
    }
    objects.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    Ok(objects)
}

/// One GET is ahead of the reply that is being read. With more, the server's buffers grow.
fn get_all(mut stream: &TcpStream, share: Share<'_, String>) -> Outcome<()> {
    let gets = Vec::from_iter(share.iter().map(|(key, _)| format!("GET {key}")));
    let (mut replies, mut gets) = (BufReader::new(stream), gets.iter());
    let mut ask = || gets.next().map_or(Ok(()), |get| stream.write_all(get.as_bytes()));
    ask()?;
    for (key, into) in share {
        ask()?;
        if length(&mut replies)? != into.len() {
            return Err(format!("the value of {key} has changed").into());
        }
        replies.read_exact(into)?;
        replies.read_exact(&mut [0; 2])?;
    }
    Ok(())
}

/// Reads the number on a RESP line: the length of the array or string that follows, or an integer.
fn length(replies: &mut impl BufRead) -> Outcome<usize> {
    let mut line = String::new();
    replies.read_line(&mut line)?;
    let number = line.get(1..).and_then(|number| number.trim().parse().ok());
    number.ok_or_else(|| format!("Valkey has answered {line:?}").into())
}

struct Valkey {
    process: Child,
    port: u16,
}

impl Valkey {
    fn start() -> Outcome<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let installed = Path::new(&std::env::var_os("KVRELAY_SERVERS").unwrap_or_default())
            .join("valkey-server");
        let program = if installed.is_file() { installed } else { "valkey-server".into() };
        let process = Command::new(&program)
            .args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()])
            .stdout(Stdio::null())
            .spawn()
            .map_err(|cause| format!("cannot start {}: {cause}", program.display()))?;
        let mut server = Self { process, port };
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            if let Some(status) = server.process.try_wait()? {
                return Err(format!("Valkey has ended with {status}").into());
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }
}

impl Drop for Valkey {
    fn drop(&mut self) {
        let _already_ended = self.process.kill().and_then(|()| self.process.wait());
    }
}
