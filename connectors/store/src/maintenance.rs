//! Lists, checks and prunes a store, for an operator's tools.

use std::sync::Arc;

use kvrelay_core::{Result, ensure};

use crate::directory::{self, Directory, Obstacle};
use crate::format::{
    Header, Label, MAX_LABEL_BYTES, Object, PREAMBLE_BYTES, ParsedHeader, is_ours,
};
use crate::{BlockStore, Location, ObjectInfo, ObjectName, Read};

/// The state of one stored object, as [`Inventory::check`] finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// Every checksum matches.
    Sound,
    /// A checksum does not match, or bytes are missing. No engine loads the object.
    Damaged,
    /// A later version of kvrelay wrote it, and this one cannot check it.
    Newer,
    /// It is not a kvrelay object, although it has the name of one.
    Foreign,
    /// It is no longer there.
    Gone,
}

/// A store that is opened to list, check or delete its objects, as `kvrelay store` does. Engines
/// may use the store meanwhile. Its async methods need a tokio runtime.
#[derive(Debug)]
pub struct Inventory {
    store: Arc<dyn BlockStore>,
    /// The same store, if it is a directory.
    directory: Option<Arc<Directory>>,
}

impl Inventory {
    /// Opens the store at `url`. A directory or a segment must exist, and a directory need not be
    /// writable.
    pub fn open(url: &str) -> Result<Self> {
        let mut location = Location::parse(url)?;
        location.for_tools = true;
        if !directory::is_at(&location) {
            return Ok(Self { store: location.open()?, directory: None });
        }
        let directory = Arc::new(directory::open_existing(&location)?);
        Ok(Self { store: directory.clone(), directory: Some(directory) })
    }

    /// The files of the wrong type that are where an object or its folder belongs. Only a directory
    /// store can have any.
    pub async fn obstacles(&self) -> Result<Vec<Obstacle>> {
        match &self.directory {
            Some(directory) => directory.obstacles().await,
            None => Ok(Vec::new()),
        }
    }

    /// Deletes an obstacle, or renames it if it may hold somebody's data.
    pub async fn clear(&self, obstacle: Obstacle) -> Result<()> {
        match &self.directory {
            Some(directory) => directory.clear(obstacle).await,
            None => Ok(()),
        }
    }

    /// Every object, in order of their names.
    pub async fn objects(&self) -> Result<Vec<ObjectInfo>> {
        let mut listing = self.store.list(None).await?;
        let mut objects = listing.objects;
        while let Some(page) = listing.next {
            listing = self.store.list(Some(&page)).await?;
            objects.append(&mut listing.objects);
        }
        objects.sort_unstable_by_key(|object| object.name);
        objects.dedup_by_key(|object| object.name);
        Ok(objects)
    }

    /// Reads a whole object, and checks it.
    pub async fn check(&self, name: ObjectName) -> Result<Condition> {
        let bytes = self.store.get(&[Read::new(name, 0..u64::MAX)]).await?.pop().flatten();
        let Some(bytes) = bytes else { return Ok(Condition::Gone) };
        Ok(match Header::parse(name, &bytes) {
            ParsedHeader::Header(header) if Object::new(name, &header).is_sound(&bytes) => {
                Condition::Sound
            }
            ParsedHeader::Newer => Condition::Newer,
            _ if is_ours(&bytes) => Condition::Damaged,
            _ => Condition::Foreign,
        })
    }

    /// The label of each of `objects`, from one call to the store. An object has none if an earlier
    /// release wrote it, or if it is damaged or gone.
    pub async fn labels(&self, objects: &[ObjectInfo]) -> Result<Vec<Option<Label>>> {
        // The object may have been written again since the listing, with a label or a longer list.
        let end = |object: &ObjectInfo| {
            let last = object.size.saturating_sub(MAX_LABEL_BYTES)
                ..object.size.saturating_add(MAX_LABEL_BYTES);
            Read::new(object.name, last)
        };
        let ends = self.store.get(&Vec::from_iter(objects.iter().map(end))).await?;
        let (answered, asked) = (ends.len(), objects.len());
        ensure!(answered == asked, Protocol, "{answered} answers to {asked} reads");
        let label = |(object, end): (&ObjectInfo, Option<Vec<u8>>)| {
            Some(Label::at_end_of(object.name, &end?)?.0)
        };
        Ok(objects.iter().zip(ends).map(label).collect())
    }

    /// Whether an object exists and is safe to delete: it is neither [newer](Condition::Newer) nor
    /// [foreign](Condition::Foreign). Only its first bytes are read.
    pub async fn may_delete(&self, name: ObjectName) -> Result<bool> {
        let start =
            self.store.get(&[Read::new(name, 0..PREAMBLE_BYTES as u64)]).await?.pop().flatten();
        Ok(start.is_some_and(|start| is_ours(&start)))
    }

    /// Deletes objects. Engines miss what they held, and write it again.
    pub async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        self.store.delete(names).await
    }
}
