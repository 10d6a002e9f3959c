//! Jobs: the only way in which a connector reads or writes the cache.
//!
//! The driver gives a worker connector a [`LoadJob`], which may write its [`Piece`]s, or a
//! [`SaveJob`], which may read them. The pieces' blocks stay pinned until the job has ended on
//! every rank. `finish` consumes a job, and dropping it reports a failure, so every job ends
//! exactly once.
//!
//! A job offers copies and never references, because the cache may be on a GPU and two pieces can
//! interleave within a block. The rank's *copy executor* runs the copies of all connectors on its
//! own threads, loads before saves. A `submit_` method gives it a copy and its buffer, and returns
//! a [`PendingCopy`] at once. Submit all of a job's chunks before awaiting the first, so that the
//! executor can batch them. For a GPU, also submit them [together](Job::submit_together).
//!
//! # Example
//!
//! The two sides of a tier that keeps chunks of 16 tokens in host memory. A worker connector makes
//! the [`Packing`](crate::plan::Packing) in its `attach`, and runs `save` on its
//! [`Runtime`](crate::connector::Runtime).
//!
//! ```
//! use std::ops::Range;
//! use std::sync::Arc;
//!
//! use kvrelay_core::Result;
//! use kvrelay_core::job::{LoadJob, SaveJob};
//! use kvrelay_core::memory::CopyBuffer;
//! use kvrelay_core::plan::Packing;
//!
//! type Chunk = (Range<u32>, Arc<CopyBuffer>);
//!
//! async fn save(job: &SaveJob, packing: &Packing) -> Result<Vec<Chunk>> {
//!     let mut copies = Vec::new();
//!     for start in job.pieces()[0].tokens().step_by(16) {
//!         let tokens = start..start + 16;
//!         let buffer = job.pools().copy_buffer(packing.buffer_bytes(&tokens))?;
//!         copies.push((tokens.clone(), job.submit_read(packing, tokens, buffer)?));
//!     }
//!     let mut chunks = Vec::new();
//!     for (tokens, copy) in copies {
//!         chunks.push((tokens, Arc::new(copy.await?)));
//!     }
//!     Ok(chunks)
//! }
//!
//! // A load need not await anything: its job ends after its last copy, and fails if a copy does.
//! fn load(job: &LoadJob, packing: &Packing, chunks: &[Chunk]) -> Result<()> {
//!     for (tokens, buffer) in chunks {
//!         job.submit_write(packing, tokens.clone(), buffer.clone(), tokens.clone())?;
//!     }
//!     Ok(())
//! }
//! # use kvrelay_core::geometry::{Attention, Layer, Placement, RankLayout};
//! # use kvrelay_core::driver::{self, JobOrder};
//! # use kvrelay_core::memory::{Host, HostBuffer, RankMemory};
//! # use kvrelay_core::{BlockId, CacheIdentity, CacheSpec, Dtype, Group, GroupId, Retention, SourceId};
//! # let (id, group) = (GroupId::new(0), Group::new(Retention::Full, 16, 4));
//! # let cache = CacheSpec::new(CacheIdentity::new("tiny", Dtype::Bf16), [group])?;
//! # let (attention, mut layout) = (Attention::new(2, 8, Dtype::Bf16), RankLayout::builder(&cache));
//! # let page = attention.page_bytes(&group) as usize;
//! # let mut pool = HostBuffer::new(4 * page as u64)?;
//! # pool.bytes_mut()[..page].fill(1);
//! # pool.bytes_mut()[page..2 * page].fill(2);
//! # let pool = Arc::new(pool);
//! # let parts = attention.parts(&group, Placement::new(layout.region(pool.size())))?;
//! # layout.layer(Layer::new("layers.0", id, parts));
//! # // SAFETY: `pool` is the one region, and is read only when no job runs.
//! # let memory = unsafe { RankMemory::new(layout.build()?, Host, &[pool.as_ptr()], pool.clone()) }?;
//! # let packing = Packing::new(memory.layout(), id, 16)?;
//! # let block = |index: usize| &(*pool).as_ref()[index * page..][..page];
//! # let (report, ends) = std::sync::mpsc::channel();
//! # let order = |blocks: [u32; 2]| {
//! #     let report = report.clone();
//! #     JobOrder {
//! #         source: SourceId::new(0),
//! #         pieces: vec![driver::piece(id, &group, 0..32, blocks.map(BlockId::new).to_vec()).unwrap()],
//! #         payload: Default::default(),
//! #         memory: memory.clone(),
//! #         stop: Default::default(),
//! #         span: tracing::Span::none(),
//! #         report: Box::new(move |end| report.send(end).unwrap()),
//! #     }
//! # };
//! # let save_job = driver::save_job(order([0, 1]), false).unwrap();
//! # let load_job = driver::load_job(order([3, 2])).unwrap();
//! # let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
//!
//! // One request has computed 32 tokens in blocks 0 and 1.
//! let chunks = runtime.block_on(save(&save_job, &packing))?;
//! save_job.finish(Ok(()));
//!
//! // A later request with the same prefix has been given blocks 3 and 2.
//! let result = load(&load_job, &packing, &chunks);
//! load_job.finish(result);
//! # assert!(ends.iter().take(2).all(|end| end.error.is_none()));
//! assert_eq!((block(3), block(2)), (block(0), block(1)));
//! # Ok::<(), kvrelay_core::Error>(())
//! ```

mod in_flight;
mod load;
mod pending;
mod piece;
mod row_plans;
mod save;
pub(crate) mod state;
#[cfg(test)]
mod tests;
mod written;

pub use in_flight::InFlight;
pub use load::LoadJob;
pub use pending::PendingCopy;
pub use piece::Piece;
pub use save::SaveJob;
pub use state::Job;
use state::JobOrder;
