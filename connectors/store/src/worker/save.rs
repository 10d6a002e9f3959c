//! Writes this rank's object of each entry, unless the store has it undamaged.
//!
//! Ranks do not talk to each other. Two engines may write one entry at once, and it is whole in
//! the end because only its first object has a name that both use.

use std::collections::BTreeSet;
use std::ops::Range;

use kvrelay_core::job::SaveJob;
use kvrelay_core::plan::Row;
use kvrelay_core::{GroupId, Result, error};

use super::running::Running;
use super::{Rank, of_group};
use crate::format::{Class, Entry, Found, Header, MAX_HEADER_BYTES, Object, marks};
use crate::orders::SaveOrder;
use crate::{ObjectName, Read, Write};

/// An object that this rank answers for.
struct Duty<'a> {
    object: Object,
    /// Its entry's order and its place in the entry, unless it is a mark.
    of: Option<(&'a SaveOrder, u32)>,
}

/// What the store has under an object's name.
enum Stored {
    Nothing,
    Sound,
    Newer,
    Damaged,
    /// The first object of another writer's entry.
    Other(Header),
}

/// An object that is to be written, with the rows that fill it.
struct Draft {
    object: Object,
    tokens: Range<u32>,
    rows: Vec<(GroupId, Row)>,
}

pub(super) async fn run(rank: &Rank, job: &Running<SaveJob>, orders: Vec<SaveOrder>) -> Result<()> {
    let (mut duties, mut marked) = (Vec::new(), BTreeSet::new());
    for order in &orders {
        let class = rank.class(order.class)?;
        let Some(index) = class.writers.iter().position(|writer| *writer == rank.id) else {
            continue;
        };
        let covered = match &order.rival {
            Some(rival) => stands(rank, job, class, rival).await?,
            None => false,
        };
        if !covered {
            let index = index as u32;
            duties
                .push(Duty { object: order.entry.object(class, index), of: Some((order, index)) });
        }
        if index == 0 {
            marked.extend(order.marks.iter().copied().map(ObjectName::from_bytes));
        }
    }
    duties.extend(marked.into_iter().map(|name| Duty { object: marks::object(name), of: None }));

    let (mut batch, mut bytes) = (Vec::new(), 0u64);
    for duty in duties {
        if bytes.saturating_add(duty.object.size()) > rank.batch_bytes {
            save(rank, job, std::mem::take(&mut batch)).await?;
            bytes = 0;
        }
        bytes = bytes.saturating_add(duty.object.size());
        batch.push(duty);
    }
    save(rank, job, batch).await
}

async fn save(rank: &Rank, job: &Running<SaveJob>, batch: Vec<Duty<'_>>) -> Result<()> {
    let stored = inspect(rank, job, batch.iter().map(|duty| duty.object.clone()).collect()).await?;
    let mut drafts = Vec::new();
    for (duty, stored) in batch.into_iter().zip(stored) {
        let needed = match (stored, duty.of) {
            (Stored::Sound | Stored::Newer, _) => false,
            (Stored::Other(header), Some((order, 0))) => {
                let (class, ours) = (rank.class(order.class)?, &order.entry);
                match Entry::read(class, ours.head(), ours.tokens.end, header) {
                    // A rival that the order names has been found wanting already.
                    Some(other) if order.rival.as_ref() != Some(&other) => {
                        !stands(rank, job, class, &other).await?
                    }
                    _ => true,
                }
            }
            _ => true,
        };
        if needed {
            drafts.push(Draft::of(rank, duty)?);
        }
    }
    let bytes = drafts.iter().map(|draft| draft.object.size()).fold(0, u64::saturating_add);
    let writes =
        job.compute(bytes, move |job| drafts.iter().map(|draft| draft.fill(job)).collect());
    rank.client.put(job, writes.await?).await
}

/// Whether another writer's entry is to be left as it is.
async fn stands(rank: &Rank, job: &Running<SaveJob>, class: &Class, entry: &Entry) -> Result<bool> {
    for object in entry.objects(class).collect::<Vec<_>>() {
        if !matches!(inspect(rank, job, vec![object]).await?[..], [Stored::Sound | Stored::Newer]) {
            return Ok(false);
        }
    }
    Ok(true)
}

async fn inspect(rank: &Rank, job: &Running<SaveJob>, objects: Vec<Object>) -> Result<Vec<Stored>> {
    let whole = |object: &Object| Read::new(object.name, 0..object.size().max(MAX_HEADER_BYTES));
    let answers = rank.client.get(job, &objects.iter().map(whole).collect::<Vec<_>>()).await?;
    let bytes = answers.iter().flatten().map(|bytes| bytes.len() as u64).sum();
    let judge = |(object, bytes): (Object, Option<Vec<u8>>)| match bytes {
        None => Stored::Nothing,
        Some(bytes) if object.is_sound(&bytes) => Stored::Sound,
        Some(bytes) => match Header::parse(object.name, &bytes) {
            Found::Header(header) if !object.heads(&bytes) => Stored::Other(header),
            Found::Newer => Stored::Newer,
            _ => Stored::Damaged,
        },
    };
    let stored: Vec<_> = job
        .compute(bytes, move |_| Ok(objects.into_iter().zip(answers).map(judge).collect()))
        .await?;
    for _ in stored.iter().filter(|stored| matches!(stored, Stored::Damaged)) {
        job.count("objects_damaged", 1);
    }
    Ok(stored)
}

impl Draft {
    fn of(rank: &Rank, Duty { object, of }: Duty<'_>) -> Result<Self> {
        let Some((order, index)) = of else {
            return Ok(Self { object, tokens: 0..0, rows: Vec::new() });
        };
        let stored = order.entry.rows(rank.class(order.class)?, index);
        let rows = stored.iter().map(|row| rank.row(order.class, row, 0)).collect::<Option<_>>();
        let rows = rows.ok_or_else(|| {
            error!(Misuse, "this rank lacks a part that the scheduler says it has")
        })?;
        Ok(Self { object, tokens: order.entry.tokens.clone(), rows })
    }

    fn fill(&self, job: &SaveJob) -> Result<Write> {
        let groups: BTreeSet<_> = self.rows.iter().map(|(group, _)| *group).collect();
        let bytes = self.object.build(|body| {
            groups.into_iter().try_for_each(|group| {
                job.read_rows(group, self.tokens.clone(), &of_group(&self.rows, group), body)
            })
        })?;
        Ok(Write::new(self.object.name, bytes))
    }
}
