//! `shm://`: sharing, refusals, and segments that are damaged or deleted under their engines.

mod kills;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvrelay::registry::Registry;
use kvrelay_store::{BlockStore, Inventory, ObjectName, Write};
use kvrelay_testing::{Launcher, Scenario};
use pretty_assertions::assert_eq;
use rustix::fs::{FallocateFlags, fallocate};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{CHUNK, TOKEN_BYTES, dense, hybrid, loaded, prompts, serve, try_run, with_store};

pub(crate) const MAX_BYTES: u64 = 4 << 20;
/// The header and the tables lie within the first so many bytes of such a segment.
const TABLE_BYTES: u64 = 132 << 10;

/// A segment in a folder of its own under `/dev/shm`.
pub(crate) struct Segment(TempDir);

impl Segment {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    /// A segment that an engine has created, and left empty.
    fn created() -> Self {
        let segment = Self::new();
        serve(&dense(), &segment.engine(json!({})), prompts(&[1]));
        segment
    }

    pub(crate) fn url(&self) -> String {
        format!("shm://kv?mount={}", self.0.path().display())
    }

    fn path(&self) -> std::path::PathBuf {
        self.0.path().join("kv")
    }

    fn file(&self) -> File {
        File::options().write(true).open(self.path()).unwrap()
    }

    fn engine(&self, shape: Value) -> Value {
        with_store(shape, json!({"url": self.url(), "max_bytes": MAX_BYTES}))
    }

    fn open(&self) -> Arc<dyn BlockStore> {
        kvrelay_store::open(&self.url()).unwrap()
    }

    /// How many objects of a page each it holds at once.
    async fn capacity(&self) -> usize {
        let store = self.open();
        let page = |_| {
            Write::new(ObjectName::from_bytes([(); 32].map(|()| fastrand::u8(..))), vec![1; 4096])
        };
        store.put((0..3 * MAX_BYTES / 4096).map(page).collect()).await.unwrap();
        store.list(None).await.unwrap().objects.len()
    }
}

fn refusal(keys: Value) -> String {
    let engine = with_store(json!({}), keys);
    try_run(&json!({"model": dense(), "decode": engine, "workload": prompts(&[1])}))
        .unwrap_err()
        .to_string()
}

#[tokio::test]
async fn engines_of_any_shape_and_model_share_one_copy_that_outlives_them() {
    let (segment, prompt) = (Segment::new(), 3 * CHUNK + 1);
    for model in [dense(), hybrid()] {
        assert_eq!(
            loaded(&serve(&model, &segment.engine(json!({"tp": 2})), prompts(&[prompt]))),
            0
        );
    }
    for (model, hit) in [(dense(), 3 * CHUNK), (hybrid(), prompt)] {
        let reader = segment.engine(json!({"pp": 2, "block_size": 32, "layout": "BLNHC"}));
        let report = serve(&model, &reader, prompts(&[prompt + 1]));
        assert_eq!(loaded(&report), hit);
    }
    let inventory = Inventory::open(&segment.url()).unwrap();
    let objects = inventory.objects().await.unwrap();
    let labels = inventory.labels(&objects).await.unwrap();
    let of_dense =
        objects.iter().zip(labels).filter(|(_, label)| label.as_ref().unwrap().model() == "dense");
    let bytes: u64 = of_dense.map(|(object, _)| object.size).sum();
    assert_eq!(bytes / (CHUNK * TOKEN_BYTES), 3);
    let file = fs::metadata(segment.path()).unwrap();
    assert_eq!(
        (file.len(), file.blocks() * 512, file.mode() & 0o777),
        (MAX_BYTES, MAX_BYTES, 0o600)
    );
}

#[tokio::test]
async fn a_deleted_object_is_overwritten() {
    let (segment, name) = (Segment::created(), ObjectName::from_bytes([1; 32]));
    let has_text = || fs::read(segment.path()).unwrap().windows(6).any(|bytes| bytes == b"secret");
    segment.open().put(vec![Write::new(name, b"secret".repeat(2000))]).await.unwrap();
    assert!(has_text());
    segment.open().delete(&[name]).await.unwrap();
    assert!(!has_text());
}

#[test]
fn a_bad_url_or_a_foreign_file_is_refused_and_left_alone() {
    for (url, cause) in [
        ("shm://", "write shm://NAME"),
        ("shm://../etc/passwd", "write shm://NAME"),
        ("shm:/kv", "does not start with SCHEME://"),
        ("shm://kv?size=1", "the only option of shm:// is `mount`"),
        ("shm://kv?mount=/proc", "neither tmpfs nor hugetlbfs"),
        ("shm://kv?mount=/dev/shm/no/such", "No such file"),
    ] {
        let refusal = refusal(json!({"url": url, "max_bytes": MAX_BYTES}));
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert!(refusal(json!({"url": "shm://kv"})).contains("max_bytes is missing"));
    assert!(
        Inventory::open(&Segment::new().url()).unwrap_err().to_string().contains("does not exist")
    );

    type Spoil = fn(&Segment);
    let cases: [(Spoil, u64, &str); 8] = [
        (|_| {}, 2 * MAX_BYTES, "it has 4194304 bytes, and max_bytes asks for 8388608"),
        (|it| fs::write(it.path(), "a letter").unwrap(), MAX_BYTES, "another program's file"),
        (|it| fs::write(it.path(), [0; 9000]).unwrap(), MAX_BYTES, "another program's file"),
        (|it| it.file().write_all_at(&[0; 16], 0).unwrap(), MAX_BYTES, "or is damaged"),
        (|it| it.file().set_len(9000).unwrap(), MAX_BYTES, "it has 9000 of its 4194304 bytes"),
        (|it| it.file().write_all_at(&[2], 8).unwrap(), MAX_BYTES, "it has version 2"),
        (
            |it| it.file().set_permissions(Permissions::from_mode(0o666)).unwrap(),
            MAX_BYTES,
            "other users can open it",
        ),
        (
            |it| {
                fs::rename(it.path(), it.0.path().join("other")).unwrap();
                std::os::unix::fs::symlink("other", it.path()).unwrap();
            },
            MAX_BYTES,
            "symbolic links",
        ),
    ];
    for (spoil, max_bytes, cause) in cases {
        let segment = Segment::created();
        spoil(&segment);
        let before = fs::read(segment.path()).unwrap();
        let refusal = refusal(json!({"url": segment.url(), "max_bytes": max_bytes}));
        assert!(refusal.contains(cause), "{refusal}");
        assert!(fs::read(segment.path()).unwrap() == before, "{cause}");
    }
}

#[test]
fn a_mount_that_is_too_small_stops_start_up_with_the_size_needed() {
    const MOUNT: &str = "KVRELAY_TEST_SMALL_MOUNT";
    if let Ok(mount) = std::env::var(MOUNT) {
        let refusal = refusal(json!({"url": format!("shm://kv?mount={mount}"), "max_bytes": 1e9}));
        assert!(
            refusal.contains("it needs 999997440 bytes, and its mount has 67108864 free"),
            "{refusal}"
        );
        return assert_eq!(fs::read_dir(mount).unwrap().count(), 0);
    }
    let (mount, test) = (tempfile::tempdir().unwrap(), "shm::a_mount_that_is_too_small");
    let script = format!(r#"mount -t tmpfs -o size=64m small "${MOUNT}" && exec "$0" {test}"#);
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", &script]);
    let output =
        unshare.arg(std::env::current_exe().unwrap()).env(MOUNT, mount.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

/// Serves three prompts in turn, five times over. `spoil` runs before the third round.
fn serve_through(segment: &Segment, spoil: impl Fn()) -> kvrelay_testing::RunReport {
    let requests = (0..15).map(|nth| json!({"text": nth % 3, "prompt_tokens": 4 * CHUNK + 1}));
    let workload = json!({"requests": Vec::from_iter(requests)});
    let scenario =
        json!({"model": dense(), "decode": segment.engine(json!({"tp": 2})), "workload": workload});
    let (launcher, mut seen) = (Launcher::threads(Registry::linked().unwrap()), 0);
    let report = kvrelay_testing::run(
        &Scenario::from_json(&scenario.to_string()).unwrap(),
        &launcher,
        |ended| {
            if std::mem::replace(&mut seen, ended) != ended && ended == 6 {
                spoil();
            }
        },
    );
    report.inspect(|report| assert!(report.is_ok(), "{report:#?}")).unwrap()
}

#[test]
fn engines_move_to_a_new_segment_when_theirs_is_deleted_or_emptied() {
    let spoilers: [fn(&Segment); 2] =
        [|it| fs::remove_file(it.path()).unwrap(), |it| it.file().set_len(0).unwrap()];
    for spoil in spoilers {
        let segment = Segment::new();
        let report = serve_through(&segment, || spoil(&segment));
        assert_eq!((loaded(&report), report.failed_loads), (9 * 4 * CHUNK, 0));
    }
}

#[test]
fn a_segment_whose_creator_was_killed_is_created_anew() {
    let killed: [fn(&File); 3] = [
        |file| {
            file.set_len(0).unwrap();
            fallocate(file, FallocateFlags::KEEP_SIZE, 0, 2 * MAX_BYTES).unwrap();
        },
        |file| file.set_len(0).and(file.set_len(MAX_BYTES)).unwrap(),
        |file| file.write_all_at(&[0; 8], 0).unwrap(),
    ];
    for leave in killed {
        let segment = Segment::created();
        leave(&segment.file());
        let refusal = Inventory::open(&segment.url()).unwrap_err().to_string();
        assert!(refusal.contains("still creating"), "{refusal}");
        let report = serve(&dense(), &segment.engine(json!({})), prompts(&[CHUNK + 1; 2]));
        let size = segment.path().metadata().unwrap().blocks() * 512;
        assert_eq!((loaded(&report), size), (CHUNK, MAX_BYTES));
    }
}

#[test]
fn an_idle_process_unmaps_a_deleted_segment() {
    let segment = Segment::created();
    let (_idle, path) = (segment.open(), segment.path());
    let is_mapped =
        || fs::read_to_string("/proc/self/maps").unwrap().contains(path.to_str().unwrap());
    assert!(is_mapped());
    fs::remove_file(&path).unwrap();
    let began = Instant::now();
    while is_mapped() {
        assert!(began.elapsed() < Duration::from_secs(60), "the segment stays mapped");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[tokio::test]
async fn damage_anywhere_costs_only_hits_and_the_next_start_up_brings_all_the_room_back() {
    let capacity = Segment::created().capacity().await;
    for seed in 0..40 {
        let segment = Segment::new();
        let report = serve_through(&segment, || {
            let mut rng = fastrand::Rng::with_seed(seed);
            let end = if seed % 4 == 0 { 8 * TABLE_BYTES } else { TABLE_BYTES };
            for _ in 0..rng.usize(1..300) {
                let fill = [0, 1, 0xff, rng.u8(..)][rng.usize(..4)];
                // The first four words of the header never change, and are checked on every call.
                segment
                    .file()
                    .write_all_at(&vec![fill; 1 << rng.u32(..13)], rng.u64(32..end))
                    .unwrap();
            }
        });
        // Only the third round may miss, and the fourth where a body's damage had hidden more.
        assert!(loaded(&report) >= 6 * 4 * CHUNK, "seed {seed}: {report:#?}");
        assert_eq!(segment.capacity().await, capacity, "seed {seed}");
    }
}
