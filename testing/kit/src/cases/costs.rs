//! K18: the scheduler never waits, and work follows the request and not the pool.

use super::prelude::*;
use crate::faults::StoreFault;
use crate::sim::{BLOCKINGS_TO_FAIL, HUGE_POOL};
use crate::store_contract::{never_blocks, with_handles};

fn checks_costs(about: &'static str, events: fn(&mut Script), setup: Setup) -> Case {
    Case::new(about, events).on([setup]).changed(|setup| setup.checks_costs = true)
}

pub(super) fn k18_a_frozen_backend() -> Case {
    Case::new("Requests are looked up while their source and every rank are frozen.", |s| {
        let spec = s.typical();
        let request = s.bring(spec.queued(BeforeLookup), Arrived);
        s.inject(Fault::FrozenEngine(Prefill));
        s.on_all_ranks(Decode, Frozen);
        s.then(Admit(request));
        s.then(UntilQuiet);
    })
}

pub(super) fn k18_a_hung_store() -> Case {
    let events = |s: &mut Script| {
        s.inject(Fault::Store(StoreFault::Hung));
        let requests = [(); 8].map(|()| s.other_traffic(Decode, s.unit + 1));
        s.then(UntilQuiet);
        for request in requests {
            s.then(PassDeadlines(request));
        }
    };
    checks_costs("Requests are looked up while the store hangs.", events, caches::dense())
        .for_tiers()
        .needing(Need::Store)
}

pub(super) fn k18_a_store_never_blocks() -> Case {
    Case::direct("No kind of call to the store keeps the runtime's thread waiting.", |kit, _| {
        with_handles(kit, never_blocks)
    })
    .needing(Need::Store)
}

pub(super) fn k18_no_job_blocks_a_thread() -> Case {
    let events = |s: &mut Script| {
        // A blocking call goes unseen now and then, when the thread is preempted while it is timed.
        for _ in 0..BLOCKINGS_TO_FAIL + 8 {
            s.serves_again();
        }
    };
    checks_costs(
        "Loads and saves must not keep a rank's thread or its runtime waiting.",
        events,
        caches::dense(),
    )
    .placed(&[StackPlacement::Bare])
}

pub(super) fn k18_dynamo_12750() -> Case {
    // K and V of 48 layers are the 96 pieces. The heads are small, so that a chunk fits any budget.
    let layers = json!([{"kind": "attention", "kv_heads": 1, "head_dim": 4, "count": 48}]);
    let events = |s: &mut Script| {
        let spec = s.loadable(s.unit + 1);
        s.serve(spec);
    };
    checks_costs(
        "A block has 96 pieces, and must move in few calls both ways.",
        events,
        Setup::new("dense", layers),
    )
}

pub(super) fn k18_vllm_48209() -> Case {
    let setup = caches::dense().with(json!({"num_blocks": HUGE_POOL, "audit": false}));
    checks_costs(
        "The pools are huge, and the handshake must not grow with them.",
        Script::serves_again,
        setup,
    )
}

pub(super) fn k18_vllm_45659() -> Case {
    let events = |s: &mut Script| {
        for _ in 0..8 {
            s.serves_again();
        }
    };
    checks_costs(
        "The scheduler's thread must not sleep in the connector's calls.",
        events,
        caches::dense(),
    )
}
