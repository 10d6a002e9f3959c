//! Marks: small objects that tell a reader where a prompt has entries that end inside a chunk. Those
//! are snapshots of recurrent state, and the tails of prompts and replies.
//!
//! A snapshot is taken where one of its writer's blocks ends, and a reader with another block size
//! cannot guess that position. A store can be asked only for exact names, and asking for every
//! position would take a read for each token. So each snapshot has a mark for the *stretch* of 256
//! tokens that it ends in, and one for the *span* of 16 tokens within that stretch.
//!
//! For example, a snapshot after 600 tokens has marks for `512..768` and for `592..608`. A reader
//! finds the mark for `512..768`. It asks for that stretch's 16 spans, and finds `592..608`. Then it
//! asks for a snapshot at each of those 16 positions. Where each read is a request, the stretch's
//! mark also [lists](StretchMark::Listed) the position 600, which spares the reader most of those 32 reads.
//!
//! A tail has the same marks. It also has [one more](of_tail), which tells it apart from a snapshot,
//! since only a tail may be deleted when its conversation has moved on.

use std::ops::Range;

use kvrelay_core::{Key, Result};
use serde::{Deserialize, Serialize};

use super::{Class, Digest, Header, MAX_LABEL_BYTES, Object, ParsedHeader};
use crate::{ObjectName, Read};

pub(crate) const STRETCH_TOKENS: u32 = 256;
pub(crate) const SPAN_TOKENS: u32 = 16;
/// All prompts with one system prompt share a stretch, and its list would never stop changing.
const MOST_LISTED: usize = 32;
/// More than the header, the checksum and the longest list of a stretch's mark.
const MAX_MARK_BYTES: u64 = 1024;

/// A range of 256 tokens. Its mark is shared by all prompts that are equal up to its start.
#[derive(Clone, Copy)]
pub(crate) struct Stretch {
    start: u32,
    /// The key at `start`.
    anchor: Key,
}

impl Stretch {
    /// The stretches that `tokens` touch, given the prompt's keys.
    pub(crate) fn over(
        tokens: Range<u32>,
        key: impl Fn(u32) -> Option<Key>,
    ) -> impl Iterator<Item = Self> {
        let starts = tokens.start / STRETCH_TOKENS * STRETCH_TOKENS..tokens.end;
        starts
            .step_by(STRETCH_TOKENS as usize)
            .map_while(move |start| Some(Self { start, anchor: key(start)? }))
    }

    pub(crate) fn tokens(&self) -> Range<u32> {
        self.start..self.start + STRETCH_TOKENS
    }

    pub(crate) fn spans(&self) -> impl Iterator<Item = Range<u32>> + use<> {
        self.tokens().step_by(SPAN_TOKENS as usize).map(|start| start..start + SPAN_TOKENS)
    }

    pub(crate) fn mark(&self, class: &Class, namespace: u64) -> ObjectName {
        name(class, namespace, self.anchor, &self.tokens())
    }

    /// The mark of `span` as the first release names it: by the key at the stretch's start. So a reader
    /// also finds the spans of all other prompts that share the stretch.
    pub(crate) fn shared_span_mark(
        &self,
        class: &Class,
        namespace: u64,
        span: &Range<u32>,
    ) -> ObjectName {
        name(class, namespace, self.anchor, span)
    }
}

/// The mark of `span` for the prompts that have `key` at the span's start.
pub(crate) fn of_span(class: &Class, namespace: u64, key: Key, span: &Range<u32>) -> ObjectName {
    name(class, namespace, key, span)
}

fn name(class: &Class, namespace: u64, anchor: Key, tokens: &Range<u32>) -> ObjectName {
    Digest::new("kvrelay store mark")
        .number(namespace)
        .bytes(class.digest())
        .bytes(anchor.as_bytes())
        .number(tokens.start)
        .number(tokens.end)
        .name()
}

/// Names the mark which says that the entries under `key` are a tail.
pub(crate) fn of_tail(class: &Class, namespace: u64, key: Key) -> ObjectName {
    Digest::new("kvrelay store tail mark")
        .number(namespace)
        .bytes(class.digest())
        .bytes(key.as_bytes())
        .name()
}

/// The object for any mark but a stretch's. It is a header with no body, so that tools can check it
/// like any other.
pub(crate) fn object(name: ObjectName) -> Object {
    Object::new(name, &Header::default())
}

/// Where a marked entry ends, with enough of its key to tell other prompts' entries apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ListedEnd {
    pub(crate) position: u32,
    key_start: [u8; 4],
}

impl ListedEnd {
    pub(crate) fn new(position: u32, key: Key) -> Self {
        Self { position, key_start: std::array::from_fn(|at| key.as_bytes()[at]) }
    }
}

/// What the mark of a stretch says about the entries that end in the stretch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StretchMark {
    /// The body is empty. The first release writes this over any other, and its entries have only
    /// [shared span marks](Stretch::shared_span_mark).
    SharedSpans,
    /// Each entry has [its own span's mark](of_span).
    OwnSpans,
    /// That too, and these are the entries. Of two engines that write the mark at once, one's entry may be
    /// left out.
    Listed(Vec<ListedEnd>),
}

impl StretchMark {
    pub(crate) fn read(name: ObjectName) -> Read {
        Read::new(name, 0..MAX_MARK_BYTES + MAX_LABEL_BYTES)
    }

    /// `None` if `bytes` are damaged. A mark of a later release counts as `SharedSpans`, since no writer
    /// changes that.
    pub(crate) fn parse(name: ObjectName, bytes: &[u8]) -> Option<Self> {
        let body = match Header::parse(name, bytes) {
            ParsedHeader::Header(header) => Object::new(name, &header).sound_body(bytes)?,
            ParsedHeader::Newer => &[],
            _ => return None,
        };
        let end = |&[a, b, c, d, key_start @ ..]: &[u8; 8]| ListedEnd {
            position: u32::from_le_bytes([a, b, c, d]),
            key_start,
        };
        Some(match body {
            [0] => Self::OwnSpans,
            [1, list @ ..] => Self::Listed(list.as_chunks().0.iter().map(end).collect()),
            _ => Self::SharedSpans,
        })
    }

    /// The mark that says all that `stored` does, and leads to `ends` too.
    pub(crate) fn with(stored: Option<&Self>, ends: &[ListedEnd], may_list: bool) -> Self {
        let mut list = match stored {
            None => Vec::new(),
            Some(Self::Listed(list)) => list.clone(),
            Some(other) => return other.clone(),
        };
        for end in ends {
            if !list.contains(end) {
                list.push(*end);
            }
        }
        if may_list && list.len() <= MOST_LISTED { Self::Listed(list) } else { Self::OwnSpans }
    }

    pub(crate) fn encode(&self, name: ObjectName) -> Result<Vec<u8>> {
        let end = |end: &ListedEnd| end.position.to_le_bytes().into_iter().chain(end.key_start);
        let body = match self {
            Self::SharedSpans => Vec::new(),
            Self::OwnSpans => vec![0],
            Self::Listed(list) => [1].into_iter().chain(list.iter().flat_map(end)).collect(),
        };
        Object::small(name, &body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_grows_to_its_limit_and_never_hides_unlisted_entries() {
        let name = ObjectName::from_bytes([7; 32]);
        let end = |position| ListedEnd { position, key_start: [9; 4] };
        let mut stored = None;
        for count in 1..=MOST_LISTED as u32 + 2 {
            let mark = StretchMark::with(stored.as_ref(), &[end(1), end(count)], true);
            stored = StretchMark::parse(name, &mark.encode(name).unwrap());
            let expected = match count as usize <= MOST_LISTED {
                true => StretchMark::Listed((1..=count).map(end).collect()),
                false => StretchMark::OwnSpans,
            };
            assert_eq!(stored, Some(expected));
        }
        let first_release = StretchMark::parse(name, &object(name).build(|_| Ok(())).unwrap());
        assert_eq!(
            StretchMark::with(first_release.as_ref(), &[end(1)], true),
            StretchMark::SharedSpans
        );
    }
}
