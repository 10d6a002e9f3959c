//! Works out which earlier prompts a prompt continues or shares a head with, and so divides it into
//! segments.

use std::ops::Range;

use foldhash::HashSet;

use super::age::age_after;
use super::history::{Bypassed, History, Role};
use super::segments::{Key, Segments};
use crate::eviction::Use;

/// A prompt's use of an earlier segment.
pub(super) struct Overlap {
    pub(super) key: Key,
    /// How many of the segment's entries the prompt has.
    pub(super) entries: usize,
    /// The same request has reported them before, so this is no reuse.
    pub(super) repeated: bool,
    /// What the prompt means for the rest of the segment, and for its tails.
    pub(super) rest: Option<Bypassed>,
}

pub(super) struct Lineage {
    pub(super) overlaps: Vec<Overlap>,
    /// The prompt's own segments, from its head.
    pub(super) parts: Vec<(Range<usize>, History)>,
}

impl Lineage {
    pub(super) fn of(prompt: &[Use], segments: &Segments, now: u64) -> Self {
        let ends = known_ends(prompt, segments);
        let (mut overlaps, mut parts) = (Vec::new(), Vec::<(Range<usize>, History)>::new());
        let (mut start, mut tail_key, mut left_out) = (0, None, 0);
        for (place, &(key, end)) in ends.iter().enumerate() {
            let Some(segment) = segments.by_key.get(&key) else { continue };
            let (entries, repeated) = (end - start, prompt[end - 1].repeated);
            // The part before this one, if the two were also neighbours in their last prompt.
            let head = parts.last_mut().filter(|_| tail_key == Some(key));
            tail_key = segment.has_tail.then(|| key - 1);

            let (mut history, mut rest) = (segment.history, None);
            if !repeated {
                history = history.reused_at(age_after(now - segment.used_at));
            }
            if !repeated && history.role != Role::Shared {
                left_out = segment.entries.saturating_sub(entries);
                if tail_key != ends.get(place + 1).map(|(key, _)| *key) {
                    let tails = segments.with_tails(key).skip(1);
                    left_out += tails.map(|(_, tail)| tail.entries).sum::<usize>();
                }
                let continued = head.as_ref().filter(|(_, head)| head.role == Role::Continued);
                let taken = entries + continued.map_or(0, |(range, _)| range.len());
                let (role, bypassed) = match taken < left_out {
                    true => (Role::Shared, Bypassed::ByStranger),
                    false => (Role::Continued, Bypassed::ByNextTurn),
                };
                (history.role, rest) = (role, (left_out > 0).then_some(bypassed));
            }
            overlaps.push(Overlap { key, entries, repeated, rest });

            let joins = |head: &History| {
                head.role == history.role && (head.role != Role::Shared || head.is_like(&history))
            };
            match head {
                Some((range, head)) if joins(head) => range.end = end,
                _ => parts.push((start..end, history)),
            }
            start = end;
        }

        let new = start..prompt.len();
        match parts.last_mut().filter(|(_, last)| last.role != Role::Shared) {
            _ if new.is_empty() => {}
            Some((range, _)) if left_out == 0 => range.end = new.end,
            // The last prompt's end was dropped, as when each question about a document replaces
            // the one before. This prompt's end may be dropped too, so it is judged apart.
            Some(&mut (_, mut history)) => {
                history.role = Role::New;
                parts.push((new.clone(), history));
            }
            None => parts.push((new.clone(), History::default())),
        }
        // A request's later reports add its reply or its last state, which say little of its prompt.
        if !prompt.first().is_some_and(|entry| entry.repeated) {
            for (range, history) in &mut parts {
                history.place(range.end, new.len());
            }
        }
        Self { overlaps, parts }
    }
}

/// Each segment that has entries of `prompt`, with the position after the last of those, in order.
/// An unknown entry before that position counts as the segment's, since few evicted ids are kept.
fn known_ends(prompt: &[Use], segments: &Segments) -> Vec<(Key, usize)> {
    let (mut ends, mut seen, mut last) = (Vec::new(), HashSet::default(), None);
    for (place, entry) in prompt.iter().enumerate().rev() {
        if let Some(key) = segments.key_of(entry.id)
            && last.replace(key) != Some(key)
            && seen.insert(key)
        {
            ends.push((key, place + 1));
        }
    }
    ends.reverse();
    ends
}
