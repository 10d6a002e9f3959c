//! K9: any two engines pair exactly, or not at all.

use super::prelude::*;

const LAYOUTS: [&str; 8] =
    ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC", "k_transposed", "k_interleaved"];

/// Loads a whole prompt, and then one of which the decoder's own cache has a part.
fn whole_and_partial(s: &mut Script) {
    let spec = s.typical();
    s.then(EmptyPrefixCache(Decode));
    s.serve(spec);
    let spec = s.loadable(3 * s.unit + 7);
    s.then(EmptyPrefixCache(Decode));
    s.serve(spec.of_len(s.unit + 40).by(Route::Direct(Decode)));
    s.serve(spec);
}

pub(super) fn k09_every_layout() -> Case {
    let caches = [caches::dense(), caches::windowed(), caches::recurrent()].into_iter().cycle();
    Case::new("Both engines have each of the eight layouts.", whole_and_partial)
        .on(LAYOUTS
            .into_iter()
            .zip(caches)
            .map(|(layout, setup)| setup.with(json!({"layout": layout}))))
        .with(json!({"prefix_caching": true}))
}

pub(super) fn k09_unequal_engines() -> Case {
    let pair = |setup: Setup, prefill, decode| setup.on(Prefill, prefill).on(Decode, decode);
    let pairs = [
        pair(caches::dense_with_heads(8), json!({"tp": 4}), json!({"tp": 1})),
        pair(caches::dense(), json!({"block_size": 32}), json!({"block_size": 16})),
        pair(caches::dense_with_heads(6), json!({"tp": 2, "block_size": 12}), json!({"tp": 3})),
        pair(
            caches::dense(),
            json!({"tp": 4, "layout": "LBNHC"}),
            json!({"pp": 2, "layout": "k_transposed"}),
        ),
        pair(
            caches::windowed(),
            json!({"pp": 2}),
            json!({"tp": 2, "block_size": 8, "layout": "BLNHC"}),
        ),
        pair(caches::recurrent(), json!({"tp": 2, "conv_layout": "DS"}), json!({"block_size": 32})),
        pair(caches::mla(), json!({"tp": 4}), json!({"block_size": 64, "num_blocks": 1000})),
    ];
    Case::new("The engines differ in TP, PP, block size, layout and pool size.", whole_and_partial)
        .between_engines()
        .on(pairs)
        .with(json!({"prefix_caching": true}))
}

pub(super) fn k09_opaque_pages() -> Case {
    let unlike =
        [json!({}), json!({"layout": "LBNHC"}), json!({"tp": 2}), json!({"block_size": 32})];
    Case::new("Pages are opaque, and move whole between equal engines only.", whole_and_partial)
        .on(unlike.map(|keys| caches::dense().on(Decode, keys)))
        .with(json!({"opaque_pages": true, "prefix_caching": true}))
        .changed(|setup| (setup.may_refuse, setup.may_not_pair) = (true, true))
}

pub(super) fn k09_one_opaque_layer() -> Case {
    let setup = Setup::new("partly opaque", json!([caches::attention(2), caches::latent()]));
    Case::new("One layer is opaque, and the other is resharded beside it.", whole_and_partial)
        .on([setup.on(Decode, json!({"tp": 2, "layout": "LBNHC"}))])
        .with(json!({"opaque_layers": [1], "prefix_caching": true}))
        .changed(|setup| setup.may_refuse = true)
}

pub(super) fn k09_context_parallel() -> Case {
    Case::new("Ranks divide the tokens, and some have no token of a prompt.", |s| {
        whole_and_partial(s);
        let spec = s.loadable(2);
        s.serve(spec);
    })
    .on(caches::context_parallel())
    .with(json!({"prefix_caching": true}))
}

pub(super) fn k09_the_pools_move() -> Case {
    Case::new(
        "Each engine's pools move to new memory, and its connectors are attached again.",
        |s| {
            let before = s.typical();
            s.serve(before);
            for side in [Decode, Prefill] {
                s.then(MovePools(side));
                s.serve(before);
                s.serves_again();
            }
        },
    )
}

pub(super) fn k09_vllm_50558() -> Case {
    Case::new(
        "A prompt fills its last block, and the router appends the first sampled token.",
        |s| {
            let (_, spec) = s.handle(2 * s.unit);
            s.serve(spec.of_len(2 * s.unit + 1).with(Variant::Answer(2 * s.unit)));
        },
    )
    .for_handoffs()
}
