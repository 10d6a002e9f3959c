//! Tokens that the engine has loaded through a connector outside the stack.

use kvrelay::{ErrorKind, FinishReason, Phase};
use pretty_assertions::assert_eq;

use crate::rig::*;

#[test]
fn they_count_as_external_for_no_connector_and_may_be_saved() {
    let mut rig = Rig::new(WINDOWED);
    let request = rig.add(20);
    rig.scheduler.resume_after_engine_load(&request, 4, 13).unwrap();
    assert_eq!(rig.scheduler.phase(&request), Ok(Phase::Running(13)));
    rig.compute(&request, 20);
    assert_eq!(rig.a.state().available, cover([(0, 0..20), (1, 9..20)]));

    let usage = rig.finish(request, FinishReason::Completed).usage.unwrap();
    assert_eq!([usage.local_cache_hit, usage.external_kv_transfer, usage.local_compute], [4, 9, 7]);
    assert!(usage.by_connector.is_empty());
    rig.assert_idle();
}

#[test]
fn wrong_counts_and_a_second_start_are_refused() {
    let mut rig = Rig::new(DENSE);
    let (waiting, running) = (rig.add(20), rig.running(20));
    for (request, local, tokens) in [(&waiting, 8, 4), (&waiting, 0, 21), (&running, 0, 4)] {
        let error = rig.scheduler.resume_after_engine_load(request, local, tokens).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Misuse);
    }
    assert_eq!(rig.scheduler.phase(&waiting), Ok(Phase::Waiting));
}
