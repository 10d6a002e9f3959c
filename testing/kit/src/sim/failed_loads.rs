//! The loads that have failed, and the one cause for which a sound connector may fail a load that
//! nothing has disturbed: a shared store has deleted a tail that it had offered.

use kvrelay::{Coverage, Error};

use super::text::Text;

#[derive(Clone, Debug)]
pub(super) struct FailedLoad {
    pub(super) error: Error,
    pub(super) tail_load: Option<TailLoad>,
}

/// A load that may read a tail, which is an entry that ends within a chunk.
#[derive(Clone, Debug)]
pub(super) struct TailLoad {
    pub(super) request_id: String,
    /// The position after the load's last token.
    end: u32,
}

impl TailLoad {
    /// Returns `None` if whole chunks are all that `offer` has from the end of `load` onwards. A tail
    /// beyond the load's end counts, since the tail's window may reach back into the load. If the
    /// `chunk` is unknown, any offer may end in a tail.
    pub(super) fn of(
        request_id: &str,
        load: &Coverage,
        offer: &Coverage,
        chunk: Option<u32>,
    ) -> Option<Self> {
        let end = load.iter().map(|(_, tokens)| tokens.end).max()?;
        let is_whole = |position: u32| chunk.is_some_and(|chunk| position.is_multiple_of(chunk));
        let has_tail = offer.iter().any(|(_, tokens)| tokens.end >= end && !is_whole(tokens.end));
        has_tail.then(|| Self { request_id: request_id.to_owned(), end })
    }

    /// Whether another of `requests`, which are ids with their prompts, may have deleted the tail. A
    /// request deletes only tails that its own prompt contains and goes beyond.
    pub(super) fn may_be_replaced_by(&self, requests: &[(String, Text)]) -> bool {
        let (own, others): (Vec<_>, Vec<_>) =
            requests.iter().partition(|(id, _)| *id == self.request_id);
        own.iter().any(|(_, own)| {
            others
                .iter()
                .any(|(_, other)| other.common(*own) >= self.end && other.len > self.end + 1)
        })
    }
}

#[cfg(test)]
mod tests {
    use kvrelay::GroupId;

    use super::*;
    use crate::sim::text::Variant;

    const CHUNK: u32 = 64;

    fn load(loaded: u32, offered: u32) -> Option<TailLoad> {
        let up_to = |end| Coverage::from_iter([(GroupId::new(0), 0..end)]);
        TailLoad::of("edited", &up_to(loaded), &up_to(offered), Some(CHUNK))
    }

    #[test]
    fn a_load_of_whole_chunks_has_no_tail_to_lose() {
        assert!(load(128, 128).is_none());
        assert!(load(100, 128).is_none());
        assert!(load(160, 160).is_some());
        assert!(load(128, 160).is_some());
    }

    #[test]
    fn only_another_prompt_that_goes_beyond_the_tail_may_replace_it() {
        let edited = Text { number: 1, len: 200, variant: Variant::Plain };
        let is_replaced_by = |id: &str, other| {
            let requests = [("edited".to_owned(), edited), (id.to_owned(), other)];
            load(160, 160).unwrap().may_be_replaced_by(&requests)
        };
        let next_turn = edited.of_len(160).next_turn(4, 1);
        assert!(is_replaced_by("next", next_turn));
        assert!(!is_replaced_by("edited", next_turn));
        assert!(!is_replaced_by("shorter", edited.of_len(160)));
        assert!(!is_replaced_by("typo", edited.with(Variant::Typo(159))));
        assert!(!is_replaced_by("stranger", Text { number: 2, ..edited }));
    }
}
