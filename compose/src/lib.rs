//! Moves and keeps the KV cache of an LLM inference engine through a stack of connectors.
//!
//! An engine builds a [`Stack`] from its config, a [`Worker`] on each rank and one [`Scheduler`].
//! The two drivers talk only by serialisable messages, which the engine carries:
//!
//! ```text
//! Scheduler ── Step ──▶ Worker (every rank)
//! Scheduler ◀─ Report ─ Worker
//! ```
//!
//! [`Scheduler`] documents the order of calls for a request. This crate knows no connector: link
//! the crates of those that you want, such as `kvrelay-offload` and `kvrelay-handoff`.

mod contained;
mod messages;
mod multi;
mod scheduler;
mod settings;
mod stack;
mod worker;

pub use kvrelay_core::{
    BlockId, CacheIdentity, CacheSpec, Clock, Coverage, Dtype, Error, ErrorKind, Group, GroupId,
    KernelBlockId, Key, MAX_TOKENS, ManualClock, Payload, Prompt, RankId, RegionId, RemoteBlockId,
    RequestId, Result, Retention, SingleGroupProof, SourceId, TokenRanges, TransferParams, config,
    connector, ensure, error, geometry, hit, job, memory, plan, register, registry,
};
pub use messages::{FailedLoad, Hello, LoadId, Pin, Report, Step};
pub use multi::MultiConnector;
pub use scheduler::{
    BlockTables, Ending, Farewell, Finished, Health, Hit, LoadResult, Pins, Request, Scheduler,
    SchedulerBuilder, Snapshot, Started, Stats, Usage, Verdict,
};
pub use settings::FailurePolicy;
pub use stack::Stack;
pub use worker::{Fence, Worker};
