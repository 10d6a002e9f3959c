//! K11: a connector is the same in any stack. Every other case runs in all placements too.

use super::prelude::*;

pub(super) fn k11_a_twin_takes_over() -> Case {
    Case::new("The first of two twins fails its loads, and the second must give the hit.", |s| {
        let spec = s.typical();
        s.on_all_ranks(Decode, FailLoad);
        s.serve(spec);
        s.serves_again();
    })
    .placed(&[StackPlacement::Twin])
}

pub(super) fn k11_vllm_36547() -> Case {
    Case::new(
        "A handoff in a MultiConnector moves every token but the last, on hybrid models too.",
        |s| {
            let spec = s.loadable(2000);
            s.serve(spec);
        },
    )
    .for_handoffs()
    .placed(&[StackPlacement::Wrapped, StackPlacement::Nested])
}

pub(super) fn k11_lmcache_4355() -> Case {
    Case::new("Both twins have a hit. The one that is not chosen loads nothing, and unpins.", |s| {
        for _ in 0..3 {
            let spec = s.typical();
            s.serve(spec);
        }
        s.flood();
        s.serves_again();
    })
    .for_tiers()
    .on([caches::dense()])
    .placed(&[StackPlacement::Twin])
}

pub(super) fn k11_vllm_33292() -> Case {
    Case::new(
        "A wrapped connector needs every hook: a load, a preemption, an abort and a reset.",
        |s| {
            let spec = s.typical();
            let request = s.bring(spec.generating(10), Running);
            s.then(Preempt(request));
            s.then(Turns(2));
            s.then(Abort(request));
            s.settle();
            let weights = 1 + s.path as u32;
            s.then(Reset(Prefill, weights));
            s.then(Reset(Decode, weights));
            s.serve(spec);
            s.serves_again();
        },
    )
    .placed(&[StackPlacement::Wrapped, StackPlacement::Nested])
}

pub(super) fn k11_vllm_46777() -> Case {
    Case::new("Two children return parameters at the finish, and both leases must end.", |s| {
        let spec = s.typical();
        s.serve(spec);
    })
    .for_handoffs()
    .placed(&[StackPlacement::Twin])
}
