//! One connection: its greeting, and the frames that follow.

use std::io;
use std::time::Duration;

use kvrelay_core::{Error, Result, ensure, error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

use super::limits::{self, MAX_REPLY_BYTES};
use super::network::Stream;
use super::{Refusal, VERSION};
use crate::blocking::run_blocking;
use crate::secret::{Nonce, Secrets, TAG_BYTES, TagPurpose};

const MAGIC: [u8; 8] = *b"kvrelay\0";
const READ_BUFFER_BYTES: usize = 32 << 10;

fn connection_error(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => error!(Unavailable, "the peer closed the connection"),
        _ => error!(Unavailable, "the connection broke").with_source(cause),
    }
}

/// A stream whose other end has proved that it knows the shared secret.
pub(crate) struct Connection(BufReader<Stream>);

impl Connection {
    pub(crate) async fn as_client(mut stream: Stream, secrets: &Secrets) -> Result<Self> {
        let (ours, theirs) = greet(&mut stream).await?;
        let challenge = [ours.0, theirs.0].concat();
        let proofs = secrets.tags(TagPurpose::Client, &challenge);
        stream.write_all(proofs.as_flattened()).await.map_err(connection_error)?;
        let proof = read_array::<TAG_BYTES>(&mut stream).await?;
        ensure!(
            secrets.signer(TagPurpose::Server, &challenge, &proof).is_some(),
            Incompatible,
            "the peer has another shared secret"
        );
        Ok(Self::new(stream))
    }

    pub(super) async fn as_server(mut stream: Stream, secrets: &Secrets) -> Result<Self> {
        let (ours, theirs) = greet(&mut stream).await?;
        let challenge = [theirs.0, ours.0].concat();
        let proofs = read_array::<{ 2 * TAG_BYTES }>(&mut stream).await?;
        let shared = proofs
            .chunks(TAG_BYTES)
            .find_map(|proof| secrets.signer(TagPurpose::Client, &challenge, proof));
        let proof = shared.map(|secret| secrets.tags(TagPurpose::Server, &challenge)[secret]);
        stream.write_all(&proof.unwrap_or_default()).await.map_err(connection_error)?;
        ensure!(shared.is_some(), Incompatible, "the peer has another shared secret");
        Ok(Self::new(stream))
    }

    /// Call this only after the greeting, so that an unauthenticated connection costs no buffer.
    fn new(stream: Stream) -> Self {
        Self(BufReader::with_capacity(READ_BUFFER_BYTES, stream))
    }

    /// Sends the reply to a request.
    pub(crate) async fn reply(&mut self, reply: Result<impl Serialize>) -> Result<()> {
        self.send(&reply.map_err(Refusal::from)).await
    }

    pub(super) async fn send<T: Serialize>(&mut self, message: &T) -> Result<()> {
        let mut frame = vec![0; 4];
        rmp_serde::encode::write(&mut frame, message)
            .map_err(|cause| error!(Protocol, "a message cannot be encoded").with_source(cause))?;
        let len = check_frame(frame.len() - 4, MAX_REPLY_BYTES)? as u32;
        frame[..4].copy_from_slice(&len.to_be_bytes());
        self.write(&frame).await
    }

    pub(crate) async fn receive<T: DeserializeOwned + Send + 'static>(
        &mut self,
        limit: usize,
    ) -> Result<T> {
        let len = check_frame(u32::from_be_bytes(read_array(&mut self.0).await?) as usize, limit)?;
        // Grow the buffer as bytes arrive, so that a peer cannot cause a large allocation just by
        // announcing a length.
        let mut frame = Vec::with_capacity(len.min(READ_BUFFER_BYTES));
        let received = (&mut self.0)
            .take(len as u64)
            .read_to_end(&mut frame)
            .await
            .map_err(connection_error)?;
        ensure!(
            received == len,
            Unavailable,
            "the peer closed the connection after {received} of {len} bytes"
        );
        let decode = move || limits::decode(&frame);
        // Decoding a description also validates it, which is slow for an engine with many ranks.
        if len > READ_BUFFER_BYTES { run_blocking(decode).await } else { decode() }
            .map_err(|cause| error!(Protocol, "the peer's message is malformed").with_source(cause))
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).await.map_err(connection_error)
    }

    /// Fills `bytes`, or less if the peer closes the connection first, and returns the number of
    /// bytes read. There is no overall deadline, but the peer must never be silent for `max_wait`.
    pub(crate) async fn fill(&mut self, bytes: &mut [u8], max_wait: Duration) -> Result<usize> {
        let silent = |_| error!(TimedOut, "no byte came within peer_timeout_s, {max_wait:?}");
        let mut filled = 0;
        while filled < bytes.len() {
            // Most short runs are in the buffer already, and need no timer.
            let buffered = !self.0.buffer().is_empty();
            let read = self.0.read(&mut bytes[filled..]);
            let read = if buffered {
                read.await
            } else {
                kvrelay_core::time::timeout(max_wait, read).await.map_err(silent)?
            };
            match read.map_err(connection_error)? {
                0 => break,
                more => filled += more,
            }
        }
        Ok(filled)
    }
}

/// Both ends send the magic, their version and a nonce. Returns our nonce and theirs.
///
/// Every version of the protocol starts with the magic and the version, so that an error can name
/// both versions.
async fn greet(stream: &mut Stream) -> Result<(Nonce, Nonce)> {
    let ours = Nonce::random()?;
    let greeting = [&MAGIC[..], &VERSION.to_be_bytes(), &ours.0].concat();
    stream.write_all(&greeting).await.map_err(connection_error)?;
    ensure!(
        read_array(stream).await? == MAGIC,
        Incompatible,
        "the peer does not speak kvrelay's handoff protocol"
    );
    let version = u32::from_be_bytes(read_array(stream).await?);
    ensure!(
        version == VERSION,
        Incompatible,
        "the wire version is {version} on the peer and {VERSION} here"
    );
    Ok((ours, Nonce(read_array(stream).await?)))
}

async fn read_array<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await.map(|_| bytes).map_err(connection_error)
}

fn check_frame(len: usize, limit: usize) -> Result<usize> {
    ensure!(len <= limit, Protocol, "a frame has {len} bytes, and the most is {limit}");
    Ok(len)
}
