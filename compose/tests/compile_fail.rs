//! Mistakes that the types rule out. `TRYBUILD=overwrite` rewrites the expected errors.

#[test]
fn misuse_does_not_compile_and_the_right_forms_do() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("tests/compile_fail/*.rs");
    cases.pass("tests/compile_pass/*.rs");
}
