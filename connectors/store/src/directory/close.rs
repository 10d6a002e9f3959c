//! Closes a file and reports the error, which dropping a `File` discards.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;

/// A network file system sends a file's bytes when it is closed, and only then reports a full disk
/// or quota. `sync_data` would report them too, but would make every save wait for a local disk.
pub(super) fn close(file: File) -> io::Result<()> {
    // SAFETY: `into_raw_fd` gives up the only owner of the descriptor, which is not used again.
    match unsafe { libc::close(file.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
