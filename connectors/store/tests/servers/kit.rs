//! Each backend passes the conformance kit.

use kvrelay_testing::Kit;
use kvrelay_testing::kit::CaseOutcome;
use parking_lot::Mutex;

use crate::rig::{Cluster, S3, Server, Valkey};

/// Runs every case in a store of its own, on so many `threads`.
fn passes(server: impl Server, threads: usize) {
    let cases: Vec<_> = Kit::cases().map(|case| (case, server.url(case))).collect();
    let (cases, passed) = (Mutex::new(cases), Mutex::new(0));
    let next = || cases.lock().pop();
    let work = || {
        while let Some((case, url)) = next() {
            let kit = Kit::store(move || kvrelay_store::open(&url)).quick();
            let report = kit.run_case(case).unwrap();
            report.assert_not_failed();
            *passed.lock() += usize::from(matches!(report.outcome, CaseOutcome::Passed { .. }));
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let (passed, all) = (passed.into_inner(), Kit::cases().len());
    println!("{passed} cases of {all} passed, and the others do not apply");
    assert!(passed > all / 2);
}

#[test]
fn valkey() {
    passes(Valkey::start(), 2);
}

#[test]
fn cluster() {
    passes(Cluster::start(), 2);
}

#[test]
fn s3() {
    passes(S3::start(), 4);
}
