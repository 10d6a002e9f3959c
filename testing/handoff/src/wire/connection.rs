//! Both ends of a connection: the greeting, and the frames that follow.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kvrelay_handoff::unstable::{BoundPort, Stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{Refusal, TAG_BYTES, TagPurpose, decode, encode, encode_ok, tag};

/// The magic, and version 1.
const HEADER: &[u8; 12] = b"kvrelay\0\0\0\0\x01";
const NONCE: [u8; 16] = [7; 16];
/// The size of a [`greeting`].
pub const GREETING_BYTES: usize = HEADER.len() + NONCE.len();

/// The first bytes that either end sends.
pub fn greeting() -> Vec<u8> {
    [&HEADER[..], &NONCE].concat()
}

/// Puts the length in front of `message`.
pub fn frame(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32).to_be_bytes()[..], message].concat()
}

/// A connection whose greeting is over.
pub struct Connection(Stream);

impl Connection {
    /// Greets a server. The error is `PermissionDenied` if the server does not prove `secret`.
    pub async fn as_client(mut stream: Stream, secret: &str) -> io::Result<Self> {
        let challenge = [NONCE, exchange_greetings(&mut stream).await?].concat();
        // A client sends a proof for each of the two secrets that it may have during a rotation.
        stream.write_all([tag(secret, TagPurpose::Client, &challenge); 2].as_flattened()).await?;
        let mut proof = [0; TAG_BYTES];
        stream.read_exact(&mut proof).await?;
        if proof != tag(secret, TagPurpose::Server, &challenge) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(Self(stream))
    }

    async fn as_server(mut stream: Stream, secret: &str) -> io::Result<Self> {
        let challenge = [exchange_greetings(&mut stream).await?, NONCE].concat();
        let mut proofs = [0; 2 * TAG_BYTES];
        stream.read_exact(&mut proofs).await?;
        assert_eq!(proofs[..TAG_BYTES], tag(secret, TagPurpose::Client, &challenge));
        stream.write_all(&tag(secret, TagPurpose::Server, &challenge)).await?;
        Ok(Self(stream))
    }

    /// Sends raw bytes.
    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await
    }

    /// Receives one frame, which must hold a well-formed `T`.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Ok(decode_from_engine(&self.receive_bytes().await?))
    }

    async fn receive_bytes(&mut self) -> io::Result<Vec<u8>> {
        let mut message = vec![0; self.0.read_u32().await? as usize];
        self.0.read_exact(&mut message).await?;
        Ok(message)
    }

    /// Sends a request, and returns the reply or the message of the refusal.
    pub async fn call<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
    ) -> Result<T, String> {
        self.write(&frame(&encode(request))).await.unwrap();
        let reply: Result<T, Refusal> = self.receive().await.unwrap();
        reply.map_err(|refusal| refusal.message)
    }

    /// Reads raw bytes until `bytes` is full or the other end closes, and returns their number.
    /// Returns `None` if the other end is silent for `max_wait`.
    pub async fn fill(&mut self, bytes: &mut [u8], max_wait: Duration) -> Option<usize> {
        let mut filled = 0;
        while filled < bytes.len() {
            match timeout(max_wait, self.0.read(&mut bytes[filled..])).await.ok()?.unwrap() {
                0 => break,
                more => filled += more,
            }
        }
        Some(filled)
    }
}

/// Decodes a message that a real engine has sent, and panics unless it is a well-formed `T`.
pub fn decode_from_engine<T: DeserializeOwned>(message: &[u8]) -> T {
    decode(message).expect("an engine sends only well-formed messages")
}

/// Returns the other end's nonce.
async fn exchange_greetings(stream: &mut Stream) -> io::Result<[u8; 16]> {
    stream.write_all(&greeting()).await?;
    let mut theirs = [0; GREETING_BYTES];
    stream.read_exact(&mut theirs).await?;
    Ok(theirs.strip_prefix(HEADER).expect("it speaks version 1").try_into().unwrap())
}

/// What a fake peer does about one request.
#[derive(Default)]
pub struct Answer {
    /// The raw bytes that it sends.
    pub bytes: Vec<u8>,
    /// Whether it then closes the connection.
    pub closes: bool,
}

impl Answer {
    /// Grants the request with `reply`.
    pub fn ok(reply: impl Serialize) -> Self {
        Self::raw(frame(&encode_ok(reply)))
    }

    /// Sends `bytes` as they are.
    pub fn raw(bytes: Vec<u8>) -> Self {
        Self { bytes, closes: false }
    }

    /// Sends `bytes` as well.
    pub fn followed_by(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend(bytes);
        self
    }

    /// Closes the connection afterwards.
    pub fn then_close(self) -> Self {
        Self { closes: true, ..self }
    }
}

/// Plays a peer that knows `secret`, and answers every request on `port` by calling `answer`
/// with the request's bytes.
pub async fn serve(
    port: BoundPort,
    secret: &'static str,
    answer: impl Fn(&[u8]) -> Answer + Send + Sync + 'static,
) {
    let (mut incoming, answer) = ((port.listen)().unwrap(), Arc::new(answer));
    while let Some(Ok((stream, _))) = incoming.next().await {
        let answer = answer.clone();
        tokio::spawn(async move {
            let mut connection = Connection::as_server(stream, secret).await?;
            loop {
                let Answer { bytes, closes } = answer(&connection.receive_bytes().await?);
                connection.write(&bytes).await?;
                if closes {
                    return io::Result::Ok(());
                }
            }
        });
    }
}
