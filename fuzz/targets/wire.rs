#![no_main]

use kvrelay_handoff::fuzzing::{wire, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(wire::seeds()), |input: &[u8]| {
    wire::run(input);
});
