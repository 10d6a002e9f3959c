//! A store gives back what was written.

use std::ops::{ControlFlow, Range};
use std::sync::mpsc;

use kvrelay_store::{Delivery, ObjectName, Read, Write};

use super::{Handle, WHOLE, new_name, object};
use crate::sim::{CheckResult, require};

/// A read, and its right answer.
type Expected<'a> = (ObjectName, Range<u64>, Option<&'a [u8]>);

pub(super) async fn expect(store: &Handle, what: &str, reads: &[Expected<'_>]) -> CheckResult {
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

pub(crate) async fn reads_and_writes(writer: Handle, reader: Handle) -> CheckResult {
    let ([a, b, tiny, absent], first, second) =
        ([(); 4].map(|()| new_name()), object(1000, 1), object(300, 2));
    writer.put(Vec::new()).await?;
    writer.delete(&[]).await?;
    expect(&reader, "an empty batch", &[]).await?;
    writer
        .put(vec![
            Write::new(a, first.clone()),
            Write::new(b, second.clone()),
            Write::new(tiny, vec![7]),
            Write::new(b, second.clone()),
        ])
        .await?;

    let whole = [
        (b, WHOLE, Some(&second[..])),
        (absent, WHOLE, None),
        (a, WHOLE, Some(&first[..])),
        (tiny, WHOLE, Some(&[7][..])),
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

    expect(&reader, "empty ranges alone", &[(a, 0..0, Some(&[][..])), (absent, 0..0, None)])
        .await?;

    // A repair has the size of the damaged object. The reader has seen the old bytes, and must not cache them.
    for (what, bytes) in [
        ("one of the same size", object(1000, 3)),
        ("a shorter one", second),
        ("a longer one", first),
    ] {
        writer.replace(Write::new(a, bytes.clone())).await?;
        let what = format!("an object that was replaced by {what}");
        expect(
            &reader,
            &what,
            &[(a, WHOLE, Some(&bytes[..])), (a, 100..5000, Some(&bytes[100..]))],
        )
        .await?;
    }
    writer.delete(&[a, absent, b, tiny, a]).await?;
    expect(&reader, "deleted objects", &[(a, WHOLE, None), (b, WHOLE, None), (tiny, WHOLE, None)])
        .await?;
    writer.put(vec![Write::new(tiny, vec![7])]).await?;
    expect(
        &reader,
        "an object that was deleted and written again",
        &[(tiny, WHOLE, Some(&[7][..]))],
    )
    .await?;
    Ok(writer.delete(&[tiny]).await?)
}
