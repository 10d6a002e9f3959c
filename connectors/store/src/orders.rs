//! What the scheduler half and the ranks tell each other.

use std::ops::Range;

use kvrelay_core::{Error, GroupId};
use serde::{Deserialize, Serialize};

use crate::format::{Classes, Entry};

/// The one message outside a job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Briefing {
    pub(crate) classes: Classes,
    /// Cache events are on, so jobs are to note what is [gone](Note::Gone).
    pub(crate) tells_of_losses: bool,
}

/// What a job tells the scheduler, however it ends.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The names of objects that it evicted, or found missing or damaged.
    Gone(Vec<[u8; 32]>),
    /// The first objects of entries in which it found damage that it could not delete.
    StillDamaged(Vec<[u8; 32]>),
    /// A read failed or a call timed out, so a load on this rank would probably fail.
    CannotRead(Error),
}

/// What to take from one entry. A load's payload is a list of them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LoadOrder {
    pub(crate) class: usize,
    pub(crate) entry: Entry,
    pub(crate) wanted: Vec<(GroupId, Range<u32>)>,
}

/// An entry to write, unless the store has it undamaged. A save's payload is a list of them.
/// A save with an empty list is a probe: it only shows whether every rank can read the store.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SaveOrder {
    pub(crate) class: usize,
    pub(crate) entry: Entry,
    /// What the lookup found in its place, if that was dealt out differently.
    pub(crate) rival: Option<Entry>,
    /// The names of its marks, if it is a snapshot.
    pub(crate) marks: Vec<[u8; 32]>,
}
