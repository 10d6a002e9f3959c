//! What an engine's cache means, apart from where its bytes lie.

mod digests;
mod group;
mod identity;

pub use digests::Digests;
pub use group::{Group, Retention};
pub(crate) use group::{check_groups, check_span, span};
pub use identity::{CacheIdentity, Dtype};

use crate::{GroupId, Result, ensure};

/// The most tokens in a request, a block or a window. Sums of two then fit in 32 bits.
pub const MAX_TOKENS: u32 = 1 << 30;

/// An engine's cache as its scheduler sees it: an identity and the cache groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheSpec {
    identity: CacheIdentity,
    groups: Vec<Group>,
    resume_step: u32,
}

impl CacheSpec {
    /// Checks the groups. Their order gives their [`GroupId`]s.
    pub fn new(identity: CacheIdentity, groups: impl Into<Vec<Group>>) -> Result<Self> {
        let groups = groups.into();
        check_groups(&groups)?;
        Ok(Self { identity, groups, resume_step: 1 })
    }

    /// The engine can resume only at multiples of `tokens`. By default it can after any token.
    pub fn resuming_at_multiples_of(self, tokens: u32) -> Result<Self> {
        ensure!(
            (1..=MAX_TOKENS).contains(&tokens),
            Config,
            "the resume step is {tokens}, outside 1 to {MAX_TOKENS}"
        );
        Ok(Self { resume_step: tokens, ..self })
    }

    /// The engine resumes at multiples of this many tokens.
    pub fn resume_step(&self) -> u32 {
        self.resume_step
    }

    /// What the cached bytes mean.
    pub fn identity(&self) -> &CacheIdentity {
        &self.identity
    }

    /// The same groups under another identity.
    #[must_use]
    pub fn with_identity(&self, identity: CacheIdentity) -> Self {
        Self { identity, ..self.clone() }
    }

    /// The groups with their ids.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = (GroupId, &Group)> + Clone {
        self.groups.iter().enumerate().map(|(index, group)| (GroupId::new(index as u32), group))
    }

    /// One group.
    pub fn group(&self, id: GroupId) -> Option<&Group> {
        self.groups.get(id.index())
    }

    /// Proves that the cache is one full-attention group, or says what it is instead.
    pub fn single_group(&self) -> Result<SingleGroupProof> {
        let rules: Vec<_> = self.groups.iter().map(|group| group.retention().to_string()).collect();
        ensure!(
            matches!(self.groups[..], [only] if only.retention() == Retention::Full),
            Incompatible,
            "it handles one full-attention group only, and this model's cache has: {}",
            rules.join(", ")
        );
        Ok(SingleGroupProof(()))
    }

    pub(crate) fn group_list(&self) -> &[Group] {
        &self.groups
    }
}

/// Proof that a cache is one full-attention group. Only [`CacheSpec::single_group`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct SingleGroupProof(());
