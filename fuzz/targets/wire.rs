#![no_main]

use kvrelay_testing_handoff::fuzz::{wire, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(wire::seeds()), |input: &[u8]| {
    wire::run(input);
});
