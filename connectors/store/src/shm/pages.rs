//! The segment's free pages. An object takes as many runs of them as it needs, so no room is ever lost
//! between objects of different sizes.

use std::ops::Range;

use super::layout::{Damaged, Field, Table, Tables};

pub(super) type Runs = Vec<Range<u64>>;

pub(super) struct FreePages<'a>(pub(super) Tables<'a>);

impl FreePages<'_> {
    pub(super) fn count(&self) -> u64 {
        self.0.field(Field::FreePages)
    }

    /// Makes every page free.
    pub(super) fn reset(&self) -> Result<(), Damaged> {
        self.0.set_field(Field::FreePages, self.0.layout.pages);
        words_of(&(0..self.0.layout.pages)).try_for_each(|(word, mask)| self.set_word(word, mask))
    }

    /// Takes `count` pages, starting where the last search has ended.
    pub(super) fn take_any(&self, mut count: u64) -> Result<Runs, Damaged> {
        let (words, mut runs) = (self.0.layout.pages.div_ceil(64), Runs::new());
        let first = self.0.field(Field::Cursor) % words;
        for word in (first..words).chain(0..first) {
            let mut free = self.word(word)?;
            while free != 0 && count > 0 {
                let skipped = free.trailing_zeros();
                let len = u64::from((free >> skipped).trailing_ones()).min(count);
                let start = 64 * word + u64::from(skipped);
                match runs.last_mut().filter(|run| run.end == start) {
                    Some(run) => run.end += len,
                    None => runs.push(start..start + len),
                }
                (free, count) = (free & !mask(skipped.into(), len), count - len);
            }
            if count == 0 {
                self.0.set_field(Field::Cursor, word);
                return self.take(&runs).map(|()| runs);
            }
        }
        Err(Damaged)
    }

    /// Takes the pages of `runs` if all are free, and otherwise none.
    pub(super) fn take(&self, runs: &[Range<u64>]) -> Result<(), Damaged> {
        self.flip(runs, true)
    }

    pub(super) fn give_back(&self, runs: &[Range<u64>]) -> Result<(), Damaged> {
        self.flip(runs, false)
    }

    fn flip(&self, runs: &[Range<u64>], were_free: bool) -> Result<(), Damaged> {
        for (word, mask) in runs.iter().flat_map(words_of) {
            if self.word(word)? & mask != if were_free { mask } else { 0 } {
                return Err(Damaged);
            }
        }
        for (word, mask) in runs.iter().flat_map(words_of) {
            self.set_word(word, self.word(word)? ^ mask)?;
        }
        let pages = runs.iter().map(|run| run.end - run.start).sum();
        let count = if were_free {
            self.count().checked_sub(pages)
        } else {
            self.count().checked_add(pages)
        };
        self.0.set_field(Field::FreePages, count.ok_or(Damaged)?);
        Ok(())
    }

    fn word(&self, word: u64) -> Result<u64, Damaged> {
        let free = self.0.get(Table::Free, word)?;
        if self.0.get(Table::FreeCheck, word)? == !free { Ok(free) } else { Err(Damaged) }
    }

    fn set_word(&self, word: u64, free: u64) -> Result<(), Damaged> {
        self.0.set(Table::Free, word, free)?;
        self.0.set(Table::FreeCheck, word, !free)
    }
}

/// Each word of the table that has some of `pages`, with the bits of those.
fn words_of(pages: &Range<u64>) -> impl Iterator<Item = (u64, u64)> + use<> {
    let Range { start, end } = *pages;
    (start / 64..end.div_ceil(64)).map(move |word| {
        let (first, last) = (start.max(64 * word), end.min(64 * word + 64));
        (word, mask(first % 64, last - first))
    })
}

/// `len` bits from the bit `first` on, where `len` is from 1 to 64.
fn mask(first: u64, len: u64) -> u64 {
    u64::MAX >> (64 - len) << first
}
