//! K3: no block is reused or written while a transfer needs it.

use super::prelude::*;

pub(super) fn k03_blocks_are_wanted_under_a_stalled_save() -> Case {
    Case::new("A save stalls, its request ends, and other requests take every free block.", |s| {
        let text = s.text(2 * s.unit + 1);
        s.on_last_rank(s.source(), StallSaves);
        s.submit(s.saving(text));
        s.then(UntilStruck(s.source()));
        let other = s.other_traffic(s.source(), text.len);
        s.until(other, Ended);
        // What is still being saved must not be served.
        s.submit(s.loading(text));
        s.then(UntilQuiet);
        s.settle();
        s.serve(s.loading(text));
    })
}

pub(super) fn k03_blocks_are_wanted_under_a_stalled_load() -> Case {
    Case::new(
        "A load stalls, its request is aborted, and it lands while another request runs.",
        |s| {
            let spec = s.typical();
            s.on_last_rank(Decode, StallLoads);
            abort_and_reuse(s, spec, spec.text.len);
        },
    )
}

pub(super) fn k03_a_read_lands_after_its_abort() -> Case {
    Case::new("A read that cannot be cancelled lands while another request runs.", |s| {
        let spec = s.loadable(2 * s.unit + 1);
        s.hold_up_loads();
        abort_and_reuse(s, spec, spec.text.len);
    })
    .for_handoffs()
    .needing(Need::Transport)
}

fn abort_and_reuse(s: &mut Script, spec: RequestSpec, next_len: u32) {
    let request = s.bring(spec, Loading);
    s.then(UntilStruck(Decode));
    s.then(Abort(request));
    let text = s.text(next_len);
    s.bring(RequestSpec::new(text, Route::Direct(Decode)).generating(40), Running);
    s.then(Turns(4));
    s.then(Heal(None));
}

pub(super) fn k03_a_load_lands_after_its_deadline() -> Case {
    Case::new("A load hangs past its deadline, and lands when other requests have run.", |s| {
        let spec = s.loadable(2 * s.unit + 1);
        s.hold_up_loads();
        let request = s.submit(spec);
        s.then(UntilStruck(Decode));
        s.then(PassDeadlines(request));
        let other = s.other_traffic(Decode, spec.text.len);
        s.until(other, Ended);
    })
}

pub(super) fn k03_vllm_52360() -> Case {
    Case::new("A save is queued, and its request is preempted in favour of another.", |s| {
        let text = s.text(2 * s.unit + 1);
        s.on_all_ranks(Decode, StallSaves);
        let request = s.bring(s.saving(text).generating(20), Running);
        s.then(Preempt(request));
        s.then(Abort(request));
        let other = s.other_traffic(Decode, text.len);
        s.until(other, Ended);
        s.settle();
        s.serve(s.loading(text));
    })
    .for_tiers()
}

pub(super) fn k03_sglang_35049() -> Case {
    Case::new("A transfer into 31 pages is aborted, and the next request needs 32.", |s| {
        let spec = s.loadable(31 * 16 + 1);
        s.hold_up_loads();
        abort_and_reuse(s, spec, 32 * 16 - 40);
    })
    .on([caches::dense().with(json!({"num_blocks": 76}))])
}

/// A request ends while its last forward pass is still queued, and a load is given its blocks.
fn load_behind_a_late_pass(s: &mut Script) {
    let spec = s.typical();
    let request = s.bring(spec.queued(AfterLookup), Offered);
    s.on_all_ranks(Decode, LateDevice);
    s.other_traffic(Decode, s.unit - 1);
    s.then(Turns(1));
    s.then(Admit(request));
    s.until(request, Ended);
}

pub(super) fn k03_vllm_45096() -> Case {
    Case::new(
        "A finished request's state block goes to a load while a pass on it is queued.",
        load_behind_a_late_pass,
    )
    .on([caches::recurrent()])
}

pub(super) fn k03_vllm_47373() -> Case {
    let mut states = caches::gdn();
    states["count"] = 3.into();
    let layers: Vec<_> = (0..10).flat_map(|_| [states.clone(), caches::attention(2)]).collect();
    Case::new(
        "With 10 attention layers of 40, blocks are zeroed and loaded behind a queued pass.",
        load_behind_a_late_pass,
    )
    .on([Setup::new("hybrid", layers.into())])
}
