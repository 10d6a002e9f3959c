use std::io;

use kvrelay_core::{Error, Result, ensure, error};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{VERSION, without_stalling};
use crate::secret::{Nonce, Purpose, Secrets, TAG_BYTES};

const MAGIC: [u8; 8] = *b"kvrelay\0";
const MAX_FRAME_BYTES: usize = 64 << 20;
const READ_BUFFER_BYTES: usize = 32 << 10;

fn broken(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => error!(Unavailable, "the peer closed the connection"),
        _ => error!(Unavailable, "the connection broke: {cause}"),
    }
}

/// A stream whose other end has proved that it knows the shared secret.
pub(crate) struct Connection(BufReader<TcpStream>);

impl Connection {
    pub(super) async fn as_client(stream: TcpStream, secrets: &Secrets) -> Result<Self> {
        let (mut connection, ours, theirs) = Self::greet(stream).await?;
        let challenge = [ours.0, theirs.0].concat();
        connection.write(secrets.tags(Purpose::Client, &challenge).as_flattened()).await?;
        let proof = connection.read_array::<TAG_BYTES>().await?;
        ensure!(
            secrets.signer(Purpose::Server, &challenge, &proof).is_some(),
            Incompatible,
            "the peer has another shared secret"
        );
        Ok(connection)
    }

    pub(super) async fn as_server(stream: TcpStream, secrets: &Secrets) -> Result<Self> {
        let (mut connection, ours, theirs) = Self::greet(stream).await?;
        let challenge = [theirs.0, ours.0].concat();
        let proofs = connection.read_array::<{ 2 * TAG_BYTES }>().await?;
        let shared = proofs
            .chunks(TAG_BYTES)
            .find_map(|proof| secrets.signer(Purpose::Client, &challenge, proof));
        connection
            .write(
                &shared.map_or([0; TAG_BYTES], |secret| {
                    secrets.tags(Purpose::Server, &challenge)[secret]
                }),
            )
            .await?;
        ensure!(shared.is_some(), Incompatible, "the peer has another shared secret");
        Ok(connection)
    }

    /// Both ends send the magic, their version and a nonce. Every version starts with these
    /// twelve bytes, so that a mismatch can be named.
    async fn greet(stream: TcpStream) -> Result<(Self, Nonce, Nonce)> {
        stream.set_nodelay(true).map_err(broken)?;
        let mut connection = Self(BufReader::with_capacity(READ_BUFFER_BYTES, stream));
        let ours = Nonce::random()?;
        connection.write(&[&MAGIC[..], &VERSION.to_be_bytes(), &ours.0].concat()).await?;
        ensure!(
            connection.read_array().await? == MAGIC,
            Incompatible,
            "the peer does not speak kvrelay's handoff protocol"
        );
        let version = u32::from_be_bytes(connection.read_array().await?);
        ensure!(
            version == VERSION,
            Incompatible,
            "the wire version is {version} on the peer and {VERSION} here"
        );
        let theirs = Nonce(connection.read_array().await?);
        Ok((connection, ours, theirs))
    }

    pub(crate) async fn send<T: Serialize>(&mut self, message: &T) -> Result<()> {
        let mut frame = vec![0; 4];
        rmp_serde::encode::write(&mut frame, message)
            .map_err(|cause| error!(Protocol, "a message cannot be encoded: {cause}"))?;
        let len = check_frame(frame.len() - 4)? as u32;
        frame[..4].copy_from_slice(&len.to_be_bytes());
        self.write(&frame).await
    }

    pub(crate) async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let len = check_frame(u32::from_be_bytes(self.read_array().await?) as usize)?;
        // The buffer grows with what arrives, not with what is announced.
        let mut frame = Vec::with_capacity(len.min(READ_BUFFER_BYTES));
        let received =
            (&mut self.0).take(len as u64).read_to_end(&mut frame).await.map_err(broken)?;
        ensure!(
            received == len,
            Unavailable,
            "the peer closed the connection after {received} of {len} bytes"
        );
        let decode = || rmp_serde::from_slice(&frame);
        // A description is checked as it is decoded, which takes a while for a large engine.
        if len > READ_BUFFER_BYTES { without_stalling(decode) } else { decode() }
            .map_err(|cause| error!(Protocol, "the peer's message is malformed: {cause}"))
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).await.map_err(broken)
    }

    /// Fills `bytes` unless the peer closes the connection first, and says how many it has filled.
    pub(crate) async fn fill(&mut self, bytes: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < bytes.len() {
            match self.0.read(&mut bytes[filled..]).await.map_err(broken)? {
                0 => break,
                more => filled += more,
            }
        }
        Ok(filled)
    }

    async fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).await.map(|_| bytes).map_err(broken)
    }
}

fn check_frame(len: usize) -> Result<usize> {
    ensure!(
        len <= MAX_FRAME_BYTES,
        Protocol,
        "a frame has {len} bytes, and the most is {MAX_FRAME_BYTES}"
    );
    Ok(len)
}
