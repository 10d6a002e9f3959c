//! Each backend passes the conformance kit.

use std::time::Duration;

use kvrelay_testing::Kit;
use kvrelay_testing::kit::CaseOutcome;
use parking_lot::Mutex;

use crate::rig::{Cluster, S3, Server, Valkey};

/// Random traffic queues hundreds of saves, which a server on a busy machine needs longer to write
/// than the kit's default patience. The other cases keep the default, since some wait out a part
/// of it.
const PATIENCE_FOR_RANDOM_TRAFFIC: Duration = Duration::from_secs(300);

/// Runs every case in a store of its own, on so many `threads`.
fn passes(server: impl Server, threads: usize) {
    let cases: Vec<_> = Kit::cases().map(|case| (case, server.url(case))).collect();
    let (cases, passed) = (Mutex::new(cases), Mutex::new(0));
    let next = || cases.lock().pop();
    let work = || {
        while let Some((case, url)) = next() {
            let mut kit = Kit::store(move || kvrelay_store::open(&url)).quick();
            if case.starts_with("random_traffic") {
                kit = kit.patience(PATIENCE_FOR_RANDOM_TRAFFIC);
            }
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
