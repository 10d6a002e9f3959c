//! Which of a rank's blocks are pinned, and for what.

use std::collections::HashMap;
use std::sync::Arc;

use kvrelay::BlockId;

use super::messages::Owner;
use super::spans::Cell;
use super::{Breach, Finding};

/// A job's word that a block holds a cell.
#[derive(Clone, Debug)]
pub(super) struct Claim {
    pub(super) job: u64,
    pub(super) owner: Arc<Owner>,
    pub(super) cell: Cell,
    pub(super) pool: u32,
    pub(super) block: BlockId,
    pub(super) loading: bool,
}

impl Claim {
    pub(super) fn finding(&self, rule: Breach, what_happened: &str) -> Finding {
        let detail = format!("tokens {:?} {what_happened}", self.cell.tokens);
        let finding = Finding::new(rule, detail).of_request(&self.owner.name);
        Finding { group: Some(self.cell.group), block: Some(self.block), ..finding }
    }

    pub(super) fn displaced(&self, rule: Breach, by: &Self) -> Finding {
        let (tokens, group, name) = (&by.cell.tokens, by.cell.group, &by.owner.name);
        self.finding(rule, &format!("share it with tokens {tokens:?} of group {group} of `{name}`"))
    }

    /// A load's blocks are fresh, so not even an equal prefix may share them.
    fn excludes(&self, other: &Self) -> bool {
        !self.cell.agrees_with(&other.cell)
            || ((self.loading || other.loading) && self.owner != other.owner)
    }
}

/// The claims of the jobs that run on this rank. The driver has a pin on each.
#[derive(Default)]
pub(super) struct Claims(HashMap<(u32, BlockId), Vec<Claim>>);

impl Claims {
    /// Adds a claim, and reports an earlier one that cannot be true as well.
    pub(super) fn add(&mut self, new: &Claim) -> Option<Finding> {
        let claims = self.0.entry((new.pool, new.block)).or_default();
        // Groups of one pool need not overlay each other, so between them only bytes can tell.
        let rival = claims.iter().find(|old| old.cell.group == new.cell.group && old.excludes(new));
        let finding = rival.map(|old| match old {
            _ if old.job == new.job => old.displaced(Breach::BlockGivenTwice, new),
            _ if old.loading => old.displaced(Breach::LoadingBlockReused, new),
            _ => old.displaced(Breach::PinnedBlockReused, new),
        });
        claims.push(new.clone());
        finding
    }

    /// The claim of any group that explains why the bytes of `ours` have changed.
    pub(super) fn intruder(&self, ours: &Claim) -> Option<&Claim> {
        self.0.get(&(ours.pool, ours.block))?.iter().find(|other| other.excludes(ours))
    }

    pub(super) fn remove(&mut self, claim: &Claim) {
        let key = (claim.pool, claim.block);
        let claims = self.0.entry(key).or_default();
        claims.retain(|other| other.job != claim.job);
        if claims.is_empty() {
            self.0.remove(&key);
        }
    }
}
