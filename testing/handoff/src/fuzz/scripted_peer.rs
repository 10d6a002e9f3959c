//! A peer that knows the secret, and answers each kind of request with the bytes that it is given.

use serde::de::DeserializeOwned;

use crate::lab::Lab;
use crate::wire::{Answer, EngineRequest, RankRequest, decode, decode_from_engine, frame};

pub(super) const ENGINE_PORT: u16 = 1;
pub(super) const RANK_PORT: u16 = 2;

/// The order of the replies in a script.
#[derive(Clone, Copy)]
enum Slot {
    Describe,
    Claim,
    Open,
    Read,
    Confirm,
    Release,
    Ping,
    RankPing,
    Find,
    /// The reply to a decoder that has nothing yet, and to one that has read a part.
    FirstFollow,
    LaterFollow,
    ConfirmPart,
}

/// Starts the peer. An empty reply means silence, and a missing one closes the connection.
pub(super) fn start(lab: &Lab, replies: Vec<Vec<u8>>) {
    let for_engine = replies.clone();
    serve::<_, RankRequest>(lab, ENGINE_PORT, move |request| match request {
        EngineRequest::Ping => answer(&for_engine, Slot::Ping),
        EngineRequest::Describe => answer(&for_engine, Slot::Describe),
        EngineRequest::Claim { .. } => answer(&for_engine, Slot::Claim),
        EngineRequest::Release { .. } => answer(&for_engine, Slot::Release),
        EngineRequest::Find { .. } => answer(&for_engine, Slot::Find),
    });
    serve::<_, EngineRequest>(lab, RANK_PORT, move |request| match request {
        RankRequest::Ping => answer(&replies, Slot::RankPing),
        RankRequest::Open { .. } => answer(&replies, Slot::Open),
        RankRequest::Confirm { .. } => answer(&replies, Slot::Confirm),
        RankRequest::Follow { from: 0, .. } => answer(&replies, Slot::FirstFollow),
        RankRequest::Follow { .. } => answer(&replies, Slot::LaterFollow),
        RankRequest::ConfirmPart { .. } => answer(&replies, Slot::ConfirmPart),
        RankRequest::Read { runs, .. } => {
            let answer = answer(&replies, Slot::Read);
            let bytes = if answer.closes { 0 } else { runs.iter().map(|run| run.2 as usize).sum() };
            answer.followed_by(&vec![0x55; bytes])
        }
    });
}

/// Answers each `Request` that arrives on `port`.
///
/// The peer has one port for its scheduler and one for its rank, and a script can mix up their
/// addresses. `Other` is the other port's type of request. On such a request the connection is
/// closed, as a real peer would close it.
fn serve<Request: DeserializeOwned, Other: DeserializeOwned>(
    lab: &Lab,
    port: u16,
    answer: impl Fn(Request) -> Answer + Send + Sync + 'static,
) {
    lab.serve_bytes(port, move |bytes| match decode(bytes) {
        Ok(request) => answer(request),
        Err(_) => {
            decode_from_engine::<Other>(bytes);
            Answer::default().then_close()
        }
    });
}

fn answer(replies: &[Vec<u8>], slot: Slot) -> Answer {
    match replies.get(slot as usize) {
        Some(reply) if reply.is_empty() => Answer::default(),
        Some(reply) => Answer::raw(frame(reply)),
        None => Answer::default().then_close(),
    }
}
