//! Push mode: how a decode request finds its prefill, and what a client can make of that.

use std::io::ErrorKind;
use std::net::TcpListener;

use kvrelay::{Coverage, FinishReason, Prompt, Stack, TransferParams};
use kvrelay_testing_handoff::engine::{Admitted, Engine, MODEL, prompt};
use kvrelay_testing_handoff::lab::{Lab, TICK};
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

fn pair(mut decoder: Value) -> (Engine, Engine) {
    let prefiller = Engine::tcp(json!({"transfer_mode": "push"}));
    (decoder["transfer_mode"], decoder["peers"]) = ("push".into(), json!([prefiller.endpoint()]));
    (prefiller, Engine::tcp(decoder))
}

fn for_prefill(id: &str) -> TransferParams {
    TransferParams::for_prefill().with_text(TransferParams::TRANSFER_ID, id)
}

fn for_decode(endpoint: &str, id: &str) -> TransferParams {
    let (host, port) = endpoint.rsplit_once(':').unwrap();
    let params = json!({"do_remote_prefill": true, "remote_request_id": id, "remote_host": host, "remote_port": port.parse::<u16>().unwrap()});
    TransferParams::from_json(&params.to_string())
}

/// Admits a prefill and runs its first step, which computes `tokens`.
fn start_prefill(prefiller: &mut Engine, prompt: Prompt, id: &str, tokens: u32) -> Admitted {
    let admitted = prefiller.admit(prompt, &for_prefill(id));
    assert_eq!(prefiller.load(&admitted), Ok(0));
    prefiller.compute(&admitted, 0..tokens);
    prefiller.step();
    admitted
}

fn start_load(decoder: &mut Engine, prefiller: &Engine, prompt: Prompt, id: &str) -> Admitted {
    let admitted = decoder.admit(prompt, &for_decode(&prefiller.endpoint(), id));
    let hit = decoder.lookup(&admitted, &Coverage::default());
    assert!(decoder.start_load(&admitted, hit));
    admitted
}

#[test]
fn a_decoder_dials_no_address_that_is_not_a_listed_peer() {
    let (_prefiller, mut decoder) = pair(json!({}));
    let bystander = TcpListener::bind("127.0.0.1:0").unwrap();
    let params = for_decode(&bystander.local_addr().unwrap().to_string(), "a");
    assert_eq!(decoder.decode(prompt(1), &params), 0);
    for broken in [r#""remote_host": 5"#, r#""remote_port": 70000"#, r#""remote_request_id": null"#]
    {
        let json = params.to_json().replace('}', &format!(",{broken}}}"));
        assert_eq!(decoder.decode(prompt(1), &TransferParams::from_json(&json)), 0);
    }
    bystander.set_nonblocking(true).unwrap();
    assert_eq!(bystander.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(decoder.scheduler.stats().remote_prefills_missed, 4);
}

#[test]
fn an_id_gives_only_the_kv_of_the_same_prompt_and_salt() {
    let (mut prefiller, mut decoder) = pair(json!({"kv_lease_duration": 0.4}));
    for text in [1, 2] {
        let admitted = prefiller.admit(prompt(text), &for_prefill("shared"));
        prefiller.serve(admitted);
    }
    let params = for_decode(&prefiller.endpoint(), "shared");
    assert_eq!(decoder.decode(prompt(3), &params), 0);
    assert_eq!(decoder.decode(prompt(1).salt("another tenant"), &params), 0);
    assert_eq!(decoder.decode(prompt(1), &for_decode(&prefiller.endpoint(), "guessed")), 0);
    // The guesses have cost the rightful requests nothing, and `decode` checks every byte.
    let (mut decoder, mut loaded) = (
        Engine::tcp(json!({"transfer_mode": "push", "peers": [prefiller.endpoint()]})),
        Vec::new(),
    );
    for text in [2, 1] {
        loaded.push(decoder.decode(prompt(text), &params));
    }
    assert_eq!(loaded, [39, 39]);
    prefiller.until_unpinned();
    assert_eq!(decoder.decode(prompt(1), &params), 0, "the id is spent");
}

#[test]
fn a_decoder_takes_no_blocks_for_a_queued_prefill_and_waits_only_so_long() {
    let (mut prefiller, mut decoder) = pair(json!({"push_registration_timeout": 0.3}));
    let _queued = prefiller.admit(prompt(1), &for_prefill("a"));
    let admitted = decoder.admit(prompt(1), &for_decode(&prefiller.endpoint(), "a"));
    assert_eq!(decoder.serve(admitted), 0);
    let stats = decoder.scheduler.stats();
    assert_eq!(
        (stats.remote_prefills_missed, stats.failed_loads, stats.lookups_timed_out),
        (1, 0, 0)
    );
}

#[test]
fn a_chunk_moves_before_the_next_is_computed_and_an_abort_fails_the_load_at_once() {
    let (mut prefiller, mut decoder) = pair(json!({"peer_timeout_s": 1000}));
    let prefill = start_prefill(&mut prefiller, prompt(1), "a", 20);
    let decode = start_load(&mut decoder, &prefiller, prompt(1), "a");
    decoder.until(|decoder| decoder.has_loaded_into(decode.tables[0][0]).then_some(()));

    let _no_pins =
        prefiller.scheduler.request_finished(prefill.request, FinishReason::Aborted, &(), &[]);
    prefiller.until_unpinned();
    assert!(decoder.verdict().unwrap_err().to_string().contains("aborted"));
    assert_eq!(decoder.counter("bytes_pulled"), 16 * MODEL.token_bytes() as u64);
    assert_eq!(decoder.serve(decode), 0);
    assert_eq!(decoder.decode(prompt(1), &for_decode(&prefiller.endpoint(), "a")), 0);
}

#[test]
fn a_preemption_frees_the_parts_and_fails_the_load_if_the_prefill_does_not_run_again() {
    let mut prefiller = Engine::tcp(json!({"transfer_mode": "push", "peer_timeout_s": 2}));
    let mut decoder =
        Engine::tcp(json!({"transfer_mode": "push", "peers": [prefiller.endpoint()]}));
    let prefill = start_prefill(&mut prefiller, prompt(1), "a", 20);
    let _decode = start_load(&mut decoder, &prefiller, prompt(1), "a");
    assert_eq!(prefiller.scheduler.stats().pins, 1);

    prefiller.scheduler.preempt(&prefill.request).unwrap();
    assert!(prefiller.scheduler.frees_expected());
    prefiller.until_unpinned();
    let error = decoder.verdict().unwrap_err().to_string();
    assert!(error.contains("preempted") || error.contains("expired"), "{error}");
}

#[test]
fn a_decoder_that_needs_nothing_does_not_wait_and_releases_the_lease_later() {
    let (mut prefiller, mut decoder) = pair(json!({}));
    let tokens = Prompt::new(vec![7; 33]);
    let admitted = decoder.admit(tokens.clone(), &for_decode(&prefiller.endpoint(), "a"));
    let local = Coverage::from_iter([(kvrelay_testing_handoff::engine::GROUP, 0..32)]);
    assert_eq!(decoder.lookup(&admitted, &local).tokens(), 32);
    let _no_pins =
        decoder.scheduler.request_finished(admitted.request, FinishReason::Aborted, &(), &[]);

    let admitted = prefiller.admit(tokens, &for_prefill("a"));
    prefiller.serve(admitted);
    // The prefiller's clock stands still, so no lease expires.
    prefiller.until_unpinned();
    assert_eq!(
        decoder.decode(Prompt::new(vec![7]), &for_decode(&prefiller.endpoint(), "short")),
        0
    );
    assert_eq!(decoder.scheduler.stats().remote_prefills_missed, 0);
}

#[test]
fn a_request_leaves_no_task_behind_however_its_lease_ends() {
    let lab = Lab::default();
    let start = |extra| lab.start(MODEL, Stack::new(lab.connector(extra))).unwrap();
    let mut prefiller = start(json!({"transfer_mode": "push", "kv_lease_duration": 2}));
    let mut decoder = start(json!({"transfer_mode": "push", "peers": [prefiller.endpoint()]}));
    let mut tasks_after = |text: u32| {
        let id = format!("read {text}");
        let read = prefiller.admit(prompt(text), &for_prefill(&id));
        prefiller.serve(read);
        assert_eq!(decoder.decode(prompt(text), &for_decode(&prefiller.endpoint(), &id)), 39);

        let never_read = prefiller.admit(prompt(text + 100), &for_prefill("never read"));
        prefiller.serve(never_read);
        let aborted = start_prefill(&mut prefiller, prompt(text + 200), "aborted", 20).request;
        let _no_pins =
            prefiller.scheduler.request_finished(aborted, FinishReason::Aborted, &(), &[]);
        prefiller.until_unpinned();
        lab.pass(TICK);
        lab.tasks()
    };
    // The first request opens connections, which are kept and have a task each.
    let with_connections = tasks_after(1);
    assert_eq!([2, 3].map(tasks_after), [with_connections; 2]);
}

#[test]
fn a_handle_works_between_any_two_modes_and_an_id_only_in_push_mode() {
    let engine = |mode: &str| Engine::tcp(json!({"transfer_mode": mode}));
    for (from, to) in [("push", "push"), ("push", "pull"), ("pull", "push")] {
        let mut prefiller = engine(from);
        let mut decoder =
            Engine::tcp(json!({"transfer_mode": to, "peers": [prefiller.endpoint()]}));
        assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
    }
    let mut prefiller = engine("pull");
    let handle = prefiller.prefill(prompt(1));
    let (_listed, mut decoder) = pair(json!({}));
    assert_eq!(decoder.decode(prompt(1), &handle), 0, "its prefiller is not listed");
    let mut decoder =
        Engine::tcp(json!({"transfer_mode": "push", "peers": [prefiller.endpoint()]}));
    assert_eq!(decoder.decode(prompt(1), &for_decode(&prefiller.endpoint(), "request")), 0);
}
