//! What can happen in a run. An event that finds nothing to act on does nothing, so any part of a
//! list of events is a list that can be run.

use std::fmt;
use std::time::Duration;

use kvrelay_testing_engine::{Handling, Queue, Side};

use super::prompt::Text;
use crate::faults::{StoreFault, TransportFault};

pub(crate) type RequestNumber = u64;

/// How a request comes to its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// To one engine, with no `kv_transfer_params`.
    Direct(Side),
    /// To the prefiller, and then to the decoder with what the prefiller returned.
    Both,
    /// To the prefiller. The router keeps what that returns.
    PrefillOnly,
    /// To the decoder, with what the prefiller returned for another request.
    HandleOf(RequestNumber, Tampering),
    /// To one engine, with this JSON from a client.
    Params(Side, &'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tampering {
    None,
    /// The last character of each handle is another.
    Forged,
    /// These keys are added.
    Added(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ask {
    pub(crate) text: Text,
    pub(crate) route: Route,
    pub(crate) output_tokens: u32,
    /// The engine's name for it, which is its number unless given.
    pub(crate) name: Option<&'static str>,
    /// For its last engine.
    pub(crate) handling: Handling,
}

impl Ask {
    pub(crate) fn new(text: Text, route: Route) -> Self {
        Self { text, route, output_tokens: 1, name: None, handling: Handling::default() }
    }
}

/// How far a request has come on its last engine. One that has ended has reached them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Milestone {
    Arrived,
    Offered,
    Loading,
    Running,
    Ended,
}

/// A fault of one rank. Those that are not over at once last until they are healed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RankFault {
    StallLoads,
    StallSaves,
    FailLoad,
    /// Only the next.
    FailSave,
    /// The device fails a copy, after so many more.
    FailCopy(u32),
    /// It takes a turn now and then.
    Slow,
    Frozen,
    /// Its forward pass runs a step behind the scheduler.
    LateDevice,
    /// Its reports are held, and then come in any order.
    LateReports,
    /// Its steps and reports come again, some much later.
    Repeats,
    Panic,
    Dead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// On one rank, or else on all.
    Rank(Side, Option<u32>, RankFault),
    FrozenEngine(Side),
    SchedulerPanic(Side),
    Store(StoreFault),
    Transport(TransportFault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// Starts an engine before it is needed.
    Start(Side),
    Submit(RequestNumber, Ask),
    /// Lets a queued request go on.
    Admit(RequestNumber),
    /// Queues a waiting request again, before its lookup.
    Requeue(RequestNumber),
    Abort(RequestNumber),
    Preempt(RequestNumber),
    /// The decoder turns away what the prefiller returned for this request.
    Reject(RequestNumber),
    /// Every process takes so many turns.
    Turns(u32),
    /// They take turns until nothing has moved for a while.
    Lull,
    Until(RequestNumber, Milestone),
    /// Until a job has stalled on this engine, or a wrapper's fault has struck.
    UntilStruck(Side),
    Pass(Duration),
    /// Lets deadlines pass until the request has ended, whatever transfer or store hangs.
    Outlast(RequestNumber),
    /// Lets queued requests renew their leases until those must have ended.
    OutliveLeases,
    Inject(Fault),
    /// Heals one fault, or else all.
    Heal(Option<Fault>),
    EmptyPrefixCache(Side),
    /// The engine's weights change to this version.
    Reset(Side, u32),
    /// The engine dies, and a new one starts when it is next needed.
    Kill(Side),
    /// The same after a drain.
    ShutDown(Side),
    /// Looks up every text that the engine has seen, to weigh what it still has.
    Census(Side),
    /// Lets all that is held up go on, and waits until no request, job or pin is left. Only then
    /// are the other faults healed.
    Settle,
}

pub(super) fn engine_name(side: Side) -> &'static str {
    if side == Side::Prefill { "the prefiller" } else { "the decoder" }
}

impl fmt::Display for Ask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, ", self.text)?;
        match self.route {
            Route::Direct(side) => write!(f, "to {}", engine_name(side)),
            Route::Both => write!(f, "to the prefiller and then the decoder"),
            Route::PrefillOnly => write!(f, "to the prefiller for a handle"),
            Route::HandleOf(other, tampering) => {
                write!(f, "to the decoder with the handle of request {other}")?;
                match tampering {
                    Tampering::None => Ok(()),
                    Tampering::Forged => write!(f, ", altered"),
                    Tampering::Added(keys) => write!(f, " and {keys}"),
                }
            }
            Route::Params(side, json) => write!(f, "to {} with {json}", engine_name(side)),
        }?;
        let Handling { queue, hits_refused, max_hit, rejected_drafts } = self.handling;
        let remarks = [
            (self.output_tokens > 1).then(|| format!("{} output tokens", self.output_tokens)),
            self.name.map(|name| format!("named `{name}`")),
            (queue == Some(Queue::BeforeLookup)).then(|| "queued before its lookup".to_owned()),
            (queue == Some(Queue::AfterLookup)).then(|| "queued after its lookup".to_owned()),
            (hits_refused > 0).then(|| format!("looked up {} times", hits_refused + 1)),
            max_hit.map(|tokens| format!("taking a hit of at most {tokens}")),
            (rejected_drafts > 0).then(|| format!("with {rejected_drafts} drafts rejected a step")),
        ];
        remarks.into_iter().flatten().try_for_each(|remark| write!(f, ", {remark}"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Rank(side, Some(rank), fault) => {
                write!(f, "{fault:?} on rank {rank} of {}", engine_name(side))
            }
            Self::Rank(side, None, fault) => {
                write!(f, "{fault:?} on every rank of {}", engine_name(side))
            }
            Self::FrozenEngine(side) => write!(f, "a freeze of {}", engine_name(side)),
            Self::SchedulerPanic(side) => {
                write!(f, "a panic in the scheduler half of {}", engine_name(side))
            }
            Self::Store(fault) => write!(f, "{fault:?} in the store"),
            Self::Transport(fault) => write!(f, "{fault:?} in the transport"),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Start(side) => write!(f, "start {}", engine_name(side)),
            Self::Submit(request, ask) => write!(f, "submit request {request}: {ask}"),
            Self::Admit(request) => write!(f, "admit request {request}"),
            Self::Requeue(request) => write!(f, "queue request {request}"),
            Self::Abort(request) => write!(f, "abort request {request}"),
            Self::Preempt(request) => write!(f, "preempt request {request}"),
            Self::Reject(request) => {
                write!(f, "the decoder rejects the handle of request {request}")
            }
            Self::Turns(turns) => write!(f, "take {turns} turns"),
            Self::Lull => write!(f, "wait for a lull"),
            Self::Until(request, milestone) => {
                write!(f, "wait until request {request} is {milestone:?}")
            }
            Self::UntilStruck(side) => {
                write!(f, "wait until the fault strikes {}", engine_name(side))
            }
            Self::Pass(time) => write!(f, "let {time:?} pass"),
            Self::Outlast(request) => {
                write!(f, "let deadlines pass until request {request} has ended")
            }
            Self::OutliveLeases => write!(f, "let the longest life of a lease pass"),
            Self::Inject(fault) => write!(f, "inject {fault}"),
            Self::Heal(Some(fault)) => write!(f, "heal {fault}"),
            Self::Heal(None) => write!(f, "heal every fault"),
            Self::EmptyPrefixCache(side) => {
                write!(f, "empty the prefix cache of {}", engine_name(side))
            }
            Self::Reset(side, version) => {
                write!(f, "reset {} to weights {version}", engine_name(side))
            }
            Self::Kill(side) => write!(f, "kill {}", engine_name(side)),
            Self::ShutDown(side) => write!(f, "drain and stop {}", engine_name(side)),
            Self::Census(side) => write!(f, "weigh what {} still has", engine_name(side)),
            Self::Settle => {
                write!(f, "wait until no request, job or pin is left, and heal every fault")
            }
        }
    }
}
