//! K13 in push mode, where a router sends the prefill request and the decode request at once.

use super::prelude::*;
use crate::sim::Pairing::{self, Paired, Uncertain};
use crate::sim::{Event, REQUESTS_PER_POOL, RequestNumber};

/// The prompts take several steps, and so have several parts.
const STEP_TOKENS: u32 = 48;
/// Spreads a case's disturbances over the search, the parts and the final read.
const TURNS: [u32; 6] = [0, 1, 2, 4, 8, 16];
/// More requests than a pool holds.
const MORE_THAN_A_POOL: u64 = 4 * REQUESTS_PER_POOL;

fn case(about: &'static str, events: fn(&mut Script)) -> Case {
    Case::new(about, events)
        .for_handoffs()
        .needing(Need::PushMode)
        .placed(&[StackPlacement::Bare, StackPlacement::Wrapped, StackPlacement::Nested])
        .changed(|setup| {
            *setup = setup.clone().on(Prefill, json!({"max_step_tokens": STEP_TOKENS}));
            setup.is_push = true;
        })
}

/// The prefill request and the decode request for a new text.
fn pair(s: &mut Script, pairing: Pairing) -> [RequestSpec; 2] {
    let text = s.text(4 * s.unit + 5);
    [Route::PushPrefill(text.number, pairing), Route::PushDecode(text.number, pairing)]
        .map(|route| RequestSpec::new(text, route))
}

pub(super) fn k13_push_either_request_comes_first() -> Case {
    case(
        "The decode request comes before the prefill request, during it, and after its end.",
        |s| {
            let [prefill, decode] = pair(s, Paired);
            s.submit(decode);
            s.then(UntilQuiet);
            s.serve(prefill);
            for turns in [0, 3] {
                let [prefill, decode] = pair(s, Paired);
                s.submit(prefill);
                s.then(Turns(turns));
                s.serve(decode);
            }
            let [prefill, decode] = pair(s, Paired);
            s.bring(prefill, Ended);
            s.serve(decode);
        },
    )
}

pub(super) fn k13_push_the_partner_never_comes() -> Case {
    case("Each request comes alone, and then two prompts come under one id.", |s| {
        for side in [0, 1] {
            let alone = pair(s, Uncertain)[side];
            s.serve(alone);
        }
        let ([prefill, decode], [other, _]) = (pair(s, Uncertain), pair(s, Uncertain));
        s.submit(prefill);
        s.serve(RequestSpec { text: other.text, ..decode });
        s.serves_again();
    })
}

pub(super) fn k13_push_unclaimed_leases_fill_the_pool() -> Case {
    case(
        "Prefill requests come without their decode requests, until the prefiller's pool is full.",
        |s| {
            for _ in 0..MORE_THAN_A_POOL {
                let [prefill, _] = pair(s, Uncertain);
                s.submit(prefill);
            }
            s.serves_again();
        },
    )
}

pub(super) fn k13_push_a_request_is_interrupted_at_every_turn() -> Case {
    case(
        "The prefill is aborted or preempted, or the decode is aborted, ever later in the handoff.",
        |s| {
            let interruptions: [fn([RequestNumber; 2]) -> Event; 3] = [
                |[prefill, _]| Abort(prefill),
                |[prefill, _]| Preempt(prefill),
                |[_, decode]| Abort(decode),
            ];
            for (interrupt, turns) in
                interruptions.into_iter().flat_map(|it| TURNS.map(|turns| (it, turns)))
            {
                let requests = pair(s, Uncertain).map(|spec| s.submit(spec));
                s.then(Turns(turns));
                s.then(interrupt(requests));
                s.settle();
            }
            s.serves_again();
        },
    )
}

pub(super) fn k13_push_an_engine_dies() -> Case {
    case("The decoder and then the prefiller are killed while a prefill is streamed.", |s| {
        for (side, turns) in [(Decode, 4), (Prefill, 4), (Prefill, 16)] {
            for spec in pair(s, Uncertain) {
                s.submit(spec);
            }
            s.then(Turns(turns));
            s.then(Kill(side));
            s.serves_again();
        }
    })
}
