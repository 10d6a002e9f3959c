//! Each policy, found by name, under the cases that fill a tier.

use kvrelay::registry::Registry;
use kvrelay_offload::eviction::Policy;
use kvrelay_testing::Kit;
use kvrelay_testing::kit::CaseOutcome;

fn kit(policy: &str) -> kvrelay::Result<Kit> {
    let config = format!(
        r#"{{"kv_connector": "OffloadingConnector", "kv_connector_extra_config":
            {{"cpu_bytes_to_use": 20e6, "eviction_policy": "{policy}"}}}}"#
    );
    let kit = Kit::config(&config, Registry::linked()?)?.quick();
    kit.try_to_start().map(|()| kit)
}

#[test]
fn every_policy_passes_the_cases_that_evict() {
    let policies = Policy::linked().unwrap();
    assert_eq!(
        Vec::from_iter(policies.iter().map(Policy::name)),
        ["arc", "learned", "liar", "lru"]
    );
    for policy in policies {
        let kit = kit(policy.name()).unwrap();
        let evicts = |case: &&str| ["k06", "k15", "random"].iter().any(|it| case.starts_with(it));
        for case in Kit::cases().filter(evicts) {
            let report = kit.run_case(case).unwrap();
            let passed = matches!(report.outcome, CaseOutcome::Passed { .. });
            assert!(passed || !case.starts_with("k15"), "{policy:?}: {report:#?}");
            println!("{}: {case}", policy.name());
            report.assert_not_failed();
        }
    }
}

#[test]
fn an_unknown_policy_is_refused_with_the_nearest_name() {
    let refusal = kit("LRU").unwrap_err().to_string();
    assert!(
        refusal.contains("eviction_policy") && refusal.contains("nearest is `lru`"),
        "{refusal}"
    );
}
