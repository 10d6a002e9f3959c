//! K5: whatever fails costs one request its hit, and nothing more.

use super::words::*;
use crate::faults::TransportFault;

/// Fails a load on each rank in turn. What the request then computes must be right for the next.
fn fail_each_rank(s: &mut Script) {
    for rank in 0..s.ranks {
        let ask = s.usual();
        s.inject(Fault::Rank(Decode, Some(rank), FailLoad));
        s.serve(ask);
        s.serve(ask);
    }
    s.serves_again();
}

pub(super) fn k05_a_load_fails_on_each_rank() -> Case {
    Case::new("A load fails on one rank while the others succeed.", fail_each_rank)
}

pub(super) fn k05_the_device_fails_each_copy() -> Case {
    Case::new("The device fails each of the first copies of a save, and of a load.", |s| {
        for copies in 0..4 {
            let text = s.text(2 * s.unit + 1);
            s.on_last_rank(s.source(), FailCopy(copies));
            s.serve(s.saving(text));
            s.serve(s.loading(text));

            let ask = s.usual();
            s.on_last_rank(Decode, FailCopy(copies));
            s.serve(ask);
        }
        s.serves_again();
    })
}

pub(super) fn k05_a_half_panics() -> Case {
    Case::new(
        "A panic ends a half of the connector with work under way, and the engine goes on.",
        |s| {
            for fault in [
                Fault::SchedulerPanic(s.source()),
                Fault::Rank(s.source(), Some(0), Panic),
                Fault::Rank(Decode, None, Panic),
            ] {
                let (first, second) = (s.usual(), s.usual());
                s.bring(first, Loading);
                s.inject(fault);
                s.submit(second);
                s.other_traffic(s.source(), 2 * s.unit);
                s.then(Lull);
                s.settle();
            }
            s.serves_again();
        },
    )
}

pub(super) fn k05_a_rank_dies() -> Case {
    Case::new("A rank dies during a load, on each side.", |s| {
        for side in [Decode, s.source()] {
            let ask = s.usual();
            s.bring(ask, Loading);
            s.on_last_rank(side, Dead);
            s.settle();
        }
        s.serves_again();
    })
}

pub(super) fn k05_the_transport_fails() -> Case {
    Case::new("Every read fails, and then panics in flight.", |s| {
        for fault in [TransportFault::Down, TransportFault::Panics] {
            let ask = s.usual();
            s.inject(Fault::Transport(fault));
            s.bring(ask, Ended);
            s.serves_again();
        }
    })
    .for_handoffs()
    .needing(Need::Transport)
}

pub(super) fn k05_vllm_50687() -> Case {
    let layers = json!([
        caches::attention(2),
        caches::window(24),
        caches::window(40),
        caches::window(72),
        caches::mamba()
    ]);
    Case::new("With 5 cache groups, one copy of a load fails.", |s| {
        for copies in 0..5 {
            let ask = s.usual();
            // A network may write past the decoder's device, and then only the prefiller's copies.
            s.on_all_ranks(if s.way == Way::Handoff { Prefill } else { Decode }, FailCopy(copies));
            s.serve(ask);
        }
        fail_each_rank(s);
    })
    .on([Setup::new("five-group", layers)])
}

pub(super) fn k05_sglang_38352() -> Case {
    Case::new("A read fails on one of 8 ranks, with the prefix cache on.", |s| {
        let ask = s.usual();
        s.then(EmptyPrefixCache(Decode));
        s.inject(Fault::Rank(Decode, Some(5), FailLoad));
        s.serve(ask);
        s.serve(ask);
    })
    .on([caches::dense_with_heads(8).with(json!({"tp": 8, "prefix_caching": true}))])
}
