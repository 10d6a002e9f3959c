//! Reads the headers of a search's entries, and checks that their objects are whole.

use kvrelay_core::Result;

use super::{EntryAddress, FoundEntries, FoundEntry, Search};
use crate::format::{Entry, Object, ParsedHeader};
use crate::{ObjectName, Read};

impl Search<'_> {
    /// Reads from the store, and notes each object that gives no bytes as absent. Callers ask only
    /// for bytes that a complete object has.
    pub(super) async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let answers = self.searcher.client.get(self.searcher, reads).await?;
        for (read, bytes) in reads.iter().zip(&answers) {
            if bytes.as_ref().is_none_or(Vec::is_empty) {
                self.note_absent(read.name);
            }
        }
        Ok(answers)
    }

    pub(super) fn head(&self, (position, class): EntryAddress) -> Option<ObjectName> {
        Some(self.searcher.classes[class].head(self.searcher.namespace, self.key(position)?))
    }

    /// The whole entries at `addresses`, in two rounds of reads.
    pub(super) async fn entries(&self, addresses: Vec<EntryAddress>) -> Result<FoundEntries> {
        self.checked(self.heads(addresses).await?).await
    }

    /// The entries whose heads are at `addresses`. All are still [presumed](FoundEntry::Presumed).
    pub(super) async fn heads(&self, addresses: Vec<EntryAddress>) -> Result<FoundEntries> {
        let searcher = self.searcher;
        let (addresses, heads): (Vec<_>, Vec<_>) = addresses
            .into_iter()
            .filter_map(|address| Some((address, self.head(address)?)))
            .unzip();
        let headers = searcher.client.headers(searcher, &heads).await?;
        let mut found = FoundEntries::new();
        for ((address @ (position, class), head), header) in
            addresses.into_iter().zip(heads).zip(headers)
        {
            let exists = header.is_some();
            let content = match header {
                Some(ParsedHeader::Header(header)) if !searcher.damaged.contains(head) => {
                    Entry::read(&searcher.classes[class], head, position, header)
                        .map(FoundEntry::Presumed)
                }
                Some(ParsedHeader::Newer) => {
                    searcher.link().count("objects_newer", 1);
                    Some(FoundEntry::Newer)
                }
                _ => None,
            };
            if !matches!(content, Some(FoundEntry::Presumed(_))) {
                self.note_absent(head);
            }
            match content {
                Some(content) => drop(found.insert(address, content)),
                None if exists => searcher.link().count("objects_damaged", 1),
                None => {}
            }
        }
        Ok(found)
    }

    /// Reads the end of each object, and leaves out the entries with one that is missing or truncated.
    /// Without ranged reads, it only asks whether the objects after each head exist.
    pub(super) async fn checked(&self, found: FoundEntries) -> Result<FoundEntries> {
        let heads_to_skip = usize::from(!self.searcher.client.abilities().reads_ranges);
        let mut found = self.complete(found, heads_to_skip).await?;
        for content in found.values_mut() {
            if let FoundEntry::Presumed(entry) = content {
                *content = FoundEntry::Whole(entry.clone());
            }
        }
        Ok(found)
    }

    /// Leaves out each presumed entry that lacks an object after its first `skipped` ones.
    pub(super) async fn complete(
        &self,
        mut found: FoundEntries,
        skipped: usize,
    ) -> Result<FoundEntries> {
        let mut objects = Vec::new();
        for (address, content) in &found {
            let FoundEntry::Presumed(entry) = content else { continue };
            let all = entry.objects(&self.searcher.classes[address.1]);
            objects.extend(all.skip(skipped).map(|it| (*address, it)));
        }
        let reads_ends = self.searcher.client.abilities().reads_ranges;
        let read = |object: &Object| {
            if reads_ends { object.read_end() } else { Read::new(object.name, 0..0) }
        };
        let reads = Vec::from_iter(objects.iter().map(|(_, object)| read(object)));
        let ends = self.searcher.client.get(self.searcher, &reads).await?;
        for ((address, object), end) in objects.into_iter().zip(ends) {
            if end.is_none_or(|end| reads_ends && !object.is_whole(&end)) {
                self.note_absent(object.name);
                if found.remove(&address).is_some() {
                    self.searcher.link().count("entries_incomplete", 1);
                }
            }
        }
        Ok(found)
    }
}
