//! Adds a save's snapshots and tails to the marks of their stretches. Unlike any other object, such a
//! mark is read, changed and written again.

use futures_util::future::try_join_all;
use kvrelay_core::Result;
use kvrelay_core::job::SaveJob;
use tokio::sync::Mutex;

use super::RankState;
use super::running::RunningJob;
use crate::format::marks::{STRETCH_TOKENS, StretchMark};
use crate::messages::{Marks, SaveBatch};
use crate::{ObjectName, Write};

/// Keeps one rank's concurrent saves from overwriting each other's additions. A mark's name picks
/// its lock.
#[derive(Default)]
pub(super) struct MarkLocks([Mutex<()>; 32]);

/// `marks` are in order of their positions.
pub(super) async fn save(
    rank: &RankState,
    job: &RunningJob<SaveJob>,
    marks: &[&Marks],
    request: &SaveBatch,
) -> Result<()> {
    let stretches = marks.chunk_by(|a, b| a.stretch == b.stretch);
    let saves = Vec::from_iter(stretches.map(|marks| save_one(rank, job, marks, request)));
    try_join_all(saves).await.map(drop)
}

async fn save_one(
    rank: &RankState,
    job: &RunningJob<SaveJob>,
    marks: &[&Marks],
    request: &SaveBatch,
) -> Result<()> {
    let (client, name) = (&rank.client, ObjectName::from_bytes(marks[0].stretch));
    let ends = Vec::from_iter(marks.iter().map(|marks| marks.end));
    // The time of the stretch's start, so that the mark outlasts all the entries that it leads to.
    let used_at = request.used_at.at((ends[0].position - 1) / STRETCH_TOKENS * STRETCH_TOKENS);
    let read = async || {
        let bytes = client.get(job, &[StretchMark::read(name)]).await?.pop().flatten();
        Result::<_>::Ok(bytes.and_then(|bytes| StretchMark::parse(name, &bytes)))
    };
    let lock = &rank.mark_locks.0[usize::from(name.as_bytes()[0]) % rank.mark_locks.0.len()];
    let _guard = match lock.try_lock() {
        Ok(guard) => guard,
        // A mark without a list no longer changes, so the many saves that share one need not queue.
        Err(_) if read().await?.is_some_and(|mark| !matches!(mark, StretchMark::Listed(_))) => {
            return client.touch(job, vec![(name, used_at)]).await;
        }
        Err(_) => lock.lock().await,
    };
    let stored = read().await?;
    let may_list = client.reads_are_requests() && client.abilities().overwrites;
    let mark = StretchMark::with(stored.as_ref(), &ends, may_list);
    if stored.as_ref() == Some(&mark) {
        return client.touch(job, vec![(name, used_at)]).await;
    }
    let bytes = [mark.encode(name)?, request.label.encode(name)].concat();
    client.delete_unless_put_overwrites(job, &[name]).await?;
    client.put(job, vec![Write { name, bytes, used_at: Some(used_at) }]).await
}
