#![no_main]

use kvrelay_handoff::fuzzing::{config, write_seeds};
use kvrelay_offload::OffloadingConnector;

libfuzzer_sys::fuzz_target!(init: write_seeds(config::seeds()), |input: &[u8]| {
    config::run(input, &[OffloadingConnector::REGISTRATION]);
});
