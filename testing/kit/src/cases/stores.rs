//! K14 and K15: a store's faults are misses, and a tier stays within its budget.

use super::prelude::*;
use crate::faults::StoreFault;
use crate::store_contract::{
    atomic_writes, listing, reads_and_writes, several_writers, with_handles,
};

/// Saves and loads under `fault`. Once it has healed, both texts must hit again.
fn serve_under(s: &mut Script, fault: StoreFault) {
    let (old, new) = (s.typical(), s.text(2 * s.unit + 1));
    s.inject(Fault::Store(fault));
    let requests = [s.submit(old), s.submit(s.saving(new))];
    if fault == StoreFault::Hung {
        s.then(UntilStruck(Decode));
        for request in requests {
            s.then(PassDeadlines(request));
        }
        s.then(Pass(s.past_deadlines));
    }
    for request in requests {
        s.until(request, Ended);
    }
    s.then(UntilQuiet);
    s.settle();
    for text in [old.text, new] {
        s.serve(s.saving(text));
        s.serve(s.loading(text));
    }
}

fn of_a_store(about: &'static str, events: fn(&mut Script)) -> Case {
    Case::new(about, events).for_shared_stores().needing(Need::Store)
}

pub(super) fn k14_a_store_reads_what_was_written() -> Case {
    Case::direct("Batches, ranges, missing objects, replacing and deleting.", |kit, _| {
        with_handles(kit, reads_and_writes)
    })
    .needing(Need::Store)
}

pub(super) fn k14_a_store_lists_its_objects() -> Case {
    Case::direct("The pages of a listing have every object, with its size.", |kit, _| {
        with_handles(kit, listing)
    })
    .needing(Need::Listing)
}

pub(super) fn k14_a_store_publishes_atomically() -> Case {
    Case::direct("An object is read while it is written, and writes are abandoned.", |kit, _| {
        with_handles(kit, atomic_writes)
    })
    .needing(Need::Store)
}

pub(super) fn k14_a_store_has_several_writers() -> Case {
    Case::direct(
        "Two handles on two threads write at once, to the same names and to others.",
        |kit, _| with_handles(kit, several_writers),
    )
    .needing(Need::Store)
}

pub(super) fn k14_a_store_loses_data() -> Case {
    of_a_store("The store is full, forgets objects, truncates reads and tears writes.", |s| {
        use StoreFault::{Forgets, Full, TearsWrites, Truncates};
        for fault in [Full, Forgets, Truncates, TearsWrites] {
            serve_under(s, fault);
        }
    })
}

pub(super) fn k14_vllm_49176() -> Case {
    Case::new("A lookup hits and the load fails. The request must not try for ever.", |s| {
        let spec = s.typical();
        s.on_all_ranks(Decode, FailLoad);
        s.bring(spec, Ended);
        s.settle();
        s.serve(s.saving(spec.text));
        s.serve(spec);
    })
    .for_tiers()
}

pub(super) fn k14_vllm_54363() -> Case {
    of_a_store("Objects have the right length and wrong bits, and then the store hangs.", |s| {
        serve_under(s, StoreFault::FlipsBits);
        serve_under(s, StoreFault::Hung);
    })
}

pub(super) fn k14_mooncake_849() -> Case {
    Case::new(
        "A writer is killed just after its saves began, which must not block their keys.",
        |s| {
            for turns in 1..5 {
                let text = s.text(2 * s.unit + 1);
                s.bring(s.saving(text), Running);
                s.then(Turns(turns));
                s.then(Kill(Prefill));
                s.settle();
                s.serve(s.saving(text));
                s.serve(s.loading(text));
            }
        },
    )
    .for_shared_stores()
}

pub(super) fn k14_lmcache_1491() -> Case {
    of_a_store("The store is down when the engines start, and comes up later.", |s| {
        s.inject(Fault::Store(StoreFault::Down));
        let requests = [Prefill, Decode].map(|side| s.other_traffic(side, s.unit + 1));
        for request in requests {
            s.until(request, Ended);
        }
        s.serves_again();
        serve_under(s, StoreFault::Down);
    })
}

pub(super) fn k15_twice_the_budget() -> Case {
    Case::new(
        "Twice the budget is saved. What is still offered fits it, and new prompts hit.",
        |s| {
            s.then(Start(Decode));
            s.then(TrackBuffers(Decode));
            s.flood();
            s.then(CheckBudget(Decode));
            s.serves_again();
        },
    )
    .for_tiers()
    .needing(Need::SmallBudget)
    .on([caches::dense().with(json!({"tp": 2}))])
}

pub(super) fn k15_failed_saves_give_their_room_back() -> Case {
    Case::new("Saves of twice the budget fail on one rank, and the next prompt must hit.", |s| {
        s.on_last_rank(Decode, FailEverySave);
        s.flood();
        s.settle();
        let spec = s.loadable(8 * s.unit + 1);
        s.serve(spec);
    })
    .for_tiers()
    .needing(Need::SmallBudget)
    .on([caches::dense().with(json!({"tp": 2}))])
    .placed(&[StackPlacement::Bare])
}

pub(super) fn k15_lmcache_4546() -> Case {
    Case::new(
        "A full tier is emptied by a reset and not by eviction, and must have room again.",
        |s| {
            s.flood();
            s.settle();
            s.then(Reset(Decode, 1));
            s.serves_again();
        },
    )
    .for_tiers()
    .needing(Need::SmallBudget)
    .on([caches::dense()])
}
