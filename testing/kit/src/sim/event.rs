//! What can happen in a run. An event that finds nothing to act on does nothing, so any subset of a
//! list of events can be run too. Shrinking relies on that.

use std::fmt;
use std::time::Duration;

use kvrelay_testing_engine::{QueuePoint, RequestOptions, Side};

use super::text::Text;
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
    /// Like `Both`. The prefiller gets what the decoder returned for another request, if anything.
    NextTurn(RequestNumber, Tampering),
    /// To the prefiller in push mode, under this `transfer_id`.
    PushPrefill(u64, Pairing),
    /// To the decoder in push mode, under this `transfer_id`.
    PushDecode(u64, Pairing),
    /// To one engine, with this JSON from a client.
    Params(Side, &'static str),
}

/// Whether a request in push mode gets a partner with the same id and prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pairing {
    /// It does, so the decoder is owed its hit, and the lease must end without time passing.
    Paired,
    /// The partner may never come, or may be disturbed.
    Uncertain,
}

impl Route {
    /// Whether the request goes to the prefiller and then to the decoder.
    pub(super) fn is_through_both(self) -> bool {
        matches!(self, Self::Both | Self::NextTurn(..))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tampering {
    None,
    /// The last character of each handle is changed.
    Forged,
    /// These keys are added.
    Added(&'static str),
}

/// A request that a case submits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestSpec {
    pub(crate) text: Text,
    pub(crate) route: Route,
    pub(crate) output_tokens: u32,
    /// The request id that the engine gives the driver. By default it is made from the request's
    /// number.
    pub(crate) name: Option<&'static str>,
    /// How the request's last engine treats it.
    pub(crate) options: RequestOptions,
}

impl RequestSpec {
    pub(crate) fn new(text: Text, route: Route) -> Self {
        Self { text, route, output_tokens: 1, name: None, options: RequestOptions::default() }
    }

    pub(super) fn request_id(&self, number: RequestNumber) -> String {
        self.name.map_or_else(|| format!("request-{number}"), str::to_owned)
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

/// A fault of one rank. Unless it says otherwise, it lasts until it is healed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RankFault {
    StallLoads,
    StallSaves,
    FailLoad,
    /// Fails the next save only.
    FailSave,
    FailEverySave,
    /// The device fails one copy, after this many that succeed.
    FailCopy(u32),
    /// The rank takes only some of its turns.
    Slow,
    Frozen,
    /// The rank's forward pass runs a step behind the scheduler.
    LateDevice,
    /// The rank's reports are held back, and then arrive in any order.
    LateReports,
    /// The rank's steps and reports are delivered again, some much later.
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

/// One thing that a case has the simulator do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// Starts an engine before it is needed.
    Start(Side),
    Submit(RequestNumber, RequestSpec),
    /// Lets a queued request go on.
    Admit(RequestNumber),
    /// Queues a waiting request again, before its lookup.
    Requeue(RequestNumber),
    Abort(RequestNumber),
    Preempt(RequestNumber),
    /// The decoder turns away what the prefiller returned for this request.
    Reject(RequestNumber),
    /// Every process takes this many turns.
    Turns(u32),
    /// Takes turns until nothing has moved for a while.
    UntilQuiet,
    Until(RequestNumber, Milestone),
    /// Takes turns until a job has stalled on this engine, or a call has met a store's or a
    /// transport's fault.
    UntilStruck(Side),
    Pass(Duration),
    /// Lets deadlines pass until the request has ended, whatever transfer or store hangs.
    PassDeadlines(RequestNumber),
    /// Lets queued requests renew their leases until those must have ended.
    OutliveLeases,
    Inject(Fault),
    /// Heals one fault, or else all.
    Heal(Option<Fault>),
    EmptyPrefixCache(Side),
    /// The decoder is short of blocks, and gives up what it keeps for next turns.
    GiveUpDecoderLeases,
    /// The engine's weights change to this version.
    Reset(Side, u32),
    /// The engine's weights change, and its cache keeps its identity.
    ResetInPlace(Side),
    /// Once the engines have settled, each rank's pool moves to new memory.
    MovePools(Side),
    /// The engine dies, and a new one starts when it is next needed.
    Kill(Side),
    /// The engine drains, and then dies.
    ShutDown(Side),
    /// Looks up every text that the engine has seen, and checks that the offers fit the connector's
    /// budget.
    CheckBudget(Side),
    /// From now on, `CheckBudget` also adds up the host buffers that a private tier takes and keeps.
    TrackBuffers(Side),
    /// Heals the faults that block requests, and waits until no request, job or pin is left. Only
    /// then are the other faults healed.
    Settle,
}

pub(super) fn engine_name(side: Side) -> &'static str {
    if side == Side::Prefill { "the prefiller" } else { "the decoder" }
}

impl fmt::Display for Tampering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::Forged => write!(f, ", altered"),
            Self::Added(keys) => write!(f, " and {keys}"),
        }
    }
}

impl fmt::Display for RequestSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, ", self.text)?;
        match self.route {
            Route::Direct(side) => write!(f, "to {}", engine_name(side)),
            Route::Both => write!(f, "to the prefiller and then the decoder"),
            Route::PrefillOnly => write!(f, "to the prefiller for a handle"),
            Route::HandleOf(other, tampering) => {
                write!(f, "to the decoder with the handle of request {other}{tampering}")
            }
            Route::NextTurn(other, tampering) => {
                write!(f, "to both engines with the decoder's handle of request {other}{tampering}")
            }
            Route::PushPrefill(id, _) => write!(f, "to the prefiller as transfer {id}"),
            Route::PushDecode(id, _) => write!(f, "to the decoder as transfer {id}"),
            Route::Params(side, json) => write!(f, "to {} with {json}", engine_name(side)),
        }?;
        let RequestOptions { queue, hits_refused, max_hit, rejected_drafts } = self.options;
        let remarks = [
            (self.output_tokens > 1).then(|| format!("{} output tokens", self.output_tokens)),
            self.name.map(|name| format!("named `{name}`")),
            (queue == Some(QueuePoint::BeforeLookup))
                .then(|| "queued before its lookup".to_owned()),
            (queue == Some(QueuePoint::AfterLookup)).then(|| "queued after its lookup".to_owned()),
            (hits_refused > 0).then(|| format!("looked up {} times", hits_refused + 1)),
            max_hit.map(|tokens| format!("taking a hit of at most {tokens}")),
            (rejected_drafts > 0).then(|| format!("with {rejected_drafts} drafts rejected a step")),
        ];
        for remark in remarks.into_iter().flatten() {
            write!(f, ", {remark}")?;
        }
        Ok(())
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
                write!(f, "a panic in the scheduler connector of {}", engine_name(side))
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
            Self::Submit(request, spec) => write!(f, "submit request {request}: {spec}"),
            Self::Admit(request) => write!(f, "admit request {request}"),
            Self::Requeue(request) => write!(f, "queue request {request}"),
            Self::Abort(request) => write!(f, "abort request {request}"),
            Self::Preempt(request) => write!(f, "preempt request {request}"),
            Self::Reject(request) => {
                write!(f, "the decoder rejects the handle of request {request}")
            }
            Self::Turns(turns) => write!(f, "take {turns} turns"),
            Self::UntilQuiet => write!(f, "wait for a lull"),
            Self::Until(request, milestone) => {
                write!(f, "wait until request {request} is {milestone:?}")
            }
            Self::UntilStruck(side) => {
                write!(f, "wait until the fault strikes {}", engine_name(side))
            }
            Self::Pass(time) => write!(f, "let {time:?} pass"),
            Self::PassDeadlines(request) => {
                write!(f, "let deadlines pass until request {request} has ended")
            }
            Self::OutliveLeases => write!(f, "let the longest life of a lease pass"),
            Self::Inject(fault) => write!(f, "inject {fault}"),
            Self::Heal(Some(fault)) => write!(f, "heal {fault}"),
            Self::Heal(None) => write!(f, "heal every fault"),
            Self::EmptyPrefixCache(side) => {
                write!(f, "empty the prefix cache of {}", engine_name(side))
            }
            Self::GiveUpDecoderLeases => write!(f, "the decoder gives up its leases"),
            Self::Reset(side, version) => {
                write!(f, "reset {} to weights {version}", engine_name(side))
            }
            Self::ResetInPlace(side) => {
                write!(f, "reset {} to new weights with the same identity", engine_name(side))
            }
            Self::MovePools(side) => {
                write!(f, "move the pools of {}, and attach them", engine_name(side))
            }
            Self::Kill(side) => write!(f, "kill {}", engine_name(side)),
            Self::ShutDown(side) => write!(f, "drain and stop {}", engine_name(side)),
            Self::TrackBuffers(side) => {
                write!(f, "track the host buffers of {}", engine_name(side))
            }
            Self::CheckBudget(side) => write!(f, "weigh what {} still has", engine_name(side)),
            Self::Settle => {
                write!(f, "wait until no request, job or pin is left, and heal every fault")
            }
        }
    }
}
