//! A store in memory, which is sound unless it is given a flaw.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use kvrelay::{Result, error};
use kvrelay_store::{
    Abilities, BlockStore, Delivery, Listing, ObjectInfo, ObjectName, Read, Write,
};
use parking_lot::Mutex;

const PAGE: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    IgnoresRanges,
    LeavesOutMissingObjects,
    NeverReplacesAnObject,
    SkipsAPutOfTheSameSize,
    WritesInPlace,
    SharesATemporaryName,
    ListsOnlyOnePage,
    LosesAnObjectBetweenPages,
    NamesPagesByOffset,
    ListsTheFirstPageForEver,
    DeliversNothing,
    SleepsInGet,
}

#[derive(Debug, Default)]
pub(crate) struct MapStore {
    pub(crate) flaw: Option<Flaw>,
    pub(crate) abilities: Abilities,
    /// Makes the listing's pages a twentieth as long, and has each take this time.
    pub(crate) page_time: Option<Duration>,
    pub(crate) objects: Mutex<BTreeMap<ObjectName, Vec<u8>>>,
    pub(crate) temporary: Mutex<BTreeMap<ObjectName, Vec<u8>>>,
}

#[async_trait]
impl BlockStore for MapStore {
    fn abilities(&self) -> Abilities {
        self.abilities
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        if self.flaw == Some(Flaw::SleepsInGet) {
            std::thread::sleep(Duration::from_millis(2));
        }
        let objects = self.objects.lock();
        let answers = reads.iter().map(|read| match (objects.get(&read.name)?, self.flaw) {
            (object, Some(Flaw::IgnoresRanges)) => Some(object.clone()),
            (object, _) => Some(read.slice(object).to_vec()),
        });
        Ok(answers
            .filter(|answer| answer.is_some() || self.flaw != Some(Flaw::LeavesOutMissingObjects))
            .collect())
    }

    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        match self.flaw {
            Some(Flaw::DeliversNothing) => Ok(()),
            _ => delivery.by_small_gets(self).await,
        }
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        for Write { name, mut bytes, .. } in writes {
            let stored_size = self.objects.lock().get(&name).map(Vec::len);
            match self.flaw {
                _ if stored_size.is_some() && !self.abilities.overwrites => continue,
                Some(Flaw::NeverReplacesAnObject) if stored_size.is_some() => continue,
                Some(Flaw::SkipsAPutOfTheSameSize) if stored_size == Some(bytes.len()) => continue,
                Some(Flaw::WritesInPlace) => {
                    self.objects.lock().insert(name, bytes[..bytes.len() / 2].to_vec());
                    for _ in 0..3 {
                        tokio::task::yield_now().await;
                    }
                }
                Some(Flaw::SharesATemporaryName) => {
                    self.temporary.lock().insert(name, bytes);
                    tokio::task::yield_now().await;
                    let renamed = self.temporary.lock().remove(&name);
                    bytes = renamed.ok_or_else(|| error!(Unavailable, "no such file"))?;
                }
                _ => {}
            }
            self.objects.lock().insert(name, bytes);
        }
        Ok(())
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        self.objects.lock().retain(|name, _| !names.contains(name));
        Ok(())
    }

    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        kvrelay::ensure!(self.abilities.lists, Misuse, "it cannot list");
        if let Some(time) = self.page_time {
            tokio::time::sleep(time).await;
        }
        let (objects, len) = (self.objects.lock(), self.page_time.map_or(PAGE, |_| PAGE / 20));
        let first = page.map_or(0, |page| match self.flaw {
            Some(Flaw::NamesPagesByOffset) => page.parse().unwrap(),
            _ => objects.range(..page.parse::<ObjectName>().unwrap()).count(),
        });
        let first = first
            + usize::from(page.is_some() && self.flaw == Some(Flaw::LosesAnObjectBetweenPages));
        let next = match self.flaw {
            Some(Flaw::ListsOnlyOnePage) => None,
            Some(Flaw::ListsTheFirstPageForEver) => Some("0".repeat(64)),
            Some(Flaw::NamesPagesByOffset) => {
                (first + len < objects.len()).then(|| (first + len).to_string())
            }
            _ => objects.keys().nth(first + len).map(ToString::to_string),
        };
        let listed = objects.iter().skip(first).take(len);
        Ok(Listing::new(
            listed.map(|(name, bytes)| ObjectInfo::new(*name, bytes.len() as u64)).collect(),
            next,
        ))
    }
}
