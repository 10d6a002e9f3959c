//! Sends the input to a real prefiller as requests, or to a real decoder as replies.
//!
//! The first byte of an input picks a `Mode`. Except in the two modes that fuzz the greeting, the
//! target first proves the shared secret, so that the input reaches the code behind that check.

use std::time::Duration;

use futures_util::StreamExt;
use kvrelay::{FinishReason, TransferParams};
use kvrelay_core::connector::Status;
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{ErrorKind, RemoteBlockId};
use kvrelay_handoff::unstable::Network;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::scripted_peer::{self, ENGINE_PORT, RANK_PORT};
use super::{INCARNATION, LEASE, assert_no_panic, join, replace, sample_layouts, split, widen};
use crate::engine::{Engine, GROUP, prompt};
use crate::lab::{self, Lab, local};
use crate::wire::{
    EngineRequest, GREETING_BYTES, Handle, LeaseRef, Nonce, PrefillState, RankDescription,
    RankRequest, Refusal, StreamState, TAG_BYTES, TCP_CONNECTOR, TransferId, decode, encode,
    encode_ok, frame, greeting, params,
};

const SECRET: &str = "the-fuzzer-s-shared-secret";
const PEER_TIMEOUT: Duration = Duration::from_millis(300);
const PAGE_BYTES: u64 = 1024;
/// The blocks of a [`lab::SMALL`] engine's first request.
const LEASED_BLOCKS: [u64; 3] = [31, 29, 27];

#[derive(Clone, Copy)]
enum Mode {
    GreetPrefiller,
    AskEngine,
    AskRank,
    /// Like `AskRank`, but the input supplies the frames' lengths too.
    FramesToRank,
    GreetDecoder,
    AnswerLoad,
    AnswerHealthCheck,
    /// Like `AnswerLoad`, for a request in push mode.
    AnswerStream,
}

const MODES: [Mode; 8] = {
    use Mode::*;
    [
        GreetPrefiller,
        AskEngine,
        AskRank,
        FramesToRank,
        GreetDecoder,
        AnswerLoad,
        AnswerHealthCheck,
        AnswerStream,
    ]
};

/// A whole conversation of each kind.
pub fn seeds() -> Vec<Vec<u8>> {
    let (lease, claim, prefix) = (LEASE, Nonce([3; 16]), lab::prefix(1));
    let transfer = TransferId(blake3::hash(b"request").into());
    let to_engine = [
        EngineRequest::Ping,
        EngineRequest::Describe,
        EngineRequest::Claim { lease, claim, prefix },
        EngineRequest::Find { transfer, prompt: Some(prefix) },
        EngineRequest::Find { transfer, prompt: None },
        EngineRequest::Release { lease, claim: None },
        EngineRequest::Release { lease, claim: Some(claim) },
    ];
    let runs = LEASED_BLOCKS.map(|block| (0, block * PAGE_BYTES, PAGE_BYTES)).into();
    let to_rank = [
        RankRequest::Ping,
        RankRequest::Follow { lease, prefix, from: 0 },
        RankRequest::ConfirmPart { lease, part: lease },
        RankRequest::Open { lease, prefix },
        RankRequest::Read { lease, runs },
        RankRequest::Confirm { lease },
    ];
    let to_rank = to_rank.each_ref().map(encode);
    let greeting = [[greeting(), vec![7; 2 * TAG_BYTES]].concat()];
    let mut seeds = vec![
        join(&[Mode::GreetPrefiller as u8], &greeting),
        join(&[Mode::GreetDecoder as u8], &greeting),
        join(&[Mode::AskEngine as u8], &to_engine.each_ref().map(encode)),
        join(&[Mode::AskRank as u8], &to_rank),
        join(&[Mode::AskRank as u8], &to_rank.each_ref().map(|request| widen(request))),
        join(&[Mode::FramesToRank as u8], &[to_rank.map(|request| frame(&request)).concat()]),
    ];
    for script in sample_layouts::prefillers().map(valid_replies) {
        let wide: Vec<_> = script.iter().map(|reply| widen(reply)).collect();
        seeds.push(join(&[Mode::AnswerLoad as u8], &script));
        seeds.push(join(&[Mode::AnswerLoad as u8], &wide));
        seeds.push(join(&[Mode::AnswerStream as u8], &script));
        seeds.push(join(&[Mode::AnswerHealthCheck as u8], &script));
    }
    let mut script = valid_replies(sample_layouts::prefillers()[0].clone());
    let refusal =
        Refusal { kind: ErrorKind::Unavailable, message: "no release".to_owned(), connector: None };
    script[5] = encode(&Err::<(), _>(refusal));
    seeds.push(join(&[Mode::AnswerLoad as u8], &script));
    seeds
}

fn valid_replies(layout: CacheLayout) -> Vec<Vec<u8>> {
    let ok = encode_ok(());
    let rank = RankDescription { address: local(RANK_PORT), transport: Vec::new() };
    let blocks = layout.ranks()[0].groups()[0].table_span(&(0..39)).map(RemoteBlockId::new);
    let held = [RemoteBlocks::new(GROUP, 0..39, blocks.collect())];
    // An engine sends its identity as a map, and every other struct as a list.
    let described = (json!(layout.spec().identity()), layout.spec().resume_step(), layout.ranks());
    let description =
        encode_ok((INCARNATION, TCP_CONNECTOR, described, vec![rank; layout.ranks().len()]));
    let blocks = layout.ranks()[0].groups()[0].table_span(&(0..32)).map(RemoteBlockId::new);
    let blocks = vec![RemoteBlocks::new(GROUP, 0..32, blocks.collect())];
    let claim = encode_ok(Duration::from_millis(150));
    vec![
        description,
        claim,
        encode_ok(held),
        ok.clone(),
        ok.clone(),
        ok.clone(),
        encode_ok(INCARNATION),
        ok,
        encode_ok(PrefillState::Started(signed_handle())),
        encode_ok(StreamState::Part { part: Nonce([4; 16]), tokens: 0..32, blocks }),
        encode_ok(StreamState::Finished),
        encode_ok(true),
    ]
}

fn signed_handle() -> String {
    lab::handle(LeaseRef { address: local(ENGINE_PORT), incarnation: INCARNATION, id: LEASE })
        .sign(SECRET)
}

/// A prefiller must send no byte outside the lease. A decoder must write no byte outside its
/// request's blocks, and must unpin those. Both must be able to hand off afterwards.
pub fn run(input: &[u8]) -> bool {
    let [mode, rest @ ..] = input else { return false };
    let (lab, mode) = (Lab::with_secret(SECRET), MODES[usize::from(*mode) % MODES.len()]);
    let engine = |mut extra: Value| {
        extra["peer_timeout_s"] = PEER_TIMEOUT.as_secs_f64().into();
        lab.engine(extra)
    };
    let (mut prefiller, mut decoder);
    let got_through = match mode {
        Mode::GreetPrefiller | Mode::AskEngine | Mode::AskRank | Mode::FramesToRank => {
            let ports =
                json!({"port": ENGINE_PORT, "first_rank_port": RANK_PORT, "transfer_mode": "push"});
            (prefiller, decoder) = (engine(ports), engine(json!({})));
            let lease = Handle::of(&prefiller.prefill(prompt(1))).lease.id;
            let mut messages = split(rest);
            for message in &mut messages {
                replace(message, LEASE, lease);
            }
            lab.block_on(async {
                match mode {
                    Mode::GreetPrefiller => greet_prefiller(&lab, rest).await,
                    Mode::FramesToRank => send_frames(&lab, &messages.concat()).await,
                    Mode::AskEngine => ask(&lab, ENGINE_PORT, &messages, lease).await,
                    _ => ask(&lab, RANK_PORT, &messages, lease).await,
                }
            })
        }
        Mode::GreetDecoder => {
            (prefiller, decoder) = (engine(json!({})), engine(json!({})));
            greet_decoder(&lab, rest);
            assert!(
                !load(&mut decoder, &params(signed_handle())),
                "a peer was believed without the secret"
            );
            rest.len() >= GREETING_BYTES + TAG_BYTES
        }
        Mode::AnswerLoad => {
            (prefiller, decoder) = (engine(json!({})), engine(json!({})));
            scripted_peer::start(&lab, split(rest));
            load(&mut decoder, &params(signed_handle()))
        }
        Mode::AnswerStream => {
            scripted_peer::start(&lab, split(rest));
            let keys = json!({"peers": [local(ENGINE_PORT)], "transfer_mode": "push", "push_registration_timeout": 1});
            (prefiller, decoder) = (engine(json!({})), engine(keys));
            let asked = json!({"do_remote_prefill": true, "transfer_id": "a", "remote_host": "127.0.0.1", "remote_port": ENGINE_PORT});
            load(&mut decoder, &TransferParams::from_json(&asked.to_string()))
        }
        Mode::AnswerHealthCheck => {
            scripted_peer::start(&lab, split(rest));
            let peers = json!({"peers": [local(ENGINE_PORT)]});
            (prefiller, decoder) = (engine(json!({})), engine(peers));
            lab.pass(2 * PEER_TIMEOUT);
            decoder.status() == Status::Healthy
        }
    };
    assert_eq!(decoder.decode(prompt(2), &prefiller.prefill(prompt(2))), 39);
    // Let all reads end. One that is dropped with the runtime leaks its buffer on purpose, which
    // the fuzzer would see as growing memory.
    lab.pass(2 * PEER_TIMEOUT);
    assert_no_panic(&prefiller);
    assert_no_panic(&decoder);
    got_through
}

async fn greet_prefiller(lab: &Lab, greeting: &[u8]) -> bool {
    let (mut stream, mut answer) = (lab.dial(ENGINE_PORT).await, Vec::new());
    let _hung_up = stream.write_all(greeting).await;
    stream.read_to_end(&mut answer).await.unwrap();
    let proof = &answer[GREETING_BYTES..];
    assert!(
        proof.is_empty() || proof == [0; TAG_BYTES],
        "an unauthenticated client was told {proof:?}"
    );
    !proof.is_empty()
}

fn greet_decoder(lab: &Lab, greeting: &[u8]) {
    let (port, greeting) = (lab.network.bind("", ENGINE_PORT).unwrap(), greeting.to_vec());
    lab.spawn(async move {
        let (mut incoming, mut open) = ((port.listen)().unwrap(), Vec::new());
        while let Some(Ok((mut stream, _))) = incoming.next().await {
            let _hung_up = stream.write_all(&greeting).await;
            open.push(stream);
        }
    });
}

async fn send_frames(lab: &Lab, frames: &[u8]) -> bool {
    let mut connection = lab.greet(RANK_PORT).await.unwrap();
    let _hung_up = tokio::time::timeout(PEER_TIMEOUT, connection.write(frames)).await;
    let mut answers = vec![0; LEASED_BLOCKS.len() * PAGE_BYTES as usize];
    connection.fill(&mut answers, PEER_TIMEOUT).await == Some(answers.len())
}

/// Returns whether every request was granted.
async fn ask(lab: &Lab, port: u16, requests: &[Vec<u8>], ours: Nonce) -> bool {
    let mut connection = lab.greet(port).await.unwrap();
    let mut granted = true;
    for request in requests {
        let _hung_up = connection.write(&frame(request)).await;
        let Ok::<Result<IgnoredAny, Refusal>, _>(reply) = connection.receive().await else {
            return false;
        };
        granted &= reply.is_ok();
        let (Ok(_), RANK_PORT, Ok(RankRequest::Read { lease, runs })) =
            (reply, port, decode(request))
        else {
            continue;
        };
        assert_eq!(lease, ours);
        for (region, offset, len) in runs {
            let mut bytes = vec![0; len.min(PAGE_BYTES + 1) as usize];
            let sent = connection.fill(&mut bytes, PEER_TIMEOUT).await.unwrap() as u64;
            let leased = |byte| LEASED_BLOCKS.contains(&((offset + byte) / PAGE_BYTES));
            assert!((0..sent).all(|byte| region == 0 && leased(byte)), "{len} at {offset}");
            if sent < len {
                return false;
            }
        }
    }
    granted
}

/// Loads from the peer at [`ENGINE_PORT`], after a wait in which the claim is renewed.
fn load(decoder: &mut Engine, params: &TransferParams) -> bool {
    let admitted = decoder.admit(prompt(1), params);
    (decoder.idle)();
    let loaded = decoder.load(&admitted);
    let _no_pins =
        decoder.scheduler.request_finished(admitted.request, FinishReason::Aborted, &(), &[]);
    decoder.until_unpinned();
    decoder.assert_free_blocks_untouched();
    loaded == Ok(39)
}
