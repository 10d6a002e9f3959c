//! Cuts a load into batches, each of which is one call to the store, and each batch into small
//! reads. A batch is planned only when it is needed, so a long prompt takes little memory.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::vec;

use kvrelay_core::plan::Row;
use kvrelay_core::{GroupId, Result};

use crate::client::READS_PER_CALL;
use crate::format::Object;
use crate::messages::LoadOrder;
use crate::worker::RankState;
use crate::{ObjectName, Read};

/// Small enough that an extent is still in the processor's cache when it is checked and copied.
const EXTENT_BYTES: u64 = 512 << 10;
/// A load starts with batches of at most this size, so that a short load also makes several calls at once.
const FIRST_BATCH_BYTES: u64 = 16 << 20;

/// An object, and the tokens to take from it.
pub(super) struct ObjectToLoad {
    pub(super) object: Object,
    pub(super) stored: Range<u32>,
    pub(super) wanted: Vec<(GroupId, Range<u32>)>,
    /// The head of the object's entry, if the lookup has only presumed that entry.
    pub(super) presumed: Option<ObjectName>,
}

/// Neighbouring checksummed segments of an object's body, and this rank's rows in them.
pub(super) struct Extent {
    pub(super) source: Arc<ObjectToLoad>,
    pub(super) bytes: Range<u64>,
    pub(super) rows: Vec<(GroupId, Row)>,
}

/// One read of a batch.
pub(super) enum Fetch {
    /// The header and the checksums, for the extents that follow.
    Front(Arc<ObjectToLoad>),
    Extent(Extent),
}

impl Fetch {
    pub(super) fn read(&self) -> Read {
        match self {
            Self::Front(source) => source.object.read_front(),
            Self::Extent(extent) => extent.source.object.read_body(&extent.bytes),
        }
    }
}

pub(super) struct Batches<'a> {
    rank: &'a RankState,
    orders: vec::IntoIter<LoadOrder>,
    /// The extents that are left of the orders that have been taken from `orders`.
    extents: VecDeque<Extent>,
    batch_bytes: u64,
    /// The bytes of all the batches so far.
    taken_bytes: u64,
}

impl<'a> Batches<'a> {
    pub(super) fn new(rank: &'a RankState, orders: Vec<LoadOrder>, batch_bytes: u64) -> Self {
        Self {
            rank,
            orders: orders.into_iter(),
            extents: VecDeque::new(),
            batch_bytes,
            taken_bytes: 0,
        }
    }

    /// The next batch, which has at most `batch_bytes` of bodies, or else one extent. For a store
    /// without ranged reads, a batch also has the rest of its last object. It is empty when the load has
    /// no more.
    pub(super) fn take(&mut self) -> Result<Vec<Fetch>> {
        let (mut batch, mut bytes) = (Vec::new(), 0u64);
        let most = self.batch_bytes.min(FIRST_BATCH_BYTES.max(self.taken_bytes / 4));
        let may_split_objects = self.rank.client.abilities().reads_ranges;
        while let Some(extent) = self.next_extent()? {
            bytes = bytes.saturating_add(extent.len());
            let is_full = !batch.is_empty() && (bytes > most || batch.len() + 2 > READS_PER_CALL);
            let continues_object = matches!(batch.last(), Some(Fetch::Extent(last)) if Arc::ptr_eq(&last.source, &extent.source));
            if is_full && (may_split_objects || !continues_object) {
                self.extents.push_front(extent);
                break;
            }
            if !continues_object {
                batch.push(Fetch::Front(extent.source.clone()));
            }
            self.taken_bytes = self.taken_bytes.saturating_add(extent.len());
            batch.push(Fetch::Extent(extent));
        }
        Ok(batch)
    }

    fn next_extent(&mut self) -> Result<Option<Extent>> {
        while self.extents.is_empty()
            && let Some(order) = self.orders.next()
        {
            let class = self.rank.class(order.class)?;
            for (index, object) in (0..).zip(order.entry.objects(class)) {
                self.extents.extend(Extent::all_of(self.rank, &order, index, object)?);
            }
        }
        Ok(self.extents.pop_front())
    }
}

impl Extent {
    /// The extents of the object with `index` in the order's entry. No row is split between two.
    fn all_of(
        rank: &RankState,
        order: &LoadOrder,
        index: u32,
        object: Object,
    ) -> Result<Vec<Self>> {
        let (stored, wanted) = (order.entry.tokens.clone(), order.wanted.clone());
        let presumed = order.presumed.then(|| order.entry.head());
        let (source, mut extents) =
            (Arc::new(ObjectToLoad { object, stored, wanted, presumed }), Vec::<Self>::new());
        let is_wanted =
            |(group, _): &(GroupId, Row)| source.wanted.iter().any(|(of, _)| of == group);
        let rows = order.entry.rows(rank.class(order.class)?, index);
        for stored in rows.iter().filter(|row| !row.bytes.is_empty()) {
            let bytes = source.object.whole_segments(&stored.bytes);
            let open = extents.last_mut().filter(|open| {
                let grown = bytes.end - open.bytes.start;
                bytes.start <= open.bytes.end && grown <= EXTENT_BYTES.max(open.len())
            });
            let start = open.as_ref().map_or(bytes.start, |open| open.bytes.start);
            match (rank.row(order.class, stored, &source.stored, start).filter(is_wanted), open) {
                (None, _) => {}
                (Some(row), None) => {
                    extents.push(Self { source: source.clone(), bytes, rows: vec![row] })
                }
                (Some(row), Some(open)) => {
                    open.bytes.end = bytes.end;
                    open.rows.push(row);
                }
            }
        }
        Ok(extents)
    }

    pub(super) fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}
