//! Walks the keys of a server, or of each primary of a cluster in turn.

use std::fmt;

use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, Slot, SlotAddr};
use redis::{RedisResult, Value, cmd, from_redis_value};

use super::connection::Connection;

const KEYS_PER_PAGE: u32 = 1000;

/// Where a listing continues.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    /// The lowest slot of the primary that is being scanned.
    slot: u16,
    cursor: u64,
}

impl Position {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (slot, cursor) = text.split_once(':')?;
        Some(Self { slot: slot.parse().ok()?, cursor: cursor.parse().ok()? })
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.slot, self.cursor)
    }
}

/// One page of the keys that start with `prefix` and hold strings, and the position of the next
/// page.
pub(super) async fn page(
    connection: Connection,
    prefix: &str,
    at: Position,
) -> RedisResult<(Vec<Vec<u8>>, Option<Position>)> {
    let mut scan = cmd("SCAN");
    scan.arg(at.cursor).arg("MATCH").arg(format!("{prefix}*"));
    scan.arg("COUNT").arg(KEYS_PER_PAGE).arg("TYPE").arg("string");
    let (answer, primaries) = match connection {
        Connection::Server(mut server) => (scan.query_async(&mut server).await?, Vec::new()),
        Connection::Cluster(cluster) => {
            let mut cluster = cluster.connection;
            let slot = Slot::new(at.slot).ok_or((redis::ErrorKind::Client, "no such slot"))?;
            let route = Route::with_slot(slot, SlotAddr::Master);
            let node = RoutingInfo::SingleNode(SingleNodeRoutingInfo::SpecificNode(route));
            let slots = cluster.route_command(cmd("CLUSTER").arg("SLOTS").clone(), node.clone());
            let primaries = lowest_slots(from_redis_value(slots.await?.extract_error()?)?);
            (cluster.route_command(scan, node).await?.extract_error()?, primaries)
        }
    };
    let (cursor, keys) = from_redis_value(answer)?;
    let next = match cursor {
        0 => {
            primaries.into_iter().find(|slot| *slot > at.slot).map(|slot| Position { slot, cursor })
        }
        _ => Some(Position { cursor, ..at }),
    };
    Ok((keys, next))
}

/// Each primary's lowest slot, in order, from the answer to `CLUSTER SLOTS`.
fn lowest_slots(ranges: Vec<Vec<Value>>) -> Vec<u16> {
    let mut ranges: Vec<_> = (ranges.iter())
        .filter_map(|range| match &range[..] {
            [Value::Int(start), _, primary, ..] => Some((u16::try_from(*start).ok()?, primary)),
            _ => None,
        })
        .collect();
    ranges.sort_by_key(|(start, _)| *start);
    let (mut seen, mut slots) = (Vec::new(), Vec::new());
    for (start, primary) in ranges {
        if !seen.contains(&primary) {
            seen.push(primary);
            slots.push(start);
        }
    }
    slots
}
