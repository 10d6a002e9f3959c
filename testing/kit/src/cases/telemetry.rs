//! K16: the stack's counts equal the engine's. Every other case compares them too, whenever its
//! engines settle.

use super::prelude::*;

pub(super) fn k16_a_missed_prefill_is_counted() -> Case {
    Case::new(
        "A request asks for a remote prefill that nobody has, and has a hit in a tier.",
        |s| {
            let spec = s.loadable(s.unit + 9);
            s.serve(spec.by(Route::Params(Decode, r#"{"do_remote_prefill": true}"#)));
            s.serve(spec);
        },
    )
}

pub(super) fn k16_lmcache_2912() -> Case {
    Case::new(
        "A prompt of 17,050 tokens hits 768, is preempted at 8,448, and is counted once.",
        |s| {
            let spec = s.loadable(769).of_len(17_050);
            let request = s.bring(spec, Running);
            s.then(Preempt(request));
            s.then(Requeue(request));
            s.then(UntilQuiet);
        },
    )
    .for_tiers()
    .on([Setup::new("dense", json!([caches::attention(1)])).with(json!({"max_step_tokens": 7680}))])
}

pub(super) fn k16_vllm_28585() -> Case {
    Case::new("Of 1,000 tokens 600 are local and 200 are loaded, and each is counted once.", |s| {
        let spec = s.loadable(1000);
        s.then(EmptyPrefixCache(Decode));
        s.serve(spec.of_len(601).by(Route::Direct(Decode)));
        s.serve(spec.taking_at_most(800));
    })
    .on([caches::dense().with(json!({"block_size": 8, "prefix_caching": true}))])
}
