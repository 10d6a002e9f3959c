//! Conversations: tiers that keep replies, and decoders that hand a request back to a prefiller.

use kvrelay::FailurePolicy;

use super::completion::TURNS_OF_A_LOAD;
use super::prelude::*;
use crate::sim::{RequestNumber, Text};

/// Every kind of cache. The ranks of some divide the tokens, and some engines are unequal.
fn every_cache() -> impl Iterator<Item = Setup> {
    let opaque = caches::windowed()
        .with(json!({"opaque_pages": true}))
        .changed(|setup| setup.may_refuse = true);
    let kinds = caches::each_kind().into_iter().chain(caches::chunks_sinks_and_rings());
    kinds.chain(caches::context_parallel()).chain([opaque])
}

/// The replies end before a chunk does, on its end, and after it. The last has one token, and so no KV.
fn turns_from_tiers(s: &mut Script) {
    let mut text = s.text(s.unit - 30);
    let mut spec = s.saving(text);
    for (reply, more) in [(9, 3), (19, 0), (s.unit / 2 + 5, 21), (1, 2)] {
        s.serve(spec.generating(reply));
        text = text.next_turn(reply, more);
        spec = s.loading(text);
    }
    s.serve(spec);
}

pub(super) fn k07_each_turn_hits_at_the_reply_s_end() -> Case {
    Case::new("Each prompt is the last one, its reply, and a few tokens more.", turns_from_tiers)
        .for_tiers_and_shared_stores()
        .needing(Need::KeepsReplies)
        .on(every_cache())
}

pub(super) fn k07_each_turn_hits_with_a_drafter() -> Case {
    k07_each_turn_hits_at_the_reply_s_end()
        .on(caches::each_kind())
        .changed(|setup| setup.drafter = true)
}

pub(super) fn k07_an_edited_reply_hits_at_the_prompt_s_end() -> Case {
    Case::new("The next prompt has none of the reply, only its start, or is the same again.", |s| {
        for edit in
            [|text: Text| text.of_len(text.len + 9), |text: Text| text.next_turn(5, 0), |text| text]
        {
            let text = s.text(s.unit + 37);
            s.serve(s.saving(text).generating(12));
            s.serve(s.loading(edit(text)));
        }
    })
    .for_tiers_and_shared_stores()
    .needing(Need::KeepsReplies)
    .on(every_cache().chain([caches::windowed().changed(|setup| setup.drafter = true)]))
}

pub(super) fn k07_a_next_turn_overtakes_an_edited_one() -> Case {
    // Under this policy a failed load ends the request, so a store may delete no tail.
    let must_load = caches::dense().changed(|setup| setup.failure_policy = FailurePolicy::Fail);
    Case::new("The edited turn is offered the prompt's tail, which the next turn replaces.", |s| {
        let text = s.text(2 * s.unit + 32);
        s.serve(s.saving(text).generating(4));
        let edited = s.bring(s.loading(text.of_len(3 * s.unit)).queued(AfterLookup), Offered);
        s.bring(s.loading(text.next_turn(4, 1)), Ended);
        s.then(UntilQuiet);
        s.then(Admit(edited));
    })
    .for_tiers_and_shared_stores()
    .needing(Need::KeepsReplies)
    .on([caches::dense(), caches::windowed(), must_load])
}

/// Serves a first turn, and returns its number with the request for the second.
fn first_turn(s: &mut Script) -> (RequestNumber, RequestSpec) {
    let text = s.text(s.unit + 5);
    let first = s.bring(RequestSpec::new(text, Route::Both).generating(70), Ended);
    (first, RequestSpec::new(text.next_turn(70, 4), Route::NextTurn(first, Tampering::None)))
}

fn turns_from_the_decoder(s: &mut Script) {
    let (_, mut spec) = first_turn(s);
    for (reply, more) in [(66, 0), (1, 17)] {
        let turn = s.bring(spec.generating(reply), Ended);
        spec = RequestSpec::new(
            spec.text.next_turn(reply, more),
            Route::NextTurn(turn, Tampering::None),
        );
    }
    s.submit(spec);
}

pub(super) fn k07_the_next_turn_reads_the_decoder() -> Case {
    let unequal = caches::windowed()
        .on(Prefill, json!({"tp": 2, "block_size": 32}))
        .on(Decode, json!({"pp": 2, "layout": "LBNHC"}));
    Case::new(
        "Each turn's prefiller gets the handle that the last turn's decoder returned.",
        turns_from_the_decoder,
    )
    .for_handoffs()
    .needing(Need::HandsBack)
    .on(every_cache().chain([unequal]))
}

pub(super) fn k07_the_next_turn_reads_a_decoder_with_a_drafter() -> Case {
    k07_the_next_turn_reads_the_decoder()
        .on(caches::each_kind())
        .changed(|setup| setup.drafter = true)
}

pub(super) fn k04_a_decoder_s_handle_is_of_no_use() -> Case {
    Case::new(
        "It is replayed, forged, another conversation's, expired, or a dead decoder's.",
        |s| {
            let (first, second) = first_turn(s);
            s.bring(second, Ended);
            s.bring(second, Ended);
            s.bring(second.by(Route::NextTurn(first, Tampering::Forged)), Ended);

            let (_, second) = first_turn(s);
            let stranger = s.text(second.text.len);
            s.bring(RequestSpec { text: stranger, ..second }, Ended);

            let (_, second) = first_turn(s);
            s.then(Pass(2 * s.decoder_lease));
            s.serve(second);

            let (_, second) = first_turn(s);
            s.then(Kill(Decode));
            s.serve(second);
        },
    )
    .for_handoffs()
    .needing(Need::HandsBack)
    .on([caches::dense(), caches::recurrent()])
    .changed(|setup| setup.failure_policy = FailurePolicy::Fail)
}

pub(super) fn k04_a_decoder_lease_ends_during_the_read() -> Case {
    Case::new("The decoder needs the leased blocks after each turn of the prefiller's load.", |s| {
        for turns in 0..TURNS_OF_A_LOAD {
            let (_, second) = first_turn(s);
            s.submit(second);
            s.then(Turns(turns));
            let frozen = s.inject(Fault::FrozenEngine(Prefill));
            s.then(GiveUpDecoderLeases);
            let other = s.other_traffic(Decode, 2 * s.unit);
            s.until(other, Ended);
            s.then(Heal(Some(frozen)));
            s.settle();
        }
    })
    .for_handoffs()
    .needing(Need::HandsBack)
    .on([caches::dense()])
    .placed(&[StackPlacement::Bare])
    .changed(|setup| setup.failure_policy = FailurePolicy::Fail)
}

pub(super) fn k12_idle_conversations_starve_no_decoder() -> Case {
    Case::new("Eight conversations end, in a pool that two would fill, and no time passes.", |s| {
        for _ in 0..8 {
            let text = s.text(300);
            s.bring(RequestSpec::new(text, Route::Both).generating(40), Ended);
        }
    })
    .for_handoffs()
    .needing(Need::HandsBack)
    .with(json!({"num_blocks": 56}))
}

pub(super) fn k08_a_load_leaves_whole_blocks() -> Case {
    Case::new(
        "A window is loaded at each place in a block, and the prefix cache serves it again.",
        |s| {
            // A tier need not keep the earlier blocks for a prompt that ends exactly with a chunk.
            let unit = s.unit;
            let lengths = [1, 2, 7, 8, 9, 16, 32].map(|more| unit + 48 + more);
            for len in lengths.into_iter().filter(|len| len % unit > 0) {
                let spec = s.loadable(len);
                s.then(EmptyPrefixCache(Decode));
                s.serve(spec);
                s.serve(spec.by(Route::Direct(Decode)));
            }
        },
    )
    .on([caches::windowed(), caches::windowed().on(Decode, json!({"block_size": 8}))])
    .needing(Need::Conversations)
    .with(json!({"prefix_caching": true}))
    .changed(|setup| setup.checks_prefix_cache = true)
}
