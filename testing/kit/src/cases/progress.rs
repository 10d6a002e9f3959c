//! K12: every wait ends. The cases of random traffic are here too, and may find any rule broken.

use super::prelude::*;

pub(super) fn k12_a_tight_pool() -> Case {
    Case::new("Eight requests share a pool that two would fill.", |s| {
        let specs = [(); 4].map(|()| s.loadable(300).generating(30));
        for spec in [specs, specs].concat() {
            s.submit(spec);
        }
    })
    .with(json!({"num_blocks": 56}))
}

pub(super) fn k12_a_silent_rank() -> Case {
    Case::new("A rank's load stays silent past every deadline, and the request goes on.", |s| {
        let spec = s.typical();
        s.on_last_rank(Decode, StallLoads);
        let request = s.submit(spec);
        s.then(UntilStruck(Decode));
        s.then(PassDeadlines(request));
        s.serves_again();
    })
}

pub(super) fn k12_vllm_57104() -> Case {
    Case::new("Of 7 blocks one request loads 4 and another 3, and each then needs one more.", |s| {
        let specs = [4, 3].map(|blocks| {
            // Saves may pin only half of this pool, so the prompt is saved in two requests.
            let spec = s.loadable(2 * 256 + 1).of_len(blocks * 256 + 1);
            s.serve(s.saving(spec.text));
            spec
        });
        for spec in specs {
            s.submit(spec);
        }
    })
    .on([caches::dense().with(json!({"block_size": 256, "num_blocks": 7}))])
}

pub(super) fn k12_vllm_43433() -> Case {
    Case::new(
        "The last request ends with its blocks still pinned, and no more traffic comes.",
        |s| {
            let text = s.text(2 * s.unit + 1);
            s.on_all_ranks(s.source(), LateReports);
            s.bring(s.saving(text), Ended);
            s.then(UntilQuiet);
        },
    )
}

pub(super) fn k12_vllm_46283() -> Case {
    Case::new(
        "A request is aborted while it waits for a prefiller that never answers again.",
        |s| {
            s.serves_again();
            let (_, spec) = s.handle(s.unit + 5);
            s.inject(Fault::FrozenEngine(Prefill));
            let request = s.submit(spec);
            s.then(UntilQuiet);
            s.then(Abort(request));
            s.then(Pass(s.past_deadlines));
            s.then(Kill(Prefill));
        },
    )
    .for_handoffs()
}

fn random_traffic(s: &mut Script) {
    // An episode has requests for every KV path, so it is added only once.
    if s.events.is_empty() {
        let mut traffic = s.traffic();
        s.events.extend([false, true].into_iter().flat_map(|deaths| traffic.episode(deaths)));
    }
}

pub(super) fn random_traffic_under_faults() -> Case {
    Case::new("Random requests meet random delays, faults and deaths.", random_traffic)
        .with(json!({"max_step_tokens": 200}))
}

pub(super) fn random_traffic_with_a_prefix_cache() -> Case {
    Case::new("The same with a prefix cache and a drafter.", random_traffic)
        .with(json!({"prefix_caching": true}))
        .changed(|setup| setup.drafter = true)
}

/// Every other setup gets a prefix cache, and a drafter.
fn random_traffic_on(about: &'static str, setups: impl IntoIterator<Item = Setup>) -> Case {
    let vary = |(setup, both): (Setup, bool)| {
        let keys = json!({"max_step_tokens": 200, "prefix_caching": both});
        setup.with(keys).changed(|setup| setup.drafter = both)
    };
    Case::new(about, random_traffic)
        .on(setups.into_iter().zip([true, false].into_iter().cycle()).map(vary))
        .placed(&[StackPlacement::Bare, StackPlacement::Twin])
}

pub(super) fn random_traffic_with_context_parallel() -> Case {
    random_traffic_on("The same on ranks that divide the tokens.", caches::context_parallel())
}

pub(super) fn random_traffic_with_chunks_sinks_and_rings() -> Case {
    let about = "The same with chunked-local attention, sinks and rings.";
    random_traffic_on(about, caches::chunks_sinks_and_rings())
}
