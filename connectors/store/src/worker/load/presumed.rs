//! Loads the entries that are not as the lookup has presumed. Either an engine with other ranks has
//! written them, or their save is still running and has been overtaken by a later chunk's.

use std::time::Duration;

use kvrelay_core::job::LoadJob;
use kvrelay_core::{Result, time};

use super::read_entries;
use super::receiver::{LoadFailures, ObjectFault};
use crate::format::{Entry, ParsedHeader};
use crate::messages::LoadOrder;
use crate::worker::RankState;
use crate::worker::running::RunningJob;

/// The pause before each try, in milliseconds.
const PAUSES: [u64; 4] = [0, 100, 300, 600];

/// Reads the header of each mistaken entry, and loads the entry as that describes it. Only the last
/// try reports an entry's faults.
pub(super) async fn read_again(
    rank: &RankState,
    job: &RunningJob<LoadJob>,
    mut failures: LoadFailures,
) -> Result<LoadFailures> {
    let mut orders: Vec<LoadOrder> = job.orders()?;
    // Without ranged reads most chunks are presumed, so a missing one is seldom still being saved.
    let pauses = if rank.client.abilities().reads_ranges { &PAUSES[..] } else { &PAUSES[..1] };
    for (nth, &pause) in pauses.iter().enumerate() {
        orders.retain(|order| failures.mistaken.contains(&order.entry.head()));
        if orders.is_empty() || !failures.is_empty() {
            break;
        }
        if pause > 0 {
            time::sleep(Duration::from_millis(pause)).await;
        }
        let heads = Vec::from_iter(orders.iter().map(|order| order.entry.head()));
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for (order, header) in orders.iter().zip(rank.client.headers(job, &heads).await?) {
            match stored_entry(rank, order, header)? {
                Some(entry) => found.push(LoadOrder {
                    entry,
                    presumed: nth + 1 < pauses.len(),
                    ..order.clone()
                }),
                None => missing.push(order.entry.head()),
            }
        }
        failures = read_entries(rank, job, found).await;
        failures.mistaken.extend(missing);
    }
    if failures.is_empty() {
        failures.faults.extend(failures.mistaken.iter().map(|head| (*head, ObjectFault::Gone)));
    }
    Ok(failures)
}

/// The entry that `header` describes, if it has all the tokens that `order` wants.
fn stored_entry(
    rank: &RankState,
    order: &LoadOrder,
    header: Option<ParsedHeader>,
) -> Result<Option<Entry>> {
    let Some(ParsedHeader::Header(header)) = header else { return Ok(None) };
    let entry =
        Entry::read(rank.class(order.class)?, order.entry.head(), order.entry.tokens.end, header);
    Ok(entry
        .filter(|entry| order.wanted.iter().all(|(_, wanted)| entry.tokens.start <= wanted.start)))
}
