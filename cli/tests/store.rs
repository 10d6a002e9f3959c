//! `kvrelay store`, and a capped directory that several processes write to.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, SystemTime};

use pretty_assertions::assert_eq;
use serde_json::{Value, json};
use tempfile::TempDir;

const MAX_BYTES: u64 = 4 << 20;

/// A working directory whose store is `kv`.
struct Folder(TempDir);

impl Folder {
    /// Makes a store with the four chunks of text 1, and a file that is not kvrelay's.
    fn with_a_store() -> Self {
        let folder = Self(TempDir::new().unwrap());
        assert_eq!(folder.loaded(1, None), 0);
        fs::write(folder.objects()[0].with_file_name("notes.kv"), "not ours").unwrap();
        folder
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvrelay"));
        command.current_dir(&self.0).args(arguments.split(' '));
        command
    }

    #[track_caller]
    fn json(&self, arguments: &str, status: i32) -> Value {
        let output = self.command(&format!("{arguments} --json")).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    fn write_scenario(&self, replicas: u32, workload: Value, max_bytes: Option<u64>) {
        let keys = json!({"url": "kv", "max_bytes": max_bytes, "lookup_timeout_s": 60});
        let scenario = json!({
            "model": {"name": "tiny", "layers": [{"kind": "attention", "kv_heads": 2, "head_dim": 16}]},
            "decode": {"replicas": replicas, "prefix_caching": false, "kv_transfer_config": {"kv_connector": "StoreConnector", "kv_connector_extra_config": keys}},
            "workload": workload,
        });
        fs::write(self.0.path().join("scenario.json"), scenario.to_string()).unwrap();
    }

    /// Serves 1,025 tokens of a text in a new process, and returns how many it loaded.
    fn loaded(&self, text: u32, max_bytes: Option<u64>) -> u64 {
        self.write_scenario(
            1,
            json!({"requests": [{"prompt_tokens": 1025, "text": text}]}),
            max_bytes,
        );
        let report = self.json("run scenario.json", 0);
        let loaded = report["engines"]["decode"]["external_kv_transfer"].as_u64().unwrap();
        assert_eq!(
            (&report["bytes_verified"], &report["bytes_wrong"]),
            (&json!(loaded * 128), &json!(0))
        );
        loaded
    }

    fn all(&self) -> Vec<PathBuf> {
        fn below(path: PathBuf) -> Vec<PathBuf> {
            let children = fs::read_dir(&path).into_iter().flatten().flatten();
            children.flat_map(|child| below(child.path())).chain([path]).collect()
        }
        below(self.0.path().join("kv"))
    }

    fn objects(&self) -> Vec<PathBuf> {
        let is_object = |path: &PathBuf| path.file_name().unwrap().len() == 67;
        self.all().into_iter().filter(is_object).collect()
    }

    fn bytes_on_disk(&self) -> u64 {
        self.all().iter().flat_map(fs::metadata).map(|file| file.blocks() * 512).sum()
    }

    fn has_the_stranger_s_file(&self) -> bool {
        self.all().iter().any(|path| path.ends_with("notes.kv"))
    }
}

fn age_by(path: &Path, hours: u64) {
    File::open(path)
        .unwrap()
        .set_modified(SystemTime::now() - Duration::from_secs(3600 * hours))
        .unwrap();
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn make_newer(bytes: &mut [u8]) {
    bytes[8] = 3;
    let check = blake3::hash(&bytes[..12]);
    bytes[12..16].copy_from_slice(&check.as_bytes()[..4]);
}

#[test]
fn ls_lists_each_object_and_nothing_else() {
    let folder = Folder::with_a_store();
    let listed = folder.json("store ls kv", 0);
    let bytes: u64 = folder.objects().iter().map(|path| fs::metadata(path).unwrap().len()).sum();
    assert_eq!((&listed["count"], &listed["bytes"]), (&json!(4), &json!(bytes)));
    let text = String::from_utf8(folder.command("store ls kv").output().unwrap().stdout).unwrap();
    assert!(
        text.starts_with(listed["objects"][0]["name"].as_str().unwrap())
            && text.contains("\n4 objects, 128."),
        "{text}"
    );
}

#[test]
fn verify_finds_damage_and_prune_deletes_only_that() {
    let folder = Folder::with_a_store();
    assert_eq!(folder.json("store verify kv", 0), json!({"sound": 4, "newer": 0, "damaged": []}));
    let objects = folder.objects();
    edit(&objects[0], |bytes| bytes[20_000] ^= 1);
    edit(&objects[1], |bytes| bytes.truncate(30_000));
    edit(&objects[2], |bytes| make_newer(bytes));
    let verified = folder.json("store verify kv", 1);
    assert_eq!(
        (&verified["sound"], &verified["newer"], verified["damaged"].as_array().unwrap().len()),
        (&json!(1), &json!(1), 2)
    );

    assert_eq!(folder.json("store prune kv --damaged --dry-run", 0)["deleted"], 2);
    assert_eq!(folder.objects().len(), 4);
    assert_eq!(folder.json("store prune kv --damaged", 0)["deleted"], 2);
    assert_eq!(
        objects.iter().map(|path| path.exists()).collect::<Vec<_>>(),
        [false, false, true, true]
    );
    assert!(folder.has_the_stranger_s_file());
}

#[test]
fn verify_names_what_stands_in_the_place_of_an_object_or_a_folder_and_prune_clears_it() {
    let folder = Folder::with_a_store();
    let objects = &folder.objects()[..2];
    objects.iter().for_each(|path| fs::remove_file(path).unwrap());
    assert!(Command::new("mkfifo").arg(&objects[0]).status().unwrap().success());
    fs::create_dir(&objects[1]).unwrap();
    let folders = (0..=255).map(|byte| folder.0.path().join(format!("kv/{byte:02x}")));
    let unused = folders.into_iter().find(|path| !path.exists()).unwrap();
    fs::write(&unused, "a letter").unwrap();

    let verified = folder.json("store verify kv", 1);
    assert_eq!((&verified["sound"], verified["damaged"].as_array().unwrap().len()), (&json!(2), 2));
    let text =
        String::from_utf8(folder.command("store verify kv").output().unwrap().stdout).unwrap();
    for (path, kind) in [(&objects[0], "a FIFO"), (&objects[1], "a folder"), (&unused, "a file")] {
        let path = path.strip_prefix(&folder.0).unwrap().display();
        assert!(text.contains(&format!("{path} is {kind} where")), "{text}");
    }

    assert_eq!(folder.json("store prune kv --damaged --dry-run", 0)["deleted"], 3);
    assert_eq!(folder.json("store verify kv", 1), verified);
    assert_eq!(folder.json("store prune kv --damaged", 0)["deleted"], 3);
    assert_eq!(folder.json("store verify kv", 0), json!({"sound": 2, "newer": 0, "damaged": []}));
    assert!(folder.all().iter().any(|path| fs::read(path).is_ok_and(|bytes| bytes == b"a letter")));
}

#[test]
fn prune_deletes_the_oldest_first() {
    let folder = Folder::with_a_store();
    let objects = folder.objects();
    (0..).zip(&objects).for_each(|(hours, path)| age_by(path, 10 * hours));
    let left = || objects.iter().map(|path| path.exists()).collect::<Vec<_>>();
    folder.json("store prune kv --older-than 1d", 0);
    assert_eq!(left(), [true, true, true, false]);
    folder.json("store prune kv --max-bytes 7e4", 0);
    assert_eq!(left(), [true, true, false, false]);
    assert_eq!(folder.json("store prune kv --max-bytes 0", 0)["bytes_left"], 0);
    assert!(folder.has_the_stranger_s_file());
    assert_eq!([folder.loaded(1, None), folder.loaded(1, None)], [0, 1024]);
}

#[test]
fn neither_prune_nor_eviction_deletes_a_newer_object_or_a_stranger_s_under_our_name() {
    let folder = Folder::with_a_store();
    let spared = &folder.objects()[..2];
    edit(&spared[0], |bytes| make_newer(bytes));
    fs::write(&spared[1], "a letter that only has such a name").unwrap();
    spared.iter().for_each(|path| age_by(path, 9));
    let overload = json!({"requests": [{"prompt_tokens": 1025, "count": 40}]});
    folder.write_scenario(1, overload, Some(MAX_BYTES));
    folder.json("run scenario.json", 0);
    assert!(folder.objects().len() < 4 * 40);
    folder.json("store prune kv --damaged --max-bytes 0", 0);
    assert!(folder.objects().len() == 2 && spared.iter().all(|path| path.exists()));
}

#[test]
fn bad_input_is_refused_and_makes_no_directory() {
    let folder = Folder::with_a_store();
    let refused = [
        ("store ls kvv", "there is no directory `kvv`"),
        ("store verify fiel://kv", "the nearest is `file`"),
        ("store prune kv", "--damaged"),
        ("store prune kv --older-than 12", "as in 12h"),
        ("store prune kv --max-bytes 1GB", "as in 500e9"),
    ];
    for (arguments, cause) in refused {
        let Output { status, stderr, .. } = folder.command(arguments).output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(status.code() == Some(2) && stderr.contains(cause), "{arguments}: {stderr}");
    }
    assert!(!folder.0.path().join("kvv").exists() && folder.objects().len() == 4);
}

#[test]
fn four_processes_overload_a_directory_and_it_stays_within_max_bytes() {
    let folder = Folder::with_a_store();
    // About five times the budget, with writers that are killed on the way.
    let faults = [20, 60]
        .map(|after| json!({"after_requests": after, "action": "restart", "engine": "decode"}));
    let workload = json!({"concurrency": 8, "requests": [{"prompt_tokens": 1025, "count": 160}], "faults": faults});
    folder.write_scenario(4, workload, Some(MAX_BYTES));
    let mut run = folder.command("run scenario.json").stdout(Stdio::null()).spawn().unwrap();
    let mut fullest = 0;
    while run.try_wait().unwrap().is_none() {
        // Writers wait for this lock, so no object is counted together with its successor.
        if let Ok(tally) = File::open(folder.0.path().join("kv/incoming/kvrelay.tally")) {
            tally.lock().unwrap();
            fullest = fullest.max(folder.bytes_on_disk());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    fullest = fullest.max(folder.bytes_on_disk());
    assert!((MAX_BYTES * 8 / 10..=MAX_BYTES).contains(&fullest), "{fullest}");
    assert!(folder.has_the_stranger_s_file());
    assert_eq!(folder.json("store verify kv", 0)["damaged"], json!([]));
    assert_eq!([folder.loaded(2, Some(MAX_BYTES)), folder.loaded(2, Some(MAX_BYTES))], [0, 1024]);
}

#[test]
fn a_budget_holds_across_restarts_and_spares_what_was_used_last() {
    let folder = Folder::with_a_store();
    assert_eq!(folder.loaded(2, Some(MAX_BYTES)), 0);
    folder.objects().iter().for_each(|path| age_by(path, 2));
    // A writer without a budget goes past it.
    folder.write_scenario(1, json!({"requests": [{"prompt_tokens": 1025, "count": 40}]}), None);
    folder.json("run scenario.json", 0);
    assert!(folder.bytes_on_disk() > MAX_BYTES);

    assert_eq!(folder.loaded(1, Some(MAX_BYTES)), 1024);
    assert_eq!(folder.loaded(3, Some(MAX_BYTES)), 0);
    assert!(folder.bytes_on_disk() <= MAX_BYTES);
    assert_eq!([folder.loaded(1, Some(MAX_BYTES)), folder.loaded(2, Some(MAX_BYTES))], [1024, 0]);
}
