//! The scheduler's modules form no cycle, so each can be read knowing only those that it uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

#[test]
fn no_module_of_the_scheduler_depends_on_itself() {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/scheduler")).unwrap();
    let mut sources = BTreeMap::new();
    for path in files.map(|file| file.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        sources.insert(name, fs::read_to_string(path).unwrap());
    }
    sources.remove("mod");

    let mut uses = BTreeMap::new();
    for (module, source) in &sources {
        let paths = source.split("super::").skip(1).map(|rest| match rest.strip_prefix('{') {
            Some(list) => list.split('}').next().unwrap(),
            None => rest.split([':', ';']).next().unwrap(),
        });
        let used: BTreeSet<_> = paths.flat_map(|path| path.split(',')).map(str::trim).collect();
        // An import through `mod.rs` would hide which module it comes from.
        assert!(used.iter().all(|used| sources.contains_key(*used)), "{module} imports {used:?}");
        uses.insert(module.as_str(), used);
    }
    assert!(uses["driver"].contains("loads"));

    while let Some(leaf) =
        uses.keys().copied().find(|module| uses[module].iter().all(|used| !uses.contains_key(used)))
    {
        uses.remove(leaf);
    }
    assert!(uses.is_empty(), "these modules are in a cycle, or use one: {uses:#?}");
}
