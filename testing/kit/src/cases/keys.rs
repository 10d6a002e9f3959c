//! K10: whatever changes the KV changes the key, and nothing else does.

use super::prelude::*;

/// Saves and loads each variant of one text in turn. Each must miss the earlier variants, and hit
/// itself.
fn keep_apart(s: &mut Script, len: u32, variants: &[Variant]) {
    let text = s.text(len);
    for text in variants.iter().map(|variant| text.with(*variant)) {
        s.serve(s.saving(text));
        s.serve(s.loading(text));
    }
}

pub(super) fn k10_a_changed_token() -> Case {
    Case::new("One token differs, and all that follow it are the same.", |s| {
        let typos =
            [Variant::Plain, Variant::Typo(0), Variant::Typo(s.unit - 1), Variant::Typo(s.unit)];
        keep_apart(s, 3 * s.unit + 1, &typos);
    })
    .for_tiers()
}

pub(super) fn k10_a_drafter_looks_ahead() -> Case {
    Case::new("With a drafter, only the token after the end of a hit differs.", |s| {
        let (len, other) = (s.unit + 1, Variant::Typo(s.unit));
        if s.path == KvPath::Handoff {
            let (_, spec) = s.handle(len);
            s.serve(spec.with(other));
        }
        keep_apart(s, len, &[Variant::Plain, other]);
    })
    .on([caches::dense(), caches::recurrent()])
    .changed(|setup| setup.drafter = true)
}

pub(super) fn k10_other_weights_or_another_dtype() -> Case {
    Case::new(
        "The decoder has other weights than the prefiller, or another dtype of the same size.",
        |s| {
            let spec = s.typical();
            s.serve(spec);
            let spec = s.typical();
            s.then(Reset(Decode, 1));
            s.serve(spec);
            s.then(Reset(Decode, 0));
        },
    )
    .between_engines()
    .on([caches::dense(), caches::dense().on(Decode, json!({"kv_cache_dtype": "f16"}))])
}

pub(super) fn k10_another_process_hits() -> Case {
    Case::new("What an engine has shared is hit after its restart.", |s| {
        let spec = s.typical();
        s.then(Kill(Prefill));
        s.serve(spec.by(Route::Direct(Prefill)));
    })
    .for_shared_stores()
}

pub(super) fn k10_a_reset_to_the_same_identity() -> Case {
    Case::new("The weights change and the keys do not, after one save and during another.", |s| {
        for fault in [LateReports, StallSaves] {
            let (saved, saving) = (s.typical(), s.text(2 * s.unit + 1));
            s.on_last_rank(Decode, fault);
            s.bring(s.saving(saving), Ended);
            s.then(if fault == StallSaves { UntilStruck(Decode) } else { UntilQuiet });
            s.then(ResetInPlace(Decode));
            s.settle();
            for spec in [saved, s.loading(saving), saved] {
                s.serve(spec);
            }
        }
    })
    .for_tiers()
}

pub(super) fn k10_vllm_53495() -> Case {
    Case::new("The same tokens come with another salt, another adapter, or as embeddings.", |s| {
        let embeddings = |digest| Variant::Media { at: 0, digest };
        let variants = [
            Variant::Plain,
            Variant::Salt("a"),
            Variant::Salt("b"),
            Variant::Adapter("lora"),
            embeddings(1),
            embeddings(2),
        ];
        keep_apart(s, 49, &variants);
        keep_apart(s, s.unit + 1, &variants);
    })
    .for_tiers()
}

pub(super) fn k10_lmcache_3301() -> Case {
    Case::new(
        "Images differ in neither their first nor their last 16 bits, or only in their place.",
        |s| {
            let images = [
                (3, 0xAB00_0001_0000_00CD),
                (3, 0xAB00_0002_0000_00CD),
                (4, 0xAB00_0002_0000_00CD),
            ];
            keep_apart(s, s.unit + 1, &images.map(|(at, digest)| Variant::Media { at, digest }));
        },
    )
    .for_tiers()
}

pub(super) fn k10_vllm_44701() -> Case {
    Case::new("An adapter has the name of a salt, and is then loaded in another version.", |s| {
        keep_apart(
            s,
            s.unit + 1,
            &[Variant::Salt("sql@1"), Variant::Adapter("sql@1"), Variant::Adapter("sql@2")],
        );
    })
    .for_tiers()
}

pub(super) fn k10_vllm_42695() -> Case {
    Case::new("The weights change after one save has ended and while another is in flight.", |s| {
        let (saved, saving) = (s.typical(), s.text(2 * s.unit + 1));
        s.on_all_ranks(s.source(), LateReports);
        s.submit(s.saving(saving));
        s.then(UntilQuiet);
        let weights = 1 + s.path as u32;
        s.then(Reset(Prefill, weights));
        s.then(Reset(Decode, weights));
        s.settle();
        for spec in [saved, s.loading(saving), saved] {
            s.serve(spec);
        }
    })
}
