//! What a backend implements.

use std::fmt::{self, Debug};
use std::ops::Range;
use std::time::SystemTime;

use async_trait::async_trait;
use kvrelay_core::Result;

use crate::capped::UseTime;
use crate::{Abilities, Delivery, ObjectName};

/// A map from names to bytes that several processes share. It knows nothing of KV.
///
/// # Contract
/// - **An object appears whole or not at all**, also when its writer is killed. A write that was
///   abandoned blocks no later one.
/// - Once a `put` or a `delete` has returned `Ok`, every handle on the same store sees it.
/// - A store may forget any object at any time. A missing object is a value, never an error.
/// - A batch may be empty, and may name an object twice. It is not a transaction: after an error,
///   any part of it may have happened.
/// - Calls come concurrently, on a tokio runtime that may have one thread, so none may block it.
///   The caller sets the deadline, and may drop a call at any `await`.
/// - An error is not final: a later call tries again, and connects again if it must.
/// - An error's text and the `Debug` output hold no password.
///
/// The caller checksums what it stores, so a store need not.
#[async_trait]
pub trait BlockStore: Debug + Send + Sync {
    /// One answer for each read, in order: `None` if there is no such object, or else the bytes
    /// that it has in the range. Those are fewer, or none, where the range passes its end.
    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>>;

    /// Writes each object, replacing any that has the same name.
    async fn put(&self, writes: Vec<Write>) -> Result<()>;

    /// Removes those of the objects that exist.
    async fn delete(&self, names: &[ObjectName]) -> Result<()>;

    /// One page of the objects: the first, or the one that an earlier [`Listing::next`] names.
    ///
    /// Every object that exists for the whole listing must be on at least one page, in any order.
    /// Keys or files that are not objects must be on none. Only tools list a store, so this may be
    /// slow.
    async fn list(&self, page: Option<&str>) -> Result<Listing>;

    /// Gives a load the same answers as [`get`](Self::get), one by one. The default makes one
    /// `get`, and the only reason to override it is speed.
    ///
    /// A store whose calls are cheap can use [`Delivery::by_small_gets`], and one that needs many
    /// requests in flight [`Delivery::by_parallel_gets`]. A store that can read into a buffer of its
    /// own, or has the bytes in memory, can pass slices to [`Delivery::answer`].
    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        delivery.by_one_get(self).await
    }

    /// Whether each read of a batch is a request of its own, as in an object store. A lookup then
    /// asks for a few of a long prompt's chunks, and presumes that those between them are there. A
    /// rank also runs several saves at once.
    fn reads_are_requests(&self) -> bool {
        false
    }

    /// What the backend lacks of this contract. By default it lacks nothing.
    fn abilities(&self) -> Abilities {
        Abilities::default()
    }
}

/// A request to a [`BlockStore`] for a range of one object's bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Read {
    /// The object.
    pub name: ObjectName,
    /// The bytes. The end may lie far past the object's, so allocate by [`within`](Self::within).
    pub range: Range<u64>,
}

impl Read {
    /// A read of `range` of the object `name`.
    pub fn new(name: ObjectName, range: Range<u64>) -> Self {
        Self { name, range }
    }

    /// The part of the range that an object of `size` bytes has.
    pub fn within(&self, size: u64) -> Range<u64> {
        let end = self.range.end.min(size);
        self.range.start.min(end)..end
    }

    /// The answer to this read, given the whole `object`.
    pub fn slice<'a>(&self, object: &'a [u8]) -> &'a [u8] {
        let range = self.within(object.len() as u64);
        &object[range.start as usize..range.end as usize]
    }

    pub(crate) fn most_bytes(&self) -> u64 {
        self.range.end.saturating_sub(self.range.start)
    }
}

/// A whole object for [`BlockStore::put`] to write.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Write {
    /// The object.
    pub name: ObjectName,
    /// All its bytes.
    pub bytes: Vec<u8>,
    /// For a [`CappedStore`](crate::capped::CappedStore). `None` stands for the time of the write.
    pub(crate) used_at: Option<UseTime>,
}

impl Write {
    /// A write of `bytes` as the object `name`.
    pub fn new(name: ObjectName, bytes: Vec<u8>) -> Self {
        Self { name, bytes, used_at: None }
    }
}

impl Debug for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Write").field("name", &self.name).field("size", &self.bytes.len()).finish()
    }
}

/// One page of a store's objects.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The objects. There may be none although more pages follow.
    pub objects: Vec<ObjectInfo>,
    /// The token to pass to [`BlockStore::list`] for the next page, unless this is the last.
    pub next: Option<String>,
}

impl Listing {
    /// A page of `objects`, with the token of the `next` page.
    pub fn new(objects: Vec<ObjectInfo>, next: Option<String>) -> Self {
        Self { objects, next }
    }
}

/// One object in a [`Listing`]: its name, size and age.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ObjectInfo {
    /// Its name.
    pub name: ObjectName,
    /// Its size in bytes.
    pub size: u64,
    /// When it was published, if the store knows.
    pub written: Option<SystemTime>,
}

impl ObjectInfo {
    /// An object of `size` bytes and unknown age.
    pub fn new(name: ObjectName, size: u64) -> Self {
        Self { name, size, written: None }
    }

    /// Says when it was published.
    #[must_use]
    pub fn written_at(self, time: SystemTime) -> Self {
        Self { written: Some(time), ..self }
    }
}
