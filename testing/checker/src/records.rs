//! What a rank remembers of blocks between the jobs that pin them.
//!
//! Bytes are compared only within one attempt and one block. The same prefix computed twice need
//! not give the same bytes.

use std::collections::HashMap;

use kvrelay::{BlockId, GroupId, RequestId};

use super::block_uses::Claim;

pub(super) struct Record {
    pub(super) claim: Claim,
    pub(super) checksum: u64,
}

#[derive(Default)]
pub(super) struct Records {
    by_request: HashMap<RequestId, HashMap<(GroupId, u32), Record>>,
    last_claims: HashMap<(GroupId, BlockId), Claim>,
}

impl Records {
    /// Takes out what the attempt of `claim` last had in the same block and place.
    pub(super) fn take(&mut self, claim: &Claim) -> Option<Record> {
        let records = self.by_request.get_mut(&claim.owner.request)?;
        let record = records.remove(&(claim.cell.group, claim.cell.place))?;
        (record.claim.owner == claim.owner && record.claim.block == claim.block).then_some(record)
    }

    /// The last claim on the block, if it was for other tokens.
    pub(super) fn stranger(&self, claim: &Claim) -> Option<&Claim> {
        let last = self.last_claims.get(&(claim.cell.group, claim.block))?;
        (!last.cell.agrees_with(&claim.cell)).then_some(last)
    }

    pub(super) fn add(&mut self, claim: &Claim, checksum: u64) {
        self.last_claims.insert((claim.cell.group, claim.block), claim.clone());
        let records = self.by_request.entry(claim.owner.request).or_default();
        let record = Record { claim: claim.clone(), checksum };
        records.insert((claim.cell.group, claim.cell.place), record);
    }

    pub(super) fn forget(&mut self, request: RequestId) {
        self.by_request.remove(&request);
    }
}
