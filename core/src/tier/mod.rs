//! Helpers for a tier: a connector that keeps prompts' KV for later requests.
//!
//! A tier keeps *entries*. An entry is one cache group's KV for some tokens, under the
//! [key](crate::connector::RequestView::key) of the position where those tokens end. Entries end
//! at each whole chunk of a prompt, and wherever the engine has taken a snapshot of recurrent state.
//!
//! For example, take chunks of 256 tokens and a prompt of 601 tokens with a snapshot after token
//! 600. The attention group gets the entries `0..256`, `256..512` and `512..600`. The recurrent
//! group gets one entry, the state at 600.
//!
//! A tier that keeps [replies](SaveRule::replies) also has entries for the chunks of generated
//! tokens, and *tails*: entries that end exactly where a prompt or a reply does.
//!
//! # A tier that one engine owns
//!
//! [`TierScheduler`] is the whole scheduler connector of such a tier. It chooses the entries, answers
//! lookups from its index, pins what requests are using and evicts to stay within a budget. You
//! write the worker connector, which holds one buffer for each entry:
//!
//! | The worker connector gets | It does |
//! |---|---|
//! | `attach` | [`Packings::attach`] |
//! | `save`, whose payload is a `Vec<`[`EntryCopy`]`>` | Copies each entry into a new buffer |
//! | `load`, with the same payload | Copies the listed tokens of each buffer into the cache |
//! | `message`, whose payload is a [`BufferId`] | Frees that buffer, if it has one |
//!
//! `examples/host-tier` in the repository is a complete tier of this kind.
//!
//! # A tier that other engines change too
//!
//! A shared store cannot be indexed by one engine, so its scheduler connector asks the store. It
//! can still use the parts that `TierScheduler` is made of:
//!
//! | To | Use |
//! |---|---|
//! | Keep state for a request until it starts over | [`Attempts`] |
//! | Choose what to save | [`SavePoints`], then [`split_into_saves`] |
//! | Choose the entries that a load reads | [`split_load`] |

mod attempts;
mod buffers;
mod eviction;
mod index;
mod loads;
mod saves;
mod scheduler;

pub use attempts::Attempts;
pub use buffers::{BufferId, EntryCopy, Packings};
pub use eviction::EvictionOrder;
pub use loads::split_load;
pub use saves::{SavePoint, SavePoints, SaveRule, split_into_saves};
pub use scheduler::TierScheduler;
