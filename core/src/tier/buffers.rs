//! What the worker connector of a [`TierScheduler`](super::TierScheduler) needs: its messages, and
//! the layout of its buffers.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::geometry::RankLayout;
use crate::plan::Packing;
use crate::{GroupId, Result, error};

/// Names the buffer in which each rank keeps its shard of one entry. An id is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BufferId(pub(super) u64);

/// One copy between the engine's cache and an entry's buffer. A job's payload is a `Vec` of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EntryCopy {
    /// The buffer that a save fills, or that a load reads.
    pub buffer: BufferId,
    /// The entry's cache group.
    pub group: GroupId,
    /// The tokens to copy. A save copies the whole entry, and a load may copy only some of it.
    pub tokens: Range<u32>,
}

/// The [`Packing`] of every cache group on one rank: how that rank's buffers are laid out.
/// Clones are cheap.
#[derive(Clone, Debug)]
pub struct Packings {
    chunk: u32,
    groups: Arc<[Packing]>,
}

impl Packings {
    /// Packings for chunks of `chunk` tokens. There are none until [`attach`](Self::attach).
    pub fn new(chunk: u32) -> Self {
        Self { chunk, groups: Arc::default() }
    }

    /// Plans the copies for the rank's `layout`. Call it again whenever the engine's memory has
    /// moved: buffers that were filled before stay readable.
    pub fn attach(&mut self, layout: &RankLayout) -> Result<()> {
        let plan = |group: usize| match self.groups.get(group) {
            Some(earlier) => earlier.for_layout(layout),
            None => Packing::new(layout, GroupId::new(group as u32), self.chunk),
        };
        self.groups = (0..layout.groups().len()).map(plan).collect::<Result<_>>()?;
        Ok(())
    }

    /// The packing of `group`.
    pub fn get(&self, group: GroupId) -> Result<&Packing> {
        self.groups.get(group.index()).ok_or_else(|| error!(Protocol, "there is no group {group}"))
    }
}
