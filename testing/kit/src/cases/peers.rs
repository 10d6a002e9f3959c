//! K13: a peer's death costs only its own transfers.

use super::prelude::*;

/// A restart costs a handshake, so only the turns up to the first bytes are tried.
const TURNS_TO_THE_READ: u32 = 8;

pub(super) fn k13_the_prefiller_dies_at_every_turn() -> Case {
    Case::new(
        "The prefiller is killed after each turn of a load, and another takes its place.",
        |s| {
            s.at_every_turn(TURNS_TO_THE_READ, |s, _| {
                s.then(Kill(Prefill));
                s.serves_again();
            });
        },
    )
    .for_handoffs()
}

pub(super) fn k13_the_decoder_dies() -> Case {
    Case::new(
        "The decoder is killed with one request queued and one loading. Leases end in time.",
        |s| {
            let (queued, loading) = (s.typical(), s.typical());
            s.bring(queued.queued(AfterLookup), Offered);
            s.bring(loading, Loading);
            s.then(Kill(Decode));
            s.serves_again();
        },
    )
    .for_handoffs()
}

pub(super) fn k13_the_prefiller_freezes() -> Case {
    Case::new("The prefiller freezes during a load, past its lease and every deadline.", |s| {
        s.serves_again();
        let spec = s.typical();
        s.bring(spec, Loading);
        s.inject(Fault::FrozenEngine(Prefill));
        s.then(Pass(s.past_deadlines.max(2 * s.lease)));
        s.serves_again();
    })
    .for_handoffs()
}

pub(super) fn k13_vllm_49238() -> Case {
    Case::new("The prefiller restarts. An old handle comes, and new ones must work at once.", |s| {
        s.serves_again();
        s.then(Kill(Prefill));
        s.serves_again();

        let (_, old) = s.handle(s.unit + 5);
        s.then(Kill(Prefill));
        let (_, new) = s.handle(s.unit + 5);
        s.submit(old);
        s.submit(new);
        s.serves_again();
    })
    .for_handoffs()
}

pub(super) fn k13_dynamo_9344() -> Case {
    Case::new(
        "The prefiller drains for 5 s and stops, while the decoder has yet to finish pulling.",
        |s| {
            let (queued, loading) = (s.typical(), s.typical());
            s.bring(queued.queued(AfterLookup), Offered);
            s.hold_up_loads();
            s.bring(loading, Loading);
            s.then(UntilStruck(Decode));
            s.then(ShutDown(Prefill));
            s.serves_again();
        },
    )
    .for_handoffs()
}
