//! What the drivers load, zero and hold for chunked-local attention, sinks and rings.

use kvrelay::LoadResult::Complete;
use kvrelay::{BlockId, FinishReason, GroupId, Retention, Snapshot};
use pretty_assertions::assert_eq;

use crate::rig::*;

#[test]
fn only_the_gap_between_sinks_and_a_window_in_one_block_is_zeroed() {
    let mut rig = Rig::new(&[Retention::SinkWindow { sinks: 1, window: 4 }]);
    rig.a.offer(0..6);
    let request = rig.add(20);
    assert_eq!(rig.hit(&request).missing(), cover([(0, 0..1), (0, 3..6)]));
    assert!(rig.admit(&request, 0).load.is_some());
    rig.step();
    // The ranks have zeroed by now, and the connector has yet to write.
    assert_eq!(rig.bytes(0, 0..2), [STALE, 0, 0, STALE, STALE, STALE, 0, 0]);
    rig.a.deliver();
    assert_eq!(verdict(&rig.collect()), Complete(6));

    rig.compute(&request, 12);
    rig.compute(&request, 13);
    assert_eq!(rig.a.state().available, cover([(0, 0..1), (0, 9..13)]));
    assert_eq!(rig.complete(request), [14, 0, 6, 0]);
    rig.assert_idle();
}

#[test]
fn a_prefiller_holds_the_chunk_that_its_decoder_resumes_in() {
    let mut rig = Rig::new(&[Retention::Full, Retention::ChunkedLocal(8)]);
    rig.a.state().hands_off = true;
    let request = rig.running(16);
    assert_eq!((request.stop_at(), request.resumes_at()), (16, Some(15)));
    assert_eq!(rig.compute(&request, 16), [12, 13]);
    assert!(rig.finish(request, FinishReason::Completed).kv_transfer_params.is_some());
}

#[test]
fn a_ring_is_handed_off_from_its_one_block_and_loaded_into_place_0() {
    const RING: &[Retention] = &[Retention::Full, Retention::Ring(4)];
    let mut prefiller = Rig::new(RING);
    prefiller.a.state().hands_off = true;
    let request = prefiller.running(11);
    assert_eq!(request.stop_at(), 10);
    prefiller.compute(&request, 10);
    let ring = [Snapshot::new(GroupId::new(1), BlockId::new(10), 10)];
    let finished =
        prefiller.scheduler.request_finished(request, FinishReason::Completed, &tables(0), &ring);
    assert_eq!(blocks(&finished.pins), [0, 1, 2, 10]);

    let mut decoder = Rig::new(RING);
    decoder.a.offer(0..10);
    let request = decoder.add(11);
    assert_eq!(decoder.hit(&request).tokens(), 8);
    decoder.a.state().offer = cover([(0, 0..10), (1, 9..10)]);
    assert_eq!(blocks(&decoder.admit(&request, 0).pins), [0, 1, 2, 10]);
    decoder.step();
    decoder.a.deliver();
    assert_eq!(verdict(&decoder.collect()), Complete(10));
    assert_eq!(decoder.bytes(1, 10..11), [109; 4]);
}
