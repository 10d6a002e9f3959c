use std::io;
use std::time::Duration;

use kvrelay_core::{Error, Result, ensure, error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};

use super::limits::{self, MAX_REPLY_BYTES};
use super::network::Stream;
use super::{VERSION, without_stalling};
use crate::secret::{Nonce, Purpose, Secrets, TAG_BYTES};

const MAGIC: [u8; 8] = *b"kvrelay\0";
const READ_BUFFER_BYTES: usize = 32 << 10;

fn broken(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => error!(Unavailable, "the peer closed the connection"),
        _ => error!(Unavailable, "the connection broke: {cause}"),
    }
}

/// A stream whose other end has proved that it knows the shared secret.
pub(crate) struct Connection(BufReader<Stream>);

impl Connection {
    pub(crate) async fn as_client(mut stream: Stream, secrets: &Secrets) -> Result<Self> {
        let (ours, theirs) = greet(&mut stream).await?;
        let challenge = [ours.0, theirs.0].concat();
        let proofs = secrets.tags(Purpose::Client, &challenge);
        stream.write_all(proofs.as_flattened()).await.map_err(broken)?;
        let proof = read_array::<TAG_BYTES>(&mut stream).await?;
        ensure!(
            secrets.signer(Purpose::Server, &challenge, &proof).is_some(),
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
            .find_map(|proof| secrets.signer(Purpose::Client, &challenge, proof));
        let proof = shared.map(|secret| secrets.tags(Purpose::Server, &challenge)[secret]);
        stream.write_all(&proof.unwrap_or_default()).await.map_err(broken)?;
        ensure!(shared.is_some(), Incompatible, "the peer has another shared secret");
        Ok(Self::new(stream))
    }

    /// A stranger gets no buffer.
    fn new(stream: Stream) -> Self {
        Self(BufReader::with_capacity(READ_BUFFER_BYTES, stream))
    }

    pub(crate) async fn send<T: Serialize>(&mut self, message: &T) -> Result<()> {
        let mut frame = vec![0; 4];
        rmp_serde::encode::write(&mut frame, message)
            .map_err(|cause| error!(Protocol, "a message cannot be encoded: {cause}"))?;
        let len = check_frame(frame.len() - 4, MAX_REPLY_BYTES)? as u32;
        frame[..4].copy_from_slice(&len.to_be_bytes());
        self.write(&frame).await
    }

    pub(crate) async fn receive<T: DeserializeOwned + Send + 'static>(
        &mut self,
        most: usize,
    ) -> Result<T> {
        let len = check_frame(u32::from_be_bytes(read_array(&mut self.0).await?) as usize, most)?;
        // The buffer grows with what arrives, not with what is announced.
        let mut frame = Vec::with_capacity(len.min(READ_BUFFER_BYTES));
        let received =
            (&mut self.0).take(len as u64).read_to_end(&mut frame).await.map_err(broken)?;
        ensure!(
            received == len,
            Unavailable,
            "the peer closed the connection after {received} of {len} bytes"
        );
        let decode = move || limits::decode(&frame);
        // A description is checked as it is decoded, which takes a while for a large engine.
        if len > READ_BUFFER_BYTES { without_stalling(decode).await } else { decode() }
            .map_err(|cause| error!(Protocol, "the peer's message is malformed: {cause}"))
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).await.map_err(broken)
    }

    /// Fills `bytes` unless the peer closes the connection first, and says how many it has filled.
    /// The peer may take any time, as long as it is never silent for `patience`.
    pub(crate) async fn fill(&mut self, bytes: &mut [u8], patience: Duration) -> Result<usize> {
        let silent = |_| error!(TimedOut, "no byte came within peer_timeout_s, {patience:?}");
        let mut filled = 0;
        while filled < bytes.len() {
            // Most short runs are in the buffer already, and need no timer.
            let buffered = !self.0.buffer().is_empty();
            let read = self.0.read(&mut bytes[filled..]);
            let read = match buffered {
                true => read.await,
                false => tokio::time::timeout(patience, read).await.map_err(silent)?,
            };
            match read.map_err(broken)? {
                0 => break,
                more => filled += more,
            }
        }
        Ok(filled)
    }
}

/// Both ends send the magic, their version and a nonce. Every version starts with these twelve
/// bytes, so that a mismatch can be named. Gives our nonce and theirs.
async fn greet(stream: &mut Stream) -> Result<(Nonce, Nonce)> {
    let ours = Nonce::random()?;
    let greeting = [&MAGIC[..], &VERSION.to_be_bytes(), &ours.0].concat();
    stream.write_all(&greeting).await.map_err(broken)?;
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
    stream.read_exact(&mut bytes).await.map(|_| bytes).map_err(broken)
}

fn check_frame(len: usize, most: usize) -> Result<usize> {
    ensure!(len <= most, Protocol, "a frame has {len} bytes, and the most is {most}");
    Ok(len)
}
