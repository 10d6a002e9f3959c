//! Edits the objects of a directory store, and then lets the store's tools and an engine read them.
//!
//! The first byte of an input chooses the reader's topology. Each further five bytes are one edit: the
//! object, the kind of edit, an offset of two bytes, and a value.

use std::sync::LazyLock;

use kvrelay_store::{Inventory, Read, Write};
use serde_json::json;
use twox_hash::XxHash3_128;

use crate::engine::{block_on, folder, loaded, serve};

const EDIT_BYTES: usize = 5;
const EDIT_KINDS: u8 = 7;
// Offsets and sizes from docs/store-format.md.
const HEADER_LEN_AT: usize = 16;
const BODY_LEN_AT: usize = 32;
const SUM_BYTES: usize = 16;

/// What an engine with two ranks writes.
static SOUND: LazyLock<Vec<Write>> = LazyLock::new(|| {
    let folder = folder();
    assert!(serve(json!({"tp": 2}), json!({"url": folder.path()})).unwrap().is_ok());
    block_on(async {
        let url = folder.path().to_str().unwrap();
        let (store, mut objects) = (kvrelay_store::open(url).unwrap(), Vec::new());
        for object in Inventory::open(url).unwrap().objects().await.unwrap() {
            let bytes = store.get(&[Read::new(object.name, 0..object.size)]).await.unwrap();
            objects.push(Write::new(object.name, bytes[0].clone().unwrap()));
        }
        objects.sort_by_key(|object| *object.name.as_bytes());
        objects
    })
});

/// Each reader on the sound store, each kind of edit followed by new checksums, and one long input.
/// libFuzzer makes inputs longer than its seeds only after many runs.
pub fn seeds() -> Vec<Vec<u8>> {
    let edits = (0..EDIT_KINDS).map(|kind| vec![kind, kind, kind, 24, 0, 1, kind, 6, 0, 0, 0]);
    let long = [0].into_iter().chain((0..8).flat_map(|object| [object, 5, 0, 0, 0])).collect();
    (0..3).map(|reader| vec![reader]).chain(edits).chain([long]).collect()
}

/// No request may fail and no block may leak. No loaded byte may be wrong, unless the input has
/// forged a checksum. Returns the tokens that the engine loaded.
pub fn run(input: &[u8]) -> u64 {
    let Some((reader, edits)) = input.split_first() else { return 0 };
    let (mut objects, mut is_forged) = (SOUND.clone(), false);
    for edit in edits.as_chunks::<EDIT_BYTES>().0 {
        is_forged |= apply(*edit, &mut objects);
    }
    let folder = folder();
    let url = folder.path().to_str().unwrap();
    block_on(async {
        kvrelay_store::open(url).unwrap().put(objects).await.unwrap();
        let inventory = Inventory::open(url).unwrap();
        let listed = inventory.objects().await.unwrap();
        inventory.labels(&listed).await.unwrap();
        for object in listed {
            inventory.check(object.name).await.unwrap();
        }
    });
    let shapes = [json!({"tp": 2}), json!({"block_size": 32}), json!({"pp": 2, "layout": "LBNHC"})];
    let shape = shapes[usize::from(*reader) % shapes.len()].clone();
    let report = serve(shape, json!({"url": url})).unwrap();
    assert!(report.is_ok() || (is_forged && report.bytes_wrong > 0), "{report:#?}");
    loaded(&report)
}

/// Returns whether the edit has forged the checksum of a body.
fn apply([object, kind, low, high, value]: [u8; EDIT_BYTES], objects: &mut Vec<Write>) -> bool {
    if objects.is_empty() {
        return false;
    }
    let (index, offset) = (usize::from(object) % objects.len(), u16::from_le_bytes([low, high]));
    let other = objects[usize::from(value) % objects.len()].bytes.clone();
    let Write { name, bytes, .. } = &mut objects[index];
    let offset = usize::from(offset) % bytes.len().max(1);
    match kind % EDIT_KINDS {
        0 => bytes.get_mut(offset).into_iter().for_each(|byte| *byte ^= value),
        1 => bytes.truncate(offset),
        2 => bytes.insert(offset, value),
        3 => *bytes = other,
        4 => drop(objects.remove(index)),
        5 => drop(seal_header(name.as_bytes(), bytes)),
        _ => {
            return seal_header(name.as_bytes(), bytes)
                .and_then(|len| seal_body(len, bytes))
                .is_some();
        }
    }
    false
}

/// Renews the header's checksums, so that an edit of the header gets past them. Returns the header's length.
fn seal_header(name: &[u8; 32], bytes: &mut [u8]) -> Option<usize> {
    let version_sum = blake3::hash(bytes.get(..12)?);
    bytes.get_mut(12..HEADER_LEN_AT)?.copy_from_slice(&version_sum.as_bytes()[..4]);
    let len = u32::from_le_bytes(*bytes.get(HEADER_LEN_AT..)?.first_chunk()?) as usize;
    let (fields, sum) = bytes.get_mut(..len)?.split_last_chunk_mut::<SUM_BYTES>()?;
    sum.copy_from_slice(&blake3::keyed_hash(name, fields).as_bytes()[..SUM_BYTES]);
    Some(len)
}

/// Renews the checksum of a body. Every body here is one segment.
fn seal_body(header_len: usize, bytes: &mut [u8]) -> Option<()> {
    let body_len = u64::from_le_bytes(*bytes.get(BODY_LEN_AT..)?.first_chunk()?);
    let (header, rest) = bytes.split_at_mut(header_len);
    let (sum, rest) = rest.split_first_chunk_mut::<SUM_BYTES>()?;
    let body = rest.get(..usize::try_from(body_len).ok()?).filter(|body| !body.is_empty())?;
    let seed = u64::from_le_bytes(*header.last_chunk()?);
    *sum = XxHash3_128::oneshot_with_seed(seed, body).to_le_bytes();
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reader_hits_in_the_sound_store_and_no_seed_finds_a_fault() {
        let loaded = Vec::from_iter(seeds().iter().map(|seed| run(seed)));
        assert!(loaded[..3].iter().all(|tokens| *tokens >= 32), "{loaded:?}");
    }

    #[test]
    fn the_targets_checksums_are_those_of_the_store() {
        let mut objects = SOUND.clone();
        for index in 0..objects.len() as u8 {
            apply([index, 6, 0, 0, 0], &mut objects);
        }
        assert_eq!(objects, *SOUND);
    }
}
