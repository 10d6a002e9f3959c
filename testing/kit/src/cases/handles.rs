//! K4: a read counts only under a lease that stood until it ended.

use std::time::Duration;

use kvrelay::FailurePolicy;

use super::completion::TURNS_OF_A_LOAD;
use super::prelude::*;
use crate::faults::TransportFault;

/// Lets every lease run out, and has the prefiller use the blocks again.
fn expire_and_reuse(s: &mut Script) {
    s.then(Pass(2 * s.lease));
    let other = s.other_traffic(Prefill, s.unit + 5);
    s.until(other, Ended);
}

pub(super) fn k04_a_lease_expires_before_the_read() -> Case {
    Case::new("A handle reaches the decoder after its lease has run out.", |s| {
        let (_, spec) = s.handle(s.unit + 5);
        expire_and_reuse(s);
        s.serve(spec);
        s.serves_again();
    })
    .for_handoffs()
}

pub(super) fn k04_a_lease_expires_during_the_read() -> Case {
    Case::new(
        "The decoder freezes after each turn of its load, until its lease has run out.",
        |s| {
            s.at_every_turn(TURNS_OF_A_LOAD, |s, _| {
                s.inject(Fault::FrozenEngine(Decode));
                expire_and_reuse(s);
            });
        },
    )
    .for_handoffs()
}

pub(super) fn k04_a_read_outlasts_its_lease() -> Case {
    Case::new("A read hangs until its lease has run out, and then lands.", |s| {
        let spec = s.typical();
        s.inject(Fault::Transport(TransportFault::Hung));
        s.submit(spec);
        s.then(UntilStruck(Decode));
        s.inject(Fault::FrozenEngine(Decode));
        expire_and_reuse(s);
    })
    .for_handoffs()
    .needing(Need::Transport)
}

pub(super) fn k04_a_queued_request_keeps_its_lease() -> Case {
    Case::new("A request waits in the decoder's queue for three leases, and then reads.", |s| {
        let (_, spec) = s.handle(s.unit + 5);
        s.submit(spec.queued(BeforeLookup));
        s.then(Pass((3 * s.lease).min(s.longest_lease * 2 / 5)));
    })
    .for_handoffs()
}

pub(super) fn k04_no_lease_outlives_its_longest_life() -> Case {
    Case::new("A request stays queued, and renews its lease, for longer than any may last.", |s| {
        let (_, spec) = s.handle(s.unit + 5);
        s.submit(spec.queued(BeforeLookup));
        s.then(OutliveLeases);
    })
    .for_handoffs()
    .on([caches::dense()])
}

pub(super) fn k04_a_replayed_handle() -> Case {
    Case::new(
        "A handle comes again after it was used, altered, and with another prompt.",
        misuse_handles,
    )
    .for_handoffs()
}

fn misuse_handles(s: &mut Script) {
    let len = s.unit + 5;
    let (_, spec) = s.handle(len);
    s.serve(spec);
    let other = s.other_traffic(Prefill, len);
    s.until(other, Ended);
    s.serve(spec);

    let (prefill, spec) = s.handle(len);
    s.serve(spec.by(Route::HandleOf(prefill, Tampering::Forged)));
    for variant in [Variant::Typo(0), Variant::Typo(len - 2), Variant::Salt("other")] {
        let (_, spec) = s.handle(len);
        s.serve(spec.with(variant));
    }
    let (_, spec) = s.handle(len);
    s.serve(spec.of_len(len / 2));
    s.serves_again();
}

pub(super) fn k04_aws_do_eks_84() -> Case {
    Case::new("The decoder gets to 42 requests 21 s after their leases have run out.", |s| {
        for _ in 0..42 {
            let (_, spec) = s.handle(40);
            s.bring(spec.queued(AfterLookup), Offered);
        }
        s.inject(Fault::FrozenEngine(Decode));
        s.then(Pass(s.lease + Duration::from_secs(21)));
        let other = s.other_traffic(Prefill, 42 * 40);
        s.until(other, Ended);
    })
    .for_handoffs()
    .on([caches::dense()])
}

pub(super) fn k04_vllm_50326() -> Case {
    Case::new("Each process has a clock of another origin, and a lease must still last.", |s| {
        let (_, spec) = s.handle(s.unit + 5);
        s.then(Pass(s.lease / 3));
        s.serve(spec);
    })
    .for_handoffs()
    .on([caches::dense().with(json!({"tp": 2, "pp": 2}))])
}

pub(super) fn k04_vllm_52234() -> Case {
    let layers = json!([caches::gdn(), caches::gdn(), caches::gdn(), caches::attention(2)]);
    Case::new(
        "With 1 attention and 3 GDN layers and the policy `fail`, handles are misused.",
        |s| {
            let (prefill, spec) = s.handle(s.unit);
            let blocks = Tampering::Added(r#"{"remote_block_ids": [[4000000000], [4000000000]]}"#);
            s.serve(spec.by(Route::HandleOf(prefill, blocks)));
            misuse_handles(s);
        },
    )
    .for_handoffs()
    .on([Setup::new("hybrid", layers)])
    .changed(|setup| setup.failure_policy = FailurePolicy::Fail)
}
