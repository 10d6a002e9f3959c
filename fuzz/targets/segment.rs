#![no_main]

use kvrelay_testing_handoff::fuzz::write_seeds;
use kvrelay_testing_store::segment;

libfuzzer_sys::fuzz_target!(init: write_seeds(segment::seeds()), |input: &[u8]| {
    segment::run(input);
});
