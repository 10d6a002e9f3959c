//! What a rank remembers of blocks between the jobs that pin them.
//!
//! Bytes are compared only within one attempt and one block. The same prefix computed twice need
//! not give the same bytes.

use std::collections::HashMap;

use kvrelay::{BlockId, GroupId, RequestId};

use super::block_uses::BlockUse;

pub(super) struct Record {
    pub(super) block_use: BlockUse,
    pub(super) checksum: u64,
}

#[derive(Default)]
pub(super) struct Records {
    by_request: HashMap<RequestId, HashMap<(GroupId, u32), Record>>,
    last_uses: HashMap<(GroupId, BlockId), BlockUse>,
}

impl Records {
    /// Removes and returns the last record of the same attempt, span and block.
    pub(super) fn take(&mut self, block_use: &BlockUse) -> Option<Record> {
        let records = self.by_request.get_mut(&block_use.owner.request)?;
        let record = records.remove(&(block_use.span.group, block_use.span.place))?;
        (record.block_use.owner == block_use.owner && record.block_use.block == block_use.block)
            .then_some(record)
    }

    /// The block's last use, if that was for other tokens.
    pub(super) fn other_use(&self, block_use: &BlockUse) -> Option<&BlockUse> {
        let last = self.last_uses.get(&(block_use.span.group, block_use.block))?;
        (!last.span.agrees_with(&block_use.span)).then_some(last)
    }

    pub(super) fn add(&mut self, block_use: &BlockUse, checksum: u64) {
        self.last_uses.insert((block_use.span.group, block_use.block), block_use.clone());
        let records = self.by_request.entry(block_use.owner.request).or_default();
        let record = Record { block_use: block_use.clone(), checksum };
        records.insert((block_use.span.group, block_use.span.place), record);
    }

    pub(super) fn forget(&mut self, request: RequestId) {
        self.by_request.remove(&request);
    }
}
