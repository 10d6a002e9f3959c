#![no_main]

use kvrelay_testing_handoff::fuzz::{handle, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(handle::seeds()), |input: &[u8]| {
    handle::run(input);
});
