//! The hits that a connector's capabilities oblige it to give, worked out apart from the hit rule.

use kvrelay::connector::Capabilities;
use kvrelay::{Dtype, Result, Retention};
use kvrelay_testing_engine::{CacheShape, Side};

use super::setup::Setup;
use super::text::Text;

/// A tier may spend much of its budget on padding, indexes and copies. So a hit is required only if
/// the prompt and all later traffic fit the budget divided by this.
const BUDGET_MARGIN: u64 = 8;

/// A prompt that an engine has computed.
#[derive(Clone, Copy, Debug)]
struct ComputedPrompt {
    text: Text,
    side: Side,
    /// The engine that computed it has not been restarted or reset since.
    local: bool,
    identity: (u32, Dtype),
    /// Hits fall on multiples of this, as well as of a chunk. There, each recurrent state has a
    /// snapshot and each ring is empty.
    state_step: u32,
    /// The value of `bytes_seen` when these tokens could first have been saved.
    bytes_before: u64,
}

pub(super) struct ExpectedHits {
    capabilities: Capabilities,
    pub(super) engines_pair: bool,
    kept: Vec<ComputedPrompt>,
    /// Prompts whose saves may still be running.
    saving: Vec<ComputedPrompt>,
    /// The KV bytes of all requests so far.
    bytes_seen: u64,
    /// On each side, the blocks of all requests since the engines last settled.
    blocks_seen: [u64; 2],
    /// Hits that would have been required of a larger budget.
    pub(super) waived: u64,
}

impl ExpectedHits {
    pub(super) fn new(capabilities: Capabilities, setup: &Setup) -> Self {
        Self {
            capabilities,
            engines_pair: setup.engines_are_equal()
                || (capabilities.reshards() && !setup.may_not_pair),
            kept: Vec::new(),
            saving: Vec::new(),
            bytes_seen: 0,
            blocks_seen: [0; 2],
            waived: 0,
        }
    }

    /// Notes a request, and returns the KV bytes of all requests before it.
    pub(super) fn arrived(&mut self, side: Side, shape: &CacheShape, tokens: u32) -> Result<u64> {
        let bytes_before = self.bytes_seen;
        self.bytes_seen += u64::from(tokens.div_ceil(shape.logical_block)) * shape.block_bytes()?;
        self.blocks_seen[side as usize] += shape.blocks_for(tokens);
        Ok(bytes_before)
    }

    /// Whether a request that came after `bytes_before` bytes must still be within the budget.
    pub(super) fn is_recent(&self, bytes_before: u64) -> bool {
        let since = self.bytes_seen - bytes_before;
        self.capabilities.budget().is_none_or(|budget| since * BUDGET_MARGIN <= budget)
    }

    /// Notes a prompt that ran undisturbed, after a hit of `resumed` tokens.
    pub(super) fn computed(
        &mut self,
        side: Side,
        shape: &CacheShape,
        text: Text,
        resumed: u32,
        bytes_before: u64,
    ) {
        // After a hit, only full attention still has the earlier tokens to save.
        let rules = shape.rules();
        let is_dense = rules.iter().all(|rule| *rule == Retention::Full);
        if (resumed > 0 && !is_dense) || shape.sparse_snapshots {
            return;
        }
        let step = |rule: &Retention| match rule {
            Retention::Recurrent => shape.logical_block,
            Retention::Ring(period) => *period,
            _ => 1,
        };
        self.saving.push(ComputedPrompt {
            text,
            side,
            local: true,
            identity: (shape.weights, shape.dtype),
            state_step: rules.iter().map(step).fold(1, num_integer::lcm),
            bytes_before: if resumed > 0 { 0 } else { bytes_before },
        });
    }

    /// Every save has ended. From now on the prompts must hit, on each side whose requests fitted
    /// the save budget, since no save can have been dropped there.
    pub(super) fn on_settled(&mut self, shapes: &[CacheShape; 2]) {
        let blocks = std::mem::take(&mut self.blocks_seen);
        let had_room = |side: usize| blocks[side] <= u64::from(shapes[side].num_blocks / 2);
        self.kept.extend(self.saving.drain(..).filter(|kept| had_room(kept.side as usize)));
    }

    pub(super) fn forget_all(&mut self) {
        self.kept.clear();
        self.saving.clear();
    }

    /// The engine has restarted or was reset: only what it had shared is left.
    pub(super) fn forget_engine(&mut self, side: Side) {
        self.saving.clear();
        for kept in &mut self.kept {
            kept.local &= kept.side != side;
        }
    }

    /// The shortest hit that the tiers may give a request for `text`.
    pub(super) fn owed_by_tiers(&mut self, side: Side, shape: &CacheShape, text: Text) -> u32 {
        let hit = |kept: &ComputedPrompt| {
            let chunk = match kept.side == side {
                true if kept.local => self.capabilities.chunk(),
                own => self.capabilities.shared_chunk().filter(|_| own || self.engines_pair),
            };
            let step = num_integer::lcm(u64::from(chunk?), kept.state_step.into());
            let usable =
                text.common(kept.text).saturating_sub(shape.has_drafter().into()).min(text.len - 1);
            Some((u64::from(usable) / step * step) as u32)
        };
        let is_recent = |kept: &&ComputedPrompt| self.is_recent(kept.bytes_before);
        let alike = self.kept.iter().filter(|kept| kept.identity == (shape.weights, shape.dtype));
        let owed = alike.clone().filter(is_recent).filter_map(hit).max().unwrap_or(0);
        self.waived += u64::from(alike.filter_map(hit).any(|hit| hit > owed));
        owed
    }

    /// The shortest hit that a valid handle for `prefilled` may give a request for `text`.
    pub(super) fn owed_by_handle(
        &self,
        shapes: &[CacheShape; 2],
        prefilled: Text,
        text: Text,
    ) -> Option<u32> {
        let [prefill, decode] = shapes.each_ref().map(|shape| (shape.weights, shape.dtype));
        let applies = self.capabilities.lease().is_some()
            && self.engines_pair
            && prefill == decode
            && text.common(prefilled) == prefilled.len;
        applies.then(|| prefilled.len - 1)
    }
}
