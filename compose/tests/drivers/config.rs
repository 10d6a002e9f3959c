//! From vLLM's JSON to a stack, and what a mistake in it is told.

use kvrelay::config::Json;
use kvrelay::registry::{Registration, Registry};
use kvrelay::{ErrorKind, Stack};
use pretty_assertions::assert_eq;

use crate::rig::*;
use crate::script::Script;

kvrelay::register!(Script::REGISTRATION);

const LEAF: &str = r#"{"kv_connector": "Scripted", "kv_connector_extra_config": {"mark": 1}}"#;

fn multi(settings: &str, children: &str) -> String {
    let extra = format!(r#"{{{settings} "connectors": [{children}]}}"#);
    format!(r#"{{"kv_connector": "MultiConnector", "kv_connector_extra_config": {extra}}}"#)
}

fn nested(depth: usize) -> String {
    (1..depth).fold(LEAF.to_owned(), |child, _| multi("", &child))
}

fn names(json: &str) -> Vec<String> {
    let cache = cache(DENSE, POOL);
    let rig = Rig::around(&Stack::from_json(json, &cache).unwrap(), &cache).unwrap();
    rig.scheduler.health().connectors.into_iter().map(|source| source.name).collect()
}

#[track_caller]
fn assert_refused(json: &str, parts: &[&str]) {
    let error = Stack::from_json(json, &cache(DENSE, POOL)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{parts:?} in: {error}");
}

#[test]
fn a_bom_crlf_and_blank_lines_change_nothing_and_names_are_unique() {
    let json =
        multi("", &[LEAF, LEAF, &LEAF.replace(r#""mark""#, r#""name": "disk", "mark""#)].join(","));
    let expected = ["MultiConnector", "Scripted", "Scripted#2", "disk"];
    assert_eq!(names(&json), expected);
    assert_eq!(names(&format!("\u{feff}{}\r\n", json.replace(',', ",\r\n\r\n"))), expected);
}

#[test]
fn a_typo_is_told_its_path_and_the_nearest_name() {
    let second = |from, to| multi("", &format!("{LEAF}, {}", LEAF.replace(from, to)));
    for (json, path, nearest) in [
        (second("Scripted", "Scriptd"), "connectors[1].kv_connector:", "Scripted"),
        (second("Scripted", "multiconnector"), "connectors[1].kv_connector:", "MultiConnector"),
        (second("mark", "mrak"), "connectors[1].kv_connector_extra_config.mrak:", "mark"),
        (
            second("_extra_", "_xtra_"),
            "connectors[1].kv_connector_xtra_config:",
            "kv_connector_extra_config",
        ),
        (multi(r#""load_timeout": 1,"#, LEAF), "load_timeout:", "load_timeout_s"),
    ] {
        let (path, nearest) =
            (format!("kv_connector_extra_config.{path}"), format!("nearest is `{nearest}`"));
        assert_refused(&json, &[&path, &nearest]);
    }
    assert_refused(
        r#"{"kv_connector": "Scripted", "kv_role": "both"}"#,
        &["kv_role:", "nearest is `kv_both`"],
    );
}

#[test]
fn a_zero_or_absurd_setting_is_refused() {
    for key in [
        "lookup_timeout_s",
        "load_timeout_s",
        "save_wait_s",
        "save_hold_fraction",
        "quarantine_fraction",
    ] {
        for value in ["0", "-1", "1e300", r#""1""#, "[]"] {
            let json = multi(&format!(r#""{key}": {value},"#), LEAF);
            assert_refused(&json, &[&format!("kv_connector_extra_config.{key}: ")]);
        }
    }
}

#[test]
fn a_stack_that_is_empty_too_deep_or_too_wide_is_refused() {
    assert_eq!(names(&nested(8)).len(), 8);
    assert_refused(&nested(9), &["connectors[0]: connectors are nested 9 deep, and the most is 8"]);
    assert_refused(&nested(500), &["nested too deeply at line 1"]);
    assert_refused(&multi("", &[LEAF; 64].join(",")), &["connectors[63]: ", "more than 64"]);
    assert_refused(&multi("", ""), &["connectors: the list is empty"]);
    assert_refused("{}", &["missing key `kv_connector`"]);
    assert_refused("", &["bad JSON"]);
}

#[test]
fn a_setting_of_the_whole_stack_is_refused_on_a_child() {
    for (key, value) in [("engine_id", "e"), ("kv_load_failure_policy", "fail")] {
        let child = LEAF.replacen('{', &format!(r#"{{"{key}": "{value}", "#), 1);
        assert_refused(&multi("", &child), &[&format!("connectors[0].{key}: "), "outermost"]);
    }
}

#[test]
fn a_config_for_vllm_may_name_kvrelays_module_and_no_other() {
    let with =
        |module| LEAF.replacen('{', &format!(r#"{{"kv_connector_module_path": "{module}", "#), 1);
    assert_eq!(names(&with("kvrelay.vllm")), names(LEAF));
    assert_refused(&with("lmcache"), &["kv_connector_module_path: ", "`lmcache`", "kvrelay.vllm"]);
}

#[test]
fn an_explicit_registry_has_only_what_it_is_given() {
    let (mut registry, cache) = (Registry::default(), cache(DENSE, POOL));
    registry.register(Registration::new::<Script>("ByHand")).unwrap();
    let build = |json: &str| Stack::from_config(&Json::parse(json).unwrap(), &registry, &cache);
    let by_hand = LEAF.replace("Scripted", "ByHand");
    assert!(build(&by_hand).is_ok() && build(LEAF).is_err());
    assert_refused(&by_hand, &["unknown connector `ByHand`", "use the_plugin as _;"]);
}

#[test]
fn a_name_is_registered_once() {
    for name in ["Scripted", "MultiConnector"] {
        let error =
            Registry::linked().unwrap().register(Registration::new::<Script>(name)).unwrap_err();
        assert_eq!(error.to_string(), format!("two connectors are registered as `{name}`"));
    }
}
