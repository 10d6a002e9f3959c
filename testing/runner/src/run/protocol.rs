//! What the router and a replica say to each other: JSON, a line at a time.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use kvrelay::{Error, Health, TransferParams};
use kvrelay_metrics::Update;
use kvrelay_testing_engine::{
    CacheShape, EngineConfig, EngineCounts, NewRequest, PoolDemand, PromptSpec, RequestOptions,
    RequestOutcome, Side,
};
use kvrelay_testing_model::Model;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::report::HeldRead;
use crate::scenario::PlannedRequest;

/// All that a replica needs in order to start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ReplicaSetup {
    pub(super) side: Side,
    /// The replica's number within its side.
    pub(super) number: usize,
    /// It has paired before, and its peers may be dead by now, so it must not wait for them.
    pub(super) is_restart: bool,
    pub(super) metrics: bool,
    pub(super) model: Model,
    pub(super) engine: EngineConfig,
    pub(super) demand: PoolDemand,
    pub(super) stall: Duration,
}

/// A request on its way to a replica. Its prompt is still a few seeds, which keeps the message short.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Submission {
    pub(super) id: u64,
    pub(super) request: PlannedRequest,
    pub(super) params: TransferParams,
    /// Aborts the request after this many loads and steps, or at its end if that comes first.
    pub(super) abort_after: Option<u32>,
}

impl Submission {
    pub(super) fn into_request(self, shape: &CacheShape) -> NewRequest {
        let Self { id, request, params, abort_after } = self;
        let first = PromptSpec {
            tokens: request.text.tokens(),
            salt: request.salt,
            ..PromptSpec::default()
        };
        let mut turns = request.conversation.turns().peekable();
        NewRequest {
            id,
            name: format!("request-{id}"),
            prompt: if turns.peek().is_some() { first.continued(shape, turns) } else { first },
            output_tokens: request.output_tokens,
            params,
            abort_after,
            options: RequestOptions::default(),
        }
    }
}

/// From the router to a replica.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Command {
    Start(Box<ReplicaSetup>),
    Submit(Submission),
    /// The request was turned away before admission.
    Reject(TransferParams),
    /// No conversation has another turn, so a decoder need keep no blocks for one.
    EndConversations,
    /// Asks for `Event::Settled` once no transfer is left, or once the replica has stalled.
    Settle,
    /// Stops the next read when half of it has landed. It applies to reads from `endpoints`, or to
    /// any read if that is empty.
    SetTrap {
        fault: usize,
        endpoints: Vec<String>,
    },
    /// Lets a stopped read go on, and stops no other.
    RemoveTrap,
}

/// From a replica to the router.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Event {
    Ready(Health),
    /// The replica could not start, or cannot go on.
    Failed(Error),
    /// Sent at the start, and before each event that has counts.
    Metrics(Vec<Update>),
    FirstToken(u64),
    /// A request has ended. The counts come along, so that little is lost if the replica is killed.
    Ended(u64, RequestOutcome, Box<EngineCounts>),
    Settled(Box<EngineCounts>),
    Trapped {
        fault: usize,
        read: HeldRead,
    },
}

/// Returns whether the other end is still there.
pub(super) fn send(mut stream: &UnixStream, message: &impl Serialize) -> bool {
    serde_json::to_vec(message).is_ok_and(|mut line| {
        line.push(b'\n');
        stream.write_all(&line).is_ok()
    })
}

/// The messages that arrive, until the other end closes.
pub(super) fn receive<T: DeserializeOwned>(stream: UnixStream) -> impl Iterator<Item = T> {
    BufReader::new(stream).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
