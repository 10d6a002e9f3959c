//! A real prefiller is sent requests, or a real decoder is sent replies.
//!
//! An input's first byte picks a `Mode`. But for the two greetings, the rest comes after a true
//! proof of the secret.

use std::time::Duration;

use futures_util::StreamExt;
use kvrelay::Ending;
use kvrelay_core::connector::Status;
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{RegionId, RemoteBlockId, Result};
use serde::de::IgnoredAny;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::scripted_peer::{self, ENGINE_PORT, RANK_PORT, frame};
use super::{INCARNATION, LEASE, assert_no_panic, encode, join, layouts, replace, split, widen};
use crate::config::Settings;
use crate::handle::LeaseRef;
use crate::lab::engine::{Engine, GROUP, prompt};
use crate::lab::{self, Lab, lease_in, local};
use crate::secret::{Nonce, TAG_BYTES};
use crate::wire::limits::{MAX_REPLY_BYTES, decode};
use crate::wire::network::Network;
use crate::wire::{Description, EngineRequest, RankDescription, RankRequest, VERSION};

const SECRET: Option<&str> = Some("the-fuzzer-s-shared-secret");
const PATIENCE: Duration = Duration::from_millis(300);
const GREETING_BYTES: usize = 28;
const PAGE_BYTES: u64 = 1024;
/// Those of a [`lab::SMALL`] engine's first request.
const LEASED_BLOCKS: [u64; 3] = [31, 29, 27];

#[derive(Clone, Copy)]
enum Mode {
    GreetPrefiller,
    AskEngine,
    AskRank,
    /// The input has the frames' lengths too.
    FramesToRank,
    GreetDecoder,
    AnswerLoad,
    AnswerHealthCheck,
}

const MODES: [Mode; 7] = {
    use Mode::*;
    [GreetPrefiller, AskEngine, AskRank, FramesToRank, GreetDecoder, AnswerLoad, AnswerHealthCheck]
};

/// A whole conversation of each kind.
pub fn seeds() -> Vec<Vec<u8>> {
    let (lease, claim, prefix) = (LEASE, Nonce([3; 16]), lab::prefix());
    let to_engine = [
        EngineRequest::Ping,
        EngineRequest::Describe,
        EngineRequest::Claim { lease, claim, prefix },
        EngineRequest::Release { lease, claim: None },
        EngineRequest::Release { lease, claim: Some(claim) },
    ];
    let runs = LEASED_BLOCKS.map(|block| (RegionId::new(0), block * PAGE_BYTES, PAGE_BYTES)).into();
    let to_rank = [
        RankRequest::Ping,
        RankRequest::Open { lease, prefix },
        RankRequest::Read { lease, runs },
        RankRequest::Confirm { lease },
    ];
    let to_rank = to_rank.each_ref().map(encode);
    let greeting = [[&b"kvrelay\0"[..], &VERSION.to_be_bytes(), &[7; 16 + 2 * TAG_BYTES]].concat()];
    let mut seeds = vec![
        join(&[Mode::GreetPrefiller as u8], &greeting),
        join(&[Mode::GreetDecoder as u8], &greeting),
        join(&[Mode::AskEngine as u8], &to_engine.each_ref().map(encode)),
        join(&[Mode::AskRank as u8], &to_rank),
        join(&[Mode::AskRank as u8], &to_rank.each_ref().map(|request| widen(request))),
        join(&[Mode::FramesToRank as u8], &[to_rank.map(|request| frame(&request)).concat()]),
    ];
    for script in layouts::prefillers().map(true_replies) {
        let wide: Vec<_> = script.iter().map(|reply| widen(reply)).collect();
        seeds.push(join(&[Mode::AnswerLoad as u8], &script));
        seeds.push(join(&[Mode::AnswerLoad as u8], &wide));
        seeds.push(join(&[Mode::AnswerHealthCheck as u8], &script));
    }
    let mut refusal = true_replies(layouts::prefillers()[0].clone());
    refusal[5] = encode(&Result::<()>::Err(kvrelay_core::error!(Unavailable, "no release")));
    seeds.push(join(&[Mode::AnswerLoad as u8], &refusal));
    seeds
}

fn true_replies(layout: CacheLayout) -> Vec<Vec<u8>> {
    fn ok(reply: impl serde::Serialize) -> Vec<u8> {
        encode(&Result::<_>::Ok(reply))
    }
    let rank = RankDescription { address: local(RANK_PORT), transport: Vec::new() };
    let blocks = layout.ranks()[0].groups()[0].table_span(&(0..39)).map(RemoteBlockId::new);
    let held = [RemoteBlocks::new(GROUP, 0..39, blocks.collect())];
    let (transport, ranks) = (crate::tcp::NAME.to_owned(), vec![rank; layout.ranks().len()]);
    let description = Description { incarnation: INCARNATION, transport, layout, ranks };
    let claim = Duration::from_millis(150);
    vec![ok(description), ok(claim), ok(held), ok(()), ok(()), ok(()), ok(INCARNATION), ok(())]
}

/// A prefiller must send no byte beyond the lease, and a decoder must write none beyond its
/// request's blocks and must let go of those. Both must then still hand off.
pub fn run(input: &[u8]) -> bool {
    let [mode, rest @ ..] = input else { return false };
    let (lab, mode) = (Lab::new(), MODES[usize::from(*mode) % MODES.len()]);
    let settings = |more: &str| {
        let keys = format!(r#"{{"peer_timeout_s": {}{more}}}"#, PATIENCE.as_secs_f64());
        lab.settings(&keys, SECRET)
    };
    let plain = settings("");
    let (mut prefiller, mut decoder);
    let got_through = match mode {
        Mode::GreetPrefiller | Mode::AskEngine | Mode::AskRank | Mode::FramesToRank => {
            let ports = format!(r#", "port": {ENGINE_PORT}, "first_rank_port": {RANK_PORT}"#);
            (prefiller, decoder) = (lab.engine(&settings(&ports)), lab.engine(&plain));
            let lease = lease_in(&prefiller.prefill(prompt(1)), &plain).lease;
            let mut messages = split(rest);
            messages.iter_mut().for_each(|message| replace(message, LEASE, lease));
            lab.block_on(async {
                match mode {
                    Mode::GreetPrefiller => greet_prefiller(&lab, rest).await,
                    Mode::FramesToRank => send_frames(&lab, &plain, &messages.concat()).await,
                    Mode::AskEngine => ask(&lab, &plain, ENGINE_PORT, &messages, lease).await,
                    _ => ask(&lab, &plain, RANK_PORT, &messages, lease).await,
                }
            })
        }
        Mode::GreetDecoder => {
            (prefiller, decoder) = (lab.engine(&plain), lab.engine(&plain));
            greet_decoder(&lab, rest);
            assert!(!load(&mut decoder, &plain), "a peer was believed without the secret");
            rest.len() >= GREETING_BYTES + TAG_BYTES
        }
        Mode::AnswerLoad => {
            (prefiller, decoder) = (lab.engine(&plain), lab.engine(&plain));
            scripted_peer::start(&lab, &plain, split(rest));
            load(&mut decoder, &plain)
        }
        Mode::AnswerHealthCheck => {
            scripted_peer::start(&lab, &plain, split(rest));
            let peers = format!(r#", "peers": ["{}"]"#, local(ENGINE_PORT));
            (prefiller, decoder) = (lab.engine(&plain), lab.engine(&settings(&peers)));
            lab.pass(2 * PATIENCE);
            decoder.status() == Status::Healthy
        }
    };
    assert_eq!(decoder.decode(prompt(2), &prefiller.prefill(prompt(2))), 39);
    // A read that is dropped with the runtime would leak its buffer, as it must.
    lab.pass(2 * PATIENCE);
    [&prefiller, &decoder].into_iter().for_each(assert_no_panic);
    got_through
}

async fn greet_prefiller(lab: &Lab, greeting: &[u8]) -> bool {
    let (mut stream, mut answer) = (lab.dial(ENGINE_PORT).await, Vec::new());
    let _hung_up = stream.write_all(greeting).await;
    stream.read_to_end(&mut answer).await.unwrap();
    let proof = &answer[GREETING_BYTES..];
    assert!(proof.is_empty() || proof == [0; TAG_BYTES], "a stranger was told {proof:?}");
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

async fn send_frames(lab: &Lab, settings: &Settings, frames: &[u8]) -> bool {
    let mut connection = lab.greet(RANK_PORT, settings).await.unwrap();
    let _hung_up = tokio::time::timeout(PATIENCE, connection.write(frames)).await;
    let mut answers = vec![0; LEASED_BLOCKS.len() * PAGE_BYTES as usize];
    connection.fill(&mut answers, PATIENCE).await == Ok(answers.len())
}

/// Says whether every request was granted.
async fn ask(lab: &Lab, settings: &Settings, port: u16, requests: &[Vec<u8>], ours: Nonce) -> bool {
    let mut connection = lab.greet(port, settings).await.unwrap();
    let mut granted = true;
    for request in requests {
        let _hung_up = connection.write(&frame(request)).await;
        let Ok::<Result<IgnoredAny>, _>(reply) = connection.receive(MAX_REPLY_BYTES).await else {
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
            let sent = connection.fill(&mut bytes, PATIENCE).await.unwrap() as u64;
            let leased = |byte| LEASED_BLOCKS.contains(&((offset + byte) / PAGE_BYTES));
            assert!((0..sent).all(|byte| region.get() == 0 && leased(byte)), "{len} at {offset}");
            if sent < len {
                return false;
            }
        }
    }
    granted
}

/// Loads from the peer at [`ENGINE_PORT`], after a wait in which the claim is renewed.
fn load(decoder: &mut Engine, settings: &Settings) -> bool {
    let at = LeaseRef { address: local(ENGINE_PORT), incarnation: INCARNATION, lease: LEASE };
    let admitted = decoder.admit(prompt(1), &lab::params(lab::handle(at).sign(settings)));
    (decoder.rest)();
    let loaded = decoder.load(&admitted);
    let _no_pins = decoder.scheduler.request_finished(admitted.request, Ending::Aborted, &(), &[]);
    decoder.until_unpinned();
    decoder.assert_free_blocks_untouched();
    loaded == Ok(39)
}
