//! What the kit tells its user.

use std::time::Duration;

use kvrelay_offload::OffloadingConnector;
use kvrelay_testing::Kit;
use kvrelay_testing::kit::{CaseOutcome, Rule};
use pretty_assertions::assert_eq;

use crate::broken::failure;
use crate::host_tier::Flaw;
use crate::map_store::MapStore;
use crate::{dense_tier_by_name, of_store, store_without_abilities, tier, tier_for_all_caches};

const CONTRACT: &str = include_str!("../../../docs/contract.md");
const KIT_PAGE: &str = include_str!("../../../docs/conformance.md");

fn reason(kit: &Kit, case: &str) -> String {
    match kit.run_case(case).unwrap().outcome {
        CaseOutcome::Skipped { reason, .. } => reason,
        outcome => panic!("{case} was to be skipped, and is {outcome:?}"),
    }
}

#[test]
fn a_failure_has_its_rule_its_link_its_seed_and_the_fewest_events() {
    let failure = failure(&tier(Flaw::HashesOnlyTokens).seed(7), "k10_vllm_44701");
    let text = failure.to_string();
    assert!(
        text.contains(
            "K10 Complete and stable keys (docs/contract.md#k10-complete-and-stable-keys)"
        ),
        "{text}"
    );
    assert!(text.contains("seed:   7"), "{text}");
    // Of the case's 13 events: one request saves, its saves end, and the next loads them.
    assert_eq!(failure.events.len(), 3, "{text}");
    assert!(KIT_PAGE.contains(&text), "the manual shows another failure than\n{text}");
}

#[test]
fn hundreds_of_random_events_shrink_to_a_few_and_the_same_seed_gives_the_same() {
    let events = || failure(&tier(Flaw::FlipsABit).seed(3), "random_traffic_under_faults").events;
    let first = events();
    assert!(first.len() <= 6, "{first:#?}");
    assert_eq!(first, events());
}

#[test]
fn a_soak_reports_the_first_broken_rule() {
    let soak = tier(Flaw::FlipsABit).soak(1000, |_| {}).unwrap();
    assert!(soak.failure.unwrap().seen.contains("bytes are wrong"));
}

#[test]
fn a_skip_gives_its_reason() {
    let large = Kit::connector(OffloadingConnector::new(1 << 30).unwrap());
    assert_eq!(reason(&large, "k02_vllm_41269"), "the connector's capabilities lack hands_off");
    assert_eq!(
        reason(&large, "k15_twice_the_budget"),
        "its budget is 1073741824 bytes, and the kit overflows at most 67108864"
    );
    assert_eq!(reason(&large, "k14_vllm_54363"), "it needs a BlockStore to wrap: see Kit::store");
    assert!(reason(&dense_tier_by_name(), "k08_lmcache_4984").contains("one full-attention group"));
}

#[test]
fn a_listing_may_take_longer_than_the_patience_and_may_be_lacking() {
    let slow =
        of_store(MapStore { page_time: Some(Duration::from_millis(250)), ..MapStore::default() });
    let outcome = slow
        .patience(Duration::from_secs(5))
        .run_case("k14_a_store_lists_its_objects")
        .unwrap()
        .outcome;
    assert!(matches!(outcome, CaseOutcome::Passed { .. }), "{outcome:#?}");
    assert_eq!(
        reason(&store_without_abilities(), "k14_a_store_lists_its_objects"),
        "the store's abilities lack listing"
    );
}

#[test]
fn a_case_for_an_ability_runs_only_if_that_is_declared() {
    for (case, ability) in [
        ("k08_chunks_sinks_and_rings", "chunks_sinks_and_rings"),
        ("k09_context_parallel", "context_parallel"),
        ("random_traffic_with_chunks_sinks_and_rings", "chunks_sinks_and_rings"),
        ("random_traffic_with_context_parallel", "context_parallel"),
    ] {
        assert_eq!(
            reason(&tier(None), case),
            format!("the connector's capabilities lack {ability}")
        );
        let outcome = tier_for_all_caches(None).quick().run_case(case).unwrap().outcome;
        assert!(matches!(outcome, CaseOutcome::Passed { bytes_verified: 1.., .. }), "{outcome:#?}");
    }
}

#[test]
fn a_budget_too_small_to_be_tested_does_not_pass() {
    let tiny = Kit::connector(OffloadingConnector::new(100_000).unwrap());
    assert!(failure(&tiny, "k07_a_prompt_hits_again").seen.contains("budget is too small"));
}

#[test]
fn an_unknown_case_is_refused_with_the_nearest() {
    let error = tier(None).run_case("k02_vllm_4126").unwrap_err();
    assert_eq!(error.to_string(), "unknown case `k02_vllm_4126`; the nearest is `k02_vllm_41269`");
}

#[test]
fn the_contract_has_each_rule_with_its_cases() {
    for rule in Rule::all() {
        let section =
            CONTRACT.split("\n## ").find(|section| section.starts_with(&format!("{rule}\n")));
        let section = section.unwrap_or_else(|| panic!("{rule} has no section"));
        let prefix = format!("k{:02}_", rule.number());
        let mut listed: Vec<_> =
            section.split('`').filter(|word| word.starts_with(&prefix)).collect();
        let mut cases: Vec<_> = Kit::cases().filter(|case| case.starts_with(&prefix)).collect();
        listed.sort_unstable();
        cases.sort_unstable();
        assert!(!cases.is_empty(), "{rule} has no case");
        assert_eq!(listed, cases);
    }
}
