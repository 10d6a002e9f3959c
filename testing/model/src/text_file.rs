//! Text files as editors save them: UTF-8, or UTF-16 with a byte order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use kvrelay::{Error, Result, ensure, error};

const MAX_BYTES: u64 = 64 << 20;

/// Opens a file, and converts UTF-16 to UTF-8. Any other bytes pass unchecked: see [`decode`].
pub fn open(path: &Path) -> Result<impl BufRead + use<>> {
    let file = File::open(path).map_err(|cause| unreadable(path, cause))?;
    Ok(BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(file)))
}

/// Reads a whole text file of at most 64 MiB.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    let len = read.map_err(|cause| unreadable(path, cause))?;
    ensure!(len as u64 <= MAX_BYTES, Config, "{} has more than {MAX_BYTES} bytes", path.display());
    decode(&bytes).map(str::to_owned).map_err(|error| error.context(path.display()))
}

/// Checks that `bytes` are UTF-8 text. Zero bytes are refused, because UTF-16 without a byte order
/// mark is often valid UTF-8 that is full of them.
pub fn decode(bytes: &[u8]) -> Result<&str> {
    let text = std::str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| error!(Config, "it is not UTF-8 text"))
}

/// The error for a file that cannot be opened or read.
pub fn unreadable(path: &Path, cause: io::Error) -> Error {
    error!(Config, "cannot read {}", path.display()).with_source(cause)
}
