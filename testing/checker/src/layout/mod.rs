//! Checks a layout's description against the engine's own way of indexing its cache.

mod regions;

use kvrelay::memory::RankMemory;
use kvrelay::{Result, error};
use kvrelay_core::driver::PartIndex;
use regions::Regions;

const AXES: [&str; 4] = ["block", "token", "shard", "channel"];
/// Each round writes one digit of every element's number, plus one, into all of the element's bytes. Such
/// bytes are a small, finite number in every dtype, which no kernel changes.
const BASE: u64 = 48;

/// One token's place in one part of one layer. For a recurrent part it is a block's state.
///
/// Its bytes are the rank's shards in order, each with its channels in order: `[head][head_dim]` for K or V.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slot<'a> {
    /// The layer's name in the layout.
    pub layer: &'a str,
    /// The part's name, such as `k` or `v`.
    pub part: &'a str,
    /// The logical block.
    pub block: u32,
    /// The token among those that the rank has of the block, or the state if several tokens share one.
    pub token: u32,
}

/// Finds a layout that is described wrongly, such as with two axes swapped. Such a mistake is invisible
/// between equal engines, and gives garbage as soon as another shape loads the KV.
///
/// `write` must store a slot's bytes as the engine's kernels would, and `read` must fetch them. Both must
/// have ended on the device when they return. The error names the first element that is misplaced.
///
/// The check overwrites the cache and copies all of it several times. So give it a pool of a few blocks
/// that no `Worker` has. Opaque parts have no order to check, and are left out.
pub fn check_layout(
    memory: &RankMemory,
    mut write: impl FnMut(Slot<'_>, &[u8]),
    mut read: impl FnMut(Slot<'_>, &mut [u8]),
) -> Result<()> {
    let parts = PartIndex::all(memory.layout());
    // Groups may overlay the same bytes, so each layer is checked alone. A layer that lies in another's
    // place then finds zeros.
    for layer in parts.chunk_by(|a, b| a.layer == b.layer) {
        let elements = Elements::of(layer);
        let found = elements.numbers_found(|digits| {
            Regions::zeroed(memory).write_to(memory)?;
            for (slot, first, bytes) in elements.slots() {
                write(slot, &digits[first..first + bytes]);
            }
            let regions = Regions::read_from(memory)?;
            Ok(elements.all().flat_map(|(part, at)| regions.element(part, at)).copied().collect())
        })?;
        elements.compare(&found, "the description has", "the engine has written")?;

        let found = elements.numbers_found(|mut digits| {
            let (mut regions, mut bytes) = (Regions::zeroed(memory), vec![0; digits.len()]);
            for (part, at) in elements.all() {
                let (element, rest) = digits.split_at(part.element_bytes as usize);
                regions.element_mut(part, at).copy_from_slice(element);
                digits = rest;
            }
            regions.write_to(memory)?;
            for (slot, first, len) in elements.slots() {
                read(slot, &mut bytes[first..first + len]);
            }
            Ok(bytes)
        })?;
        elements.compare(&found, "the engine reads", "the description has")?;
    }
    Ok(())
}

/// The elements of one layer that are checked, numbered in the order of their slots' bytes.
struct Elements<'a>(Vec<(&'a PartIndex<'a>, [u64; 4])>);

impl<'a> Elements<'a> {
    /// Those of the first two blocks and of the last, which show a wrong offset and a wrong stride.
    fn of(parts: &'a [PartIndex<'a>]) -> Self {
        let mut elements = Vec::new();
        for part in parts {
            let [blocks, tokens, shards, channels] = part.extents;
            for block in (0..blocks.min(2)).chain((blocks > 2).then(|| blocks - 1)) {
                let at =
                    |nth| [block, nth / channels / shards, nth / channels % shards, nth % channels];
                elements.extend((0..tokens * shards * channels).map(|nth| (part, at(nth))));
            }
        }
        Self(elements)
    }

    fn all(&self) -> impl Iterator<Item = (&'a PartIndex<'a>, [u64; 4])> {
        self.0.iter().copied()
    }

    /// Each slot, with the first of its bytes among those of all elements, and their count.
    fn slots(&self) -> impl Iterator<Item = (Slot<'a>, usize, usize)> {
        let starts = self.all().filter(|(_, at)| at[2..] == [0, 0]);
        starts.scan(0, |next, (part, [block, token, ..])| {
            let slot = Slot {
                layer: part.layer,
                part: part.name,
                block: block as u32,
                token: token as u32,
            };
            let bytes = (part.extents[2] * part.extents[3] * part.element_bytes) as usize;
            *next += bytes;
            Some((slot, *next - bytes, bytes))
        })
    }

    /// Sends all elements' numbers through `round_trip`, and returns the number that arrives in each one's
    /// place, if its bytes are those of one element.
    fn numbers_found(
        &self,
        mut round_trip: impl FnMut(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Vec<Option<u64>>> {
        let mut found = vec![Some(0); self.0.len()];
        for weight in (0..=(self.0.len() as u64).ilog(BASE)).map(|digit| BASE.pow(digit)) {
            let digits = (0..).zip(self.all()).flat_map(|(number, (part, _)): (u64, _)| {
                std::iter::repeat_n((number / weight % BASE + 1) as u8, part.element_bytes as usize)
            });
            let arrived = round_trip(&Vec::from_iter(digits))?;
            let mut rest = &arrived[..];
            for (number, (part, _)) in found.iter_mut().zip(self.all()) {
                let bytes;
                (bytes, rest) = rest.split_at(part.element_bytes as usize);
                let is_one_element = bytes[0] > 0 && bytes.iter().all(|byte| *byte == bytes[0]);
                *number = number
                    .filter(|_| is_one_element)
                    .map(|sum| sum + u64::from(bytes[0] - 1) * weight);
            }
        }
        Ok(found)
    }

    fn compare(&self, found: &[Option<u64>], reader: &str, writer: &str) -> Result<()> {
        let mut wrong = (0..).zip(found).filter(|(number, found)| **found != Some(*number));
        let Some((number, found)) = wrong.next() else { return Ok(()) };
        let describe = |(part, at): (&PartIndex<'_>, [u64; 4])| {
            let indices =
                Vec::from_iter(AXES.iter().zip(at).map(|(axis, index)| format!("{axis} {index}")));
            format!("`{}` at {}", part.name, indices.join(", "))
        };
        let (wanted, found) =
            (self.0[number as usize], found.and_then(|it| self.0.get(it as usize).copied()));
        Err(error!(
            Config,
            "layer `{}`: where {reader} {}, {writer} {}. {} of {} elements are misplaced{}",
            wanted.0.layer,
            describe(wanted),
            found.map_or("no element that was checked".to_owned(), describe),
            wrong.count() + 1,
            self.0.len(),
            found.and_then(|found| swapped_axes(wanted.1, found.1)).unwrap_or_default()
        ))
    }
}

/// A hint, if one step on an axis has led to one step on another.
fn swapped_axes(wanted: [u64; 4], found: [u64; 4]) -> Option<String> {
    let only_axis = |at: [u64; 4]| {
        let mut moved = (0..AXES.len()).filter(|axis| at[*axis] > 0);
        moved.next().filter(|_| moved.next().is_none()).map(|axis| AXES[axis])
    };
    let (wanted, found) = (only_axis(wanted)?, only_axis(found)?);
    (wanted != found).then(|| format!(". Compare the strides of the {wanted} and {found} axes"))
}
