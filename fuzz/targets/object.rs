#![no_main]

use kvrelay_testing_handoff::fuzz::write_seeds;
use kvrelay_testing_store::object;

libfuzzer_sys::fuzz_target!(init: write_seeds(object::seeds()), |input: &[u8]| {
    object::run(input);
});
