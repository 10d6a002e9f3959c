//! The lease state machine. It is handed the time and does no I/O.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use kvrelay_core::{Key, RequestId, Result, ensure, error};

use crate::secret::Nonce;

const MAX_CLAIMS: usize = 4096;

/// The client's call that a lease was granted for. A call with several prompts or samples takes a
/// lease for each, and the router gets the handle of only one.
pub(crate) enum Call {
    /// As the engine has named it.
    Named(String),
    /// The engine names no calls. Requests for one prompt that were in the engine at the same time
    /// are then taken for one call's samples.
    Unnamed {
        prefix: Key,
        /// From the lease's own request to the last that arrived before it finished.
        requests: RangeInclusive<RequestId>,
    },
}

impl Call {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Named(ours), Self::Named(theirs)) => ours == theirs,
            (
                Self::Unnamed { prefix, requests: ours },
                Self::Unnamed { prefix: same, requests },
            ) => prefix == same && ours.start() <= requests.end() && requests.start() <= ours.end(),
            _ => false,
        }
    }
}

struct Lease<Hold> {
    prefix: Key,
    call: Call,
    /// Another lease of its call has been released, so that no decoder is expected for this one.
    surplus: bool,
    /// Until when each claim stands. Until the first is made, the grant stands in as `None`.
    claims: HashMap<Option<Nonce>, Instant>,
    ends_by: Instant,
    _hold: Hold,
}

impl<Hold> Lease<Hold> {
    fn stands(&self, now: Instant) -> bool {
        now < self.ends_by && self.claims.values().any(|until| now < *until)
    }

    /// Whether its time is up although a decoder should have released it.
    fn has_expired(&self, now: Instant) -> bool {
        !self.stands(now) && !self.surplus
    }
}

/// The leases of one prefiller. Each keeps a `Hold`, which is dropped when it ends.
pub(super) struct Leases<Hold> {
    duration: Duration,
    longest: Duration,
    /// How long a surplus lease still stands, in case it was another call's after all.
    surplus_wait: Duration,
    leases: HashMap<Nonce, Lease<Hold>>,
}

impl<Hold> Leases<Hold> {
    pub(super) fn new(duration: Duration, longest: Duration, surplus_wait: Duration) -> Self {
        Self { duration, longest, surplus_wait, leases: HashMap::new() }
    }

    pub(super) fn grant(
        &mut self,
        lease: Nonce,
        prefix: Key,
        call: Call,
        hold: Hold,
        now: Instant,
    ) {
        let claims = HashMap::from([(None, now + self.duration)]);
        let ends_by = now + self.longest;
        self.leases
            .insert(lease, Lease { prefix, call, surplus: false, claims, ends_by, _hold: hold });
    }

    /// Makes or renews a claim, and says for how long it stands.
    pub(super) fn claim(
        &mut self,
        lease: Nonce,
        claim: Nonce,
        prefix: Key,
        now: Instant,
    ) -> Result<Duration> {
        let lease = self.leases.get_mut(&lease).filter(|lease| lease.stands(now));
        let lease =
            lease.ok_or_else(|| error!(Unavailable, "the lease has expired or was released"))?;
        ensure!(lease.prefix == prefix, Protocol, "the lease is for another prompt");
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

    /// Ends one claim, or with `None` a lease that nobody has claimed. The last ends the lease.
    /// One whose time is up is left to [`expire`](Self::expire), which counts it.
    pub(super) fn release(&mut self, id: Nonce, claim: Option<Nonce>, now: Instant) {
        if let Some(lease) = self.leases.get_mut(&id)
            && lease.stands(now)
            && lease.claims.remove(&claim).is_some()
            && !lease.stands(now)
            && let Some(ended) = self.leases.remove(&id)
        {
            self.give_up_the_rest_of(&ended.call, now);
        }
    }

    fn give_up_the_rest_of(&mut self, call: &Call, now: Instant) {
        for lease in self.leases.values_mut().filter(|lease| lease.call.is(call)) {
            if let Some(until) = lease.claims.get_mut(&None).filter(|until| now < **until) {
                *until = (*until).min(now + self.surplus_wait);
                lease.surplus = true;
            }
        }
    }

    /// Ends the leases whose time is up, and says how many of them a decoder should have released.
    pub(super) fn expire(&mut self, now: Instant) -> u64 {
        let expired = self.leases.values().filter(|lease| lease.has_expired(now)).count();
        self.leases.retain(|_, lease| lease.stands(now));
        expired as u64
    }

    /// Ends a lease whatever its claims. Says whether it had outlived its time.
    pub(super) fn revoke(&mut self, lease: Nonce, now: Instant) -> bool {
        self.leases.remove(&lease).is_some_and(|lease| lease.has_expired(now))
    }

    pub(super) fn clear(&mut self) {
        self.leases.clear();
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

    fn unnamed(prompt: &str, request: u64, newest: u64) -> Call {
        let requests = RequestId::new(request)..=RequestId::new(newest);
        Call::Unnamed { prefix: key(prompt), requests }
    }

    /// A lease of 30 s that lives 100 s at most, its hold, and the time by seconds.
    fn granted() -> (Leases<Arc<()>>, Weak<()>, impl Fn(u64) -> Instant) {
        let (start, hold) = (Instant::now(), Arc::new(()));
        let watch = Arc::downgrade(&hold);
        let mut leases =
            Leases::new(Duration::from_secs(30), Duration::from_secs(100), Duration::from_secs(2));
        leases.grant(LEASE, key("p"), unnamed("p", 1, 3), hold, start);
        (leases, watch, move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn an_unclaimed_lease_expires_and_cannot_be_claimed_late() {
        let (mut leases, hold, at) = granted();
        assert_eq!(leases.expire(at(29)), 0);
        assert!(leases.claim(LEASE, FIRST, key("p"), at(30)).is_err());
        assert_eq!((leases.expire(at(30)), hold.strong_count()), (1, 0));
    }

    #[test]
    fn renewal_extends_it_up_to_its_longest_life() {
        let (mut leases, _, at) = granted();
        for second in [20, 40, 60, 80, 99] {
            assert_eq!(
                leases.claim(LEASE, FIRST, key("p"), at(second)),
                Ok(Duration::from_secs(30))
            );
            assert_eq!(leases.expire(at(second)), 0);
        }
        assert_eq!(leases.expire(at(100)), 1);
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
        assert_eq!((hold.strong_count(), leases.expire(at(200))), (0, 0));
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
        assert_eq!(leases.expire(at(31)), 1);
    }

    #[test]
    fn only_claims_that_stand_count_towards_the_limit() {
        let (mut leases, _, at) = granted();
        let mut claim = |number: usize, second| {
            leases.claim(LEASE, Nonce((number as u128).to_be_bytes()), key("p"), at(second))
        };
        (0..MAX_CLAIMS).for_each(|number| assert!(claim(number, 1).is_ok()));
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
            (Call::Named("another call".to_owned()), false, false),
        ] {
            let (mut leases, _, at) = granted();
            let (other, hold) = (Nonce([9; 16]), Arc::new(()));
            leases.grant(other, key("p"), call, hold.clone(), at(0));
            leases.claim(LEASE, FIRST, key("p"), at(1)).unwrap();
            leases.release(LEASE, Some(FIRST), at(2));
            if claimed {
                leases.claim(other, SECOND, key("p"), at(3)).unwrap();
            }
            assert_eq!((leases.expire(at(4)), Arc::strong_count(&hold) == 1), (0, ends));
            assert_eq!(leases.expire(at(40)), u64::from(!ends));
        }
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
