//! A prefill request in push mode, whose KV is leased in parts as it is computed.

use std::ops::Range;

use kvrelay_core::connector::{Link, Progress};
use kvrelay_core::{CacheSpec, Coverage, Group, Key, Payload, Retention};
use serde::{Deserialize, Serialize};

use crate::secret::Nonce;

/// The payload of a lease's job.
#[derive(Serialize, Deserialize)]
pub(crate) struct LeaseOrder {
    pub(crate) lease: Nonce,
    /// The keys of the prefixes that may be read.
    pub(crate) prefixes: Vec<Key>,
    pub(crate) part: Option<Part>,
}

/// Says that a lease is a part of a streamed one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) of: Nonce,
    pub(crate) tokens: Range<u32>,
    /// Its step completes the prompt.
    pub(crate) is_last: bool,
}

/// What the scheduler connector tells the ranks of a streamed lease.
#[derive(Serialize, Deserialize)]
pub(super) enum StreamNotice {
    Began { lease: Nonce, prefix: Key },
    Ended(Nonce),
}

/// Has the ranks expect a lease and its parts, until this is dropped.
pub(super) struct Announcement(Link, Nonce);

impl Announcement {
    pub(super) fn new(link: Link, lease: Nonce, prefix: Key) -> Self {
        link.tell_workers(Payload::encode(&StreamNotice::Began { lease, prefix }));
        Self(link, lease)
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        self.0.tell_workers(Payload::encode(&StreamNotice::Ended(self.1)));
    }
}

/// How much of a request has been leased.
pub(crate) struct Stream {
    pub(crate) lease: Nonce,
    /// The key that a decoder must have. It is known from the first part on.
    pub(crate) prefix: Option<Key>,
    /// The attempt that `leased` is of. A preemption ends an attempt's parts.
    attempt: u32,
    leased: u32,
}

impl Stream {
    pub(crate) fn new(lease: Nonce) -> Self {
        Self { lease, prefix: None, attempt: 0, leased: 0 }
    }

    /// The next part, if the step adds any. Only full attention is final before the prompt's end. A part
    /// has whole pages, since a decoder that reshapes reads those.
    pub(crate) fn next_part(
        &mut self,
        attempt: u32,
        progress: &Progress<'_>,
        cache: &CacheSpec,
    ) -> Option<(Part, Coverage)> {
        if std::mem::replace(&mut self.attempt, attempt) != attempt {
            self.leased = 0;
        }
        let groups = || cache.groups().filter(|(_, group)| group.retention() == Retention::Full);
        let (start, resume) = (self.leased, progress.handoff()?);
        let available = |id| {
            progress
                .available()
                .group(id)
                .within(start..resume)
                .next()
                .filter(|run| run.start == start)
        };
        let end = groups().map(|(id, _)| available(id).map_or(start, |run| run.end)).min()?;
        let step = groups().map(|(_, group)| u64::from(page_step(group))).fold(1, num_integer::lcm);
        let end = end - (u64::from(end) % step) as u32;
        if end <= start {
            return None;
        }
        self.leased = end;
        let part =
            Part { of: self.lease, tokens: start..end, is_last: progress.tokens().end >= resume };
        Some((part, groups().map(|(id, _)| (id, start..end)).collect()))
    }
}

/// A page starts on every rank at each multiple of this many tokens.
fn page_step(group: &Group) -> u32 {
    let (dcp, interleave) = group.context_parallel();
    dcp * num_integer::lcm(group.kernel_block_size(), interleave)
}
