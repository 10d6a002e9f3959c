//! Prompts that a decoder must not compute.

use kvrelay::connector::Placeholder;
use kvrelay::{Coverage, Prompt, TransferParams};
use kvrelay_testing_handoff::engine::{Engine, pair, prompt};
use pretty_assertions::assert_eq;
use serde_json::json;

fn with_picture(digest: &str) -> Prompt {
    prompt(1).placeholder(Placeholder::new(3..12, digest))
}

fn decoder_without_media() -> Engine {
    Engine::tcp(json!({"media_on_prefiller_only": true}))
}

fn refusal(decoder: &mut Engine, prompt: Prompt, params: &TransferParams, most: u32) -> String {
    let admitted = decoder.admit(prompt, params);
    let hit = decoder.lookup(&admitted, &Coverage::default()).at_most(most);
    let refusal = decoder.scheduler.refusal(&admitted.request, &hit).unwrap();
    refusal.map(|reason| reason.to_string()).unwrap_or_default()
}

#[test]
fn a_decoder_takes_the_prefiller_s_media_where_the_config_says_so() {
    let (mut prefiller, mut decoder) = (Engine::tcp(json!({})), decoder_without_media());
    for asked in [prompt(1), with_picture("dummy"), with_picture("photo")] {
        let admitted = decoder.admit(asked, &prefiller.prefill(with_picture("photo")));
        let placeholders = decoder.scheduler.placeholders(&admitted.request).unwrap();
        assert_eq!(placeholders, [Placeholder::new(3..12, "photo")]);
        assert_eq!(decoder.serve(admitted), 39);
        prefiller.until_unpinned();
    }
}

#[test]
fn otherwise_it_cannot_start_such_a_request() {
    let (mut prefiller, mut decoder) = pair();
    let admitted = decoder.admit(prompt(1), &prefiller.prefill(with_picture("photo")));
    let hit = decoder.lookup(&admitted, &Coverage::default());
    let error = decoder.scheduler.start_load(&admitted.request, hit, &()).unwrap_err();
    assert!(error.to_string().contains("set media_on_prefiller_only"), "{error}");
}

#[test]
fn a_hit_must_reach_past_the_last_placeholder() {
    let (mut prefiller, mut decoder) = (Engine::tcp(json!({})), decoder_without_media());
    for (most, refused) in [(12, false), (11, true)] {
        let params = prefiller.prefill(with_picture("photo"));
        let reason = refusal(&mut decoder, prompt(1), &params, most);
        assert_eq!(reason.contains("media up to token 12"), refused, "{reason}");
    }
}

#[test]
fn media_that_are_too_many_for_a_handle_serve_only_a_decoder_that_has_them() {
    let large = || with_picture(&"x".repeat(20_000));
    let (mut prefiller, mut decoder) = pair();
    assert_eq!(decoder.decode(large(), &prefiller.prefill(large())), 39);
    for mut decoder in [decoder, decoder_without_media()] {
        let reason = refusal(&mut decoder, prompt(1), &prefiller.prefill(large()), 39);
        assert!(reason.contains("media_on_prefiller_only"), "{reason}");
    }
}

#[test]
fn embeddings_are_never_taken_from_the_prefiller() {
    let (mut prefiller, mut decoder) = (Engine::tcp(json!({})), decoder_without_media());
    let params = prefiller.prefill(with_picture("photo").media(0, "some rows"));
    let reason = refusal(&mut decoder, prompt(1).media(0, "other rows"), &params, 39);
    assert!(reason.ends_with("another prompt, salt or adapter"), "{reason}");
}
