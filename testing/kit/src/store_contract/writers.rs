//! An object appears whole or not at all, whoever else writes.

use kvrelay::error;
use kvrelay_store::{ObjectName, Read, Write};
use tokio::sync::Barrier;

use super::handle::block_on;
use super::{Handle, WHOLE, expect, new_name, object};
use crate::sim::{CheckResult, require};

const LARGE_OBJECT_BYTES: usize = 1 << 20;
const ROUNDS_OF_WRITERS: usize = 24;

/// Reads while a large object is replaced, and drops writes at each of their first awaits.
pub(crate) async fn atomic_writes(writer: Handle, reader: Handle) -> CheckResult {
    let (name, versions) = (new_name(), [4, 5].map(|seed| object(LARGE_OBJECT_BYTES, seed)));
    let is_whole = async || {
        let found = reader.get(&[Read::new(name, WHOLE)]).await?.pop().flatten();
        let torn = found.filter(|bytes| !versions.contains(bytes));
        require!(
            torn.is_none(),
            WrongByte,
            "an object is seen half written, with {} bytes",
            torn.map_or(0, |bytes| bytes.len())
        );
        Ok(())
    };
    for round in 0..16 {
        let readings = async {
            for _ in 0..=round {
                tokio::task::yield_now().await;
                is_whole().await?;
            }
            CheckResult::Ok(())
        };
        tokio::select! {
            biased;
            written = writer.replace(Write::new(name, versions[round % 2].clone())) => written?,
            read = readings => read?,
        }
        is_whole().await?;
    }
    // An abandoned write may still land later. So the last check uses a new name, to which only one
    // version is ever written.
    let (name, abandoned) = (new_name(), name);
    tokio::select! {
        biased;
        written = writer.put(vec![Write::new(name, versions[0].clone())]) => written?,
        () = tokio::task::yield_now() => {}
    }
    writer.put(vec![Write::new(name, versions[0].clone())]).await?;
    expect(&reader, "a write after an abandoned one", &[(name, WHOLE, Some(&versions[0][..]))])
        .await?;
    Ok(writer.delete(&[name, abandoned]).await?)
}

/// In each round, two threads write one shared name twice and a name of their own, all at once. Two writers
/// that share a temporary file then fail, or publish a mixture.
pub(crate) async fn several_writers(first: Handle, second: Handle) -> CheckResult {
    let shared = Vec::from_iter((0..ROUNDS_OF_WRITERS).map(|_| new_name()));
    let versions = [0, 1, 2, 3].map(|nth| object(LARGE_OBJECT_BYTES / 4 + 1000 * nth, nth as u64));
    let barrier = Barrier::new(2);
    let write = |handle, ours| {
        block_on(async {
            // The other thread waits at each barrier, so a failure must not end this one's rounds.
            let mut result = Ok(());
            for name in &shared {
                barrier.wait().await;
                result = result.and(write_round(handle, *name, ours, &versions, &barrier).await);
            }
            result
        })
    };
    std::thread::scope(|threads| {
        let writers = [(&first, 0), (&second, 2)]
            .map(|(handle, ours)| threads.spawn(move || write(handle, ours)));
        let panicked = |_| Err(error!(Panicked, "the store panicked").into());
        writers.map(|writer| writer.join().unwrap_or_else(panicked)).into_iter().collect()
    })
}

/// Writes `versions[ours]` and the next, and then checks what both threads have written.
async fn write_round(
    handle: &Handle,
    shared: ObjectName,
    ours: usize,
    versions: &[Vec<u8>; 4],
    barrier: &Barrier,
) -> CheckResult {
    let own = new_name();
    let put = |name, version: usize| handle.put(vec![Write::new(name, versions[version].clone())]);
    let written = tokio::join!(put(shared, ours), put(shared, ours + 1), put(own, ours));
    barrier.wait().await;
    let found = handle.get(&[Read::new(shared, WHOLE)]).await;
    barrier.wait().await;
    written
        .0
        .and(written.1)
        .and(written.2)
        .map_err(|error| error.context("with several writers"))?;
    let found = found?.pop().flatten();
    require!(
        found.as_ref().is_some_and(|bytes| versions.contains(bytes)),
        WrongByte,
        "with several writers, an object has {} bytes that none of them wrote",
        found.map_or(0, |bytes| bytes.len())
    );
    expect(handle, "with several writers", &[(own, WHOLE, Some(&versions[ours][..]))]).await?;
    Ok(handle.delete(&[own, shared]).await?)
}
