//! The bytes of one object: a header, a checksum for each segment of the body, the body, and a
//! [label](super::label).

use std::ops::Range;

use kvrelay_core::geometry::TokenShare;
use kvrelay_core::{Result, error};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use super::{Label, MAX_LABEL_BYTES};
use crate::{ObjectName, Read};

const MAGIC: &[u8; 8] = b"kvrelay\0";
/// The latest version. It differs from version 1 only in that a run says which tokens its rows have,
/// and is written only if some row lacks some tokens.
const VERSION: u32 = 2;
/// The magic, the version and a check on both. Every version starts so.
pub(crate) const PREAMBLE_BYTES: usize = 16;
/// The preamble, the header's length, and the fields before the runs.
const FIXED_BYTES: usize = 40;
const SUM_BYTES: usize = 16;
/// The unit of checking, and so of a ranged read.
const SEGMENT_BYTES: u64 = 64 << 10;
pub(crate) const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Says that the entry's object number `object` has the same range of `rows` of each of some
/// adjacent `parts`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RowRun {
    pub(super) object: u32,
    pub(super) parts: Range<u32>,
    pub(super) rows: Range<u32>,
    /// Those of the entry's tokens that each of these rows has.
    pub(super) tokens: TokenShare,
}

impl RowRun {
    /// How many words a run takes in a header of `version`.
    const fn words(version: u32) -> usize {
        if version == 1 { 5 } else { 8 }
    }

    fn encode(&self, version: u32) -> impl Iterator<Item = u32> + use<> {
        let Self { object, parts, rows, tokens } = self;
        let words = [*object, parts.start, parts.end, rows.start, rows.end];
        words.into_iter().chain(<[u32; 3]>::from(*tokens)).take(Self::words(version))
    }

    /// The run whose `nth` word is `word(nth)`, if that is a valid one.
    fn decode(version: u32, word: impl Fn(usize) -> u32) -> Option<Self> {
        let tokens = match version {
            1 => TokenShare::ALL,
            _ => [5, 6, 7].map(&word).try_into().ok()?,
        };
        Some(Self { object: word(0), parts: word(1)..word(2), rows: word(3)..word(4), tokens })
    }
}

/// The earliest version that can describe `runs`, so that as many releases as possible read them.
fn version_for(runs: &[RowRun]) -> u32 {
    if runs.iter().all(|run| run.tokens == TokenShare::ALL) { 1 } else { VERSION }
}

/// The start of every object, which describes the object and the entry that it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header {
    /// The object's number in its entry. The head is 0.
    pub(super) index: u32,
    pub(super) tokens: Range<u32>,
    pub(super) body_bytes: u64,
    /// The runs of all the entry's objects, so that any one header describes the whole entry.
    pub(super) runs: Vec<RowRun>,
}

/// The result of parsing the first bytes of an object.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum ParsedHeader {
    Header(Header),
    /// The header is longer than the bytes that were read.
    Incomplete,
    Newer,
    Damaged,
}

impl Header {
    /// The most runs like `runs` that a header has room for.
    pub(super) fn max_runs(runs: &[RowRun]) -> usize {
        (MAX_HEADER_BYTES as usize - FIXED_BYTES - SUM_BYTES)
            / (4 * RowRun::words(version_for(runs)))
    }

    pub(crate) fn parse(name: ObjectName, bytes: &[u8]) -> ParsedHeader {
        let word = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let version = match word(MAGIC.len()).filter(|it| bytes.starts_with(&preamble(*it))) {
            Some(version @ 1..=VERSION) => version,
            Some(version) if version > VERSION => return ParsedHeader::Newer,
            _ => return ParsedHeader::Damaged,
        };
        let lengths = FIXED_BYTES + SUM_BYTES..=MAX_HEADER_BYTES as usize;
        let len = word(PREAMBLE_BYTES).map(|len| len as usize).filter(|len| lengths.contains(len));
        let Some(len) = len else { return ParsedHeader::Damaged };
        let Some(stored) = bytes.get(..len) else { return ParsedHeader::Incomplete };

        let word = |at: usize| word(at).unwrap_or(0);
        let run_bytes = 4 * RowRun::words(version);
        let run =
            |run| RowRun::decode(version, |nth| word(FIXED_BYTES + run * run_bytes + nth * 4));
        let Some(runs) = (0..(len - lengths.start()) / run_bytes).map(run).collect() else {
            return ParsedHeader::Damaged;
        };
        let header = Self {
            index: word(20),
            tokens: word(24)..word(28),
            body_bytes: u64::from(word(32)) | u64::from(word(36)) << 32,
            runs,
        };
        if header.encode(name) == stored {
            ParsedHeader::Header(header)
        } else {
            ParsedHeader::Damaged
        }
    }

    /// The encoded fields between the header's length and its checksum.
    pub(super) fn fields(&self) -> Vec<u8> {
        let Self { index, tokens, body_bytes, runs } = self;
        let fixed =
            [*index, tokens.start, tokens.end, *body_bytes as u32, (body_bytes >> 32) as u32];
        let version = version_for(runs);
        let runs = runs.iter().flat_map(|run| run.encode(version));
        fixed.into_iter().chain(runs).flat_map(u32::to_le_bytes).collect()
    }

    /// The checksum covers the name, so an object under another's name is damaged.
    fn encode(&self, name: ObjectName) -> Vec<u8> {
        let version = version_for(&self.runs);
        let len = (FIXED_BYTES + self.runs.len() * 4 * RowRun::words(version) + SUM_BYTES) as u32;
        let mut bytes = [&preamble(version)[..], &len.to_le_bytes(), &self.fields()].concat();
        let sum = blake3::keyed_hash(name.as_bytes(), &bytes);
        bytes.extend(&sum.as_bytes()[..SUM_BYTES]);
        bytes
    }
}

/// Whether an object that starts with `bytes` may be deleted to make room. It must be of this
/// format, although it may be damaged: not of a later version, and not another program's file.
pub(crate) fn is_ours(bytes: &[u8]) -> bool {
    let start = &bytes[..bytes.len().min(MAGIC.len())];
    let wrong = start.iter().zip(MAGIC).filter(|(found, right)| found != right).count();
    // Allow for one damaged byte in a complete magic, and for the zeros that a power cut leaves.
    let has_our_magic = wrong <= start.len() / MAGIC.len() || start.iter().all(|byte| *byte == 0);
    has_our_magic && Header::parse(ObjectName::PROBE, bytes) != ParsedHeader::Newer
}

/// The preamble has its own checksum. Without it, a flipped bit in the version could look like a
/// newer format, and the damaged object would never be replaced.
fn preamble(version: u32) -> Vec<u8> {
    let start = [&MAGIC[..], &version.to_le_bytes()].concat();
    [&start, &blake3::hash(&start).as_bytes()[..PREAMBLE_BYTES - start.len()]].concat()
}

/// An object's name, header and size: everything that is known without reading its body.
#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub(crate) name: ObjectName,
    header: Vec<u8>,
    body_bytes: u64,
}

impl Object {
    pub(crate) fn new(name: ObjectName, header: &Header) -> Self {
        Self { name, header: header.encode(name), body_bytes: header.body_bytes }
    }

    /// The bytes of an object that belongs to no entry, and has `body`.
    pub(crate) fn small(name: ObjectName, body: &[u8]) -> Result<Vec<u8>> {
        let header = Header { body_bytes: body.len() as u64, ..Header::default() };
        Self::new(name, &header).build(|blank| {
            blank.copy_from_slice(body);
            Ok(())
        })
    }

    /// The size without the label.
    pub(crate) fn size(&self) -> u64 {
        self.body_start().saturating_add(self.body_bytes)
    }

    /// Reads the header and the checksums.
    pub(crate) fn read_front(&self) -> Read {
        Read::new(self.name, 0..self.body_start())
    }

    /// Reads the last byte before the label, and the label.
    pub(crate) fn read_end(&self) -> Read {
        Read::new(self.name, self.size() - 1..self.size().saturating_add(MAX_LABEL_BYTES))
    }

    /// Whether the answer to [`read_end`](Self::read_end) shows that the object is not truncated.
    pub(crate) fn is_whole(&self, end: &[u8]) -> bool {
        end.get(1..).is_some_and(|after_body| Label::is_sound(self.name, after_body))
    }

    pub(crate) fn read_body(&self, range: &Range<u64>) -> Read {
        let start = self.body_start();
        Read::new(self.name, start.saturating_add(range.start)..start.saturating_add(range.end))
    }

    /// `range` of the body, rounded out to what can be checked.
    pub(crate) fn whole_segments(&self, range: &Range<u64>) -> Range<u64> {
        let end = range.end.div_ceil(SEGMENT_BYTES).saturating_mul(SEGMENT_BYTES);
        range.start / SEGMENT_BYTES * SEGMENT_BYTES..end.min(self.body_bytes)
    }

    /// The object's bytes, with the body that `fill` writes.
    pub(crate) fn build(&self, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Vec<u8>> {
        let mut bytes = self.blank()?;
        fill(&mut bytes[self.body_start() as usize..])?;
        Ok(self.seal(bytes))
    }

    /// The object's bytes with zeros for the checksums and the body, and with room for a label.
    pub(crate) fn blank(&self) -> Result<Vec<u8>> {
        let (mut bytes, size) = (Vec::new(), usize::try_from(self.size()).unwrap_or(usize::MAX));
        // `vec!` would abort the engine when memory runs out.
        bytes.try_reserve_exact(size.saturating_add(MAX_LABEL_BYTES as usize)).map_err(
            |cause| error!(Unavailable, "cannot allocate {size} bytes").with_source(cause),
        )?;
        bytes.extend(&self.header);
        bytes.resize(size, 0);
        Ok(bytes)
    }

    /// Writes the checksums into [`blank`](Self::blank) bytes whose body has been filled.
    pub(crate) fn seal(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let (front, body) = bytes.split_at_mut(self.body_start() as usize);
        for (slot, sum) in front[self.header.len()..].chunks_mut(SUM_BYTES).zip(self.sums(0, body))
        {
            slot.copy_from_slice(&sum);
        }
        bytes
    }

    /// Whether `bytes` start with this object's header.
    pub(crate) fn matches_header(&self, bytes: &[u8]) -> bool {
        bytes.starts_with(&self.header)
    }

    /// Whether `bytes` are the whole object, undamaged.
    pub(crate) fn is_sound(&self, bytes: &[u8]) -> bool {
        self.sound_body(bytes).is_some()
    }

    /// The body, if `bytes` are the whole object, undamaged.
    pub(crate) fn sound_body<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let (unlabelled, label) = bytes.split_at_checked(self.size() as usize)?;
        let body = unlabelled.get(self.body_start() as usize..)?;
        (Label::is_sound(self.name, label) && self.verifies(bytes, &(0..self.body_bytes), body))
            .then_some(body)
    }

    /// Whether `front` is this object's header and checksums, and `bytes` match the checksums for
    /// `range` of its body. The range must consist of whole segments.
    pub(crate) fn verifies(&self, front: &[u8], range: &Range<u64>, bytes: &[u8]) -> bool {
        let first = range.start / SEGMENT_BYTES;
        let Some(table) = front.strip_prefix(&self.header[..]) else { return false };
        let mut table = table.chunks(SUM_BYTES).skip(first as usize);
        bytes.len() as u64 == range.end - range.start
            && self.sums(first, bytes).all(|sum| table.next() == Some(&sum[..]))
    }

    /// Whether this is its entry's first object, whose name all writers share.
    pub(crate) fn is_head(&self) -> bool {
        self.header[20..24] == [0; 4]
    }

    pub(crate) fn body_start(&self) -> u64 {
        self.header.len() as u64 + self.body_bytes.div_ceil(SEGMENT_BYTES) * SUM_BYTES as u64
    }

    /// The checksums of `segments`. Each is seeded by the header's checksum and the segment's
    /// number, so a segment from another place or object does not match.
    fn sums(&self, first: u64, segments: &[u8]) -> impl Iterator<Item = [u8; SUM_BYTES]> {
        let seed = u64::from_le_bytes(self.header.last_chunk().copied().unwrap_or_default());
        (first..).zip(segments.chunks(SEGMENT_BYTES as usize)).map(move |(place, segment)| {
            XxHash3_128::oneshot_with_seed(seed.wrapping_add(place), segment).to_le_bytes()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: ObjectName = ObjectName::from_bytes([7; 32]);

    fn sample(body_bytes: u64, tokens: TokenShare) -> (Header, Object, Vec<u8>) {
        let runs = vec![RowRun { object: 0, parts: 0..2, rows: 0..4, tokens }];
        let header = Header { index: 0, tokens: 256..512, body_bytes, runs };
        let object = Object::new(NAME, &header);
        let bytes = object.build(|body| {
            body.fill(9);
            Ok(())
        });
        (header, object, bytes.unwrap())
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_damage() {
        check_flips_and_cuts(TokenShare::ALL, 1);
        check_flips_and_cuts(TokenShare::new(1, 3, 16).unwrap(), 2);
    }

    fn check_flips_and_cuts(tokens: TokenShare, version: u32) {
        let (header, object, bytes) = sample(40, tokens);
        assert!(bytes.starts_with(&preamble(version)));
        assert!(object.is_sound(&bytes));
        assert_eq!(Header::parse(NAME, &bytes), ParsedHeader::Header(header));
        assert_eq!(Header::parse(ObjectName::from_bytes([8; 32]), &bytes), ParsedHeader::Damaged);
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(!object.is_sound(&flipped) && !object.is_sound(&bytes[..bit / 8]), "bit {bit}");
            let refused = matches!(
                Header::parse(NAME, &flipped),
                ParsedHeader::Damaged | ParsedHeader::Incomplete
            );
            assert_eq!(refused, bit / 8 < object.header.len(), "bit {bit}");
        }
    }

    #[test]
    fn a_range_is_checked_alone_and_only_in_its_place() {
        let (_, object, bytes) = sample(3 * SEGMENT_BYTES + 5, TokenShare::ALL);
        let front = object.read_front().slice(&bytes);
        let range = object.whole_segments(&(2 * SEGMENT_BYTES + 1..3 * SEGMENT_BYTES + 1));
        assert_eq!(range, 2 * SEGMENT_BYTES..3 * SEGMENT_BYTES + 5);
        assert!(object.verifies(front, &range, object.read_body(&range).slice(&bytes)));

        let (mut swapped, first) = (front.to_vec(), 0..SEGMENT_BYTES);
        swapped[object.header.len()..].rotate_left(SUM_BYTES);
        assert!(!object.verifies(&swapped, &first, object.read_body(&first).slice(&bytes)));
    }
}
