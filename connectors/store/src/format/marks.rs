//! Empty objects that lead a reader to state snapshots.
//!
//! A snapshot falls wherever its writer's blocks end, and a store can be asked only for exact
//! names. So each has two marks: one for its stretch of 256 tokens, and one for its 16 within
//! that. A list of positions would take fewer reads, but two writers could lose each other's.

use std::ops::Range;

use kvrelay_core::Key;

use super::{Class, Digest, Header, Object};
use crate::ObjectName;

const STRETCH_TOKENS: u32 = 256;
const SPAN_TOKENS: u32 = 16;

/// Some tokens of the prompts that share all before them.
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

/// A mark is a bare header, so that tools can check it like any object.
pub(crate) fn object(name: ObjectName) -> Object {
    Object::new(name, &Header::default())
}
