//! What the router and a replica say to each other: JSON, a line at a time.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use kvrelay::{Error, Health, TransferParams};
use kvrelay_metrics::Update;
use kvrelay_testing_engine::{Demand, EngineConfig, Fate, Handling, Order, Side, Tally, Words};
use kvrelay_testing_model::Model;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::report::HeldRead;
use crate::scenario::PlannedRequest;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) side: Side,
    /// Its number among its side's replicas.
    pub(super) number: usize,
    pub(super) metrics: bool,
    pub(super) model: Model,
    pub(super) engine: EngineConfig,
    pub(super) demand: Demand,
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

impl From<Submission> for Order {
    fn from(Submission { id, request, params, abort_after }: Submission) -> Self {
        Self {
            id,
            name: format!("request-{id}"),
            words: Words { tokens: request.text.tokens(), salt: request.salt, ..Words::default() },
            output_tokens: request.output_tokens,
            params,
            abort_after,
            handling: Handling::default(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Command {
    Start(Box<Setup>),
    Submit(Submission),
    /// The request was turned away before admission.
    Reject(TransferParams),
    /// Answer when no transfer is left, or when waiting longer is of no use.
    Settle,
    /// Hold the next read from one of `endpoints`, or with none from any, when half has landed.
    SetTrap {
        fault: usize,
        endpoints: Vec<String>,
    },
    /// Let that read go on, or wait for none any more.
    RemoveTrap,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Event {
    Ready(Health),
    /// The replica could not start, or cannot go on.
    Failed(Error),
    /// Just before each tally, and at the start.
    Metrics(Vec<Update>),
    FirstToken(u64),
    /// With the tally so far, so that little is lost if the replica is killed.
    Ended(u64, Fate, Box<Tally>),
    Settled(Box<Tally>),
    Trapped {
        fault: usize,
        read: HeldRead,
    },
}

/// Says whether the other end is still there.
pub(super) fn send(mut stream: &UnixStream, message: &impl Serialize) -> bool {
    serde_json::to_vec(message).is_ok_and(|mut line| {
        line.push(b'\n');
        stream.write_all(&line).is_ok()
    })
}

/// The messages, until the other end goes.
pub(super) fn receive<T: DeserializeOwned>(stream: UnixStream) -> impl Iterator<Item = T> {
    BufReader::new(stream).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
