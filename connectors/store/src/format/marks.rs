//! Marks: empty objects that tell a reader where a prompt has entries that end inside a chunk. Those
//! are snapshots of recurrent state, and the tails of prompts and replies.
//!
//! A snapshot is taken where one of its writer's blocks ends, and a reader with another block size
//! cannot guess that position. A store can be asked only for exact names, and asking for every
//! position would take a read for each token. So each snapshot has two marks: one for the *stretch*
//! of 256 tokens that it ends in, and one for the *span* of 16 tokens within that stretch.
//!
//! For example, a snapshot after 600 tokens has marks for `512..768` and for `592..608`. A reader
//! asks for the mark of each stretch of its prompt, and finds `512..768`. It asks for that
//! stretch's 16 spans, and finds `592..608`. Then it asks for a snapshot at each of those 16
//! positions.
//!
//! A tail has the same two marks. It also has a [third](of_tail), which tells it apart from a
//! snapshot, since only a tail may be deleted when its conversation has moved on.
//!
//! One object with a list of positions would take fewer reads, but two writers could overwrite each
//! other's lists.

use std::ops::Range;

use kvrelay_core::Key;

use super::{Class, Digest, Header, Object};
use crate::ObjectName;

const STRETCH_TOKENS: u32 = 256;
const SPAN_TOKENS: u32 = 16;

/// A range of 256 tokens. Its marks are shared by all prompts that are equal up to its start.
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

    /// Names the mark which says that a snapshot's last token is among `tokens`: the whole
    /// stretch, or one of its spans.
    pub(crate) fn mark(&self, class: &Class, namespace: u64, tokens: &Range<u32>) -> ObjectName {
        Digest::new("kvrelay store mark")
            .number(namespace)
            .bytes(class.digest())
            .bytes(self.anchor.as_bytes())
            .number(tokens.start)
            .number(tokens.end)
            .name()
    }

    /// The marks of the snapshot whose last token is `token`.
    pub(crate) fn marks_of(&self, class: &Class, namespace: u64, token: u32) -> Vec<ObjectName> {
        let ranges = self.spans().filter(|span| span.contains(&token)).chain([self.tokens()]);
        ranges.map(|tokens| self.mark(class, namespace, &tokens)).collect()
    }
}

/// Names the mark which says that the entries under `key` are a tail.
pub(crate) fn of_tail(class: &Class, namespace: u64, key: Key) -> ObjectName {
    Digest::new("kvrelay store tail mark")
        .number(namespace)
        .bytes(class.digest())
        .bytes(key.as_bytes())
        .name()
}

/// The object for a mark. It is a header with no body, so that tools can check it like any other.
pub(crate) fn object(name: ObjectName) -> Object {
    Object::new(name, &Header::default())
}
