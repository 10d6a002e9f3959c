//! A store's load with its lookup and checksums, against reading the same objects into memory.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use kvrelay::TransferParams;
use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};
use serde_json::json;

use super::server::Server;
use super::{KEPT_BYTES, KEPT_TOKENS};
use crate::Outcome;
use crate::engine::Engine;
use crate::measure::{Times, timed};
use crate::pool::{Pool, Shape, dense, time_memcpy};

/// The number of calls that the connector's own load makes at once.
const THREADS: usize = 4;
/// The body and the checksums of all objects fit this.
pub(super) const ROOM: usize = KEPT_BYTES as usize + (16 << 20);
/// The size of a bare read with `O_DIRECT`, and its alignment.
const DIRECT_READ: [usize; 2] = [1 << 20, 4096];

pub(super) fn written<'a>(pool: &'a Pool, url: &str) -> Outcome<Engine<'a>> {
    let max_bytes = url.starts_with("shm:").then_some(ROOM + (64 << 20));
    let extra =
        json!({"url": url, "max_bytes": max_bytes, "lookup_timeout_s": 60, "io_timeout_s": 60});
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

/// The baseline is that of `offload_load`: `memcpy` of the same pages, with no lookup and no checksum.
pub(super) fn shared_memory() -> Outcome<Times> {
    let (pool, mount) = (Pool::filled(Shape::PLAIN, 1)?, tempfile::tempdir_in("/dev/shm")?);
    let mut engine = written(&pool, &format!("shm://kv?mount={}", mount.path().display()))?;
    let (pages, page_bytes) = (pool.pages(0, KEPT_TOKENS), pool.shape.page_bytes());
    let (_buffer, runs) = dense(pages.len(), page_bytes)?;
    Times::compare(
        || engine.load(0, TransferParams::default(), KEPT_TOKENS),
        // SAFETY: both are lists of whole pages, and no job runs.
        || Ok(unsafe { time_memcpy(&runs, &pages, page_bytes) }),
    )
}

/// Each round of the baseline is the fastest of buffered reads on 4 threads, and reads with `O_DIRECT`
/// on 4, 16 and 64. The files leave the page cache before each.
pub(super) fn cold_directory() -> Outcome<Times> {
    let (pool, folder) = (Pool::filled(Shape::PLAIN, 1)?, tempfile::tempdir()?);
    let mut engine = written(&pool, &folder.path().to_string_lossy())?;
    let (files, (mut buffer, _)) = (files_under(folder.path())?, dense(1, ROOM + (64 << 20))?);
    let drop_page_cache = || -> Outcome<()> {
        for (path, _) in &files {
            let file = File::open(path)?;
            file.sync_all()?;
            fadvise(file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    };
    let ours =
        || drop_page_cache().and_then(|()| engine.load(0, TransferParams::default(), KEPT_TOKENS));
    let baseline = || {
        drop_page_cache()?;
        let mut best = timed(|| read_in_shares(&files, THREADS, buffer.bytes_mut(), pread_all))?;
        for threads in [4, 16, 64] {
            drop_page_cache()?;
            best = best.min(time_direct_reads(&files, threads, buffer.bytes_mut())?);
        }
        Ok(best)
    };
    Times::compare(ours, baseline)
}

fn time_direct_reads(
    files: &[(PathBuf, usize)],
    threads: usize,
    room: &mut [u8],
) -> Outcome<Duration> {
    let ([read_bytes, alignment], mut opened) = (DIRECT_READ, Vec::new());
    for (path, size) in files {
        opened.push((File::open(path)?, *size));
        fcntl_setfl(&opened[opened.len() - 1].0, OFlags::DIRECT)?;
    }
    let reads = opened.iter().flat_map(|(file, size)| {
        (0..*size).step_by(read_bytes).map(move |start| (file, start, read_bytes.min(size - start)))
    });
    let reads = Mutex::new(reads.zip(room.chunks_exact_mut(read_bytes)));
    let next = || reads.lock().ok()?.next();
    let work = || -> Outcome<()> {
        while let Some(((file, start, len), into)) = next() {
            if file.read_at(&mut into[..len.next_multiple_of(alignment)], start as u64)? != len {
                return Err("a read with O_DIRECT was short".into());
            }
        }
        Ok(())
    };
    timed(|| in_parallel(threads, work))
}

pub(super) fn in_parallel(threads: usize, work: impl Fn() -> Outcome<()> + Sync) -> Outcome<()> {
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..threads).map(|_| scope.spawn(&work)));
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
    let pool = Pool::filled(Shape::PLAIN, 1)?;
    let server = Server::start("valkey-server", |command, port| {
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
    })?;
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
