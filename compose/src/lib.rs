//! Moves and keeps the KV cache of an LLM inference engine through a stack of connectors.
//!
//! An engine builds a [`Stack`] from its config. If it has one rank and waits for each forward
//! pass, [`Relay`] is all that it needs besides. An engine that repeats its scheduler on each rank
//! has a [`Replica`] on each.
//!
//! Any other engine builds a [`Worker`] on each rank and one [`Scheduler`].
//! The two drivers talk only by serialisable messages, which the engine carries:
//!
//! ```text
//! Scheduler ── Step ──▶ Worker (every rank)
//! Scheduler ◀─ Report ─ Worker
//! ```
//!
//! [`Scheduler`] documents the order of calls for a request. This crate knows no connector: link
//! the crates of those that you want, such as `kvrelay-offload` and `kvrelay-handoff`.
//!
//! An engine of one rank that computes a prompt, then finds it in host memory:
//!
//! ```
//! use kvrelay::geometry::{Attention, Layer, Placement, RankLayout};
//! use kvrelay::memory::{Host, HostBuffer, RankMemory};
//! use kvrelay::*;
//! use kvrelay_offload as _;
//!
//! let group = Group::new(Retention::Full, 16, 100);
//! let cache = CacheSpec::new(CacheIdentity::new("tiny", Dtype::Bf16), [group])?;
//! let (attention, mut layout) = (Attention::new(2, 64, Dtype::Bf16), RankLayout::builder(&cache));
//! let pool = HostBuffer::new(100 * attention.page_bytes(&group))?;
//! let parts = attention.parts(&group, Placement::new(layout.region(pool.size())))?;
//! layout.layer(Layer::new("layers.0", GroupId::new(0), parts));
//! // SAFETY: `pool` is the one region, and no block is used twice.
//! let memory = unsafe { RankMemory::new(layout.build()?, Host, &[pool.as_ptr()], pool) }?;
//!
//! let config = r#"{"kv_connector": "OffloadingConnector",
//!                  "kv_connector_extra_config": {"cpu_bytes_to_use": 1e6}}"#;
//! let stack = Stack::from_json(config, &cache)?;
//! let mut worker = Worker::new(&stack, &cache, RankId::new(0), memory)?;
//! let mut scheduler = Scheduler::builder(&stack, &cache).build(vec![worker.hello()])?;
//! let step_until_idle = |scheduler: &mut Scheduler, worker: &mut Worker| {
//!     while scheduler.has_pending_work() {
//!         let fence = worker.begin_step(scheduler.build_step());
//!         worker.end_step(fence); // after the forward pass
//!         worker.take_report().into_iter().for_each(|report| scheduler.handle_report(report));
//!         let _verdicts_and_unpins = scheduler.get_finished();
//!     }
//! };
//!
//! for (blocks, loaded) in [(0..19, 0), (19..38, 256)] {
//!     let tables = vec![Vec::from_iter(blocks.map(BlockId::new))];
//!     let request = scheduler.add_request("chat", Prompt::new([7; 300]), Default::default())?;
//!     let hit = scheduler.lookup(&request, &Coverage::new())?.expect("this tier never waits");
//!     let _pins = scheduler.start_load(&request, hit, &tables)?.pins;
//!     step_until_idle(&mut scheduler, &mut worker);
//!     let _pins = scheduler.computed(&request, 300, &tables, &[])?;
//!     step_until_idle(&mut scheduler, &mut worker);
//!     let finished = scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
//!     assert_eq!(finished.usage.unwrap().external_kv_transfer, loaded);
//! }
//! # Ok::<(), Error>(())
//! ```

mod contained;
mod messages;
mod multi;
mod relay;
mod replica;
mod scheduler;
#[cfg(feature = "schemars")]
mod schema;
mod settings;
mod stack;
mod worker;

pub use kvrelay_core::{
    BlockId, CacheIdentity, CacheSpec, Clock, Coverage, Dtype, Error, ErrorKind, Group, GroupId,
    KernelBlockId, Key, MAX_TOKENS, ManualClock, Operation, Payload, Prompt, RankId, RegionId,
    RemoteBlockId, RequestId, Result, Retention, SingleGroupProof, SourceId, TokenRanges,
    TransferParams, config, connector, ensure, error, events, geometry, hit, job, memory, plan,
    register, registry, tier, time,
};
pub use messages::{FailedLoad, Hello, LoadId, Pin, Report, Step};
pub use multi::MultiConnector;
pub use relay::{Admission, BlockManager, Relay};
pub use replica::{Outcome, Replica, RoundMessage, TransferId};
pub use scheduler::{
    BlockTables, FinishReason, FinishedRequest, FinishedTransfers, Health, Hit, LoadResult, Phase,
    Pins, Request, Scheduler, SchedulerBuilder, Snapshot, Started, Stats, Usage, Verdict,
};
pub use settings::FailurePolicy;
pub use stack::Stack;
pub use worker::{Fence, Worker};

// A type alias would break `use kvrelay::Ending::*`, and a re-export cannot be deprecated.
#[doc(no_inline)]
pub use crate::FinishReason as Ending;

/// The former name of [`FinishedRequest`].
#[deprecated(note = "renamed to `FinishedRequest`")]
pub type Farewell = FinishedRequest;

/// The former name of [`FinishedTransfers`].
#[deprecated(note = "renamed to `FinishedTransfers`")]
pub type Finished = FinishedTransfers;
