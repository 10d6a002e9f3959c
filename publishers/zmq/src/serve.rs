//! Serves one connection, either of a subscriber or of a client that asks for replays.

use std::io::Result;

use tokio::net::TcpStream;

use crate::buffer::{Batch, BatchBuffer, Cursor};
use crate::zmtp::{Connection, Incoming};

const END_OF_REPLAY: [u8; 8] = (-1i64).to_be_bytes();

/// Which of the two sockets of vLLM's publisher a connection belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Socket {
    /// The PUB socket, which sends each new batch to its subscribers.
    Live,
    /// The ROUTER socket, which sends recent batches again on request.
    Replay,
}

impl Socket {
    /// Serves the connection until it closes or fails.
    pub(crate) async fn serve(self, stream: TcpStream, buffer: &BatchBuffer, topic: &[u8]) {
        let ended = match self {
            Self::Live => live(stream, buffer, topic).await,
            Self::Replay => replay(stream, buffer, topic).await,
        };
        if let Err(cause) = ended {
            tracing::debug!(%cause, "a connection for cache events has ended");
        }
    }
}

async fn live(stream: TcpStream, buffer: &BatchBuffer, topic: &[u8]) -> Result<()> {
    let mut connection = Connection::open(stream, "PUB").await?;
    // A ZeroMQ subscription is a prefix of a topic. There is only one topic, so a matching
    // subscription is identified by its length, which indexes `subscribed`.
    let (mut subscribed, mut cursor) = (vec![false; topic.len() + 1], None);
    loop {
        let incoming = tokio::select! {
            incoming = connection.receive() => incoming?,
            Some((number, batch)) = next(cursor.as_ref()) => {
                connection.send(&[topic, &number.to_be_bytes(), &batch]).await?;
                if let Some(cursor) = &mut cursor {
                    cursor.sent(number);
                }
                continue;
            }
        };
        match incoming {
            Incoming::Command(command) => connection.answer_if_ping(&command).await?,
            Incoming::Message(frames) => {
                if let Some((on @ (0 | 1), prefix)) = frames.concat().split_first()
                    && topic.starts_with(prefix)
                {
                    subscribed[prefix.len()] = *on == 1;
                }
            }
        }
        cursor = subscribed.contains(&true).then(|| cursor.unwrap_or_else(|| buffer.new_cursor()));
    }
}

async fn next(cursor: Option<&Cursor<'_>>) -> Option<Batch> {
    Some(cursor?.batch().await)
}

async fn replay(stream: TcpStream, buffer: &BatchBuffer, topic: &[u8]) -> Result<()> {
    let mut connection = Connection::open(stream, "ROUTER").await?;
    loop {
        let first = match connection.receive().await? {
            Incoming::Command(command) => {
                connection.answer_if_ping(&command).await?;
                continue;
            }
            Incoming::Message(frames) => match &frames[..] {
                [_, first] => <[u8; 8]>::try_from(&first[..]).ok(),
                _ => None,
            },
        };
        let Some(mut next) = first.map(u64::from_be_bytes) else {
            kvrelay_core::warn_limited!(
                "a replay request is not an empty frame and a number of 8 bytes"
            );
            continue;
        };
        let end = buffer.end();
        while let Some((number, batch)) = buffer.at_or_after(next).filter(|(at, _)| *at < end) {
            connection.send(&[b"", topic, &number.to_be_bytes(), &batch]).await?;
            next = number + 1;
        }
        connection.send(&[b"", b"", &END_OF_REPLAY, b""]).await?;
    }
}
