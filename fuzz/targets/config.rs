#![no_main]

use kvrelay_testing_handoff::fuzz::{config, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(config::seeds()), |input: &[u8]| {
    config::run(input);
});
