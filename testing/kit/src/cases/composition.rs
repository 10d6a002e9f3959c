//! K11: a connector is the same in any stack. Every other case runs in all placements too.

use super::words::*;

pub(super) fn k11_a_twin_takes_over() -> Case {
    Case::new("The first of two twins fails its loads, and the second must give the hit.", |s| {
        let ask = s.usual();
        s.on_all_ranks(Decode, FailLoad);
        s.serve(ask);
        s.serves_again();
    })
    .placed(&[Placement::Twin])
}

pub(super) fn k11_vllm_36547() -> Case {
    Case::new(
        "A handoff in a MultiConnector moves every token but the last, on hybrid models too.",
        |s| {
            let ask = s.loadable(2000);
            s.serve(ask);
        },
    )
    .for_handoffs()
    .placed(&[Placement::Wrapped, Placement::Nested])
}

pub(super) fn k11_lmcache_4355() -> Case {
    Case::new("Both twins have a hit. The one that is not chosen loads nothing, and unpins.", |s| {
        for _ in 0..3 {
            let ask = s.usual();
            s.serve(ask);
        }
        s.flood();
        s.serves_again();
    })
    .for_tiers()
    .on([caches::dense()])
    .placed(&[Placement::Twin])
}

pub(super) fn k11_vllm_33292() -> Case {
    Case::new(
        "A wrapped connector needs every hook: a load, a preemption, an abort and a reset.",
        |s| {
            let ask = s.usual();
            let request = s.bring(ask.generating(10), Running);
            s.then(Preempt(request));
            s.then(Turns(2));
            s.then(Abort(request));
            s.settle();
            let weights = 1 + s.way as u32;
            s.then(Reset(Prefill, weights));
            s.then(Reset(Decode, weights));
            s.serve(ask);
            s.serves_again();
        },
    )
    .placed(&[Placement::Wrapped, Placement::Nested])
}

pub(super) fn k11_vllm_46777() -> Case {
    Case::new("Two children return parameters at the finish, and both leases must end.", |s| {
        let ask = s.usual();
        s.serve(ask);
    })
    .for_handoffs()
    .placed(&[Placement::Twin])
}
