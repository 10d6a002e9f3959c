//! Chooses the entries that a load reads.

use crate::{Coverage, Result, ensure};

/// Divides the `wanted` tokens among `entries`, so that each token is loaded exactly once.
///
/// Give the entries in order of where they end; `holds` returns the tokens of one. The result has
/// the entries that are needed, in the same order, each with the tokens to take from it.
///
/// Where entries overlap, the later one is used. For example, a snapshot at 600 brings an entry of
/// `512..600`. A load of `512..768` does not need that entry, because the whole chunk has it all.
///
/// It is an error if some wanted token is in no entry.
pub fn split_load<T>(
    wanted: &Coverage,
    entries: impl DoubleEndedIterator<Item = T>,
    holds: impl Fn(&T) -> Coverage,
) -> Result<Vec<(Coverage, T)>> {
    let mut left = wanted.clone();
    let mut reads = Vec::new();
    for entry in entries.rev() {
        let mut taken = Coverage::new();
        for (group, tokens) in holds(&entry).iter() {
            taken.extend(left.group(group).within(tokens).map(|tokens| (group, tokens)));
        }
        if !taken.is_empty() {
            left.subtract(&taken);
            reads.push((taken, entry));
        }
    }
    ensure!(left.is_empty(), Unavailable, "the request has changed since the offer was made");
    reads.reverse();
    Ok(reads)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::{ErrorKind, GroupId};

    #[test]
    fn each_token_comes_from_the_last_entry_that_has_it() {
        let of = |tokens: &Range<u32>| Coverage::from_iter([(GroupId::new(0), tokens.clone())]);
        let split = |wanted| split_load(&of(&wanted), [0..4, 4..6, 4..8].into_iter(), of);
        assert_eq!(split(2..7).unwrap(), [(of(&(2..4)), 0..4), (of(&(4..7)), 4..8)]);
        assert_eq!(split(2..9).unwrap_err().kind(), ErrorKind::Unavailable);
    }
}
