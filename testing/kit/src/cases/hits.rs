//! K6, K7 and K8: what is offered is there, what was computed is offered, and all groups agree.

use kvrelay::connector::Capabilities;
use kvrelay_testing_engine::RequestOptions;

use super::prelude::*;
use crate::Kit;
use crate::sim::{CheckResult, require};

pub(super) fn k06_asking_again_changes_nothing() -> Case {
    Case::new("A hit is looked up and turned down five times before it is taken.", |s| {
        let spec = s.typical();
        s.serve(spec.with_options(RequestOptions { hits_refused: 5, ..RequestOptions::default() }));
    })
}

pub(super) fn k06_only_what_is_there_is_offered() -> Case {
    Case::new("Prompts are shorter and longer than what was kept, down to one token.", |s| {
        let unit = s.unit;
        for (kept, asked) in
            [(1, 1), (2, 2), (unit, unit), (unit + 1, 3 * unit), (3 * unit, unit + 1)]
        {
            let text = s.text(kept);
            s.serve(s.saving(text));
            s.serve(s.loading(text.of_len(asked)));
        }
    })
}

pub(super) fn k06_nothing_is_offered_before_its_save() -> Case {
    Case::new("A prompt comes again while its save is stalled on one rank, and on all.", |s| {
        for rank in [Some(s.ranks - 1), None] {
            let text = s.text(2 * s.unit + 1);
            s.inject(Fault::Rank(s.source(), rank, StallSaves));
            s.bring(s.saving(text), Ended);
            s.then(UntilStruck(s.source()));
            s.submit(s.loading(text));
            s.then(UntilQuiet);
            s.settle();
        }
    })
    .for_tiers_and_shared_stores()
}

pub(super) fn k06_lmcache_4133() -> Case {
    Case::new(
        "A hit of 768 tokens waits in the queue while other traffic overflows the tier.",
        |s| {
            let spec = s.loadable(768.max(s.unit) + 1);
            s.bring(spec.queued(AfterLookup), Offered);
            s.flood();
        },
    )
    .for_tiers()
    .needing(Need::SmallBudget)
    .on([caches::dense()])
}

pub(super) fn k06_lmcache_1467() -> Case {
    Case::new("With TP 4 and PP 2, one rank's shard of the later chunks is missing.", |s| {
        let spec = s.loadable(s.unit + 1).of_len(3 * s.unit + 1);
        s.inject(Fault::Rank(s.source(), Some(6), FailSave));
        s.serve(s.saving(spec.text));
        s.serve(spec);
        s.serves_again();
    })
    .on([caches::dense_with_heads(4).with(json!({"tp": 4, "pp": 2}))])
}

pub(super) fn k07_something_is_promised() -> Case {
    fn check(_: &Kit, capabilities: &Capabilities) -> CheckResult {
        let promised = capabilities.chunk().is_some() || capabilities.lease().is_some();
        require!(promised, MissedHit, "its capabilities promise no hit, so it may always miss");
        Ok(())
    }
    Case::direct("The connector keeps prompts or hands them off.", check)
}

pub(super) fn k07_a_prompt_hits_again() -> Case {
    Case::new("With room to spare, a prompt is loaded as far as the capabilities promise.", |s| {
        let spec = s.typical();
        s.serve(spec);
        s.serve(spec);
    })
}

pub(super) fn k07_a_chunked_prefill_leaves_no_hole() -> Case {
    Case::new("A prompt is computed 37 tokens a step, with drafts that are rejected.", |s| {
        let text = s.text(3 * s.unit + 1);
        let drafts = RequestOptions { rejected_drafts: 3, ..RequestOptions::default() };
        s.serve(s.saving(text).generating(5).with_options(drafts));
        s.serve(s.loading(text));
    })
    .with(json!({"max_step_tokens": 37}))
}

pub(super) fn k07_a_failed_save_is_made_again() -> Case {
    Case::new("A save fails on one rank, and the prompt is then computed once more.", |s| {
        let text = s.text(2 * s.unit + 1);
        s.on_last_rank(Decode, FailSave);
        s.serve(s.saving(text));
        s.serve(s.saving(text).taking_at_most(0));
        s.serve(s.loading(text));
    })
    .for_tiers()
}

pub(super) fn k07_a_reply_with_drafts() -> Case {
    Case::new(
        "A drafter's reply crosses a boundary, and the next turn has that reply in it.",
        |s| {
            let text = s.text(2 * s.unit - 7);
            s.serve(s.saving(text).generating(20));
            for more in [8, 9, 30] {
                let next_turn = text.of_len(text.len + more).with(Variant::Answer(text.len));
                s.serve(s.loading(next_turn).generating(8));
            }
        },
    )
    .on(caches::each_kind())
    .changed(|setup| setup.drafter = true)
}

pub(super) fn k07_vllm_54193() -> Case {
    Case::new(
        "Generation ends exactly on a boundary, and the next turn has that answer in it.",
        |s| {
            let text = s.text(2 * s.unit - 7);
            s.serve(s.saving(text).generating(7));
            s.serve(s.loading(text.of_len(2 * s.unit + 9).with(Variant::Answer(text.len))));
        },
    )
    .for_tiers()
}

pub(super) fn k07_vllm_46972() -> Case {
    Case::new(
        "With a drafter, blocks of 256 and steps of 8,192 tokens, no block is skipped.",
        |s| {
            let spec = s.loadable(2 * 8192 + 300);
            s.serve(spec);
        },
    )
    .on([Setup::new("dense", json!([caches::attention(1)]))
        .with(json!({"block_size": 256, "max_step_tokens": 8192}))])
    .changed(|setup| setup.drafter = true)
}

pub(super) fn k07_vllm_53951() -> Case {
    let windows = [32, 48, 64, 128].map(caches::window);
    let layers: Vec<_> = [caches::attention(2)].into_iter().chain(windows).collect();
    Case::new("With 1 full and 4 window groups and a drafter, what is saved can be hit.", |s| {
        for more in [1, 2, 17] {
            let spec = s.loadable(2 * s.unit + more);
            s.serve(spec);
        }
    })
    .on([Setup::new("four-window", layers.into())])
    .changed(|setup| setup.drafter = true)
}

pub(super) fn k08_every_boundary() -> Case {
    Case::new("Prompts end on and around blocks, windows and chunks.", |s| {
        for len in
            [15, 16, 17, 39, 40, 41, 63, 64, 65].into_iter().chain(s.unit * 2 - 1..s.unit * 2 + 3)
        {
            let spec = s.loadable(len);
            s.serve(spec);
        }
    })
}

pub(super) fn k08_chunks_sinks_and_rings() -> Case {
    Case::new("Prompts end on and around sinks, a ring's period and an attention's chunk.", |s| {
        for len in [4, 5, 13, 14, 40, 41, 42, 81].into_iter().chain(s.unit * 2..s.unit * 2 + 3) {
            let spec = s.loadable(len);
            s.serve(spec);
        }
    })
    .on(caches::chunks_sinks_and_rings())
}

pub(super) fn k08_the_engine_takes_less() -> Case {
    Case::new("The engine takes a shorter hit than is offered, at every residue of a block.", |s| {
        let spec = s.typical();
        for tokens in s.unit - 8..s.unit + 9 {
            s.serve(spec.taking_at_most(tokens));
        }
    })
}

pub(super) fn k08_vllm_46453() -> Case {
    Case::new(
        "Each step's save is lost in turn, so that the groups reach to different depths.",
        |s| {
            for turns in 0..5 {
                let text = s.text(3 * s.unit + 1);
                s.submit(s.saving(text));
                s.then(Turns(turns * s.unit.div_ceil(96)));
                s.on_all_ranks(Decode, FailSave);
                s.then(UntilQuiet);
                s.settle();
                s.serve(s.loading(text));
            }
        },
    )
    .for_tiers()
    .on([caches::recurrent(), caches::windowed()])
    .with(json!({"max_step_tokens": 64}))
}

pub(super) fn k08_vllm_42959() -> Case {
    Case::new("Saves are put off while the window moves on and its blocks are reused.", |s| {
        let text = s.text(1024);
        s.on_all_ranks(Decode, StallSaves);
        s.bring(s.saving(text), Ended);
        s.settle();
        for len in [257, 513, 769, 1024] {
            s.serve(s.loading(text.of_len(len)));
        }
    })
    .for_tiers()
    .on([Setup::new("window", json!([caches::window(300)]))
        .with(json!({"max_step_tokens": 64, "num_blocks": 56}))])
}

pub(super) fn k08_lmcache_4984() -> Case {
    Case::new(
        "With blocks of 1,616, one step runs from 1,616 to 4,538 and has no state at 3,232.",
        |s| {
            let text = s.text(1616);
            s.serve(s.saving(text));
            s.serve(s.saving(text.of_len(4538)));
            s.serve(s.loading(text.of_len(3300)));
            s.serve(s.loading(text.of_len(4539)));
        },
    )
    .on([caches::recurrent().with(json!({"block_size": 1616}))])
    .changed(|setup| setup.sparse_snapshots = true)
}
