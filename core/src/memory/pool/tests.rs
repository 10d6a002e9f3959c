use proptest::prelude::*;

use super::*;
use crate::RegionId;
use crate::memory::Host;
use crate::memory::device::byte_moves;

const KIB: u64 = 1 << 10;

proptest! {
    #![proptest_config(crate::seeded_cases(512))]
    #[test]
    fn located_copies_move_the_same_bytes_and_each_stays_in_one_extent(
        (offset, run) in (0..50usize, 1..40u64),
        loops in prop::collection::vec((2..6u64, 0..200u64, 0..200u64), 0..4),
        lengths in prop::collection::vec(1..150usize, 0..30),
        is_load: bool,
    ) {
        let copy = StridedCopy::new(RegionId::new(0), offset, offset, run);
        let copy = loops.into_iter().fold(copy, |copy, (count, src, dst)| copy.repeated(count, src, dst));
        // Later extents lie at lower addresses.
        let starts = (1..100).rev().map(|place| place << 20);
        let extents = starts.zip(lengths.into_iter().chain([1 << 16])).map(|(start, len)| start..start + len);
        let pool = BufferPool::new(Arc::new(Host)).shared;
        let buffer = PooledBuffer { pool, extents: extents.collect(), len: 1 << 16 };

        let addresses = Vec::from_iter(buffer.extents.iter().cloned().flatten().take(4000));
        let address = |offset: u64| addresses[offset as usize] as u64;
        let place = |(src, dst)| if is_load { (address(src), dst) } else { (src, address(dst)) };
        let mut expected = Vec::from_iter(byte_moves(std::slice::from_ref(&copy)).into_iter().map(place));
        expected.sort_unstable();
        let located = buffer.locate(if is_load { Direction::ToCache } else { Direction::FromCache }, vec![copy]);
        prop_assert_eq!(byte_moves(&located), expected);
        for copy in located {
            let (start, span) = if is_load { (copy.src, copy.spans().0) } else { (copy.dst, copy.spans().1) };
            prop_assert!(buffer.extents.iter().any(|it| it.contains(&start) && start + span as usize <= it.end));
        }
    }

    #[test]
    fn buffers_never_overlap_and_the_pool_is_hardly_larger_than_their_peak(
        steps in prop::collection::vec((0..3usize, 1..300 * KIB, any::<prop::sample::Index>()), 1..200),
    ) {
        let pool = BufferPool::new(Arc::new(Host));
        let (mut live, mut peak) = (Vec::<PooledBuffer>::new(), 0);
        for (kind, bytes, victim) in steps {
            if live.len() == 20 {
                live.swap_remove(victim.index(20));
            }
            let bytes = [bytes, 640 * KIB, bytes / KIB][kind];
            live.push(pool.take(bytes).unwrap());
            peak = peak.max(live.iter().map(PooledBuffer::len).sum());
        }
        let mut extents = Vec::from_iter(live.iter().flat_map(|buffer| buffer.extents.clone()));
        extents.sort_by_key(|extent| extent.start);
        prop_assert!(extents.windows(2).all(|pair| pair[0].end <= pair[1].start));
        prop_assert!(live.iter().all(|it| it.extents.iter().map(Range::len).sum::<usize>() >= it.len));
        let size = pool.shared.slabs.lock().bytes;
        prop_assert!(size <= peak + peak / FRACTION + 20 * GRANULE_BYTES.0, "{size} for {peak}");

        live.clear();
        let whole = pool.shared.free.lock().take(size).unwrap();
        prop_assert_eq!(whole.len(), pool.shared.slabs.lock().all.len(), "each slab is whole again");
    }
}

#[test]
fn a_buffer_that_no_machine_has_is_an_error() {
    let pool = BufferPool::new(Arc::new(Host));
    for bytes in [1 << 60, u64::MAX - (1 << 16), u64::MAX] {
        assert!(pool.take(bytes).unwrap_err().to_string().contains("cannot allocate"));
    }
}
