//! Performs the reads of one call. They share one buffer, which stays in the processor's cache and
//! needs no new pages. For a GPU, each large read goes into a pinned buffer instead. Consecutive reads of
//! one object share its open file.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use super::files::{Files, Opened, found};
use crate::delivery::Answer;
use crate::{Delivery, ObjectName, Read};

pub(super) struct Reader<'a> {
    files: &'a Files,
    last: Option<(ObjectName, Opened)>,
    buffer: Vec<u8>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(files: &'a Files) -> Self {
        Self { files, last: None, buffer: Vec::new() }
    }

    pub(super) fn get(mut self, reads: &[Read]) -> io::Result<Vec<Option<Vec<u8>>>> {
        let answer = |read| {
            let len = self.read(read, None)?;
            let mut bytes = std::mem::take(&mut self.buffer);
            bytes.truncate(len.unwrap_or(0));
            Ok(len.map(|_| bytes))
        };
        reads.iter().map(answer).collect()
    }

    pub(super) fn deliver(mut self, mut delivery: Delivery) -> io::Result<()> {
        while let Some(read) = delivery.reads().first() {
            let most = usize::try_from(read.most_bytes()).unwrap_or(usize::MAX);
            let mut pinned = delivery.pinned.as_ref().and_then(|buffers| buffers.take(most));
            let len = self.read(read, pinned.as_mut().map(|buffer| buffer.room()))?;
            delivery.give(len.map(|len| match pinned {
                Some(buffer) => Answer::Shared(buffer.keep(0..len)),
                None => Answer::Borrowed(&self.buffer[..len]),
            }));
        }
        Ok(())
    }

    /// Reads into the start of `room` or else of the shared buffer. Returns the length, or `None` for a
    /// missing object.
    fn read(&mut self, read: &Read, room: Option<&mut [u8]>) -> io::Result<Option<usize>> {
        let opened = match self.last.take() {
            Some((name, opened)) if name == read.name => opened,
            _ => self.files.open(read.name)?,
        };
        match &self.last.insert((read.name, opened)).1 {
            Opened::File { file, size } => {
                let range = read.within(*size);
                let len = usize::try_from(range.end - range.start).unwrap_or(usize::MAX);
                if room.is_none() {
                    self.buffer.try_reserve_exact(len.saturating_sub(self.buffer.len()))?;
                    self.buffer.resize(len.max(self.buffer.len()), 0);
                }
                // On NFS an open file goes stale when another client deletes it.
                found(fill(&mut room.unwrap_or(&mut self.buffer)[..len], file, range.start))
            }
            // An unreadable object is treated as damaged, and not as a fault of the whole store.
            Opened::Unreadable => Ok(Some(0)),
            Opened::Missing => Ok(None),
        }
    }
}

/// Returns how many bytes were read. That is less than the buffer only if the file was truncated
/// meanwhile.
pub(super) fn fill(buffer: &mut [u8], file: &File, start: u64) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], start + filled as u64) {
            Ok(0) => break,
            Ok(more) => filled += more,
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(filled)
}
