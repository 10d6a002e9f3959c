//! What the scheduler half tells the ranks. A message outside a job is the engine's classes.

use std::ops::Range;

use kvrelay_core::GroupId;
use serde::{Deserialize, Serialize};

use crate::format::Entry;

/// What to take from one entry. A load's payload is a list of them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LoadOrder {
    pub(crate) class: usize,
    pub(crate) entry: Entry,
    pub(crate) wanted: Vec<(GroupId, Range<u32>)>,
}

/// An entry to write, unless the store has it undamaged. A save's payload is a list of them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SaveOrder {
    pub(crate) class: usize,
    pub(crate) entry: Entry,
    /// What the lookup found in its place, if that was dealt out differently.
    pub(crate) rival: Option<Entry>,
    /// The names of its marks, if it is a snapshot.
    pub(crate) marks: Vec<[u8; 32]>,
}
