//! The leases that are running: jobs that keep a request's blocks for a peer to read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use foldhash::HashMap;
use kvrelay_core::driver::LeaseTerms;
use kvrelay_core::{RequestId, SourceId};

use super::holds::Hold;
use super::shared::Shared;
use crate::messages::JobId;

struct RunningLease {
    hold: Hold,
    id: u64,
    deadline: Instant,
    /// The request, if it had not finished when the lease began.
    unfinished: Option<RequestId>,
}

#[derive(Default)]
pub(super) struct Leases {
    running: HashMap<JobId, RunningLease>,
    job_of_lease: HashMap<u64, JobId>,
    deadlines: BTreeSet<(Instant, JobId)>,
    /// The decoder leases that stand, oldest first, with their connectors.
    on_decoder: BTreeMap<JobId, SourceId>,
    /// The decoder leases whose jobs have been asked to stop, with the number of their pins.
    ending: HashMap<JobId, usize>,
    /// The pins of both kinds of decoder lease.
    decoder_pins: u64,
    /// The leases that began before their requests had finished.
    streamed: BTreeSet<(RequestId, JobId)>,
    /// Those of them that a preemption has stopped.
    preempted: BTreeSet<JobId>,
}

impl Leases {
    pub(super) fn add(
        &mut self,
        job: JobId,
        source: SourceId,
        terms: LeaseTerms,
        hold: Hold,
        unfinished: Option<RequestId>,
        shared: &Shared,
    ) {
        let deadline = shared.deadline(terms.longest_life);
        if terms.on_decoder {
            self.on_decoder.insert(job, source);
            self.decoder_pins += hold.pins() as u64;
        }
        self.running.insert(job, RunningLease { hold, id: terms.id, deadline, unfinished });
        self.streamed.extend(unfinished.map(|request| (request, job)));
        self.job_of_lease.insert(terms.id, job);
        self.deadlines.insert((deadline, job));
    }

    /// Unpins the blocks of a lease whose job has ended.
    pub(super) fn job_ended(&mut self, job: JobId, shared: &mut Shared) {
        let Some(lease) = self.running.remove(&job) else { return };
        self.job_of_lease.remove(&lease.id);
        self.deadlines.remove(&(lease.deadline, job));
        if let Some(request) = lease.unfinished {
            self.streamed.remove(&(request, job));
            self.preempted.remove(&job);
        }
        if self.on_decoder.remove(&job).is_some() || self.ending.remove(&job).is_some() {
            self.decoder_pins -= lease.hold.pins() as u64;
        }
        shared.holds.release(lease.hold);
    }

    /// Stops the job of a lease that its connector has ended.
    pub(super) fn end(&mut self, lease: u64, shared: &mut Shared) {
        if let Some(job) = self.job_of_lease.get(&lease) {
            self.stop(*job, shared);
        }
    }

    /// Stops the leases of a preempted request, whose blocks the engine needs.
    pub(super) fn preempt(&mut self, request: RequestId, shared: &mut Shared) {
        for (_, job) in self.streamed.range((request, JobId(0))..=(request, JobId(u64::MAX))) {
            shared.jobs.stop(*job);
            self.preempted.insert(*job);
        }
    }

    /// Stops the oldest decoder leases, until those that are ending have at least `pins` pins.
    pub(super) fn give_up(&mut self, pins: usize, shared: &mut Shared) {
        let mut ending: usize = self.ending.values().sum();
        while ending < pins
            && let Some((&job, &source)) = self.on_decoder.first_key_value()
        {
            ending += self.stop(job, shared);
            shared.connectors.count(source, "decoder_leases_given_up", 1);
        }
    }

    /// Whether a lease has been stopped to make room, and its pins are yet to come off.
    pub(super) fn frees_expected(&self) -> bool {
        !self.ending.is_empty() || !self.preempted.is_empty()
    }

    pub(super) fn decoder_pins(&self) -> u64 {
        self.decoder_pins
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Stops the leases that have reached their longest life by `now`.
    pub(super) fn handle_timeout(&mut self, now: Instant, shared: &mut Shared) {
        while let Some(&(deadline, job)) = self.deadlines.first()
            && deadline <= now
        {
            self.deadlines.pop_first();
            self.stop(job, shared);
        }
    }

    /// Returns the number of the lease's pins.
    fn stop(&mut self, job: JobId, shared: &mut Shared) -> usize {
        shared.jobs.stop(job);
        let pins = self.running.get(&job).map_or(0, |lease| lease.hold.pins());
        if self.on_decoder.remove(&job).is_some() {
            self.ending.insert(job, pins);
        }
        pins
    }
}
