//! Something else in the place of an object or of a folder costs one miss.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use pretty_assertions::assert_eq;
use serde_json::json;

use crate::{CHUNK, TOKEN_BYTES, dense, files, in_directory, loaded, prompts, serve, with_store};

type Plant = fn(&Path);

fn fifo(path: &Path) {
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
}

/// A socket's own path must be short, so it is bound elsewhere.
fn socket(path: &Path) {
    let folder = tempfile::tempdir().unwrap();
    UnixListener::bind(folder.path().join("socket")).unwrap();
    fs::rename(folder.path().join("socket"), path).unwrap();
}

const SPECIAL_FILES: [(&str, Plant); 5] = [
    ("a FIFO", fifo),
    ("a socket", socket),
    ("a link to a device", |path| symlink("/dev/null", path).unwrap()),
    ("a link to itself", |path| symlink(path, path).unwrap()),
    ("a link to nothing", |path| symlink("nothing", path).unwrap()),
];

fn folder_with_a_letter(path: &Path) {
    fs::create_dir(path).and_then(|()| fs::write(path.join("letter"), "not ours")).unwrap();
}

fn letters_under(path: &Path) -> usize {
    match fs::read_dir(path) {
        Ok(children) => children.map(|child| letters_under(&child.unwrap().path())).sum(),
        Err(_) => usize::from(path.is_file() && fs::read(path).unwrap() == b"not ours"),
    }
}

/// Stores one chunk and lets `replace` put something in its way. Of the next two like prompts the
/// first must miss and the second hit. Returns how many of a stranger's letters are left.
fn misses_once(what: &str, replace: impl Fn(&Path)) -> usize {
    let store = tempfile::tempdir().unwrap();
    let engine = in_directory(json!({}), &store);
    serve(&dense(), &engine, prompts(&[CHUNK + 1]));
    let (object, bytes) = files(&store).pop_first().unwrap();
    let object = store.path().join(object);
    fs::remove_file(&object).unwrap();
    replace(&object);

    let report = serve(&dense(), &engine, prompts(&[CHUNK + 1; 2]));
    assert_eq!((loaded(&report), report.bytes_verified), (CHUNK, CHUNK * TOKEN_BYTES), "{what}");
    let faults = ["store_errors", "store_timeouts", "jobs_failed"].map(|name| report.counter(name));
    assert_eq!(faults, [0; 3], "{what}");
    assert!(fs::read(object).unwrap() == bytes, "{what}");
    letters_under(store.path())
}

#[test]
fn in_the_place_of_an_object() {
    for (what, plant) in SPECIAL_FILES {
        misses_once(what, plant);
    }
    misses_once("an empty folder", |path| fs::create_dir(path).unwrap());
    assert_eq!(misses_once("a full folder", folder_with_a_letter), 1);
}

#[test]
fn in_the_place_of_its_folder() {
    let replace_folder = |plant: Plant| {
        move |object: &Path| {
            fs::remove_dir(object.parent().unwrap()).unwrap();
            plant(object.parent().unwrap());
        }
    };
    for (what, plant) in SPECIAL_FILES {
        misses_once(what, replace_folder(plant));
    }
    let letter: Plant = |path| fs::write(path, "not ours").unwrap();
    assert_eq!(misses_once("a file", replace_folder(letter)), 1);
}

#[test]
fn in_the_place_of_the_tally() {
    for max_bytes in [None, Some(1 << 30)] {
        for plant in [fifo, folder_with_a_letter] {
            let store = tempfile::tempdir().unwrap();
            fs::create_dir(store.path().join("incoming")).unwrap();
            plant(&store.path().join("incoming/kvrelay.tally"));
            let engine =
                with_store(json!({}), json!({"url": store.path(), "max_bytes": max_bytes}));
            assert_eq!(loaded(&serve(&dense(), &engine, prompts(&[CHUNK + 1; 2]))), CHUNK);
        }
    }
}
