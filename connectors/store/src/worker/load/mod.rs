//! Reads this rank's rows from whichever objects have them, and checks them before they are copied.

mod batches;
mod intake;

use std::collections::BTreeMap;
use std::sync::Arc;

use batches::{Batches, Fetch};
use futures_util::future::join_all;
use intake::{Flaw, Intake, Troubles};
use kvrelay_core::job::LoadJob;
use kvrelay_core::{Payload, Result, error};
use parking_lot::Mutex;

use super::Rank;
use super::running::Running;
use crate::ObjectName;
use crate::orders::{LoadOrder, Note};

/// The calls that a load has under way. They share its `batch_bytes`.
const MAX_LANES: u64 = 4;
const LEAST_LANE_BYTES: u64 = 2 << 20;

pub(super) async fn run(rank: &Rank, job: &Running<LoadJob>) -> Result<()> {
    let lanes = (rank.batch_bytes / LEAST_LANE_BYTES).clamp(1, MAX_LANES);
    let batches = Mutex::new(Batches::new(rank, job.orders()?, rank.batch_bytes / lanes));
    let troubles = Arc::<Mutex<Troubles>>::default();
    join_all((0..lanes).map(|_| lane(rank, job, &batches, &troubles))).await;
    let Troubles { flaws, error } = std::mem::take(&mut *troubles.lock());
    give_up_on(rank, job, flaws).await.and(error.map_or(Ok(()), Err))
}

/// Takes batches until there are none, or until any lane has met trouble.
async fn lane(
    rank: &Rank,
    job: &Running<LoadJob>,
    batches: &Mutex<Batches<'_>>,
    troubles: &Arc<Mutex<Troubles>>,
) {
    let work = async {
        loop {
            let batch = batches.lock().take()?;
            if batch.is_empty() || !troubles.lock().is_empty() {
                return Result::<()>::Ok(());
            }
            let reads = batch.iter().map(Fetch::read).collect();
            let mut intake = Intake::new(job.lend(), batch, troubles.clone());
            rank.client.deliver(job, reads, move |answer| intake.receive(answer)).await?;
        }
    };
    if let Err(error) = work.await {
        troubles.lock().error.get_or_insert(error);
    }
}

/// Fails if there is a flaw. A lookup would offer a damaged body again, so it is deleted.
async fn give_up_on(
    rank: &Rank,
    job: &Running<LoadJob>,
    flaws: BTreeMap<ObjectName, Flaw>,
) -> Result<()> {
    rank.tell_of_losses(job, flaws.keys().copied());
    let (mut damaged, mut result) = (Vec::new(), Ok(()));
    for (name, flaw) in flaws {
        let (counter, what) = match flaw {
            Flaw::Gone => ("objects_lost", "is gone"),
            Flaw::Replaced => ("objects_lost", "was replaced"),
            Flaw::Newer => ("objects_newer", "has a newer format"),
            Flaw::Damaged => {
                damaged.push(name);
                ("objects_damaged", "is damaged")
            }
        };
        job.count(counter, 1);
        result = result.and(Err(error!(Unavailable, "the stored object {name} {what}")));
    }
    if let Err(error) = rank.client.delete(job, &damaged).await {
        tracing::debug!(%error, "damaged objects were not deleted");
        job.note(Payload::encode(&Note::StillDamaged(entries_with(rank, job, &damaged)?)));
    }
    result
}

/// The first objects of the job's entries that have any of `objects`.
fn entries_with(
    rank: &Rank,
    job: &Running<LoadJob>,
    objects: &[ObjectName],
) -> Result<Vec<[u8; 32]>> {
    let mut heads = Vec::new();
    for LoadOrder { class, entry, .. } in job.orders()? {
        if entry.objects(rank.class(class)?).any(|object| objects.contains(&object.name)) {
            heads.push(*entry.head().as_bytes());
        }
    }
    Ok(heads)
}
