//! The policies on seeded traffic of many shapes.

use fastrand::Rng;
use kvrelay_offload::eviction::{Policy, Replay};

use crate::liar::LIAR;

const REQUESTS: usize = 4000;
const CAPACITIES: [u64; 3] = [250, 500, 1000];
/// Where order does not matter, one seed can put either of two policies half a point ahead.
const SEEDS: [u64; 4] = [1, 2, 3, 4];
/// In points of hit rate, for the mean of the seeds.
const CHANCE: f64 = 0.25;

pub(crate) type Prompts = Vec<Vec<u64>>;
/// Makes traffic from a seed.
type Shape = fn(u64) -> Prompts;

pub(crate) fn text(rng: &mut Rng, least: usize, most: usize) -> Vec<u64> {
    (0..rng.usize(least..=most)).map(|_| rng.u64(..)).collect()
}

pub(crate) fn exponential(rng: &mut Rng, mean: f64) -> usize {
    (-(1.0 - rng.f64()).ln() * mean) as usize
}

/// Requests for 2,000 documents. `pick` is given the request's number and a Zipf rank.
fn documents(seed: u64, pick: fn(&mut Rng, usize, usize) -> Option<usize>) -> Prompts {
    let rng = &mut Rng::with_seed(seed);
    let library: Prompts = (0..2000).map(|_| text(rng, 2, 14)).collect();
    let prompt = |number| {
        let rank = 2000f64.powf(rng.f64()) as usize - 1;
        let picked = pick(rng, number, rank);
        picked.map_or_else(|| text(rng, 8, 20), |index| library[index % 2000].clone())
    };
    (0..REQUESTS).map(prompt).collect()
}

/// Conversations that share three system prompts, `open` at a time.
fn conversations(seed: u64, open: usize, turns: fn(&mut Rng) -> usize) -> Prompts {
    let rng = &mut Rng::with_seed(seed);
    let systems: Prompts = (0..3).map(|_| text(rng, 2, 14)).collect();
    let mut all = vec![(Vec::new(), 0); open];
    let prompt = |_| {
        let (prompt, left) = &mut all[rng.usize(..open)];
        if *left == 0 {
            *prompt = [systems[rng.usize(..3)].clone(), text(rng, 1, 6)].concat();
            *left = turns(rng);
        }
        *left -= 1;
        prompt.extend(text(rng, 1, 3));
        prompt.clone()
    };
    (0..REQUESTS).map(prompt).collect()
}

/// The more recent a prompt, the likelier it is to come again.
fn recency(seed: u64) -> Prompts {
    let (rng, mut prompts) = (&mut Rng::with_seed(seed), Prompts::new());
    for _ in 0..REQUESTS {
        let earlier = prompts.iter().nth_back(exponential(rng, 60.0)).filter(|_| rng.u8(..3) > 0);
        prompts.push(earlier.cloned().unwrap_or_else(|| text(rng, 2, 14)));
    }
    prompts
}

fn popular(seed: u64) -> Prompts {
    documents(seed, |_, _, rank| Some(rank))
}

fn scans(seed: u64) -> Prompts {
    documents(seed, |_, number, rank| (number / 100 % 3 < 2).then_some(rank % 200))
}

pub(crate) fn hit_rate(policy: Policy, chunks: u64, prompts: &Prompts) -> f64 {
    let mut tier = Replay::new(policy, chunks, 1 << 20).unwrap();
    let hits: usize = prompts.iter().map(|prompt| tier.serve(prompt)).sum();
    100.0 * hits as f64 / prompts.iter().map(Vec::len).sum::<usize>() as f64
}

#[test]
fn the_default_keeps_up_with_lru_on_every_shape() {
    let shapes: [(_, Shape); 10] = [
        ("popular documents", popular),
        ("uniform", |seed| documents(seed, |rng, _, _| Some(rng.usize(..300)))),
        ("a loop", |seed| documents(seed, |_, number, _| Some(number % 150))),
        ("sudden shifts", |seed| {
            documents(seed, |_, number, rank| Some(rank % 200 + number / 500 * 200))
        }),
        ("slow drift", |seed| {
            documents(seed, |rng, number, _| Some(number / 4 + rng.usize(..100)))
        }),
        ("scans", scans),
        ("recency", recency),
        ("agents of 20 turns", |seed| conversations(seed, 20, |_| 20)),
        ("chats of 3 turns", |seed| conversations(seed, 60, |_| 3)),
        ("chats of random length", |seed| conversations(seed, 60, |rng| 1 + exponential(rng, 4.0))),
    ];
    let mut losses = Vec::new();
    for (name, shape) in shapes {
        let runs = SEEDS.map(shape);
        let gains = CAPACITIES.map(|chunks| {
            let gain = |prompts| {
                hit_rate(Policy::default(), chunks, prompts)
                    - hit_rate(Policy::LRU, chunks, prompts)
            };
            runs.iter().map(gain).sum::<f64>() / runs.len() as f64
        });
        println!("| {name} | {:+.2} | {:+.2} | {:+.2} |", gains[0], gains[1], gains[2]);
        losses.extend(gains.iter().any(|gain| *gain < -CHANCE).then_some((name, gains)));
    }
    assert!(losses.is_empty(), "{losses:?}");
}

#[test]
fn arc_and_the_default_keep_what_is_popular() {
    for prompts in [popular(1), scans(1)] {
        let lru = hit_rate(Policy::LRU, 1000, &prompts);
        for policy in [Policy::ARC, Policy::default()] {
            let rate = hit_rate(policy, 1000, &prompts);
            assert!(rate > lru + 3.0, "{policy:?} has {rate} and lru {lru}");
        }
    }
}

#[test]
fn a_prompt_hits_within_the_latest_eighth_of_the_budget_even_if_new_prompts_never_paid() {
    for policy in [Policy::LRU, Policy::ARC, Policy::LEARNED, LIAR] {
        let (rng, mut tier) = (&mut Rng::with_seed(4), Replay::new(policy, 400, 1 << 20).unwrap());
        for prompt in scans(1) {
            tier.serve(&prompt);
        }
        let prompt = text(rng, 10, 10);
        tier.serve(&prompt);
        (0..8).for_each(|_| assert_eq!(tier.serve(&text(rng, 5, 5)), 0));
        assert_eq!(tier.serve(&prompt), 10, "{policy:?}");
    }
}

#[test]
fn a_prompt_larger_than_the_tier_keeps_its_head() {
    for policy in [Policy::LRU, Policy::ARC, Policy::LEARNED, LIAR] {
        let mut tier = Replay::new(policy, 5, 1).unwrap();
        assert_eq!([0; 3].map(|_| tier.serve(&[1, 2, 3, 4, 5, 6, 7])), [0, 5, 5], "{policy:?}");
    }
}
