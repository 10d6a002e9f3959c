//! What the scheduler half tells the ranks. A message outside a job is a [`SlotId`] to free.

use std::ops::Range;

use kvrelay_core::GroupId;
use serde::{Deserialize, Serialize};

/// Names an entry's buffer on every rank. None is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SlotId(pub(crate) u64);

/// One copy to or from a slot. A job's payload is a list of them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SlotCopy {
    pub(crate) slot: SlotId,
    pub(crate) group: GroupId,
    pub(crate) tokens: Range<u32>,
}
