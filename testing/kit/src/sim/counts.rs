//! The simulator's own count of what one engine has done, to compare with what its stack reports.

use std::collections::BTreeMap;

use kvrelay::Usage;
use kvrelay_testing_engine::{CacheShape, EngineCounts, Verification};

use super::text::Text;
use super::violation::{CheckResult, require};

#[derive(Default)]
pub(super) struct ExpectedCounts {
    pub(super) verification: Verification,
    /// The bounds for `remote_prefills_missed`: requests whose remote prefill was impossible, and
    /// requests that may have gone without theirs.
    pub(super) must_miss: u64,
    pub(super) may_miss: u64,
    /// A load may have ended without its bytes being used.
    pub(super) interrupted: bool,
    pub(super) tokens: u64,
    /// The texts that the engine has seen, by number.
    pub(super) texts: BTreeMap<u64, Text>,
}

impl ExpectedCounts {
    pub(super) fn saw(&mut self, text: Text) {
        self.tokens += u64::from(text.len);
        self.texts.insert(text.number, text);
    }

    pub(super) fn check(
        &self,
        shape: &CacheShape,
        EngineCounts { usage, stats, health, preemptions, .. }: &EngineCounts,
    ) -> CheckResult {
        let sources = |usage: &Usage| {
            [
                usage.prompt_tokens,
                usage.local_compute,
                usage.local_cache_hit,
                usage.external_kv_transfer,
            ]
        };
        require!(
            sources(usage) == sources(&stats.usage)
                && stats.usage.by_connector.values().sum::<u64>() == usage.external_kv_transfer,
            Miscount,
            "the stack counts {:?}, and the engine {usage:?}",
            stats.usage
        );
        let missed = stats.remote_prefills_missed;
        require!(
            (self.must_miss..=self.may_miss).contains(&missed),
            Miscount,
            "remote_prefills_missed is {missed}, and from {} to {} requests went without theirs",
            self.must_miss,
            self.may_miss
        );
        let (counted, verified) = (health.total("bytes_loaded"), self.verification.bytes_verified);
        // An opaque page moves whole, whatever part of it is wanted.
        let all_used = !self.interrupted
            && !shape.has_opaque_layers()
            && preemptions + stats.failed_loads == 0;
        require!(
            counted == verified || (counted > verified && !all_used),
            Miscount,
            "bytes_loaded is {counted}, and the engine was given {verified}"
        );
        Ok(())
    }
}
