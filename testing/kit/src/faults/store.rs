use std::sync::Arc;

use async_trait::async_trait;
use kvrelay::{Result, ensure};
use kvrelay_store::{Abilities, BlockStore, Delivery, Listing, ObjectName, Read, Write};

use super::Switch;

/// What goes wrong with a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreFault {
    /// Every call fails.
    Down,
    /// No call returns until it is healed.
    Hung,
    /// Every write fails.
    Full,
    /// About half of the objects seem not to be there.
    Forgets,
    /// Each read gives half of its bytes.
    Truncates,
    /// Each read has a wrong bit in every kibibyte.
    FlipsBits,
    /// Each write keeps only the first half of its object, and reports success. The damage stays.
    TearsWrites,
}

/// A store that fails as its [`Switch`] says.
#[derive(Debug)]
pub struct FaultyStore {
    store: Arc<dyn BlockStore>,
    switch: Switch<StoreFault>,
}

impl FaultyStore {
    /// Wraps `store`.
    pub fn new(store: Arc<dyn BlockStore>, switch: Switch<StoreFault>) -> Self {
        Self { store, switch }
    }

    async fn reach(&self) -> Result<Option<StoreFault>> {
        let fault = self.switch.meet(StoreFault::Hung).await;
        ensure!(fault != Some(StoreFault::Down), Unavailable, "the store is made to be down");
        Ok(fault)
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl BlockStore for FaultyStore {
    fn reads_are_requests(&self) -> bool {
        self.store.reads_are_requests()
    }

    fn abilities(&self) -> Abilities {
        self.store.abilities()
    }

    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        match self.switch.is_set() {
            true => delivery.by_one_get(self).await,
            false => self.store.deliver(delivery).await,
        }
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let fault = self.reach().await?;
        let mut answers = self.store.get(reads).await?;
        for (read, answer) in reads.iter().zip(&mut answers) {
            match (fault, answer.as_mut()) {
                (Some(StoreFault::Forgets), _) if read.name.as_bytes()[0] % 2 == 0 => {
                    *answer = None
                }
                (Some(StoreFault::Truncates), Some(bytes)) => bytes.truncate(bytes.len() / 2),
                (Some(StoreFault::FlipsBits), Some(bytes)) => {
                    for byte in bytes.iter_mut().rev().step_by(1024) {
                        *byte ^= 4;
                    }
                }
                _ => {}
            }
        }
        Ok(answers)
    }

    async fn put(&self, mut writes: Vec<Write>) -> Result<()> {
        let fault = self.reach().await?;
        ensure!(fault != Some(StoreFault::Full), Unavailable, "the store is made to be full");
        if fault == Some(StoreFault::TearsWrites) {
            for Write { bytes, .. } in &mut writes {
                bytes.truncate(bytes.len() / 2);
            }
        }
        self.store.put(writes).await
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        self.reach().await?;
        self.store.delete(names).await
    }

    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        self.reach().await?;
        self.store.list(page).await
    }
}
