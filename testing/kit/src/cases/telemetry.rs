//! K16: the stack's counts are the engine's. Every other case compares them too, at each rest.

use super::words::*;

pub(super) fn k16_a_missed_prefill_is_counted() -> Case {
    Case::new(
        "A request asks for a remote prefill that nobody has, and has a hit in a tier.",
        |s| {
            let ask = s.loadable(s.unit + 9);
            s.serve(ask.by(Route::Params(Decode, r#"{"do_remote_prefill": true}"#)));
            s.serve(ask);
        },
    )
}

pub(super) fn k16_lmcache_2912() -> Case {
    Case::new(
        "A prompt of 17,050 tokens hits 768, is preempted at 8,448, and is counted once.",
        |s| {
            let ask = s.loadable(769).of_len(17_050);
            let request = s.bring(ask, Running);
            s.then(Preempt(request));
            s.then(Requeue(request));
            s.then(Lull);
        },
    )
    .for_tiers()
    .on([Setup::new("dense", json!([caches::attention(1)])).with(json!({"max_step_tokens": 7680}))])
}

pub(super) fn k16_vllm_28585() -> Case {
    Case::new("Of 1,000 tokens 600 are local and 200 are loaded, and each is counted once.", |s| {
        let ask = s.loadable(1000);
        s.then(EmptyPrefixCache(Decode));
        s.serve(ask.of_len(601).by(Route::Direct(Decode)));
        s.serve(ask.taking_at_most(800));
    })
    .on([caches::dense().with(json!({"block_size": 8, "prefix_caching": true}))])
}
