//! The locks of a segment: one for its index, and one for each object.
//!
//! Each is a lock on one byte of the segment's file, and belongs to an open file description. So two
//! threads exclude each other just as two processes do, no process id is involved, and the kernel
//! releases the locks of a process that dies.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const INDEX_BYTE: u64 = 0;
/// As the length of a lock.
const TO_THE_END: u64 = 0;
const FIRST_PAUSE: Duration = Duration::from_micros(20);

#[derive(Clone, Copy)]
pub(super) enum Mode {
    Shared,
    Exclusive,
}

/// A description of the segment's file that no other thread uses. Taking a lock that it already has
/// only changes that lock's mode.
pub(super) struct Locks(pub(super) File);

/// A lock that is held.
pub(super) struct Guard<'a> {
    locks: &'a Locks,
    byte: u64,
}

impl Locks {
    /// Waits for the index's lock, for at most `patience`. The holder may be frozen.
    pub(super) fn index(&self, patience: Duration) -> io::Result<Option<Guard<'_>>> {
        self.wait_for(INDEX_BYTE, patience)
    }

    /// `None` if another description has the object's lock in a conflicting mode.
    pub(super) fn try_object(&self, object: u64, mode: Mode) -> io::Result<Option<Guard<'_>>> {
        self.try_lock(INDEX_BYTE + 1 + object, mode)
    }

    /// Waits for an exclusive lock on the object, for at most `patience`.
    pub(super) fn object(&self, object: u64, patience: Duration) -> io::Result<Option<Guard<'_>>> {
        self.wait_for(INDEX_BYTE + 1 + object, patience)
    }

    /// Also releases the locks whose guards were forgotten.
    pub(super) fn release_all(&self) {
        let _end_with_the_description_anyway = self.set_range(0, TO_THE_END, libc::F_UNLCK);
    }

    fn wait_for(&self, byte: u64, patience: Duration) -> io::Result<Option<Guard<'_>>> {
        let started = Instant::now();
        loop {
            let guard = self.try_lock(byte, Mode::Exclusive)?;
            if guard.is_some() || started.elapsed() >= patience {
                return Ok(guard);
            }
            std::thread::sleep(FIRST_PAUSE.max(started.elapsed() / 16));
        }
    }

    fn try_lock(&self, byte: u64, mode: Mode) -> io::Result<Option<Guard<'_>>> {
        let kind = match mode {
            Mode::Shared => libc::F_RDLCK,
            Mode::Exclusive => libc::F_WRLCK,
        };
        match self.set_range(byte, 1, kind) {
            Ok(()) => Ok(Some(Guard { locks: self, byte })),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    fn set_range(&self, start: u64, len: u64, kind: libc::c_int) -> io::Result<()> {
        // SAFETY: `flock` has only integers. Its fields differ between platforms, hence the zeros.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        (lock.l_type, lock.l_whence) = (kind as _, libc::SEEK_SET as _);
        (lock.l_start, lock.l_len) = (start as _, len as _);
        // SAFETY: the descriptor is open, and the call only reads `lock`.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_OFD_SETLK, &lock) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let _ends_with_the_description_anyway = self.locks.set_range(self.byte, 1, libc::F_UNLCK);
    }
}
