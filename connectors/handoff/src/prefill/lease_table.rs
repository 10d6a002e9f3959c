//! The state machine of a prefiller's leases. The caller passes in the time, and nothing here does
//! I/O.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use kvrelay_core::{Key, RequestId, Result, ensure, error};

use crate::secret::Nonce;

const MAX_CLAIMS: usize = 4096;

/// Identifies the API call that a lease was granted for. A call with several prompts or samples
/// gets a lease for each of them, but the router receives the handle of only one, so the other
/// leases will never be claimed.
pub(crate) enum ClientCall {
    /// The engine named the call in `kv_transfer_params.kvrelay_call`.
    Named(String),
    /// The engine gave no name. Requests that have the same prompt and were in the engine at the
    /// same time are then taken to be samples of one call.
    Unnamed {
        prefix: Key,
        /// From the lease's own request to the last request that arrived before it finished. Two
        /// requests were in the engine together if their ranges overlap.
        requests: RangeInclusive<RequestId>,
    },
}

impl ClientCall {
    fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Named(ours), Self::Named(theirs)) => ours == theirs,
            (
                Self::Unnamed { prefix, requests: ours },
                Self::Unnamed { prefix: their_prefix, requests },
            ) => {
                prefix == their_prefix
                    && ours.start() <= requests.end()
                    && requests.start() <= ours.end()
            }
            _ => false,
        }
    }
}

/// Who is expected to read a lease.
pub(crate) enum LeasePurpose {
    /// The decoder of `call`. `request` is the engine's id of the request, for the log.
    Handoff { call: ClientCall, request: String },
    /// The prefiller of the conversation's next turn, which has `ttl` to claim the lease.
    NextTurn { ttl: Duration },
}

/// The leases that have run out and that nobody released, by their purpose.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Expired {
    /// The engine's ids of their requests.
    pub(super) handoffs: Vec<String>,
    pub(super) next_turns: u64,
}

struct LeaseEntry<Hold> {
    /// The keys of the prefixes that may be read.
    prefixes: Vec<Key>,
    purpose: LeasePurpose,
    /// Another lease of the same call has been released, so no decoder is expected to claim this
    /// one.
    surplus: bool,
    /// When each claim expires, by its id. Before the first claim, the key `None` holds the time at
    /// which the unclaimed lease expires.
    claims: HashMap<Option<Nonce>, Instant>,
    deadline: Instant,
    /// The request has not finished, so the lease does not expire yet.
    is_streaming: bool,
    hold: Hold,
}

impl<Hold> LeaseEntry<Hold> {
    fn is_valid(&self, now: Instant) -> bool {
        self.is_streaming || (now < self.deadline && self.claims.values().any(|until| now < *until))
    }

    /// Adds the lease to `expired` if it has run out, and is not surplus.
    fn count_in(&self, mut expired: Expired, now: Instant) -> Expired {
        if !self.is_valid(now) && !self.surplus {
            match &self.purpose {
                LeasePurpose::Handoff { request, .. } => expired.handoffs.push(request.clone()),
                LeasePurpose::NextTurn { .. } => expired.next_turns += 1,
            }
        }
        expired
    }

    fn mark_surplus(&mut self, wait: Duration, now: Instant) {
        let unclaimed = self.claims.get_mut(&None);
        if let Some(until) = unclaimed.filter(|until| self.is_streaming || now < **until) {
            *until = (*until).min(now + wait);
            self.surplus = true;
        }
    }

    fn is_of(&self, call: &ClientCall) -> bool {
        matches!(&self.purpose, LeasePurpose::Handoff { call: own, .. } if own.is_same_as(call))
    }
}

/// The leases of one prefiller. Each owns a `Hold`, which keeps its blocks pinned and is dropped
/// when the lease ends.
pub(super) struct LeaseTable<Hold> {
    duration: Duration,
    max_duration: Duration,
    /// The most time that a lease has left once it is marked as surplus. This is not zero, in case
    /// the lease belongs to another call after all.
    surplus_wait: Duration,
    leases: HashMap<Nonce, LeaseEntry<Hold>>,
}

impl<Hold> LeaseTable<Hold> {
    pub(super) fn new(duration: Duration, max_duration: Duration, surplus_wait: Duration) -> Self {
        Self { duration, max_duration, surplus_wait, leases: HashMap::new() }
    }

    pub(super) fn grant(
        &mut self,
        lease: Nonce,
        prefixes: Vec<Key>,
        purpose: LeasePurpose,
        hold: Hold,
        now: Instant,
    ) {
        let (unclaimed, longest) = match purpose {
            LeasePurpose::Handoff { .. } => (self.duration, self.max_duration),
            LeasePurpose::NextTurn { ttl } => (ttl, ttl + self.max_duration),
        };
        let (claims, deadline) = (HashMap::from([(None, now + unclaimed)]), now + longest);
        self.leases.insert(
            lease,
            LeaseEntry {
                prefixes,
                purpose,
                surplus: false,
                claims,
                deadline,
                is_streaming: false,
                hold,
            },
        );
    }

    /// Grants the lease of a request that has yet to run. It can be claimed and released, and its time
    /// starts with [`finish`](Self::finish).
    pub(super) fn grant_ahead(
        &mut self,
        lease: Nonce,
        purpose: LeasePurpose,
        hold: Hold,
        now: Instant,
    ) {
        self.grant(lease, Vec::new(), purpose, hold, now);
        self.leases.entry(lease).and_modify(|lease| lease.is_streaming = true);
    }

    /// The prefixes and the hold of a lease that has not ended.
    pub(super) fn contents(
        &mut self,
        lease: Nonce,
        now: Instant,
    ) -> Option<(&mut Vec<Key>, &mut Hold)> {
        let lease = self.leases.get_mut(&lease).filter(|lease| lease.is_valid(now))?;
        Some((&mut lease.prefixes, &mut lease.hold))
    }

    /// Starts the time of a lease that was granted ahead. It ends at once if all its decoders have left.
    pub(super) fn finish(&mut self, id: Nonce, purpose: LeasePurpose, now: Instant) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        (lease.purpose, lease.is_streaming, lease.deadline) =
            (purpose, false, now + self.max_duration);
        let unclaimed = if lease.surplus { self.surplus_wait } else { self.duration };
        lease.claims.entry(None).and_modify(|until| *until = now + unclaimed);
        if lease.claims.is_empty() {
            self.end_released(id, now);
        }
    }

    /// Makes or renews a claim, and returns how long the claim is valid.
    pub(super) fn claim(
        &mut self,
        lease: Nonce,
        claim: Nonce,
        prefix: Key,
        now: Instant,
    ) -> Result<Duration> {
        let lease = self.leases.get_mut(&lease).filter(|lease| lease.is_valid(now));
        let lease =
            lease.ok_or_else(|| error!(Unavailable, "the lease has expired or was released"))?;
        ensure!(lease.prefixes.contains(&prefix), Protocol, "the lease is for another prompt");
        if lease.claims.len() == MAX_CLAIMS {
            lease.claims.retain(|_, until| now < *until);
        }
        ensure!(
            lease.claims.len() < MAX_CLAIMS || lease.claims.contains_key(&Some(claim)),
            Unavailable,
            "the lease has {MAX_CLAIMS} claims"
        );
        lease.surplus = false;
        lease.claims.remove(&None);
        lease.claims.insert(Some(claim), now + self.duration);
        Ok(self.duration)
    }

    /// Ends one claim, and ends the lease if that was its last. With `None`, ends the lease if
    /// nobody has claimed it.
    ///
    /// A lease that has already run out is left to [`expire`](Self::expire), which counts it.
    pub(super) fn release(&mut self, id: Nonce, claim: Option<Nonce>, now: Instant) {
        let Some(lease) = self.leases.get_mut(&id).filter(|lease| lease.is_valid(now)) else {
            return;
        };
        lease.claims.remove(&claim);
        if !lease.is_valid(now) {
            self.end_released(id, now);
        }
    }

    /// Removes a lease, and marks the other leases of its call as surplus.
    fn end_released(&mut self, id: Nonce, now: Instant) {
        if let Some(LeaseEntry { purpose: LeasePurpose::Handoff { call, .. }, .. }) =
            self.leases.remove(&id)
        {
            for lease in self.leases.values_mut().filter(|lease| lease.is_of(&call)) {
                lease.mark_surplus(self.surplus_wait, now);
            }
        }
    }

    /// Shortens the lease to `surplus_wait`, unless it has been claimed.
    pub(super) fn mark_surplus(&mut self, id: Nonce, now: Instant) {
        self.leases.entry(id).and_modify(|lease| lease.mark_surplus(self.surplus_wait, now));
    }

    /// Ends the leases that have run out.
    pub(super) fn expire(&mut self, now: Instant) -> Expired {
        let expired =
            self.leases.values().fold(Expired::default(), |sum, it| it.count_in(sum, now));
        self.leases.retain(|_, lease| lease.is_valid(now));
        expired
    }

    /// Ends a lease regardless of its claims, and says whether it had expired.
    pub(super) fn revoke(&mut self, lease: Nonce, now: Instant) -> Expired {
        self.leases
            .remove(&lease)
            .map(|lease| lease.count_in(Expired::default(), now))
            .unwrap_or_default()
    }

    /// Ends all leases but those of requests that have yet to run, which have nothing to lose.
    pub(super) fn clear(&mut self) {
        self.leases.retain(|_, lease| lease.is_streaming && lease.prefixes.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Weak};

    use kvrelay_core::{CacheIdentity, Dtype};

    use super::*;

    const LEASE: Nonce = Nonce([0; 16]);
    const FIRST: Nonce = Nonce([1; 16]);
    const SECOND: Nonce = Nonce([2; 16]);

    fn key(model: &str) -> Key {
        CacheIdentity::new(model, Dtype::Bf16).fingerprint()
    }

    fn handoff(call: ClientCall) -> LeasePurpose {
        LeasePurpose::Handoff { call, request: "chat-1".to_owned() }
    }

    fn unnamed(prompt: &str, request: u64, newest: u64) -> ClientCall {
        let requests = RequestId::new(request)..=RequestId::new(newest);
        ClientCall::Unnamed { prefix: key(prompt), requests }
    }

    /// Returns a table with one lease of 30 s that lasts 100 s at most, a weak reference to its
    /// hold, and a function from seconds since the grant to an instant.
    fn granted() -> (LeaseTable<Arc<()>>, Weak<()>, impl Fn(u64) -> Instant) {
        let (start, hold) = (Instant::now(), Arc::new(()));
        let weak = Arc::downgrade(&hold);
        let mut leases = LeaseTable::new(
            Duration::from_secs(30),
            Duration::from_secs(100),
            Duration::from_secs(2),
        );
        leases.grant(LEASE, vec![key("p")], handoff(unnamed("p", 1, 3)), hold, start);
        (leases, weak, move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn an_unclaimed_lease_expires_and_cannot_be_claimed_late() {
        let (mut leases, hold, at) = granted();
        assert_eq!(leases.expire(at(29)).handoffs.len(), 0);
        assert!(leases.claim(LEASE, FIRST, key("p"), at(30)).is_err());
        assert_eq!((leases.expire(at(30)).handoffs.len(), hold.strong_count()), (1, 0));
    }

    #[test]
    fn renewal_extends_it_up_to_its_longest_life() {
        let (mut leases, _, at) = granted();
        for second in [20, 40, 60, 80, 99] {
            assert_eq!(
                leases.claim(LEASE, FIRST, key("p"), at(second)),
                Ok(Duration::from_secs(30))
            );
            assert_eq!(leases.expire(at(second)).handoffs.len(), 0);
        }
        assert_eq!(leases.expire(at(100)).handoffs, ["chat-1"]);
    }

    #[test]
    fn it_ends_with_its_last_claim_however_often_one_is_repeated() {
        let (mut leases, hold, at) = granted();
        for claim in [FIRST, FIRST, SECOND] {
            leases.claim(LEASE, claim, key("p"), at(1)).unwrap();
        }
        leases.release(LEASE, Some(FIRST), at(2));
        leases.release(LEASE, Some(FIRST), at(2));
        assert_eq!(hold.strong_count(), 1);
        leases.release(LEASE, Some(SECOND), at(2));
        assert_eq!((hold.strong_count(), leases.expire(at(200)).handoffs.len()), (0, 0));
    }

    #[test]
    fn a_rejection_ends_it_only_if_nobody_has_claimed_it() {
        let (mut leases, hold, at) = granted();
        leases.claim(LEASE, FIRST, key("p"), at(1)).unwrap();
        leases.release(LEASE, None, at(2));
        assert_eq!(hold.strong_count(), 1);

        let (mut leases, hold, at) = granted();
        leases.release(LEASE, None, at(2));
        assert_eq!(hold.strong_count(), 0);
    }

    #[test]
    fn a_release_that_comes_too_late_does_not_hide_the_expiry() {
        let (mut leases, _, at) = granted();
        leases.claim(LEASE, FIRST, key("p"), at(1)).unwrap();
        leases.release(LEASE, Some(FIRST), at(31));
        assert_eq!(leases.expire(at(31)).handoffs.len(), 1);
    }

    #[test]
    fn only_claims_that_stand_count_towards_the_limit() {
        let (mut leases, _, at) = granted();
        let mut claim = |number: usize, second| {
            leases.claim(LEASE, Nonce((number as u128).to_be_bytes()), key("p"), at(second))
        };
        for number in 0..MAX_CLAIMS {
            assert!(claim(number, 1).is_ok());
        }
        assert_eq!(claim(MAX_CLAIMS, 2).unwrap_err().to_string(), "the lease has 4096 claims");
        assert!(claim(0, 20).is_ok());
        assert!(claim(MAX_CLAIMS, 31).is_ok());
    }

    #[test]
    fn the_unclaimed_leases_of_a_call_end_soon_after_the_one_that_was_read() {
        for (call, claimed, ends) in [
            (unnamed("p", 2, 3), false, true),
            (unnamed("p", 2, 3), true, false),
            (unnamed("p", 4, 4), false, false),
            (unnamed("other", 2, 3), false, false),
            (ClientCall::Named("another call".to_owned()), false, false),
        ] {
            let (mut leases, _, at) = granted();
            let (other, hold) = (Nonce([9; 16]), Arc::new(()));
            leases.grant(other, vec![key("p")], handoff(call), hold.clone(), at(0));
            leases.claim(LEASE, FIRST, key("p"), at(1)).unwrap();
            leases.release(LEASE, Some(FIRST), at(2));
            if claimed {
                leases.claim(other, SECOND, key("p"), at(3)).unwrap();
            }
            assert_eq!(
                (leases.expire(at(4)).handoffs.len(), Arc::strong_count(&hold) == 1),
                (0, ends)
            );
            assert_eq!(leases.expire(at(40)).handoffs.len(), usize::from(!ends));
        }
    }

    #[test]
    fn a_decoder_lease_waits_for_its_ttl_and_a_claim_carries_it_beyond() {
        let (mut leases, _, at) = granted();
        leases.clear();
        for id in [LEASE, SECOND] {
            let purpose = LeasePurpose::NextTurn { ttl: Duration::from_secs(480) };
            leases.grant(id, vec![key("reply"), key("prompt")], purpose, Arc::new(()), at(0));
        }
        assert!(leases.claim(LEASE, FIRST, key("prompt"), at(479)).is_ok());
        assert_eq!(leases.expire(at(480)), Expired { handoffs: vec![], next_turns: 1 });
        assert!(leases.claim(LEASE, FIRST, key("prompt"), at(500)).is_ok());
    }

    #[test]
    fn another_prompt_cannot_claim_it() {
        let (mut leases, _, at) = granted();
        assert_eq!(
            leases.claim(LEASE, FIRST, key("other"), at(1)).unwrap_err().to_string(),
            "the lease is for another prompt"
        );
    }
}
