//! Delivers large objects that are not in the page cache: with `O_DIRECT`, and several reads at once.
//!
//! Through the page cache, the kernel would allocate pages for each read and copy it once more, and
//! would keep too few reads in flight for an NVMe drive.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut};
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread;

use kvrelay_core::memory::HostBuffer;
use parking_lot::{Condvar, Mutex};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::files::{Files, Opened, found};
use super::reader::fill;
use crate::delivery::Answer;
use crate::pinned::PinnedBuffers;
use crate::{Delivery, ObjectName, Read};

/// The reads in flight for one call. A load makes four calls at once.
const DEPTH: usize = 3;
/// The size of a call's largest read. For smaller ones the kernel's readahead is as fast, and the
/// kernel splits a larger one into several requests by itself.
const READ_BYTES: RangeInclusive<u64> = 128 << 10..=8 << 20;
/// One huge page, which holds `DEPTH` reads of the usual size.
const KEPT_BUFFER_BYTES: u64 = 2 << 20;
/// What `O_DIRECT` asks of addresses, offsets and lengths on common devices.
const ALIGNMENT: u64 = 4096;

/// The buffers of calls that have ended. Faulting in new pages for each call would take longer than its
/// reads.
#[derive(Debug, Default)]
pub(super) struct IdleBuffers(Mutex<Vec<HostBuffer>>);

/// Whether `reads` are large, and the largest would have to wait for the disk. The answer is no on a file
/// system that cannot tell.
///
/// Asking brings that one page into the page cache. So an object that is soon loaded again is then read
/// through the page cache, and stays in memory while it is popular.
pub(super) fn suits(files: &Files, reads: &[Read]) -> bool {
    let largest = reads.iter().max_by_key(|read| read.most_bytes());
    let Some(read) = largest.filter(|read| READ_BYTES.contains(&read.most_bytes())) else {
        return false;
    };
    let Ok(Opened::File { file, size }) = files.open(read.name) else { return false };
    // A lookup has read the object's first and last pages.
    let Range { start, end } = read.within(size);
    let answer = preadv2(
        file,
        &mut [IoSliceMut::new(&mut [0])],
        start.midpoint(end),
        ReadWriteFlags::NOWAIT,
    );
    answer == Err(Errno::AGAIN)
}

/// The delivery, which the threads answer in turn.
struct Turns {
    delivery: Delivery,
    /// The index of the next read to answer.
    next: usize,
    error: Option<io::Error>,
}

impl Turns {
    fn is_over(&self) -> bool {
        self.error.is_some() || self.delivery.reads().is_empty()
    }
}

/// The delivery's reads must [suit](suits) this way of reading.
pub(super) fn deliver(files: &Files, idle: &IdleBuffers, delivery: Delivery) -> io::Result<()> {
    let largest = delivery.reads().iter().map(Read::most_bytes).max().unwrap_or(0);
    let room = room_for(largest);
    let size = KEPT_BUFFER_BYTES.max(DEPTH as u64 * room);
    let kept = idle.0.lock().pop_if(|buffer| buffer.size() == size);
    let mut buffer = kept.map_or_else(|| HostBuffer::new(size), Ok).map_err(io::Error::other)?;
    let rooms = buffer.bytes_mut().chunks_exact_mut(room as usize).take(DEPTH);
    let result = answer_in_turns(files, rooms, delivery);
    if size == KEPT_BUFFER_BYTES {
        idle.0.lock().push(buffer);
    }
    result
}

/// A read is widened at both ends.
fn room_for(bytes: u64) -> u64 {
    bytes.next_multiple_of(ALIGNMENT) + ALIGNMENT
}

/// Runs a thread for each of the `DEPTH` buffers.
fn answer_in_turns<'a>(
    files: &Files,
    buffers: impl Iterator<Item = &'a mut [u8]>,
    delivery: Delivery,
) -> io::Result<()> {
    let (reads, pinned) = (delivery.reads().to_vec(), delivery.pinned.clone());
    let (turns, changed) = (Mutex::new(Turns { delivery, next: 0, error: None }), Condvar::new());
    let work = |(first, buffer): (usize, &mut [u8])| {
        let mut reader = DirectReader { files, last: None };
        for (index, read) in reads.iter().enumerate().skip(first).step_by(DEPTH) {
            let (answer, mut turns) = (reader.answer(read, pinned.as_ref(), buffer), turns.lock());
            changed.wait_while(&mut turns, |turns| turns.next < index && !turns.is_over());
            if turns.is_over() {
                return;
            }
            match answer {
                Ok(answer) => turns.delivery.give(answer),
                Err(error) => turns.error = Some(error),
            }
            turns.next += 1;
            changed.notify_all();
        }
    };
    thread::scope(|scope| {
        for share in buffers.enumerate() {
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, move || work(share)) {
                turns.lock().error = Some(error);
                changed.notify_all();
            }
        }
    });
    turns.into_inner().error.map_or(Ok(()), Err)
}

struct DirectReader<'a> {
    files: &'a Files,
    last: Option<(ObjectName, Opened)>,
}

impl DirectReader<'_> {
    /// Reads into one of the `pinned` buffers if there is any, or else into `buffer`.
    fn answer<'a>(
        &mut self,
        read: &Read,
        pinned: Option<&Arc<PinnedBuffers>>,
        buffer: &'a mut [u8],
    ) -> io::Result<Option<Answer<'a>>> {
        // A pinned buffer may start anywhere.
        let room = (room_for(read.most_bytes()) + ALIGNMENT) as usize;
        let Some(mut pinned) = pinned.and_then(|buffers| buffers.take(room)) else {
            return Ok(self.read(read, buffer)?.map(|filled| Answer::Borrowed(&buffer[filled])));
        };
        let skip = pinned.room().as_ptr().align_offset(ALIGNMENT as usize);
        let filled = self.read(read, &mut pinned.room()[skip..])?;
        Ok(filled.map(|filled| Answer::Shared(pinned.keep(skip + filled.start..skip + filled.end))))
    }

    /// Returns where in the aligned `buffer` the answer lies, or `None` for a missing object.
    fn read(&mut self, read: &Read, buffer: &mut [u8]) -> io::Result<Option<Range<usize>>> {
        let opened = match self.last.take() {
            Some((name, opened)) if name == read.name => opened,
            _ => self.files.open(read.name).inspect(|opened| {
                if let Opened::File { file, .. } = opened {
                    let _stays_buffered_if_unsupported = fcntl_setfl(file, OFlags::DIRECT);
                }
            })?,
        };
        let (file, wanted) = match &self.last.insert((read.name, opened)).1 {
            Opened::File { file, size } => (file, read.within(*size)),
            Opened::Unreadable => return Ok(Some(0..0)),
            Opened::Missing => return Ok(None),
        };
        let start = wanted.start / ALIGNMENT * ALIGNMENT;
        let len = (wanted.end.next_multiple_of(ALIGNMENT) - start) as usize;
        let aligned = &mut buffer[..len];
        let (skip, needed) = ((wanted.start - start) as usize, (wanted.end - start) as usize);
        let filled = found(read_aligned(aligned, needed, file, start))?;
        Ok(filled.map(|filled| skip.min(filled)..needed.min(filled)))
    }
}

/// Reads at least `needed` bytes, unless the file ends sooner. A short read, or a device that needs
/// a larger alignment, leaves the read to the page cache.
fn read_aligned(buffer: &mut [u8], needed: usize, file: &File, start: u64) -> io::Result<usize> {
    match file.read_at(buffer, start) {
        Ok(filled) if filled >= needed => Ok(filled),
        Err(cause) if !matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Interrupted) => {
            Err(cause)
        }
        _ => {
            fcntl_setfl(file, OFlags::empty())?;
            fill(buffer, file, start)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;
    use std::sync::mpsc;

    use super::*;
    use crate::Write;

    #[test]
    fn it_answers_any_ranges_in_order_and_stops_when_asked() {
        let root = tempfile::tempdir().unwrap();
        let files = Files::new(root.path().to_owned(), None);
        let (name, mut rng) = (ObjectName::from_bytes([1; 32]), fastrand::Rng::with_seed(0));
        let object = Vec::from_iter((0..300_001).map(|_| rng.u8(..)));
        files.publish(&Write::new(name, object.clone())).unwrap();
        let mut reads = vec![Read::new(ObjectName::PROBE, 0..1), Read::new(name, 0..400_000)];
        reads.extend((0..50).map(|_| Read::new(name, rng.u64(..310_000)..rng.u64(..310_000))));
        let idle = IdleBuffers::default();
        for wanted in [reads.len(), 7] {
            let (sender, answers) = mpsc::channel();
            let mut left = wanted;
            let delivery = Delivery::new(reads.clone(), move |answer| {
                sender.send(answer.map(<[u8]>::to_vec)).unwrap();
                left -= 1;
                if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            });
            deliver(&files, &idle, delivery).unwrap();
            let expected = |read: &Read| (read.name == name).then(|| read.slice(&object).to_vec());
            assert!(answers.iter().eq(reads[..wanted].iter().map(expected)));
        }
    }
}
