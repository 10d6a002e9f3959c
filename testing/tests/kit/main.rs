//! The kit passes small sound plugins of every kind, and fails each of them once it has a flaw.

mod broken;
mod host_tier;
mod map_store;
mod reports;
mod shared_memory;
mod single_group;
mod wrapper;

use std::sync::Arc;

use kvrelay::registry::{Registration, Registry};
use kvrelay_store::Abilities;
use kvrelay_testing::{Kit, conformance};
use map_store::MapStore;
use single_group::DenseTier;

fn tier(flaw: impl Into<Option<host_tier::Flaw>>) -> Kit {
    Kit::connector(host_tier::HostTier { flaw: flaw.into(), declares_all: false })
}

fn tier_for_all_caches(flaw: impl Into<Option<host_tier::Flaw>>) -> Kit {
    Kit::connector(host_tier::HostTier { flaw: flaw.into(), declares_all: true })
}

fn handoff(flaw: impl Into<Option<wrapper::Flaw>>) -> Kit {
    Kit::connector(wrapper::Wrapper::new(flaw.into()))
}

fn transport(flaw: impl Into<Option<shared_memory::Flaw>>) -> Kit {
    let flaw = flaw.into();
    Kit::transport(move |context| Ok(Box::new(shared_memory::SharedMemory::new(context, flaw))))
}

fn store(flaw: impl Into<Option<map_store::Flaw>>) -> Kit {
    of_store(MapStore { flaw: flaw.into(), ..MapStore::default() })
}

fn store_without_abilities() -> Kit {
    let abilities =
        Abilities::default().without_ranged_reads().without_listing().without_overwriting();
    of_store(MapStore { abilities, ..MapStore::default() })
}

fn of_store(store: MapStore) -> Kit {
    let store = Arc::new(store);
    Kit::store(move || Ok(store.clone()))
}

fn dense_tier_by_name() -> Kit {
    let mut registry = Registry::default();
    registry.register(Registration::single_group::<DenseTier>("DenseTier")).unwrap();
    Kit::config(r#"{"kv_connector": "DenseTier"}"#, registry).unwrap()
}

conformance!(sound_tier: tier(None).quick());
conformance!(sound_single_group: Kit::single_group(DenseTier {}).quick());
conformance!(sound_handoff: handoff(None).quick());
conformance!(sound_transport: transport(None).quick());
conformance!(sound_store: store(None).quick());
conformance!(sound_store_without_abilities: store_without_abilities().quick());
