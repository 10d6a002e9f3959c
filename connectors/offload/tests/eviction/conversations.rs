//! The default policy on seeded conversations, against the better of the other two.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;
use kvrelay_offload::eviction::{Policy, Replay};

use crate::traffic::{Prompts, exponential, hit_rate, text};

const REQUESTS: usize = 3000;

/// Ten agents, each with a pace of its own, which now and then wait long for their user. Each
/// starts with between 10 chunks and `longest`.
pub(crate) fn agents(requests: usize, longest: usize) -> Prompts {
    let rng = &mut Rng::with_seed(5);
    let mut agents = vec![(Vec::new(), 0, 0); 10];
    let mut due: BinaryHeap<_> = (0..agents.len()).map(|agent| Reverse((0, agent))).collect();
    let prompt = |_| {
        let Reverse((now, agent)) = due.pop().unwrap();
        let (prompt, turns_left, pace) = &mut agents[agent];
        if *turns_left == 0 {
            (*prompt, *turns_left) = (text(rng, 10, longest), rng.usize(5..40));
            *pace = 100 << rng.u8(..4);
        }
        *turns_left -= 1;
        prompt.extend(text(rng, 0, 1));
        let pause = if rng.u8(..10) == 0 { exponential(rng, 3000.0) } else { 0 };
        due.push(Reverse((now + pause + rng.usize(*pace..2 * *pace), agent)));
        prompt.clone()
    };
    (0..requests).map(prompt).collect()
}

/// Chats whose prompts end with six entries that the next turn lacks, as with a state snapshot or
/// a part of a chunk.
fn replaced_tails() -> Prompts {
    let (rng, mut chats) = (&mut Rng::with_seed(6), vec![Vec::new(); 30]);
    let prompt = |_| {
        let chat = &mut chats[rng.usize(..30)];
        if chat.is_empty() || rng.u8(..10) == 0 {
            *chat = text(rng, 8, 16);
        }
        chat.extend(text(rng, 1, 2));
        [chat.clone(), text(rng, 6, 6)].concat()
    };
    (0..REQUESTS).map(prompt).collect()
}

/// A system prompt, one of 200 documents, and a question that never comes again.
fn questions() -> Prompts {
    let rng = &mut Rng::with_seed(7);
    let system = text(rng, 4, 4);
    let documents: Prompts = (0..200).map(|_| text(rng, 5, 30)).collect();
    let prompt = |_| {
        let document = rng.usize(..200) * rng.usize(..200) / 200;
        [system.clone(), documents[document].clone(), text(rng, 1, 8)].concat()
    };
    (0..REQUESTS).map(prompt).collect()
}

/// Every tenth request of the agents is followed by a long prompt that never comes again.
fn agents_and_long_prompts() -> Prompts {
    let rng = &mut Rng::with_seed(8);
    let with_long = |turns: &[Vec<u64>]| [turns, &[text(rng, 300, 600)]].concat();
    agents(REQUESTS, 40).chunks(10).flat_map(with_long).collect()
}

#[test]
fn the_default_leads_on_conversations() {
    // The last column is the least gain, in points of hit rate. `arc` suits replaced tails, which
    // are used only once, so there the default need only keep up.
    let shapes = [
        ("Agents", agents(REQUESTS, 150), 200, 15.0),
        ("Agents among long prompts that come once", agents_and_long_prompts(), 300, 15.0),
        ("Chats whose tails are replaced", replaced_tails(), 800, -0.5),
        ("Questions about documents", questions(), 1000, 1.0),
        ("Questions, and then agents", [questions(), agents(REQUESTS, 150)].concat(), 300, 10.0),
    ];
    let mut short = Vec::new();
    for (name, prompts, chunks, least_gain) in shapes {
        let [lru, arc, default] = [Policy::LRU, Policy::ARC, Policy::default()]
            .map(|policy| hit_rate(policy, chunks, &prompts));
        println!("| {name} | {chunks} | {lru:.2}% | {arc:.2}% | {default:.2}% |");
        short.extend((default < lru.max(arc) + least_gain).then_some(name));
    }
    assert!(short.is_empty(), "{short:?}");
}

/// A tier of 200 chunks that has seen six chats take turns, among long prompts that came once.
fn tier_with_chats(rng: &mut Rng) -> (Replay, Prompts) {
    let mut tier = Replay::new(Policy::default(), 200, 1 << 20).unwrap();
    let chats: Prompts = (0..6).map(|_| text(rng, 30, 30)).collect();
    for _ in 0..50 {
        tier.serve(&text(rng, 150, 300));
        for chat in &chats {
            tier.serve(chat);
        }
    }
    (tier, chats)
}

#[test]
fn a_long_prompt_does_not_evict_what_is_worth_more() {
    let rng = &mut Rng::with_seed(9);
    let (mut tier, chats) = tier_with_chats(rng);
    tier.serve(&text(rng, 250, 250));
    assert_eq!(Vec::from_iter(chats.iter().map(|chat| tier.serve(chat))), [30; 6]);
}

#[test]
fn a_long_prompt_that_keeps_coming_is_saved_after_all() {
    let rng = &mut Rng::with_seed(10);
    let ((mut tier, _), long) = (tier_with_chats(rng), text(rng, 180, 180));
    let hits: Vec<_> = (0..12).map(|_| tier.serve(&long)).collect();
    assert!(hits[1] < 180 && hits[11] == 180, "{hits:?}");
}

#[test]
fn a_prompt_of_an_eighth_of_the_budget_is_always_saved() {
    let rng = &mut Rng::with_seed(11);
    let ((mut tier, _), prompt) = (tier_with_chats(rng), text(rng, 25, 25));
    assert_eq!([0; 2].map(|_| tier.serve(&prompt)), [0, 25]);
}
