//! The hits that a connector owes a conversation's next turn: at the exact ends of the last prompt
//! and reply from a tier that keeps replies, and at the reply's end from a decoder's lease.

use std::collections::BTreeMap;
use std::time::Duration;

use kvrelay::connector::Capabilities;
use kvrelay::{Dtype, Retention, TransferParams};
use kvrelay_testing_engine::{CacheShape, Side};

use super::event::RequestNumber;
use super::text::Text;

/// A request that ran to its end undisturbed.
#[derive(Clone, Copy)]
pub(super) struct EndedTurn {
    pub(super) text: Text,
    pub(super) output_tokens: u32,
    pub(super) side: Side,
    /// The version of the weights, and the dtype of the cache.
    pub(super) identity: (u32, Dtype),
}

impl EndedTurn {
    /// The tokens that have KV, if `text` has them all. The last token of a reply has none.
    fn reply_end_in(&self, text: Text) -> Option<u32> {
        text.continues(self.text, self.output_tokens)
            .then_some(self.text.len + self.output_tokens - 1)
    }
}

/// What a decoder has returned for the next turn.
struct DecoderLease {
    params: TransferParams,
    /// The request and the time of its end, until anything happens that may end the lease.
    sound: Option<(EndedTurn, Duration)>,
}

/// A tier may drop a tail as soon as another request of the same text runs, and a decoder may give up
/// a lease for any other request. So only the very last request's ends are owed.
pub(super) struct Conversations {
    capabilities: Capabilities,
    /// The last request, while its saves may still be running.
    saving: Option<EndedTurn>,
    kept: Option<EndedTurn>,
    /// The ids and prompts of the requests since the engines last settled.
    pub(super) arrivals: Vec<(String, Text)>,
    leases: BTreeMap<RequestNumber, DecoderLease>,
    /// The decoder's last prompt, if its prefix cache must still have that.
    pub(super) last_decoded: Option<Text>,
}

impl Conversations {
    pub(super) fn new(capabilities: Capabilities) -> Self {
        Self {
            capabilities,
            saving: None,
            kept: None,
            arrivals: Vec::new(),
            leases: BTreeMap::new(),
            last_decoded: None,
        }
    }

    pub(super) fn arrived(&mut self, side: Side, request_id: String, text: Text) {
        self.arrivals.push((request_id, text));
        if side == Side::Decode {
            self.leases.values_mut().for_each(|lease| lease.sound = None);
        }
    }

    /// Notes a request whose hit, if it had one, was one that tiers owed.
    pub(super) fn ended(&mut self, turn: EndedTurn) {
        self.saving = Some(turn);
    }

    pub(super) fn leased(
        &mut self,
        number: RequestNumber,
        params: TransferParams,
        sound: Option<(EndedTurn, Duration)>,
    ) {
        self.leases.insert(number, DecoderLease { params, sound });
    }

    /// Every save has ended, and every lease has been given up.
    pub(super) fn on_settled(&mut self) {
        match std::mem::take(&mut self.arrivals).len() {
            0 => {}
            1 => self.kept = self.saving.take(),
            _ => (self.kept, self.saving) = (None, None),
        }
        self.leases.values_mut().for_each(|lease| lease.sound = None);
    }

    /// Something has happened that excuses a miss.
    pub(super) fn forget(&mut self) {
        (self.kept, self.saving, self.last_decoded) = (None, None, None);
        self.leases.values_mut().for_each(|lease| lease.sound = None);
    }

    /// The shortest hit that tiers may give the first request since the engines settled.
    pub(super) fn owed_by_tiers(
        &self,
        side: Side,
        shape: &CacheShape,
        engines_pair: bool,
        text: Text,
    ) -> u32 {
        let is_found = |kept: &EndedTurn| match kept.side == side {
            true => self.capabilities.reply_chunk().is_some(),
            false => self.capabilities.shares_replies() && engines_pair,
        };
        let alike = self.kept.filter(|kept| kept.identity == (shape.weights, shape.dtype));
        let Some(kept) = alike.filter(|kept| self.arrivals.len() == 1 && is_found(kept)) else {
            return 0;
        };
        let rules = shape.rules();
        // The engine takes no snapshot at a prompt's end.
        let has_prompt =
            text.common(kept.text) == kept.text.len && !rules.contains(&Retention::Recurrent);
        let prompt_end = (kept.text.len - u32::from(shape.has_drafter())).min(text.len - 1);
        let end = kept.reply_end_in(text).or(has_prompt.then_some(prompt_end)).unwrap_or(0);
        let ring = |rule: &Retention| if let Retention::Ring(period) = rule { *period } else { 1 };
        let step = rules.iter().map(ring).fold(1, num_integer::lcm);
        end / step * step
    }

    /// What the decoder has returned for `earlier`, and the shortest hit that this may give the prefill
    /// of `text` at the time `now`. A lease serves once.
    pub(super) fn take_lease(
        &mut self,
        earlier: RequestNumber,
        text: Text,
        shape: &CacheShape,
        now: Duration,
    ) -> (TransferParams, u32) {
        let Some(lease) = self.leases.get_mut(&earlier) else {
            return (TransferParams::default(), 0);
        };
        let ttl = self.capabilities.decoder_lease().unwrap_or_default();
        let sound = lease.sound.take().filter(|(_, at)| now - *at <= ttl / 2);
        let end = sound.and_then(|(turn, _)| turn.reply_end_in(text)).unwrap_or(0);
        // The prefiller may do without the lease if another source comes near enough.
        let least_gain = self.capabilities.least_gain().unwrap_or(0);
        let has_other_source = self.capabilities.chunk().is_some() || shape.config.prefix_caching;
        let owed =
            if has_other_source || end < least_gain { end.saturating_sub(least_gain) } else { end };
        (lease.params.clone(), owed)
    }
}
