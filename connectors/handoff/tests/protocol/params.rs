//! What a router and its clients can do to `kv_transfer_params`.

use kvrelay::{Prompt, TransferParams};
use kvrelay_testing_handoff::engine::{Engine, pair, prompt};
use pretty_assertions::assert_eq;
use serde_json::{Value, json};

fn fields(params: &TransferParams) -> Value {
    serde_json::from_str(&params.to_json()).unwrap()
}

#[test]
fn they_keep_vllm_s_keys_and_add_one_string() {
    let (mut prefiller, _) = pair();
    let fields = fields(&prefiller.prefill(prompt(1)));
    let endpoint = prefiller.endpoint();
    let port: u16 = endpoint.strip_prefix("127.0.0.1:").unwrap().parse().unwrap();
    let expected = json!({
        "do_remote_prefill": true,
        "do_remote_decode": false,
        "remote_engine_id": fields["remote_engine_id"].as_str().unwrap(),
        "remote_request_id": "request",
        "remote_host": "127.0.0.1",
        "remote_port": port,
        "kvrelay_handle": fields["kvrelay_handle"].as_str().unwrap(),
    });
    assert_eq!(fields, expected);
}

#[test]
fn they_survive_a_router_that_makes_floats_and_adds_keys_and_nulls() {
    let (mut prefiller, mut decoder) = pair();
    let mut fields = fields(&prefiller.prefill(prompt(1)));
    fields["remote_port"] = json!(fields["remote_port"].as_f64().unwrap());
    fields["routed_by"] = json!({"hops": [1.0, null]});
    for key in ["remote_block_ids", "do_remote_decode", "remote_engine_id"] {
        fields[key] = Value::Null;
    }
    assert_eq!(decoder.decode(prompt(1), &TransferParams::from_json(&fields.to_string())), 39);
    assert_eq!(decoder.scheduler.stats().remote_prefills_missed, 0);
    prefiller.until_unpinned();
}

#[test]
fn malformed_ones_cost_that_request_its_transfer_and_are_counted() {
    let (mut prefiller, mut decoder) = pair();
    let good = fields(&prefiller.prefill(prompt(0)));
    let handle = good["kvrelay_handle"].as_str().unwrap();
    let changed = |key: &str, value: Value| {
        let mut fields = good.clone();
        fields[key] = value;
        fields.to_string()
    };
    let bad_handles = [
        json!(null),
        json!(7),
        json!([handle]),
        json!(""),
        json!(",,,"),
        json!("v1."),
        json!("v1.é\u{0}"),
        json!("v99999999999999999999.AAAA"),
        json!(handle[..handle.len() - 4]),
        json!(format!("{handle}AAAA")),
        json!(handle.replacen("v1.", "v2.", 1)),
        json!([handle; 1000].join(",")),
    ];
    let bad_flags = [json!("true"), json!(1), json!({})];
    let from_vllm = json!({
        "do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [[1, 2, 3]],
        "remote_engine_id": "prefill-0", "remote_request_id": "cmpl-1", "tp_size": 1,
        "remote_host": good["remote_host"], "remote_port": good["remote_port"],
    });
    let cases = (["", "{", "[]", "7", r#""text""#].map(str::to_owned).into_iter())
        .chain(["[".repeat(100_000), from_vllm.to_string()])
        .chain(bad_handles.map(|handle| changed("kvrelay_handle", handle)))
        .chain(bad_flags.map(|flag| changed("do_remote_prefill", flag)));

    for (count, case) in (1..).zip(cases) {
        assert_eq!(decoder.decode(prompt(0), &TransferParams::from_json(&case)), 0, "{case:.300}");
        assert_eq!(decoder.decode(prompt(count), &prefiller.prefill(prompt(count))), 39);
        let stats = decoder.scheduler.stats();
        assert_eq!(
            (stats.remote_prefills_missed, stats.failed_loads),
            (count.into(), 0),
            "{case:.300}"
        );
    }
}

#[test]
fn a_request_that_asks_for_no_remote_prefill_has_missed_none() {
    let (_, mut decoder) = pair();
    for json in ["null", "{}", r#"{"do_remote_prefill": null}"#, r#"{"do_remote_prefill": false}"#]
    {
        assert_eq!(decoder.decode(prompt(1), &TransferParams::from_json(json)), 0);
    }
    assert_eq!(decoder.scheduler.stats().remote_prefills_missed, 0);
}

#[test]
fn a_handle_serves_its_own_prefix_alone_and_the_prefiller_lets_go_either_way() {
    let tokens = prompt(1).tokens().to_vec();
    for (case, asked, loaded) in [
        ("a token appended", Prompt::new([&tokens[..], &[7]].concat()), 39),
        ("another prompt", prompt(2), 0),
        ("its last token changed", Prompt::new([&tokens[..38], &[7, 7]].concat()), 0),
        ("a shorter prompt", Prompt::new(&tokens[..20]), 0),
        ("a salt", prompt(1).salt("tenant"), 0),
        ("an adapter", prompt(1).adapter("lora"), 0),
    ] {
        let mut prefiller = Engine::tcp(json!({}));
        // It waits a quarter of this for the handle's own prompt.
        let mut decoder = Engine::tcp(json!({"kv_lease_duration": 0.1}));
        assert_eq!(decoder.decode(asked, &prefiller.prefill(prompt(1))), loaded, "{case}");
        let missed = decoder.scheduler.stats().remote_prefills_missed;
        assert_eq!(missed, u64::from(loaded == 0), "{case}");
        prefiller.until_unpinned();
    }
}
