#![no_main]

use kvrelay_testing_handoff::fuzz::{geometry, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(geometry::seeds()), |input: &[u8]| {
    geometry::run(input);
});
