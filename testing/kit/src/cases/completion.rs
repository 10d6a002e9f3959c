//! K1 and K2: each transfer ends once, and every block comes back.

use super::prelude::*;

/// More turns than a load takes from a peer that the decoder already knows.
pub(super) const TURNS_OF_A_LOAD: u32 = 14;

pub(super) fn k01_late_and_repeated_reports() -> Case {
    Case::new("One rank's reports come late, twice and out of order, and its steps twice.", |s| {
        for fault in [LateReports, Slow, Frozen] {
            let (first, second) = (s.loadable(s.unit + 1), s.loadable(s.unit + 9));
            for side in [Decode, s.source()] {
                s.on_all_ranks(side, Repeats);
                s.on_last_rank(side, fault);
            }
            s.submit(first);
            s.then(UntilQuiet);
            s.submit(second);
            s.then(UntilQuiet);
            s.settle();
        }
    })
}

pub(super) fn k01_reused_request_ids() -> Case {
    Case::new("Requests with other prompts have the same id, at once and after an abort.", |s| {
        let specs = [1, 2, 3].map(|more| s.loadable(s.unit + more).named("same"));
        s.on_all_ranks(Decode, LateReports);
        let aborted = s.bring(specs[0], Loading);
        s.then(UntilQuiet);
        s.then(Abort(aborted));
        s.submit(specs[1]);
        s.submit(specs[2]);
        s.then(UntilQuiet);
        s.settle();

        let texts = [(); 2].map(|()| s.text(s.unit + 1));
        for text in texts {
            s.submit(s.saving(text).named("same"));
        }
        s.settle();
        for text in texts {
            s.serve(s.loading(text).named("same"));
        }
    })
}

pub(super) fn k01_vllm_46240() -> Case {
    Case::new(
        "A request is aborted with a load and a save outstanding, which end in each order.",
        |s| {
            for first_to_end in [Some(StallLoads), Some(StallSaves), None] {
                let spec = s.loadable(s.unit + 1).of_len(3 * s.unit + 1).generating(100);
                s.on_all_ranks(Decode, StallSaves);
                let request = s.bring(spec, Running);
                s.then(UntilStruck(Decode));
                s.on_all_ranks(Decode, StallLoads);
                s.then(Preempt(request));
                s.until(request, Loading);
                s.then(Abort(request));
                s.then(Heal(first_to_end.map(|fault| Fault::Rank(Decode, None, fault))));
                s.then(UntilQuiet);
                s.settle();
            }
        },
    )
    .for_tiers()
}

pub(super) fn k01_vllm_57570() -> Case {
    Case::new("A queued request is cancelled, and the release cannot reach its prefiller.", |s| {
        let (_, spec) = s.handle(s.unit);
        s.then(Kill(Prefill));
        let request = s.submit(spec.queued(BeforeLookup));
        s.then(Abort(request));
        s.then(UntilQuiet);
        s.serves_again();
    })
    .for_handoffs()
}

pub(super) fn k02_an_abort_at_every_turn() -> Case {
    Case::new("A request is aborted after each turn of its load, with the clock stopped.", |s| {
        s.at_every_turn(TURNS_OF_A_LOAD, |s, request| s.then(Abort(request)));
        for queue in [BeforeLookup, AfterLookup] {
            let spec = s.typical();
            let request = s.bring(spec.queued(queue), Offered);
            s.then(Abort(request));
            s.settle();
        }
    })
}

pub(super) fn k02_a_preemption_at_every_turn() -> Case {
    Case::new("A request is preempted after each turn of its load, with the clock stopped.", |s| {
        s.at_every_turn(TURNS_OF_A_LOAD, |s, request| s.then(Preempt(request)));
    })
}

pub(super) fn k02_an_abort_during_a_prefill() -> Case {
    Case::new(
        "A request is aborted after each step of a chunked prefill, and then comes again.",
        |s| {
            for turns in 0..4 {
                let text = s.text(s.unit + 50);
                let request = s.submit(s.saving(text));
                s.then(Turns(turns));
                s.then(Abort(request));
                s.settle();
                s.serve(s.saving(text));
                s.serve(s.loading(text));
            }
        },
    )
    .with(json!({"max_step_tokens": 48}))
}

pub(super) fn k02_vllm_49118() -> Case {
    Case::new(
        "With 8 blocks of 4, the second of two 16-token prompts is aborted while queued.",
        |s| {
            let (first, second) = (s.text(16), s.text(16));
            s.submit(s.saving(first));
            let queued = s.submit(s.saving(second));
            s.then(Abort(queued));
        },
    )
    .on([caches::dense().with(json!({"block_size": 4, "num_blocks": 8}))])
}

pub(super) fn k02_vllm_18632() -> Case {
    Case::new(
        "The decoder's own cache has the whole prompt, and the prefiller must still let go.",
        |s| {
            let text = s.text(2 * s.unit + 1);
            s.serve(RequestSpec::new(text, Route::Direct(Decode)));
            s.serve(s.loading(text));
        },
    )
    .for_handoffs()
    .with(json!({"prefix_caching": true}))
}

pub(super) fn k02_vllm_41269() -> Case {
    Case::new(
        "The decoder rejects a request before admission, and the prefiller must let go.",
        |s| {
            let (prefill, _) = s.handle(s.unit);
            s.then(Reject(prefill));
        },
    )
    .for_handoffs()
}

pub(super) fn k02_vllm_43509() -> Case {
    Case::new(
        "Four siblings share a handle. A release comes before a rank knows of the lease.",
        |s| {
            let (_, spec) = s.handle(s.unit + 1);
            let siblings = [(); 4].map(|()| s.submit(spec.queued(BeforeLookup)));
            s.then(UntilQuiet);
            for sibling in siblings {
                s.then(Admit(sibling));
                s.until(sibling, Ended);
                s.then(UntilQuiet);
            }
            s.settle();

            s.on_last_rank(Prefill, StallSaves);
            let (_, spec) = s.handle(s.unit);
            let request = s.submit(spec.queued(BeforeLookup));
            s.then(Abort(request));
            s.then(UntilQuiet);
        },
    )
    .for_handoffs()
}
