//! Uses a segment of `shm://` while its header and its tables are overwritten.
//!
//! Each five bytes of an input are one step: its kind, a table or an object, a place of two bytes, and
//! a value.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write as _;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::LazyLock;

use kvrelay_store::{ObjectName, Read, Write};
use serde_json::{Value, json};

use crate::engine::{block_on, folder, loaded, serve};

const STEP_BYTES: usize = 5;
const MOST_STEPS: usize = 64;
const SEGMENT_BYTES: u64 = 4 << 20;
// The layout of a segment of that size, from connectors/store/src/shm/layout.rs.
const HEADER_BYTES: u64 = 4096;
const PAGES: u64 = 991;
const TABLES: u64 = 16;

/// A segment in which an engine has saved its prompt, without the zeros at its end.
static SOUND: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = folder();
    assert!(serve(json!({}), keys(folder.path())).unwrap().is_ok());
    let mut bytes = fs::read(folder.path().join("kv")).unwrap();
    bytes.truncate(bytes.iter().rposition(|byte| *byte != 0).unwrap() + 1);
    bytes
});

fn url(mount: &Path) -> String {
    format!("shm://kv?mount={}", mount.display())
}

fn keys(mount: &Path) -> Value {
    json!({"url": url(mount), "max_bytes": SEGMENT_BYTES})
}

/// No step at all; writes that evict; and damage to each table between calls.
pub fn seeds() -> Vec<Vec<u8>> {
    let evictions = (0..8).flat_map(|object| [0, object, 0, 0, 250, 1, object, 0, 0, 0]).collect();
    let damage = (0..=TABLES as u8).map(|table| {
        let steps = [[0, 1, 0, 0, 9], [5, table, 2, 0, 7], [0, 2, 0, 0, 250], [1, 1, 0, 0, 0]];
        [steps, [[2, 1, 0, 0, 0], [3, 0, 0, 0, 0], [4, 0, 0, 0, 0], [6, table, 1, 0, 1]]]
            .concat()
            .concat()
    });
    [Vec::new(), evictions].into_iter().chain(damage).collect()
}

/// Until the first damage, every call succeeds and a read gives what was last written, or nothing.
/// Afterwards a call may fail. At the end an engine starts on the segment, and must load no wrong
/// byte. Returns the tokens that the engine loaded.
pub fn run(input: &[u8]) -> u64 {
    let folder = folder();
    let path = folder.path().join("kv");
    let mut file =
        File::options().read(true).write(true).create_new(true).mode(0o600).open(path).unwrap();
    file.write_all(&SOUND).unwrap();
    file.set_len(SEGMENT_BYTES).unwrap();
    let steps = input.as_chunks::<STEP_BYTES>().0;
    block_on(play(&steps[..steps.len().min(MOST_STEPS)], &url(folder.path()), &file));
    let report = serve(json!({}), keys(folder.path())).unwrap();
    assert!(report.is_ok(), "{report:#?}");
    loaded(&report)
}

async fn play(steps: &[[u8; STEP_BYTES]], url: &str, file: &File) {
    let mut store = kvrelay_store::open(url).unwrap();
    let (mut written, mut is_damaged) = (HashMap::new(), false);
    for &[kind, which, low, high, value] in steps {
        let (name, place) =
            (ObjectName::from_bytes([which % 16; 32]), u16::from_le_bytes([low, high]));
        let result = match kind % 7 {
            0 => {
                let bytes = vec![low; usize::from(value) * 4000];
                written.insert(name, bytes.clone());
                store.put(vec![Write::new(name, bytes)]).await
            }
            1 => store.get(&[Read::new(name, 0..u64::MAX)]).await.map(|found| {
                assert!(
                    is_damaged || found[0].is_none() || found[0].as_ref() == written.get(&name)
                );
            }),
            2 => {
                written.remove(&name);
                store.delete(&[name]).await
            }
            3 => store.list(None).await.map(drop),
            4 => kvrelay_store::open(url).map(|reopened| store = reopened),
            damage => {
                is_damaged = true;
                overwrite(file, word_offset(which, place), |old| match damage {
                    5 => i64::from(value.cast_signed()).cast_unsigned(),
                    _ => old ^ (1 << (value % 64)),
                });
                Ok(())
            }
        };
        assert!(is_damaged || result.is_ok(), "{result:?}");
    }
}

/// The number after the last table stands for the header. Its first four words are left alone, since
/// any other value there makes the segment a foreign one, which is refused.
fn word_offset(table: u8, place: u16) -> u64 {
    match (u64::from(table) % (TABLES + 1), u64::from(place)) {
        (TABLES, place) => 8 * (4 + place % 4),
        (table, place) => HEADER_BYTES + 8 * (table * PAGES + place % PAGES),
    }
}

fn overwrite(file: &File, offset: u64, change: impl FnOnce(u64) -> u64) {
    let mut word = [0; 8];
    file.read_exact_at(&mut word, offset).unwrap();
    file.write_all_at(&change(u64::from_ne_bytes(word)).to_ne_bytes(), offset).unwrap();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sound_segment_hits_and_no_seed_finds_a_fault() {
        let loaded = Vec::from_iter(seeds().iter().map(|seed| run(seed)));
        assert!(loaded[0] >= 32 && loaded[1] == 0, "the second seed evicts the prompt: {loaded:?}");
    }
}
