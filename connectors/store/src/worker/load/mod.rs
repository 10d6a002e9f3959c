//! A load: reads this rank's rows from whichever objects have them, and checks each read before
//! it is copied into the cache.

mod batches;
mod device_copies;
mod presumed;
mod receiver;

use std::collections::BTreeMap;
use std::sync::Arc;

use batches::{Batches, Fetch};
use device_copies::DeviceCopies;
use futures_util::future::join_all;
use kvrelay_core::job::LoadJob;
use kvrelay_core::{ErrorKind, Payload, Result, error};
use parking_lot::Mutex;
use receiver::{BatchReceiver, LoadFailures, ObjectFault};

use super::RankState;
use super::running::RunningJob;
use crate::ObjectName;
use crate::delivery::Answer;
use crate::messages::{JobNote, LoadOrder};

/// The most calls to the store that one load has under way. They share its `batch_bytes`.
const MAX_CALLS: u64 = 4;
const MIN_CALL_BYTES: u64 = 2 << 20;

pub(super) async fn run(rank: &RankState, job: &RunningJob<LoadJob>) -> Result<()> {
    let mut failures = read_entries(rank, job, job.orders()?).await;
    if !failures.mistaken.is_empty() {
        failures = presumed::read_again(rank, job, failures).await?;
    }
    report_faults(rank, job, failures.faults).await.and(failures.error.map_or(Ok(()), Err))
}

async fn read_entries(
    rank: &RankState,
    job: &RunningJob<LoadJob>,
    orders: Vec<LoadOrder>,
) -> LoadFailures {
    let calls = (rank.load_batch_bytes / MIN_CALL_BYTES).clamp(1, MAX_CALLS);
    let batches = Mutex::new(Batches::new(rank, orders, rank.load_batch_bytes / calls));
    let failures = Arc::<Mutex<LoadFailures>>::default();
    let device = rank.pinned.clone().map(|pinned| Arc::new(DeviceCopies::new(pinned)));
    join_all((0..calls).map(|_| read_batches(rank, job, &batches, &failures, &device))).await;
    if let Some(device) = device
        && let Err(error) = device.submit(job).and(device.wait_for_all_but(0).await)
    {
        failures.lock().error.get_or_insert(error);
    }
    std::mem::take(&mut *failures.lock())
}

/// Reads one batch after another until none is left, or until any batch of the load has failed.
async fn read_batches(
    rank: &RankState,
    job: &RunningJob<LoadJob>,
    batches: &Mutex<Batches<'_>>,
    failures: &Arc<Mutex<LoadFailures>>,
    device: &Option<Arc<DeviceCopies>>,
) {
    let work = async {
        loop {
            let batch = batches.lock().take()?;
            if batch.is_empty() || !failures.lock().is_empty() {
                return Result::<()>::Ok(());
            }
            let reads = batch.iter().map(Fetch::read).collect();
            let mut receiver =
                BatchReceiver::new(job.downgrade(), batch, failures.clone(), device.clone());
            let receive = move |answer: Option<Answer<'_>>| receiver.receive(answer);
            rank.client.deliver(job, reads, rank.pinned.clone(), receive).await?;
            if let Some(device) = device {
                // Waiting here bounds the buffers, if the store is faster than the device.
                device.wait_for_all_but(1).await?;
            }
        }
    };
    if let Err(error) = work.await {
        failures.lock().error.get_or_insert(error);
    }
}

/// Counts and reports the faults, and fails if there is any. A lookup reads no bodies and would
/// offer a damaged object again, so that object is deleted.
async fn report_faults(
    rank: &RankState,
    job: &RunningJob<LoadJob>,
    faults: BTreeMap<ObjectName, ObjectFault>,
) -> Result<()> {
    rank.report_missing_objects(job, faults.keys().copied());
    let (mut damaged, mut result) = (Vec::new(), Ok(()));
    for (name, fault) in faults {
        let (counter, what) = match fault {
            ObjectFault::Gone => ("objects_lost", "is gone"),
            ObjectFault::Replaced => ("objects_lost", "was replaced"),
            ObjectFault::Newer => ("objects_newer", "has a newer format"),
            ObjectFault::Damaged => {
                damaged.push(name);
                ("objects_damaged", "is damaged")
            }
        };
        job.count(counter, 1);
        result = result.and(Err(error!(Unavailable, "the stored object {name} {what}")));
    }
    if let Err(error) = rank.client.delete(job, &damaged).await {
        tracing::debug!(%error, "damaged objects were not deleted");
        // Only a refusal shows that the objects stay. After a timeout or a cancellation they may be
        // gone, and the scheduler would then ignore the sound ones that another engine writes.
        if !matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Stopped) {
            job.note(Payload::encode(&JobNote::StillDamaged(entries_with(rank, job, &damaged)?)));
        }
    }
    result
}

/// For each of the job's entries that has any of `objects`, the name of its first object.
fn entries_with(
    rank: &RankState,
    job: &RunningJob<LoadJob>,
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
