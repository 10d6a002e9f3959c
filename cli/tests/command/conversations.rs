//! Each token of a conversation is computed once. The examples have five turns: a prompt of 200
//! tokens, replies of 160, and 20 new tokens in each later turn.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::harness::{Folder, TRANSPORTS, example, number, run, with};

const EXTRA: &str = "kv_transfer_config/kv_connector_extra_config";
const REQUEST: &str = "/workload/requests/0";
/// The first prompt, and in each later turn its new tokens and the reply's last.
const ONCE: u64 = 200 + 4 * 21;

fn computed(report: &Value, side: &str) -> u64 {
    number(report, &format!("/engines/{side}/local_compute"))
}

fn counter(report: &Value, name: &str) -> u64 {
    report["counters"][name].as_u64().unwrap_or(0)
}

/// The tier's example as it is, and with a directory in the place of host memory.
fn tiers() -> [Value; 2] {
    let offload = example("conversation-offload", "");
    let keys = json!({"url": "store", "offload_prompt_only": false, "lookup_timeout_s": 60});
    let store = json!({"kv_connector": "StoreConnector", "kv_connector_extra_config": keys});
    [offload.clone(), with(offload, "/decode/kv_transfer_config", store)]
}

/// Models with recurrent state, the second with a drafter.
fn recurrent_models() -> [Value; 2] {
    ["hybrid-offload", "drafter-hybrid"].map(|name| example(name, "")["model"].take())
}

#[test]
fn a_tier_leaves_only_the_new_tokens_to_compute() {
    for tier in tiers() {
        let others = recurrent_models().map(|model| with(tier.clone(), "/model", model));
        for scenario in others.into_iter().chain([tier]) {
            let report = run(&scenario).flawless_report();
            assert_eq!(number(&report, "/requests/completed"), 5);
            assert_eq!(number(&report, "/engines/decode/prompt_tokens"), 2800);
            assert_eq!(
                (computed(&report, "decode"), number(&report, "/saves_dropped")),
                (ONCE, 0),
                "{scenario}"
            );
        }
    }
}

#[test]
fn each_turn_may_go_to_another_replica_of_a_store() {
    let [_, store] = tiers();
    let report = run(&with(store, "/decode/replicas", 3.into())).flawless_report();
    assert_eq!(computed(&report, "decode"), ONCE);
}

#[test]
fn by_default_a_tier_keeps_only_the_prompts_whole_chunks() {
    for tier in tiers() {
        let scenario = with(tier, &format!("/decode/{EXTRA}/offload_prompt_only"), true.into());
        assert_eq!(computed(&run(&scenario).flawless_report(), "decode"), 2800 - 256 - 512 - 512);
    }
}

#[test]
fn after_an_edited_reply_the_hit_is_the_last_prompt_or_a_later_chunk() {
    for tier in tiers() {
        for (edited, hits) in [(160, 200 + 380 + 560 + 740), (2, 256 + 512 + 560 + 768)] {
            let scenario = with(tier.clone(), &format!("{REQUEST}/edit_reply"), edited.into());
            assert_eq!(computed(&run(&scenario).flawless_report(), "decode"), 2800 - hits);
        }
    }
}

#[test]
fn after_an_edited_reply_a_recurrent_model_hits_at_the_last_snapshot_before_the_edit() {
    let [model, _] = recurrent_models();
    for tier in tiers() {
        let scenario =
            with(with(tier, "/model", model.clone()), &format!("{REQUEST}/edit_reply"), 5.into());
        // Its snapshots are 144 tokens apart, and the edits begin at 355, 535, 715 and 895.
        let hits = 288 + 432 + 576 + 864;
        assert_eq!(computed(&run(&scenario).flawless_report(), "decode"), 2800 - hits);
    }
}

#[test]
fn a_conversation_keeps_three_tails_however_long_it_is() {
    for tier in tiers() {
        let request =
            json!({"prompt_tokens": 21, "output_tokens": 10, "turns": 20, "turn_tokens": 2});
        let report = run(&with(tier, "/workload/requests", json!([request]))).flawless_report();
        assert_eq!(computed(&report, "decode"), 21 + 19 * 3);
        // Each turn leaves two tails, and each tail has an entry for both kinds of layer.
        assert_eq!(counter(&report, "tails_replaced"), 2 * (2 * 20 - 3));
    }
}

#[test]
fn a_store_deletes_no_tail_under_the_policy_fail() {
    let [_, store] = tiers();
    let tails_replaced = |policy: &str| {
        let key = "/decode/kv_transfer_config/kv_load_failure_policy";
        let report = run(&with(store.clone(), key, policy.into())).flawless_report();
        assert_eq!(computed(&report, "decode"), ONCE);
        counter(&report, "tails_replaced")
    };
    assert_eq!(["recompute", "fail"].map(tails_replaced), [2 * (2 * 5 - 3), 0]);
}

#[test]
fn a_prefiller_reads_the_last_turn_from_its_decoder() {
    for transport in TRANSPORTS {
        let dense = example("conversation-handoff", transport);
        let windowed =
            with(dense.clone(), "/model", example("conversation-offload", "")["model"].take());
        // With recurrent state, a prefiller leaves each prompt's last token to the decoder.
        let recurrent =
            recurrent_models().map(|model| (with(dense.clone(), "/model", model), ONCE - 5));
        for (scenario, prefilled) in recurrent.into_iter().chain([(dense, ONCE), (windowed, ONCE)])
        {
            let scenario =
                with(scenario, &format!("/prefill/{EXTRA}/kv_recompute_threshold"), 16.into());
            let report = run(&scenario).flawless_report();
            assert_eq!(
                (computed(&report, "prefill"), computed(&report, "decode")),
                (prefilled, 5),
                "{scenario}"
            );
            assert_eq!(counter(&report, "decoder_leases_granted"), 5);
            assert_eq!(counter(&report, "decoder_leases_missed"), 0);
        }
    }
}

#[test]
fn the_handoff_s_example_gives_its_figures_whatever_the_roles_and_replicas() {
    let plain = example("conversation-handoff", "TcpConnector");
    let mut fleet = plain.clone();
    for (side, role, replicas) in [("prefill", "kv_producer", 2), ("decode", "kv_consumer", 3)] {
        fleet[side]["kv_transfer_config"]["kv_role"] = role.into();
        fleet[side]["replicas"] = replicas.into();
    }
    for scenario in [plain, fleet] {
        let report = run(&scenario).flawless_report();
        assert_eq!((computed(&report, "prefill"), computed(&report, "decode")), (ONCE, 5));
    }
}

#[test]
fn a_prefiller_reads_nothing_for_less_than_the_threshold_or_without_the_key() {
    let scenario = example("conversation-handoff", "TcpConnector");
    let set =
        |side, key, value: Value| with(scenario.clone(), &format!("/{side}/{EXTRA}/{key}"), value);
    // Its own cache has each last prompt's whole blocks of 32.
    let own_hits = 192 + 352 + 544 + 736;
    for (scenario, expected) in [
        (set("prefill", "kv_recompute_threshold", 188.into()), 2800 - own_hits),
        // Only the third turn gains so many: 539 tokens, of which the prefiller has 352.
        (set("prefill", "kv_recompute_threshold", 187.into()), 2800 - own_hits - 187),
        (set("prefill", "bidirectional_kv_xfer", false.into()), 2800 - own_hits),
        (set("decode", "bidirectional_kv_xfer", false.into()), 2800 - own_hits),
    ] {
        assert_eq!(computed(&run(&scenario).flawless_report(), "prefill"), expected, "{scenario}");
    }
}

#[test]
fn an_edit_of_a_few_tokens_leaves_most_of_a_decoder_s_reply() {
    let scenario = example("conversation-handoff", "TcpConnector");
    let report = run(&with(scenario, &format!("{REQUEST}/edit_reply"), 4.into())).flawless_report();
    // The edit begins 3 tokens before the lease's end, and the handle lists the prefix 4 before.
    assert_eq!(computed(&report, "prefill"), ONCE + 4 * 4);
}

#[test]
fn idle_conversations_give_their_blocks_up_and_preempt_nobody() {
    let scenario = example("conversation-handoff", "TcpConnector");
    let request = json!({"prompt_tokens": 200, "output_tokens": 100, "turns": 2, "count": 6});
    let scenario = with(
        with(scenario, "/workload/requests", json!([request])),
        "/decode/num_blocks",
        64.into(),
    );
    let report = run(&scenario).flawless_report();
    assert_eq!((computed(&report, "prefill"), number(&report, "/preemptions")), (6 * 201, 0));
    assert_eq!(counter(&report, "decoder_leases_given_up"), 6);
}

#[test]
fn conversations_survive_aborts_and_a_decoder_s_restart() {
    let mut scenario = example("conversation-handoff", "TcpConnector");
    scenario["workload"] = json!({
        "concurrency": 4,
        "abort_fraction": 0.2,
        "requests": [{"prompt_tokens": 90, "output_tokens": 70, "turns": 4, "turn_tokens": 9, "count": 8}],
        "faults": [{"after_requests": 10, "action": "restart", "engine": "decode"}],
    });
    scenario["decode"]["replicas"] = 2.into();
    scenario["prefill"]["kv_transfer_config"]["kv_connector_extra_config"]["kv_lease_duration"] =
        2.into();
    let report = run(&scenario).sound_report();
    assert_eq!(number(&report, "/requests/completed") + number(&report, "/requests/aborted"), 32);
    assert!(number(&report, "/engines/prefill/external_kv_transfer") > 0);
}

#[test]
fn after_a_load_the_engine_s_own_cache_hits_as_it_does_without() {
    let mut alone = example("conversation-offload", "");
    alone["decode"] = json!({});
    alone["workload"]["requests"] = json!([{"prompt_tokens": 704, "turns": 6, "turn_tokens": 2}]);
    let local = |scenario: &Value| {
        number(&run(scenario).flawless_report(), "/engines/decode/local_cache_hit")
    };
    let expected = local(&alone);
    assert_eq!(expected, 5 * 704);
    for (prefill_block, decode_block) in [(16, 16), (32, 16), (16, 64)] {
        let engine = |size| json!({"block_size": size, "kv_transfer_config": {"kv_connector": "TcpConnector"}});
        let scenario = with(
            with(alone.clone(), "/prefill", engine(prefill_block)),
            "/decode",
            engine(decode_block),
        );
        assert_eq!(local(&scenario), expected, "{scenario}");
    }
}

#[test]
fn a_recurrent_prefiller_loads_all_of_a_prompt_that_comes_again() {
    let mut scenario = example("multi-offload-nixl", "TcpConnector");
    [scenario["model"], _] = recurrent_models();
    scenario["workload"] = json!({"requests": [{"prompt_tokens": 60, "text": 1, "count": 2}]});
    let report = run(&scenario).flawless_report();
    assert_eq!(number(&report, "/engines/prefill/external_kv_transfer"), 59);
    assert_eq!((computed(&report, "prefill"), computed(&report, "decode")), (59, 2));
}

#[test]
fn a_limit_counts_turns_and_bad_turns_are_refused() {
    let scenario = example("conversation-offload", "");
    let report =
        Folder::new(&scenario).kvrelay("run scenario.json --json --limit 2").flawless_report();
    assert_eq!(number(&report, "/engines/decode/prompt_tokens"), 200 + 380);
    for (key, value, cause) in [
        ("edit_reply", 161, "edit_reply: 161 is more than the 160 output_tokens"),
        ("turns", 0, "turns: 0 is not a whole number from 1"),
        ("turn_tokens", 1 << 29, "turns: the last prompt would have"),
    ] {
        run(&with(scenario.clone(), &format!("{REQUEST}/{key}"), value.into()))
            .assert_refused(&[cause]);
    }
}
