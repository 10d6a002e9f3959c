//! Chooses which entries a full tier evicts: the [`Eviction`] trait, the built-in policies, and a
//! [`Replay`] that tries any policy on recorded traffic.
//!
//! A plugin implements the trait and registers a [`Policy`]. `eviction_policy` then finds it by name:
//!
//! ```
//! use std::collections::BTreeSet;
//!
//! use kvrelay_offload::eviction::{Candidates, EntryId, Eviction, Policy, Use};
//!
//! /// Ids are hashes, so the least is as good as a random one.
//! #[derive(Default)]
//! struct Random(BTreeSet<EntryId>);
//!
//! impl Eviction for Random {
//!     fn used(&mut self, prefix: &[Use]) {
//!         self.0.extend(prefix.iter().map(|entry| entry.id));
//!     }
//!
//!     fn victim(&mut self, candidates: &Candidates<'_>) -> Option<EntryId> {
//!         self.0.iter().copied().find(|id| candidates.contains(*id))
//!     }
//!
//!     fn removed(&mut self, id: EntryId) {
//!         self.0.remove(&id);
//!     }
//! }
//!
//! kvrelay_core::register!(Policy::new("random", |_tier| Box::<Random>::default()));
//! # fn main() { assert_eq!(Policy::named("random").unwrap().name(), "random"); }
//! ```

mod arc;
mod learned;
mod lru;
mod order;
mod policy;
mod replay;

pub(crate) use order::PolicyOrder;
pub use policy::{Policy, PolicyContext};
pub use replay::Replay;

/// The most pinned entries that one search for a victim skips. Without a limit, the cost of an
/// eviction would grow with the number of running requests.
const MAX_SKIPPED: usize = 512;

/// Identifies an entry, which is one cache group's KV for a chunk or a snapshot. The id depends only
/// on the content, so an entry that is evicted and saved again has the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId(pub(crate) u64);

/// One entry of a prompt that the tier has loaded or saved, as a policy is told of it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Use {
    /// The entry: a chunk or a snapshot of one cache group.
    pub id: EntryId,
    /// The bytes that the entry takes of the budget.
    pub bytes: u64,
    /// The same request has already reported this entry, and reports its prefix again because it has
    /// saved more. A policy should not count that as a reuse.
    pub repeated: bool,
}

/// An eviction policy: it chooses which entry a full tier drops.
/// It runs on the scheduler's thread, so it must not wait.
///
/// The tier enforces the budget, and the policy only advises. If it names no victim, or one that is
/// not among the [`Candidates`], the tier evicts the least recently used entry that is not pinned.
///
/// Each entry is charged 640 bytes for the policy's records, its history of evicted entries included.
pub trait Eviction: Send {
    /// A request has loaded or saved these entries, listed from the start of its prompt. An entry
    /// that the policy does not know is new. An entry can seldom hit without the entries before it,
    /// so evict a prefix from its end.
    fn used(&mut self, prefix: &[Use]);

    /// The entry to evict next. Keep its record until [`removed`](Self::removed) is called for it.
    fn victim(&mut self, candidates: &Candidates<'_>) -> Option<EntryId>;

    /// An entry has left the tier, because it was evicted or a copy of it failed. An entry whose
    /// save failed may never have been reported as used.
    fn removed(&mut self, id: EntryId);

    /// How many bytes to evict for a `prompt` that is larger than an eighth of the budget, and
    /// needs `wanted` bytes more than are free. By default, all of them.
    ///
    /// With fewer, the tier saves only the head that then fits. It reports the whole prompt as
    /// [`used`](Self::used), and at once reports the entries that it left out as
    /// [`removed`](Self::removed).
    fn room_for(&mut self, prompt: &[Use], wanted: u64, candidates: &Candidates<'_>) -> u64 {
        let _ = (prompt, candidates);
        wanted
    }
}

/// The entries that may be evicted now: neither pinned by a request or a copy, nor of the latest
/// prompts that together fit an eighth of the budget.
pub struct Candidates<'a>(&'a dyn Fn(EntryId) -> Status);

#[derive(PartialEq)]
enum Status {
    Candidate,
    Recent,
    PinnedOrAbsent,
}

impl Candidates<'_> {
    /// Whether `id` may be evicted.
    pub fn contains(&self, id: EntryId) -> bool {
        self.0(id) == Status::Candidate
    }

    fn is_recent(&self, id: EntryId) -> bool {
        self.0(id) == Status::Recent
    }

    /// The first candidate in `queue`, which lists the least recently used entry first and each
    /// prefix's tail before its head. The search gives up at the first entry that is too recent, or
    /// after 512 pinned entries.
    pub fn oldest<'q>(&self, queue: impl IntoIterator<Item = &'q EntryId>) -> Option<EntryId> {
        let mut statuses = queue.into_iter().take(MAX_SKIPPED).map(|id| (*id, self.0(*id)));
        let (id, status) = statuses.find(|(_, it)| *it != Status::PinnedOrAbsent)?;
        (status == Status::Candidate).then_some(id)
    }
}

impl std::fmt::Debug for Candidates<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Candidates").finish_non_exhaustive()
    }
}
