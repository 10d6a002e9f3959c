//! A decoder whose NIXL invalidates a prefiller, as NIXL does by itself on a disconnect.

use std::sync::atomic::Ordering;
use std::time::Duration;

use kvrelay_core::Coverage;
use kvrelay_testing_handoff::engine::{Engine, prompt};
use nixl_sys::NotificationMap;
use serde_json::{Value, json};

use super::{behind, described, inspected, silent_agent};
use crate::remote_agent::RemoteAgent;

#[test]
fn it_reconnects_while_an_old_channel_lives() {
    let (mut decoder, local) = inspected(json!({}));
    let (mut prefiller, description) = described();
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);

    let old_channel =
        RemoteAgent::new(local.clone(), rmp_serde::from_slice(&description).unwrap()).unwrap();
    local.agent.invalidate_remote_md(&old_channel.name).unwrap();
    assert_eq!(decoder.decode(prompt(2), &prefiller.prefill(prompt(2))), 0);
    assert_eq!(decoder.decode(prompt(3), &prefiller.prefill(prompt(3))), 39);
    assert_eq!(decoder.counter("bytes_pulled_over_tcp"), 0);
    decoder.until_unpinned();
}

/// Without UCX's error handling, nothing cancels the read, and its bytes land if the peer answers.
#[test]
fn a_read_that_nixl_has_lost_track_of_keeps_its_blocks_until_the_prefiller_has_ended() {
    let mut decoder =
        lose_a_read(json!({"engine_config": "TLS=tcp", "ucx_error_handling_mode": "none"}));
    decoder.until_unpinned();
    assert_eq!(decoder.scheduler.stats().jobs_in_quarantine, 0);
}

#[test]
fn a_lost_read_of_the_posting_threads_keeps_its_blocks_after_the_prefiller_has_ended() {
    let mut decoder = lose_a_read(
        json!({"engine_config": "TLS=tcp", "num_threads": "1", "split_batch_size": "2"}),
    );
    // Several times as long as a decoder takes to notice that a prefiller has ended.
    for _ in 0..30 {
        std::thread::sleep(Duration::from_millis(100));
        decoder.clock.advance(Duration::from_secs(60));
        decoder.step();
    }
    let stats = decoder.scheduler.stats();
    assert_eq!((stats.jobs_in_quarantine, stats.pins), (1, 3));
}

/// Returns a decoder with one read in quarantine, whose prefiller has just ended.
fn lose_a_read(ucx_params: Value) -> Engine {
    let (mut decoder, local) =
        inspected(json!({"ucx_tcp_emulation": true, "ucx_backend_params": ucx_params}));
    let silent = silent_agent();
    let mut prefiller = behind(silent.clone());
    let polled = silent.clone();
    let answer =
        move || polled.get_notifications(&mut NotificationMap::new().unwrap(), None).unwrap();
    let usual_idle = std::mem::replace(&mut decoder.idle, Box::new(answer));
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    decoder.idle = usual_idle;

    let posts = || local.posts.load(Ordering::SeqCst);
    let admitted = decoder.admit(prompt(2), &prefiller.prefill(prompt(2)));
    let (hit, before) = (decoder.lookup(&admitted, &Coverage::default()), posts());
    assert!(decoder.start_load(&admitted, hit));
    decoder.until(|_| (posts() > before).then_some(()));
    local.agent.invalidate_remote_md("silent").unwrap();
    // The channel is dropped once the read has failed.
    decoder.until(|_| (local.loaded_agents.channels_to("silent") == 0).then_some(()));

    decoder.clock.advance(Duration::from_secs(60));
    assert!(decoder.verdict().is_err());
    assert_eq!(decoder.serve(admitted), 0);
    let stats = decoder.scheduler.stats();
    assert_eq!((stats.jobs_in_quarantine, stats.pins), (1, 3));

    drop(prefiller);
    // It stands for a process that has ended, so it must not answer as it closes.
    std::mem::forget(silent);
    decoder
}
