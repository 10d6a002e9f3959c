//! The hits that a connector's capabilities oblige it to give, worked out apart from the hit rule.

use kvrelay::connector::Capabilities;
use kvrelay::{Dtype, Result, Retention};
use kvrelay_testing_engine::{Shape, Side};

use super::prompt::Text;
use super::setup::Setup;

/// A tier may spend its budget on padding, indexes and copies. So much of it must be real room.
const BUDGET_MARGIN: u64 = 8;

/// A prompt that an engine has computed.
#[derive(Clone, Copy, Debug)]
struct Kept {
    text: Text,
    side: Side,
    /// Its engine is the one that runs now.
    local: bool,
    identity: (u32, Dtype),
    /// Hits fall on multiples of this, as well as of a chunk.
    snapshot_step: u32,
    /// The bytes of all requests before the one that first offered its tokens to be kept.
    mark: u64,
}

pub(super) struct Promises {
    capabilities: Capabilities,
    engines_pair: bool,
    kept: Vec<Kept>,
    /// Their saves may still be running.
    saving: Vec<Kept>,
    bytes_seen: u64,
    /// On each side, the blocks of all requests since the engines were last at rest.
    blocks_seen: [u64; 2],
    /// Hits that a larger budget would have called for.
    pub(super) waived: u64,
}

impl Promises {
    pub(super) fn new(capabilities: Capabilities, setup: &Setup) -> Self {
        Self {
            capabilities,
            engines_pair: setup.engines_are_equal()
                || (capabilities.reshards() && !setup.may_refuse),
            kept: Vec::new(),
            saving: Vec::new(),
            bytes_seen: 0,
            blocks_seen: [0; 2],
            waived: 0,
        }
    }

    /// Notes a request, and returns its mark.
    pub(super) fn arrived(&mut self, side: Side, shape: &Shape, tokens: u32) -> Result<u64> {
        let mark = self.bytes_seen;
        self.bytes_seen += u64::from(tokens.div_ceil(shape.logical_block)) * shape.block_bytes()?;
        self.blocks_seen[side as usize] += shape.blocks_for(tokens);
        Ok(mark)
    }

    /// Notes a prompt that ran undisturbed, after a hit of `resumed` tokens.
    pub(super) fn computed(
        &mut self,
        side: Side,
        shape: &Shape,
        text: Text,
        resumed: u32,
        mark: u64,
    ) {
        // After a hit, only full attention still has the earlier tokens to save.
        if (resumed > 0 && shape.rules != [Retention::Full]) || shape.sparse_snapshots {
            return;
        }
        let recurrent = shape.rules.contains(&Retention::Recurrent);
        self.saving.push(Kept {
            text,
            side,
            local: true,
            identity: (shape.weights, shape.dtype),
            snapshot_step: if recurrent { shape.logical_block } else { 1 },
            mark: if resumed > 0 { 0 } else { mark },
        });
    }

    /// Every save has ended. None was dropped on a side whose requests fitted the save budget.
    pub(super) fn came_to_rest(&mut self, shapes: &[Shape; 2]) {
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
        self.kept.iter_mut().for_each(|kept| kept.local &= kept.side != side);
    }

    /// The hit that tiers owe a request for `text`.
    pub(super) fn owed_by_tiers(&mut self, side: Side, shape: &Shape, text: Text) -> u32 {
        let hit = |kept: &Kept| {
            let chunk = match kept.side == side {
                true if kept.local => self.capabilities.chunk(),
                own => self.capabilities.shared_chunk().filter(|_| own || self.engines_pair),
            };
            let step = num_integer::lcm(u64::from(chunk?), kept.snapshot_step.into());
            let usable =
                text.common(kept.text).saturating_sub(shape.drafter.into()).min(text.len - 1);
            Some((u64::from(usable) / step * step) as u32)
        };
        let is_recent = |kept: &&Kept| {
            let since = self.bytes_seen - kept.mark;
            self.capabilities.budget().is_none_or(|budget| since * BUDGET_MARGIN <= budget)
        };
        let alike = self.kept.iter().filter(|kept| kept.identity == (shape.weights, shape.dtype));
        let owed = alike.clone().filter(is_recent).filter_map(hit).max().unwrap_or(0);
        self.waived += u64::from(alike.filter_map(hit).any(|hit| hit > owed));
        owed
    }

    /// The hit that a sound handle for `prefilled` owes a request for `text`.
    pub(super) fn owed_by_handle(
        &self,
        shapes: &[Shape; 2],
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
