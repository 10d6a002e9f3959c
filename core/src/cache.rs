//! The logical description of an engine's KV cache: its identity and its cache groups. The
//! `geometry` module describes where the bytes are in memory.

mod digests;
mod group;
mod identity;
mod retention;

pub use digests::Digests;
pub use group::Group;
pub(crate) use group::{check_groups, check_span, span};
pub use identity::{CacheIdentity, Dtype};
pub use retention::Retention;

use std::collections::BTreeSet;

use num_integer::Integer;

use crate::{GroupId, Result, ensure};

/// The most tokens in a request, a block or a window. With this limit, the sum of two token counts
/// fits in a `u32`.
pub const MAX_TOKENS: u32 = 1 << 30;

/// The description of a KV cache that an engine's scheduler needs: what is cached
/// ([`CacheIdentity`]), and how its layers fall into cache groups ([`Group`]). It is like vLLM's
/// `KVCacheConfig`, without the tensors.
///
/// ```
/// use kvrelay_core::{CacheIdentity, CacheSpec, Dtype, Group, GroupId, Retention};
///
/// // Full-attention and sliding-window layers, in one pool of 1,000 blocks of 16 tokens.
/// let groups = [Retention::Full, Retention::Window(128)].map(|rule| Group::new(rule, 16, 1000));
/// let cache = CacheSpec::new(CacheIdentity::new("my-model", Dtype::Bf16), groups)?;
///
/// // To resume after 500 tokens, the window group needs only the last 127.
/// let needed: Vec<_> = cache.needs(500).iter().collect();
/// assert_eq!(needed, [(GroupId::new(0), 0..500), (GroupId::new(1), 373..500)]);
/// # Ok::<(), kvrelay_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheSpec {
    identity: CacheIdentity,
    groups: Vec<Group>,
    resume_step: u32,
    prefix_cache: bool,
    /// See [`keeping_partial_windows`](crate::driver::keeping_partial_windows).
    pub(crate) keeps_partial_windows: bool,
}

impl CacheSpec {
    /// Describes a cache with these groups, whose [`GroupId`]s count from 0 in the order given.
    /// Fails if a size is out of range, or if two groups of one pool disagree on its number of
    /// blocks.
    pub fn new(identity: CacheIdentity, groups: impl Into<Vec<Group>>) -> Result<Self> {
        let groups: Vec<_> = groups.into().iter().map(Group::as_declared).collect();
        check_groups(&groups)?;
        Ok(Self {
            identity,
            groups,
            resume_step: 1,
            prefix_cache: false,
            keeps_partial_windows: false,
        })
    }

    /// Declares that the engine can resume a request only at a multiple of `tokens`, so hits are
    /// rounded down to such a position. By default it can resume after any token.
    pub fn resuming_at_multiples_of(self, tokens: u32) -> Result<Self> {
        ensure!(
            (1..=MAX_TOKENS).contains(&tokens),
            Config,
            "the resume step is {tokens}, outside 1 to {MAX_TOKENS}"
        );
        Ok(Self { resume_step: tokens, ..self })
    }

    /// The number that every hit's length is a multiple of. See
    /// [`resuming_at_multiples_of`](Self::resuming_at_multiples_of).
    pub fn resume_step(&self) -> u32 {
        self.resume_step
    }

    /// Declares that the engine has a prefix cache, which takes only whole blocks.
    ///
    /// A load of just the tokens that a sliding window needs leaves that cache without a hit. With
    /// this, tiers and prefillers keep up to a few blocks more of each window, and a hit offers them
    /// to the engine. For example, take blocks of 16 and a window of 45. A request resumes after 699
    /// tokens with `655..699`, but a later hit on its whole blocks, at 688, needs `640..688`.
    #[must_use]
    pub fn with_prefix_cache(self) -> Self {
        Self { prefix_cache: true, ..self }
    }

    /// Whether the engine has declared [a prefix cache](Self::with_prefix_cache).
    pub fn has_prefix_cache(&self) -> bool {
        self.prefix_cache
    }

    /// The model, weights and dtype whose KV this cache holds.
    pub fn identity(&self) -> &CacheIdentity {
        &self.identity
    }

    /// A copy of this spec with another identity, as after the weights have changed.
    #[must_use]
    pub fn with_identity(&self, identity: CacheIdentity) -> Self {
        Self { identity, ..self.clone() }
    }

    /// The groups with their ids.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = (GroupId, &Group)> + Clone {
        self.groups.iter().enumerate().map(|(index, group)| (GroupId::new(index as u32), group))
    }

    /// The group with this id, if there is one.
    pub fn group(&self, id: GroupId) -> Option<&Group> {
        self.groups.get(id.index())
    }

    /// Checks that the cache has exactly one group, and that it is full attention. The error lists
    /// the groups that the cache has.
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

    /// Gives each group the [granule](Group::granule) that its opaque layers call for. `opaque`
    /// lists the unmarked groups that have such a layer on any rank.
    ///
    /// Engines may group their layers differently, so all the groups of one retention rule get the
    /// same granule where their blocks allow it. A window then starts at the same token on both.
    pub(crate) fn set_granules(&mut self, opaque: &BTreeSet<GroupId>) -> Result<()> {
        let declared = self.groups.clone();
        for (id, group) in (0..).map(GroupId::new).zip(&mut self.groups) {
            let alike = opaque.iter().map(|other| &declared[other.index()]);
            let of_rule = alike.filter(|other| other.retention() == group.retention()).try_fold(
                1,
                |tokens: u64, other| {
                    let tokens = tokens.lcm(&other.kernel_block_size().into());
                    u64::from(group.block_size()).is_multiple_of(tokens).then_some(tokens)
                },
            );
            let own = if opaque.contains(&id) { group.kernel_block_size() } else { 1 };
            group.set_granule(of_rule.map_or(own, |tokens| tokens as u32));
            // A request that resumes at the start of an attention chunk loads nothing, so it would
            // later offer a page whose first tokens it never had.
            if let Retention::ChunkedLocal(chunk) = group.retention() {
                ensure!(
                    chunk.is_multiple_of(group.granule()),
                    Config,
                    "group {id}: an attention chunk of {chunk} tokens would split opaque pages of {}",
                    group.granule()
                );
            }
        }
        Ok(())
    }

    /// With what `engine` has declared of its prefix cache and its windows.
    pub(crate) fn with_options_of(self, engine: &Self) -> Self {
        let Self { prefix_cache, keeps_partial_windows, .. } = *engine;
        Self { prefix_cache, keeps_partial_windows, ..self }
    }

    pub(crate) fn group_list(&self) -> &[Group] {
        &self.groups
    }
}

/// Proof that a cache has exactly one group, of full attention. A
/// [`SingleGroupConnector`](crate::connector::SingleGroupConnector) needs one to join a stack, so
/// it cannot be used with a hybrid model by mistake. Only [`CacheSpec::single_group`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct SingleGroupProof(());
