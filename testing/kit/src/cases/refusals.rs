//! K17: bad configuration stops the start, and bad parameters cost one request its transfer.

use kvrelay::Stack;
use kvrelay::connector::Capabilities;

use super::prelude::*;
use crate::Kit;
use crate::sim::{BackendSwitches, CheckResult, require};
use crate::subject::{Origin, plain_cache};

const UNKNOWN_KEY: &str = "no_connector_has_this_key";

/// None of these has an address, so even a connector that trusts them dials nothing.
const MALFORMED_PARAMS: [&str; 8] = [
    "not JSON",
    "[1, 2]",
    r#"{"do_remote_prefill": "yes", "do_remote_decode": 1}"#,
    r#"{"do_remote_prefill": true}"#,
    r#"{"do_remote_prefill": true, "kvrelay_handle": 7}"#,
    r#"{"do_remote_prefill": true, "kvrelay_handle": ""}"#,
    r#"{"do_remote_prefill": true, "kvrelay_handle": "v1.é,,\u0000"}"#,
    r#"{"do_remote_prefill": true, "remote_engine_id": null, "remote_block_ids": [[-1]], "remote_request_id": {}}"#,
];

pub(super) fn k17_an_unknown_key() -> Case {
    fn check(kit: &Kit, _: &Capabilities) -> CheckResult {
        let Origin::Config(engine, registry) = &kit.subject.origin else { return Ok(()) };
        for (place, (name, _)) in engine.connectors().into_iter().enumerate() {
            let mut engine = engine.clone();
            engine.set_extra(UNKNOWN_KEY, |other| (other == place).then(|| 1.into()))?;
            let refusal =
                Stack::from_config(&engine.kv_transfer_config, registry, &plain_cache()?).err();
            let named = refusal.is_some_and(|error| error.to_string().contains(UNKNOWN_KEY));
            require!(named, Broken, "{name} does not refuse the key `{UNKNOWN_KEY}` by name");
        }
        Ok(())
    }
    Case::direct("Each connector of the configuration is given a key that it cannot know.", check)
        .needing(Need::Config)
}

pub(super) fn k17_a_hybrid_model_is_refused_by_name() -> Case {
    fn check(kit: &Kit, _: &Capabilities) -> CheckResult {
        for setup in [caches::windowed(), caches::recurrent()] {
            let cache = setup.shape(Decode, "any", 1)?.spec()?;
            let refusal = (kit.subject.build)(&cache, &BackendSwitches::default()).err();
            let named = refusal.is_some_and(|error| error.connector().is_some());
            require!(
                named,
                Broken,
                "it handles one group, and is not refused by name for a {setup}"
            );
        }
        Ok(())
    }
    Case::direct("A connector for one full-attention group is given a hybrid model.", check)
        .needing(Need::SingleGroup)
}

pub(super) fn k17_malformed_parameters() -> Case {
    Case::new("Requests with malformed kv_transfer_params run beside a sound one.", |s| {
        let spec = s.typical();
        s.submit(spec);
        for json in MALFORMED_PARAMS {
            let text = s.text(20);
            s.submit(RequestSpec::new(text, Route::Params(Decode, json)));
        }
        s.serves_again();
    })
}

pub(super) fn k17_vllm_51137() -> Case {
    Case::new("A sound handle comes with a huge TP size.", |s| {
        let (prefill, spec) = s.handle(s.unit);
        let huge =
            Tampering::Added(r#"{"tp_size": 1000000000000, "remote_tp_size": 1000000000000}"#);
        s.serve(spec.by(Route::HandleOf(prefill, huge)));
        s.serves_again();
    })
    .for_handoffs()
}
