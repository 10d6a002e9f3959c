//! The messages between the scheduler connector and the worker connectors.

use std::ops::Range;

use kvrelay_core::{Error, GroupId};
use serde::{Deserialize, Serialize};

use crate::ObjectName;
use crate::capped::UseTime;
use crate::format::marks::ListedEnd;
use crate::format::{Classes, Entry, Label};

/// What the scheduler tells the ranks when it attaches. It is the only message outside a job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WorkerSetup {
    pub(crate) classes: Classes,
    /// Cache events are on, so jobs must report the objects that are [gone](JobNote::Gone).
    pub(crate) report_missing: bool,
}

/// What a job reports to the scheduler, whether it succeeds or fails.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum JobNote {
    /// The names of objects that it evicted, or found missing or damaged.
    Gone(Vec<[u8; 32]>),
    /// The heads of entries with a damaged object that the job could not delete.
    StillDamaged(Vec<[u8; 32]>),
    /// A read failed or a call timed out, so a load on this rank would probably fail.
    CannotRead(Error),
}

/// The tokens to load from one entry. A load's payload is a list of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LoadOrder {
    pub(crate) class: usize,
    pub(crate) entry: Entry,
    pub(crate) wanted: Vec<(GroupId, Range<u32>)>,
    /// The lookup has not checked the entry. Its writer may have had other ranks, or may still be
    /// writing it.
    pub(crate) presumed: bool,
}

/// The payload of a save's job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SavePayload {
    Write(SaveBatch),
    /// The names of the objects of tails that a later turn has replaced.
    Delete(Vec<[u8; 32]>),
    /// The job only shows whether every rank can read the store.
    Probe,
}

/// Entries of one request.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SaveBatch {
    pub(crate) orders: Vec<SaveOrder>,
    pub(crate) label: Label,
    /// When the request last used its prefix.
    pub(crate) used_at: UseTime,
}

/// The marks that lead a lookup to a snapshot or a tail.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Marks {
    pub(crate) stretch: [u8; 32],
    pub(crate) end: ListedEnd,
    pub(crate) span: [u8; 32],
    /// The marks without which this release still finds the entry.
    pub(crate) others: Vec<[u8; 32]>,
}

impl Marks {
    /// The marks that have no body.
    pub(crate) fn empty_ones(&self) -> impl Iterator<Item = ObjectName> {
        self.others.iter().chain([&self.span]).copied().map(ObjectName::from_bytes)
    }
}

/// An entry to write, unless the store has it undamaged.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SaveOrder {
    pub(crate) class: usize,
    pub(crate) entry: Entry,
    /// The entry that the lookup found under the same head, if an engine with other ranks wrote it
    /// and so split it into objects differently.
    pub(crate) existing: Option<Entry>,
    pub(crate) marks: Option<Marks>,
}
