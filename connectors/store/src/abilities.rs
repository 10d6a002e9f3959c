//! What a backend may lack.

/// The parts of the [`BlockStore`](crate::BlockStore) contract that a backend may lack. The default has
/// all of them.
///
/// ```
/// let abilities = kvrelay_store::Abilities::default().without_listing();
/// assert!(abilities.reads_ranges && !abilities.lists);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abilities {
    /// A read costs only the bytes of its range.
    pub reads_ranges: bool,
    /// `list` works.
    pub lists: bool,
    /// `put` replaces an object that exists.
    pub overwrites: bool,
}

impl Default for Abilities {
    fn default() -> Self {
        Self { reads_ranges: true, lists: true, overwrites: true }
    }
}

impl Abilities {
    /// The backend fetches a whole object to answer any range of it, except perhaps an empty range. A
    /// lookup then reads few objects, and a load reads each object in one call.
    #[must_use]
    pub fn without_ranged_reads(self) -> Self {
        Self { reads_ranges: false, ..self }
    }

    /// `list` returns an error. Engines never list a store, so only `kvrelay store` is lost.
    #[must_use]
    pub fn without_listing(self) -> Self {
        Self { lists: false, ..self }
    }

    /// A `put` of a name that exists succeeds, and may keep the old object. The connector then deletes an
    /// object before it writes a replacement.
    #[must_use]
    pub fn without_overwriting(self) -> Self {
        Self { overwrites: false, ..self }
    }
}
