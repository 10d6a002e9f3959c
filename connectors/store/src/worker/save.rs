//! A save: writes this rank's object of each entry, unless the store has it undamaged.
//!
//! Ranks do not talk to each other. Two engines with different layouts may write one entry at
//! once. Only the name of the entry's first object is the same for both, and that object names the
//! others, so whichever first object wins leads to a complete entry.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use kvrelay_core::job::SaveJob;
use kvrelay_core::plan::Row;
use kvrelay_core::{GroupId, Result, error};

use super::running::RunningJob;
use super::{RankState, rows_of_group, stretch_marks};
use crate::capped::UseTime;
use crate::format::{
    Class, Entry, Header, Label, MAX_HEADER_BYTES, MAX_LABEL_BYTES, Object, ParsedHeader, marks,
};
use crate::messages::{SaveBatch, SaveOrder};
use crate::{Read, Write};

/// An object that this rank is to write, unless the store has it already.
struct PlannedObject<'a> {
    object: Object,
    /// The order for the object's entry, and the object's index in that entry. A mark has none.
    entry: Option<(&'a SaveOrder, u32)>,
    used_at: UseTime,
}

/// What the store has under an object's name.
enum Stored {
    Nothing,
    /// The expected object, undamaged.
    Sound,
    /// An object in a later version of the format.
    Newer,
    Damaged,
    /// The first object of another writer's entry.
    Other(Header),
}

/// An object that is to be written, with the rows that fill it.
struct NewObject {
    object: Object,
    tokens: Range<u32>,
    rows: Vec<(GroupId, Row)>,
    used_at: UseTime,
}

pub(super) async fn run(
    rank: &RankState,
    job: &RunningJob<SaveJob>,
    request: &SaveBatch,
) -> Result<()> {
    let (mut planned, mut marked, mut stretches) = (Vec::new(), BTreeMap::new(), Vec::new());
    for order in &request.orders {
        let used_at = request.used_at.at(order.entry.tokens.end);
        let class = rank.class(order.class)?;
        let Some(index) = class.writers.iter().position(|writer| *writer == rank.id) else {
            continue;
        };
        let covered = match &order.existing {
            Some(existing) => is_intact(rank, job, class, existing).await?,
            None => false,
        };
        if !covered {
            let index = index as u32;
            planned.push(PlannedObject {
                object: order.entry.object(class, index),
                entry: Some((order, index)),
                used_at,
            });
        }
        if let Some(marks) = order.marks.as_ref().filter(|_| index == 0) {
            for name in marks.empty_ones() {
                marked.entry(name).or_insert(used_at);
            }
            stretches.push(marks);
        }
    }
    let mark =
        |(name, used_at)| PlannedObject { object: marks::object(name), entry: None, used_at };
    planned.extend(marked.into_iter().map(mark));

    let (mut batch, mut bytes) = (Vec::new(), 0u64);
    for next in planned {
        if bytes.saturating_add(next.object.size()) > rank.save_batch_bytes {
            save(rank, job, std::mem::take(&mut batch), &request.label).await?;
            bytes = 0;
        }
        bytes = bytes.saturating_add(next.object.size());
        batch.push(next);
    }
    save(rank, job, batch, &request.label).await?;
    stretch_marks::save(rank, job, &stretches, request).await
}

async fn save(
    rank: &RankState,
    job: &RunningJob<SaveJob>,
    batch: Vec<PlannedObject<'_>>,
    label: &Label,
) -> Result<()> {
    let stored = inspect(rank, job, batch.iter().map(|next| next.object.clone()).collect()).await?;
    let (mut new_objects, mut present, mut replaced) = (Vec::new(), Vec::new(), Vec::new());
    for (next, stored) in batch.into_iter().zip(stored) {
        let exists = !matches!(stored, Stored::Nothing);
        let needed = match (stored, next.entry) {
            (Stored::Sound | Stored::Newer, _) => false,
            (Stored::Other(header), Some((order, 0))) => {
                let (class, ours) = (rank.class(order.class)?, &order.entry);
                match Entry::read(class, ours.head(), ours.tokens.end, header) {
                    // `run` has already found the order's own `existing` entry to be incomplete.
                    Some(other) if order.existing.as_ref() != Some(&other) => {
                        !is_intact(rank, job, class, &other).await?
                    }
                    _ => true,
                }
            }
            _ => true,
        };
        if needed {
            replaced.extend(exists.then_some(next.object.name));
            new_objects.push(NewObject::new(rank, next)?);
        } else {
            present.push((next.object.name, next.used_at));
        }
    }
    rank.client.touch(job, present).await?;
    rank.client.delete_unless_put_overwrites(job, &replaced).await?;
    rank.client.put(job, build(job, new_objects, label.clone()).await?).await
}

/// Allocates the objects, has the executor fill their bodies, and adds their checksums and labels.
async fn build(
    job: &RunningJob<SaveJob>,
    objects: Vec<NewObject>,
    label: Label,
) -> Result<Vec<Write>> {
    let size = objects.iter().map(|new| new.object.size()).fold(0, u64::saturating_add);
    let allocate = |new: NewObject| Ok((new.object.blank()?, new));
    let blanks: Result<Vec<_>> =
        job.off_runtime(size, move || objects.into_iter().map(allocate).collect()).await?;
    let mut filled = blanks?;
    // An object's buffer goes to one group's copy at a time. All objects' copies are submitted before
    // any is awaited, since the executor would do each small one on this I/O thread otherwise.
    let rows = filled.iter().flat_map(|(_, new)| &new.rows);
    for group in rows.map(|(group, _)| *group).collect::<BTreeSet<_>>() {
        let mut copies = Vec::new();
        for (bytes, new) in &mut filled {
            let rows = rows_of_group(&new.rows, group);
            if !rows.is_empty() {
                let buffer = std::mem::take(bytes);
                copies
                    .push((bytes, job.submit_read_rows(group, new.tokens.clone(), &rows, buffer)?));
            }
        }
        for (bytes, copy) in copies {
            *bytes = copy.await?;
        }
    }
    let seal = move |(bytes, NewObject { object, used_at, .. }): (Vec<u8>, NewObject)| {
        let mut bytes = object.seal(bytes);
        bytes.extend(label.encode(object.name));
        Write { name: object.name, bytes, used_at: Some(used_at) }
    };
    job.off_runtime(size, move || filled.into_iter().map(seal).collect()).await
}

/// Whether the store has every object of another writer's entry, which is then left as it is.
async fn is_intact(
    rank: &RankState,
    job: &RunningJob<SaveJob>,
    class: &Class,
    entry: &Entry,
) -> Result<bool> {
    for object in entry.objects(class).collect::<Vec<_>>() {
        if !matches!(inspect(rank, job, vec![object]).await?[..], [Stored::Sound | Stored::Newer]) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads `objects` whole, and checks what the store has under each name.
async fn inspect(
    rank: &RankState,
    job: &RunningJob<SaveJob>,
    objects: Vec<Object>,
) -> Result<Vec<Stored>> {
    let whole = |object: &Object| {
        Read::new(
            object.name,
            0..object.size().saturating_add(MAX_LABEL_BYTES).max(MAX_HEADER_BYTES),
        )
    };
    let answers = rank.client.get(job, &objects.iter().map(whole).collect::<Vec<_>>()).await?;
    let bytes = answers.iter().flatten().map(|bytes| bytes.len() as u64).sum();
    let classify = |(object, bytes): (Object, Option<Vec<u8>>)| match bytes {
        None => Stored::Nothing,
        Some(bytes) if object.is_sound(&bytes) => Stored::Sound,
        Some(bytes) => match Header::parse(object.name, &bytes) {
            ParsedHeader::Header(header) if !object.matches_header(&bytes) => Stored::Other(header),
            ParsedHeader::Newer => Stored::Newer,
            _ => Stored::Damaged,
        },
    };
    let stored: Vec<_> = job
        .off_runtime(bytes, move || objects.into_iter().zip(answers).map(classify).collect())
        .await?;
    for _ in stored.iter().filter(|stored| matches!(stored, Stored::Damaged)) {
        job.count("objects_damaged", 1);
    }
    Ok(stored)
}

impl NewObject {
    fn new(
        rank: &RankState,
        PlannedObject { object, entry, used_at }: PlannedObject<'_>,
    ) -> Result<Self> {
        let Some((order, index)) = entry else {
            return Ok(Self { object, tokens: 0..0, rows: Vec::new(), used_at });
        };
        let mut stored = order.entry.rows(rank.class(order.class)?, index);
        // Under context parallelism a rank may have none of a short entry's tokens.
        stored.retain(|row| !row.bytes.is_empty());
        // The buffer is the whole object, and not only its body.
        for row in &mut stored {
            row.bytes = row.bytes.start + object.body_start()..row.bytes.end + object.body_start();
        }
        let tokens = order.entry.tokens.clone();
        let rows =
            stored.iter().map(|row| rank.row(order.class, row, &tokens, 0)).collect::<Option<_>>();
        let rows = rows.ok_or_else(|| {
            error!(Misuse, "this rank lacks a part that the scheduler says it has")
        })?;
        Ok(Self { object, tokens, rows, used_at })
    }
}
