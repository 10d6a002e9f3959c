//! K5: whatever fails costs one request its hit, and nothing more.

use super::prelude::*;
use crate::faults::TransportFault;

/// Fails a load on each rank in turn. The KV that the request computes instead must be right when
/// the next request hits it.
fn fail_each_rank(s: &mut Script) {
    for rank in 0..s.ranks {
        let spec = s.typical();
        s.inject(Fault::Rank(Decode, Some(rank), FailLoad));
        s.serve(spec);
        s.serve(spec);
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

            let spec = s.typical();
            s.on_last_rank(Decode, FailCopy(copies));
            s.serve(spec);
        }
        s.serves_again();
    })
}

pub(super) fn k05_a_half_panics() -> Case {
    Case::new(
        "A panic ends the scheduler or a worker connector with work under way, and the engine goes on.",
        |s| {
            for fault in [
                Fault::SchedulerPanic(s.source()),
                Fault::Rank(s.source(), Some(0), Panic),
                Fault::Rank(Decode, None, Panic),
            ] {
                let (first, second) = (s.typical(), s.typical());
                s.bring(first, Loading);
                s.inject(fault);
                s.submit(second);
                s.other_traffic(s.source(), 2 * s.unit);
                s.then(UntilQuiet);
                s.settle();
            }
            s.serves_again();
        },
    )
}

pub(super) fn k05_a_rank_dies() -> Case {
    Case::new("A rank dies during a load, on each side.", |s| {
        for side in [Decode, s.source()] {
            let spec = s.typical();
            s.bring(spec, Loading);
            s.on_last_rank(side, Dead);
            s.settle();
        }
        s.serves_again();
    })
}

pub(super) fn k05_the_transport_fails() -> Case {
    Case::new("Every read fails, and then panics in flight.", |s| {
        for fault in [TransportFault::Down, TransportFault::Panics] {
            let spec = s.typical();
            s.inject(Fault::Transport(fault));
            s.bring(spec, Ended);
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
            let spec = s.typical();
            // A transport may write to the decoder's memory without its `Device`. In a handoff,
            // only the prefiller's device is sure to be asked for a copy.
            s.on_all_ranks(
                if s.path == KvPath::Handoff { Prefill } else { Decode },
                FailCopy(copies),
            );
            s.serve(spec);
        }
        fail_each_rank(s);
    })
    .on([Setup::new("five-group", layers)])
}

pub(super) fn k05_sglang_38352() -> Case {
    Case::new("A read fails on one of 8 ranks, with the prefix cache on.", |s| {
        let spec = s.typical();
        s.then(EmptyPrefixCache(Decode));
        s.inject(Fault::Rank(Decode, Some(5), FailLoad));
        s.serve(spec);
        s.serve(spec);
    })
    .on([caches::dense_with_heads(8).with(json!({"tp": 8, "prefix_caching": true}))])
}
