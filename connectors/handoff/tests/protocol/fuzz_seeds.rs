//! The fuzz targets still accept the inputs that they start from.

use kvrelay_testing_handoff::fuzz::{config, geometry, handle, wire};

/// A seed that is refused early would leave the fuzzer to guess its way in.
fn exercise(seeds: Vec<Vec<u8>>, run: impl Fn(&[u8]) -> bool) {
    assert!(!seeds.is_empty());
    for (number, seed) in seeds.iter().enumerate() {
        assert!(run(seed), "seed {number} does not get through");
        run(&seed[..seed.len() / 2]);
    }
    assert!(!run(&[]));
}

#[test]
fn the_wire_s_seeds_get_through() {
    exercise(wire::seeds(), wire::run);
}

#[test]
fn the_handle_s_seeds_get_through() {
    exercise(handle::seeds(), handle::run);
}

#[test]
fn the_config_s_seeds_get_through() {
    exercise(config::seeds(), config::run);
}

#[test]
fn the_geometry_s_seeds_get_through() {
    exercise(geometry::seeds(), geometry::run);
}

#[test]
fn many_generated_geometries_get_through() {
    let gets_through = |number: &u32| {
        let mut input = [0; 256];
        blake3::Hasher::new().update(&number.to_le_bytes()).finalize_xof().fill(&mut input);
        input.iter_mut().for_each(|byte| *byte %= 32);
        input[2] |= geometry::GENERATED;
        geometry::run(&input)
    };
    let through = (0..500).filter(gets_through).count();
    assert!(through > 250, "{through}");
}
