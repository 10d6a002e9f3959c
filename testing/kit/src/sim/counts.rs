//! The simulator's own count of what one engine has done, to hold against what its stack reports.

use std::collections::BTreeMap;

use kvrelay::Usage;
use kvrelay_testing_engine::{Findings, Shape, Tally};

use super::prompt::Text;
use super::violation::{Checked, require};

#[derive(Default)]
pub(super) struct Account {
    pub(super) findings: Findings,
    /// Requests that asked for a remote prefill that could not be had, and that may have got none.
    pub(super) must_miss: u64,
    pub(super) may_miss: u64,
    /// A load may have ended without its bytes being used.
    pub(super) interrupted: bool,
    pub(super) tokens: u64,
    /// By number.
    pub(super) texts: BTreeMap<u64, Text>,
}

impl Account {
    pub(super) fn saw(&mut self, text: Text) {
        self.tokens += u64::from(text.len);
        self.texts.insert(text.number, text);
    }

    pub(super) fn check(
        &self,
        shape: &Shape,
        Tally { usage, stats, health, preemptions, .. }: &Tally,
    ) -> Checked {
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
        let (counted, verified) = (health.total("bytes_loaded"), self.findings.bytes_verified);
        // An opaque page moves whole, whatever part of it is wanted.
        let all_used = !self.interrupted
            && !shape.config.opaque_pages
            && preemptions + stats.failed_loads == 0;
        require!(
            counted == verified || (counted > verified && !all_used),
            Miscount,
            "bytes_loaded is {counted}, and the engine was given {verified}"
        );
        Ok(())
    }
}
