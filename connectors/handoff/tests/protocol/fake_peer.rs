//! A real engine against a peer that speaks the protocol but lies.

use std::ops::Range;
use std::time::Duration;

use kvrelay::Stack;
use kvrelay_core::connector::Status;
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{GroupId, RemoteBlockId, TransferParams};
use kvrelay_testing_handoff::engine::{Engine, GROUP, MODEL, prompt};
use kvrelay_testing_handoff::lab::{self, Lab, TICK, local};
use kvrelay_testing_handoff::wire::{
    Answer, EngineDescription, EngineRequest, Handle, LeaseRef, NO_SECRET, Nonce, RankDescription,
    RankRequest, TCP_CONNECTOR, params,
};
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

const INCARNATION: Nonce = Nonce([1; 16]);

pub(crate) enum FakeRank {
    /// Says that it holds these blocks, and closes the connection after 100 bytes of them.
    Holds(RemoteBlocks),
    /// The same, but it keeps the connection open.
    FallsSilent(RemoteBlocks),
    AnnouncesFrame(u32),
}

impl FakeRank {
    fn answer(&self, request: RankRequest) -> Answer {
        match (self, request) {
            (Self::AnnouncesFrame(bytes), _) => Answer::raw(bytes.to_be_bytes().into()),
            (Self::Holds(blocks) | Self::FallsSilent(blocks), RankRequest::Open { .. }) => {
                Answer::ok([blocks])
            }
            (Self::Holds(_), _) => Answer::ok(()).followed_by(&[0; 100]).then_close(),
            (Self::FallsSilent(_), _) => Answer::ok(()).followed_by(&[0; 100]),
        }
    }
}

fn holds(group: GroupId, tokens: Range<u32>, blocks: &[u32]) -> FakeRank {
    let blocks = blocks.iter().copied().map(RemoteBlockId::new).collect();
    FakeRank::Holds(RemoteBlocks::new(group, tokens, blocks))
}

/// Starts a prefiller that grants every claim on `port`, with `rank` on the next port. Returns params
/// that promise 39 tokens of `prompt(1)`.
///
/// `falsify` edits its description as JSON, so that it can be one that no builder would make.
pub(crate) fn start_fake(
    lab: &Lab,
    port: u16,
    rank: FakeRank,
    falsify: impl FnOnce(&mut Value),
) -> TransferParams {
    let (cache, layout) = MODEL.describe();
    let mut description = json!(EngineDescription {
        incarnation: INCARNATION,
        transport: TCP_CONNECTOR.to_owned(),
        layout: CacheLayout::new(&cache, vec![layout]).unwrap(),
        ranks: vec![RankDescription { address: local(port + 1), transport: Vec::new() }],
    });
    falsify(&mut description);
    lab.serve(port, move |request| match request {
        EngineRequest::Ping => Answer::ok(INCARNATION),
        EngineRequest::Describe => Answer::ok(&description),
        EngineRequest::Claim { .. } => Answer::ok(Duration::MAX),
        EngineRequest::Release { .. } | EngineRequest::Find { .. } => Answer::ok(()),
    });
    lab.serve(port + 1, move |request| rank.answer(request));
    let lease = LeaseRef { address: local(port), incarnation: INCARNATION, id: Nonce([2; 16]) };
    params(lab::handle(lease).sign(NO_SECRET))
}

fn engine(lab: &Lab, extra: Value) -> Engine {
    lab.start(MODEL, Stack::new(lab.connector(extra))).unwrap()
}

#[test]
fn untrue_blocks_fail_the_load_with_both_values_and_touch_no_other_block() {
    let lab = Lab::default();
    let mut decoder = engine(&lab, json!({}));
    let cases = [
        (holds(GROUP, 0..39, &[1, 2]), ["2 blocks are given", "which span 3"]),
        (holds(GROUP, 0..32, &[1, 2]), ["[0..32]", "0..39"]),
        (holds(GroupId::new(9), 0..39, &[1, 2, 3]), ["tokens []", "0..39"]),
        (holds(GROUP, 0..39, &[1, 2, 512]), ["block 512", "num_blocks is 512"]),
        (holds(GROUP, 0..39, &[1, u32::MAX, 3]), ["block 4294967295", "num_blocks is 512"]),
        (holds(GROUP, 0..u32::MAX, &[1, 2, 3]), ["0..4294967295", "1 to 1073741824"]),
        (holds(GROUP, 0..39, &[1, 2, 3]), ["after 100", "of 2496 bytes"]),
        (FakeRank::AnnouncesFrame(u32::MAX), ["4294967295 bytes", "the most is 67108864"]),
    ];
    for ((rank, values), port) in cases.into_iter().zip((1..).step_by(2)) {
        let admitted = decoder.admit(prompt(1), &start_fake(&lab, port, rank, |_| ()));
        let error = decoder.load(&admitted).unwrap_err().to_string();
        assert!(values.iter().all(|value| error.contains(value)), "{values:?}: {error}");
        assert_eq!(error.matches("peer 127.0.0.1:").count(), 1, "{error}");
        assert_eq!(decoder.serve(admitted), 0);
        decoder.until_unpinned();
    }
    let mut prefiller = engine(&lab, json!({}));
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
}

#[test]
fn a_peer_whose_rank_cannot_be_reached_is_not_ready() {
    let (lab, rank) = (Lab::default(), local(9));
    start_fake(&lab, 1, holds(GROUP, 0..39, &[1, 2, 3]), |description| {
        description["ranks"][0]["address"] = json!(rank)
    });
    let mut decoder = engine(&lab, json!({"peers": [local(1)]}));
    decoder.until(|decoder| match decoder.status() {
        Status::NotReady(why) => {
            why.to_string().contains(&format!("peer {rank}: cannot connect")).then_some(())
        }
        status => panic!("it reports {status:?}"),
    });
}

#[test]
fn an_impossible_description_is_refused_with_both_values() {
    const PART: &str = "/layout/ranks/0/layers/0/parts/0";
    for (pointer, value, values) in [
        ("/layout/ranks/0/regions/0", json!(u64::MAX), ["18446744073709551615", "281474976710656"]),
        ("/layout/ranks/0/regions/0", json!(1000), ["ends at byte", "has 1000 bytes"]),
        (
            "/layout/ranks/0/groups/0/num_blocks",
            json!(u32::MAX),
            ["ends at byte", "has 524288 bytes"],
        ),
        (&format!("{PART}/block_stride"), json!(u64::MAX), ["ends at byte", "has 524288 bytes"]),
        (&format!("{PART}/offset"), json!(u64::MAX), ["ends at byte", "has 524288 bytes"]),
        ("/layout/ranks", json!(vec![MODEL.describe().1; 2]), ["serves 1 ranks", "describes 2"]),
    ] {
        let lab = Lab::default();
        let params = start_fake(&lab, 1, holds(GROUP, 0..39, &[1, 2, 3]), |description| {
            *description.pointer_mut(pointer).unwrap() = value;
        });
        let mut decoder = engine(&lab, json!({"peers": [local(1)]}));
        let error = decoder.until_unhealthy().to_string();
        assert!(values.iter().all(|value| error.contains(value)), "{pointer}: {error}");
        assert_eq!(decoder.decode(prompt(1), &params), 0);
    }
}

#[test]
fn a_prefiller_sends_no_byte_beyond_the_lease() {
    const PAGE: u64 = 1024;
    let lab = Lab::default();
    let mut prefiller = engine(&lab, json!({"first_rank_port": 2}));
    let lease = Handle::of(&prefiller.prefill(prompt(1))).lease.id;
    lab.block_on(async {
        // The lease has blocks 511, 509 and 507.
        for (region, offset, len, sent) in [
            (0, 510 * PAGE, 1, 0),
            (0, 509 * PAGE, PAGE + 1, 0),
            (0, 512 * PAGE, 1, 0),
            (0, u64::MAX, 2, 0),
            (0, 511 * PAGE, u64::MAX, 0),
            (1, 511 * PAGE, 1, 0),
            (0, 511 * PAGE, PAGE, PAGE as usize),
        ] {
            let (mut rank, runs) = (lab.greet(2).await.unwrap(), vec![(region, offset, len)]);
            rank.call::<()>(&RankRequest::Read { lease, runs }).await.unwrap();
            let mut page = vec![0; len.min(PAGE) as usize];
            assert_eq!(rank.fill(&mut page, TICK).await, Some(sent), "{len} at {offset}");
        }
    });
}

#[test]
fn a_rank_serves_no_lease_under_a_handle_that_was_remade_for_another_prompt() {
    let lab = Lab::default();
    let mut prefiller = lab.engine(json!({"first_rank_port": 2}));
    let mut decoder = lab.engine(json!({}));
    assert_eq!(decoder.decode(prompt(3), &prefiller.prefill(prompt(3))), 39);
    let handle = Handle { prefix: lab::prefix(2), ..Handle::of(&prefiller.prefill(prompt(1))) };
    assert_eq!(decoder.decode(prompt(2), &params(handle.sign(NO_SECRET))), 0);

    // That decoder may have stopped at the refused claim, so check that the rank refuses too.
    let open = RankRequest::Open { lease: handle.lease.id, prefix: handle.prefix };
    let refusal = lab.call::<Vec<RemoteBlocks>>(2, &open).unwrap_err();
    assert_eq!(refusal, "the lease is for another prompt");
}

#[test]
fn a_prefiller_s_handle_and_description_are_those_of_version_1() {
    const SECRET: &str = "sixteen-or-more-bytes";
    let lab = Lab::with_secret(SECRET);
    let mut prefiller = lab.engine(json!({"port": 1, "first_rank_port": 2}));
    let given = prefiller.prefill(prompt(1));
    let lease = Handle::of(&given).lease;
    let description: EngineDescription = lab.call(1, &EngineRequest::Describe).unwrap();
    assert_eq!(
        (description.incarnation, &description.ranks[0].address),
        (lease.incarnation, &local(2))
    );
    assert_eq!(given.text(TransferParams::HANDLES), Ok(Some(&*lab::handle(lease).sign(SECRET))));
}
