use kvrelay_core::{BlockId, Coverage, GroupId, RequestId};

use crate::{BlockTables, Hit, Pin};

/// An engine's allocator, which keeps each request's block tables. A [`Relay`](crate::Relay)
/// calls these methods, in the right order.
///
/// A block is free when no table and no pin has it.
pub trait BlockManager {
    /// What the engine's own prefix cache has of a request with these `tokens`: whole blocks, and
    /// state snapshots. By default the engine has no prefix cache.
    fn cached(&self, _request: RequestId, _tokens: &[u32]) -> Coverage {
        Coverage::new()
    }

    /// Gives a request that has no blocks its tables: the cached blocks under [`Hit::shared`],
    /// and fresh ones under [`Hit::missing`] and as far beyond as the engine likes. If there is no
    /// room, take nothing and return false.
    ///
    /// The fresh blocks hold nothing yet, so they must not enter the prefix cache here.
    fn allocate(&mut self, request: RequestId, tokens: &[u32], hit: &Hit) -> bool;

    /// The block at `place` in the request's table of `group`, as for [`BlockTables::block`].
    fn block(&self, request: RequestId, group: GroupId, place: u32) -> Option<BlockId>;

    /// Drops the request's tables. Called once for each allocation that succeeded.
    fn free(&mut self, request: RequestId);

    /// Adds a reference to a block that is in a table.
    fn pin(&mut self, pin: Pin);

    /// Drops that reference.
    fn unpin(&mut self, pin: Pin);
}

/// One request's tables.
pub(super) struct TablesOf<'a, B>(pub(super) &'a B, pub(super) RequestId);

impl<B: BlockManager> BlockTables for TablesOf<'_, B> {
    fn block(&self, group: GroupId, place: u32) -> Option<BlockId> {
        self.0.block(self.1, group, place)
    }
}
