#![no_main]

use kvrelay_handoff::fuzzing::{handle, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_seeds(handle::seeds()), |input: &[u8]| {
    handle::run(input);
});
