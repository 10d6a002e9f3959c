//! Finds a policy by the name that a config gives it.

use kvrelay_core::config::unknown_name;
use kvrelay_core::{Result, ensure};

use super::Eviction;
use super::arc::AdaptiveReplacement;
use super::learned::Learned;
use super::lru::Lru;

/// What an eviction policy knows about its tier when it is built.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PolicyContext {
    /// The bytes that the tier may hold.
    pub budget: u64,
}

/// An eviction policy's name, and the function that builds it. After
/// [`register!`](kvrelay_core::register), the config key `eviction_policy` accepts that name.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    name: &'static str,
    pub(super) build: fn(&PolicyContext) -> Box<dyn Eviction>,
}

inventory::collect!(Policy);
inventory::submit!(Policy::LRU);
inventory::submit!(Policy::ARC);
inventory::submit!(Policy::LEARNED);

impl Policy {
    /// Least recently used, a prefix's tail before its head.
    pub const LRU: Self = Self::new("lru", |_| Box::new(Lru));
    /// Megiddo and Modha's adaptive replacement cache, in bytes.
    pub const ARC: Self = Self::new("arc", |tier| Box::new(AdaptiveReplacement::new(tier.budget)));
    /// The default. It learns how soon each kind of conversation comes back, and evicts from the one
    /// that is expected to give the fewest hits for the time that it is kept.
    pub const LEARNED: Self = Self::new("learned", |_| Box::new(Learned::new()));

    /// A policy called `name`. `build` is called at start-up and at each reset.
    pub const fn new(name: &'static str, build: fn(&PolicyContext) -> Box<dyn Eviction>) -> Self {
        Self { name, build }
    }

    /// Every policy that is linked into the program, sorted by name. It is an error if two have
    /// the same name.
    pub fn linked() -> Result<Vec<Self>> {
        let mut all: Vec<_> = inventory::iter::<Self>.into_iter().copied().collect();
        all.sort_by_key(Self::name);
        for pair in all.windows(2) {
            let name = pair[0].name;
            ensure!(
                name != pair[1].name,
                Config,
                "two eviction policies are registered as `{name}`"
            );
        }
        Ok(all)
    }

    /// The linked policy called `name`.
    pub fn named(name: &str) -> Result<Self> {
        let all = Self::linked()?;
        let found = all.iter().copied().find(|policy| policy.name == name);
        found.ok_or_else(|| unknown_name("eviction policy", name, all.iter().map(|each| each.name)))
    }

    /// The name by which a config chooses it.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::LEARNED
    }
}
