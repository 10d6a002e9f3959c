//! Tests a `BlockStore` against the contract on its trait, with no connector in between.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::{ControlFlow, Range};
use std::sync::mpsc;

use kvrelay::error;
use kvrelay_store::{BlockStore, Delivery, ObjectName, Read, Write};

use super::Kit;
use super::subject::Origin;
use crate::faults::{FaultyStore, Switch};
use crate::sim::{CheckResult, Symptom, Violation, require};

const WHOLE: Range<u64> = 0..u64::MAX;
/// Enough to find a lost entry. Filling more than one page of a real store's listing would be slow.
const OBJECTS_LISTED: usize = 40;
const LARGE_OBJECT_BYTES: usize = 1 << 20;

/// A read, and its right answer.
type Expected<'a> = (ObjectName, Range<u64>, Option<&'a [u8]>);

/// Runs `check` on two handles of the store, and gives up on it after the kit's patience.
pub(super) fn with_handles<Check: Future<Output = CheckResult> + 'static>(
    kit: &Kit,
    check: fn(FaultyStore, FaultyStore) -> Check,
) -> CheckResult {
    let Origin::Store(open) = kit.subject.origin.clone() else { return Ok(()) };
    let (finished, outcome) = mpsc::channel();
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime
            .map_err(|cause| error!(Unavailable, "cannot start a runtime").with_source(cause))?;
        runtime.block_on(check(open(Switch::default())?, open(Switch::default())?))
    };
    let thread = std::thread::spawn(move || finished.send(run()));
    match outcome.recv_timeout(kit.patience) {
        Ok(result) => {
            let _ = thread.join();
            result
        }
        Err(mpsc::RecvTimeoutError::Timeout) => Err(Violation {
            symptom: Symptom::Hang,
            seen: "a call to the store did not return".to_owned(),
        }),
        Err(mpsc::RecvTimeoutError::Disconnected) => {
            Err(error!(Panicked, "the store panicked").into())
        }
    }
}

/// A name that no store has yet.
fn new_name() -> ObjectName {
    ObjectName::from_bytes(std::array::from_fn(|place| RandomState::new().hash_one(place) as u8))
}

fn object(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

async fn expect(store: &FaultyStore, what: &str, reads: &[Expected<'_>]) -> CheckResult {
    let asked: Vec<_> =
        reads.iter().map(|(name, range, _)| Read::new(*name, range.clone())).collect();
    compare(what, reads, store.get(&asked).await.map_err(|error| error.context(what))?)?;

    let (what, (answered, answers)) = (format!("{what}, in a delivery"), mpsc::channel());
    let delivery = Delivery::new(asked, move |answer| match answered.send(answer.map(Vec::from)) {
        Ok(()) => ControlFlow::Continue(()),
        Err(_) => ControlFlow::Break(()),
    });
    store.deliver(delivery).await.map_err(|error| error.context(&what))?;
    compare(&what, reads, answers.try_iter().collect())
}

fn compare(what: &str, reads: &[Expected<'_>], answers: Vec<Option<Vec<u8>>>) -> CheckResult {
    require!(
        answers.len() == reads.len(),
        Broken,
        "{what}: {} reads got {} answers",
        reads.len(),
        answers.len()
    );
    for (place, ((_, range, expected), answer)) in reads.iter().zip(answers).enumerate() {
        let size = |bytes: Option<&[u8]>| {
            bytes.map_or("no object".to_owned(), |bytes| format!("{} bytes", bytes.len()))
        };
        require!(
            answer.as_deref() == *expected,
            WrongByte,
            "{what}: read {place}, of {range:?}, gave {} that are not the {} expected",
            size(answer.as_deref()),
            size(*expected)
        );
    }
    Ok(())
}

pub(super) async fn reads_and_writes(writer: FaultyStore, reader: FaultyStore) -> CheckResult {
    let ([a, b, empty, absent], first, second) =
        ([(); 4].map(|()| new_name()), object(1000, 1), object(300, 2));
    writer.put(Vec::new()).await?;
    writer.delete(&[]).await?;
    expect(&reader, "an empty batch", &[]).await?;
    writer
        .put(vec![
            Write::new(a, first.clone()),
            Write::new(b, second.clone()),
            Write::new(empty, Vec::new()),
            Write::new(b, second.clone()),
        ])
        .await?;

    let whole = [
        (b, WHOLE, Some(&second[..])),
        (absent, WHOLE, None),
        (a, WHOLE, Some(&first[..])),
        (empty, WHOLE, Some(&[][..])),
    ];
    expect(&reader, "whole objects, through another handle", &whole).await?;
    let ranges = [
        (a, 10..20, Some(&first[10..20])),
        (a, 20..40, Some(&first[20..40])),
        (a, 30..35, Some(&first[30..35])),
        (a, 990..2000, Some(&first[990..])),
        (a, 5..5, Some(&[][..])),
        (a, 1000..1001, Some(&[][..])),
        (a, 5000..6000, Some(&[][..])),
        (absent, 0..0, None),
    ];
    expect(&reader, "ranges", &ranges).await?;

    writer.put(vec![Write::new(a, second.clone())]).await?;
    expect(
        &reader,
        "an object that was replaced by a shorter one",
        &[(a, WHOLE, Some(&second[..]))],
    )
    .await?;
    writer.delete(&[a, absent, b, empty, a]).await?;
    expect(&reader, "deleted objects", &[(a, WHOLE, None), (b, WHOLE, None), (empty, WHOLE, None)])
        .await
}

pub(super) async fn listing(writer: FaultyStore, reader: FaultyStore) -> CheckResult {
    let names: Vec<_> = (0..OBJECTS_LISTED).map(|_| new_name()).collect();
    writer.put(names.iter().map(|name| Write::new(*name, object(7, 3))).collect()).await?;
    writer.delete(&names[..1]).await?;
    let (mut unlisted, mut page): (BTreeSet<_>, _) = (names[1..].iter().collect(), None);
    loop {
        let listing = reader.list(page.as_deref()).await?;
        for found in listing.objects.iter().filter(|found| names.contains(&found.name)) {
            require!(found.name != names[0], Broken, "a deleted object is listed");
            require!(found.size == 7, Broken, "an object of 7 bytes is listed with {}", found.size);
            unlisted.remove(&found.name);
        }
        page = listing.next;
        if page.is_none() {
            break;
        }
    }
    require!(
        unlisted.is_empty(),
        Broken,
        "{} of {} objects are on no page",
        unlisted.len(),
        names.len() - 1
    );
    Ok(writer.delete(&names).await?)
}

/// Reads while a large object is replaced, and drops writes at each of their first awaits.
pub(super) async fn atomic_writes(writer: FaultyStore, reader: FaultyStore) -> CheckResult {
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
            written = writer.put(vec![Write::new(name, versions[round % 2].clone())]) => written?,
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
