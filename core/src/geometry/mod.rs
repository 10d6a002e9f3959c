//! Describes where each byte of a KV cache is in memory, so that the [planner](crate::plan) can
//! work out the copies between any two layouts.
//!
//! A [`RankLayout`] lists one worker's memory regions and [`Layer`]s. A layer is made of [`Part`]s,
//! such as K and V, each of which is a tensor described by its strides. [`Attention`], [`Latent`]
//! and [`Recurrent`] build the parts of the usual layers. A [`CacheLayout`] has the layouts of all
//! the ranks of an engine.
//!
//! ```
//! use kvrelay_core::geometry::{Attention, Layer, Placement, RankLayout};
//! use kvrelay_core::{CacheIdentity, CacheSpec, Dtype, Group, GroupId, Retention};
//!
//! let group = Group::new(Retention::Full, 16, 1000);
//! let cache = CacheSpec::new(CacheIdentity::new("llama-3.1-8b", Dtype::Bf16), [group])?;
//!
//! // Rank 1 of 2, with one tensor for each layer.
//! let attention = Attention::new(8, 128, Dtype::Bf16).tensor_parallel(1, 2)?;
//! let mut layout = RankLayout::builder(&cache);
//! for layer in 0..32 {
//!     let region = layout.region(1000 * attention.page_bytes(&group));
//!     let parts = attention.parts(&group, Placement::new(region))?;
//!     layout.layer(Layer::new(format!("layers.{layer}"), GroupId::new(0), parts));
//! }
//! let layout = layout.build()?;
//! // One token takes 32 layers × 4 heads × (K and V) × 128 channels × 2 bytes on this rank.
//! assert_eq!(layout.bytes(GroupId::new(0), &(0..1)), 32 * 4 * 2 * 128 * 2);
//! # Ok::<(), kvrelay_core::Error>(())
//! ```

mod builders;
mod content;
mod engine;
mod overlap;
mod part;
mod rank;
mod token_share;

pub use builders::{Attention, ConvOrder, Latent, PageOrder, Placement, Recurrent, shard_range};
pub use content::{Content, Holding};
pub use engine::CacheLayout;
use engine::MAX_RANKS;
pub(crate) use engine::check_same_content;
pub use part::{Axis, Part};
pub(crate) use part::{Dim, StateBytes, Stepping};
pub use rank::{Layer, RankLayout, RankLayoutBuilder};
pub(crate) use token_share::Common;
pub use token_share::TokenShare;
