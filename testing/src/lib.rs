//! Tells whether a connector, or an engine that embeds kvrelay, is right.
//!
//! | To | Start at |
//! |---|---|
//! | Certify a connector, a store or a transport | [`conformance!`], then [`kit`] |
//! | Check that an engine keeps its duties | [`checking`] |
//! | Script a plugin's answers | `mocks`, with the feature of that name |
//! | Test an engine against a store or a network that fails | [`faults`] |
//! | Try a deployment | [`Scenario`] and [`run`] |
//!
//! Under them lies a reference engine that checks every byte that a connector moves.
//! It is a real paged engine without the arithmetic. In the place of KV it writes a function of
//! the tokens so far, by indexing of its own that shares no code with the planner. A [`Scenario`]
//! describes a deployment and its traffic; [`run`] serves it and returns a [`RunReport`].
//!
//! ```
//! use kvrelay::registry::Registry;
//! use kvrelay_offload as _;
//! use kvrelay_testing::{Launcher, Scenario, run};
//!
//! let scenario = Scenario::from_json(r#"{
//!     "model": {"name": "tiny", "layers": [{"kind": "attention", "kv_heads": 2, "head_dim": 8}]},
//!     "decode": {"prefix_caching": false, "kv_transfer_config": {
//!         "kv_connector": "OffloadingConnector",
//!         "kv_connector_extra_config": {"cpu_bytes_to_use": 1e6}}},
//!     "workload": {"requests": [{"prompt_tokens": 600, "text": 1, "count": 2}]}
//! }"#)?;
//! let report = run(&scenario, &Launcher::threads(Registry::linked()?), |_| {})?;
//! assert_eq!(report.engines.decode.external_kv_transfer, 512);
//! assert_eq!((report.bytes_verified, report.bytes_wrong), (512 * 64, 0));
//! # Ok::<(), kvrelay::Error>(())
//! ```

#[cfg(feature = "mocks")]
pub mod mocks;

#[doc(inline)]
pub use kvrelay_testing_kit::Kit;
#[doc(inline)]
pub use kvrelay_testing_kit::conformance;
#[doc(inline)]
pub use kvrelay_testing_runner::{
    EngineSummary, Engines, Latency, Launcher, PlanSummary, RankPlan, RankRead, RequestCounts,
    RunReport, Scenario, ShardRead, TracePrompt, check, run, serve_replica,
};

pub mod checking {
    //! Checks an engine: its duties with [`CheckingConnector`], and its description of its cache with
    //! [`check_layout`].

    #[doc(inline)]
    pub use kvrelay_testing_checker::{
        Breach, CheckingConfig, CheckingConnector, Finding, Slot, check_layout,
    };
}

pub mod faults {
    //! Wrappers that make a store or a transport fail on demand.
    //!
    //! ```
    //! use kvrelay_testing::faults::{FaultyStore, StoreFault, Switch};
    //! # fn wrap(store: std::sync::Arc<dyn kvrelay_store::BlockStore>) {
    //!
    //! let switch = Switch::default();
    //! let store = FaultyStore::new(store, switch.clone());
    //! // Give `store` to a `StoreConnector`, serve a request, and then:
    //! switch.set(StoreFault::Hung);
    //! // Serve another, and see that the fault has struck:
    //! assert!(switch.strikes() > 0);
    //! switch.heal();
    //! # }
    //! ```

    #[doc(inline)]
    pub use kvrelay_testing_kit::faults::{
        FaultyStore, FaultyTransport, StoreFault, Switch, TransportFault,
    };
}

pub mod kit {
    //! The conformance kit: named cases that hold a plugin to the rules of `docs/contract.md`.
    //!
    //! In a test file, [`conformance!`](crate::conformance) makes a test of each case. [`Kit`] also
    //! runs them by itself:
    //!
    //! ```
    //! use kvrelay_offload::OffloadingConnector;
    //! use kvrelay_testing::Kit;
    //! use kvrelay_testing::kit::CaseOutcome;
    //!
    //! let kit = Kit::connector(OffloadingConnector::new(1 << 30)?);
    //! let report = kit.run_case("k07_a_prompt_hits_again")?;
    //! assert!(matches!(report.outcome, CaseOutcome::Passed { setups: 32, .. }));
    //! let report = kit.run_case("k04_a_replayed_handle")?;
    //! assert!(matches!(report.outcome, CaseOutcome::Skipped { .. }));
    //! # Ok::<(), kvrelay::Error>(())
    //! ```

    #[doc(inline)]
    pub use kvrelay_testing_kit::{CaseOutcome, CaseReport, Conformance, Failure, Kit, Rule, Soak};
}
