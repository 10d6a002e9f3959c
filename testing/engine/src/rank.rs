//! One rank: writes the stand-in for KV, poisons freed blocks, and checks what was loaded.

use std::ops::Range;
use std::sync::{Arc, mpsc};

use kvrelay::memory::{Device, Host};
use kvrelay::{Fence, RankId, Result, Stack, Step, Worker};
use serde::{Deserialize, Serialize};

use super::indexing::{Row, for_each_row};
use super::memory::PoolMemory;
use super::pool_layout::Arrangement;
use super::shape::{Content, Shape};
use crate::mix::mix;

pub(super) const POISON: u8 = 0xA5;

/// Consecutive tokens of one group, each with the hash of the tokens up to and including it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Span {
    pub(super) group: usize,
    pub(super) first_token: u32,
    pub(super) hashes: Vec<u64>,
    pub(super) blocks: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Work {
    Compute(Span),
    VerifyLoaded(Span),
    /// What the engine had already, which a stray write could have spoilt.
    VerifyKept(Span),
    /// A free block, all of whose bytes must still be `fill`.
    VerifyFree {
        block: u32,
        fill: u8,
    },
    /// Slots of a loaded block that the load had nothing for.
    VerifyZero {
        group: usize,
        block: u32,
        slots: Range<u32>,
    },
}

/// One step, for every rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// Checks of blocks that may be poisoned next.
    pub(super) first: Vec<Work>,
    pub(super) poison: Vec<u32>,
    pub step: Step,
    pub(super) work: Vec<Work>,
}

/// What the checks have found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub bytes_verified: u64,
    pub bytes_wrong: u64,
    pub first_wrong: Option<String>,
}

impl Findings {
    /// A pool that cannot be reached holds no right byte.
    fn of_device(result: Result<()>) -> Self {
        let first_wrong = result.err().map(|error| format!("the device has failed: {error}"));
        Self { bytes_verified: 0, bytes_wrong: first_wrong.is_some().into(), first_wrong }
    }

    pub fn add(&mut self, other: Self) {
        self.bytes_verified += other.bytes_verified;
        self.bytes_wrong += other.bytes_wrong;
        self.first_wrong = self.first_wrong.take().or(other.first_wrong);
    }
}

pub struct Rank {
    pub worker: Worker,
    id: u32,
    shape: Shape,
    arrangement: Arrangement,
    memory: PoolMemory,
    /// The forward pass that the device has yet to run.
    queued: Option<(Vec<Work>, Fence)>,
}

/// The memory of a rank that has died, for a peer that may still be reading it.
pub struct Remains {
    _memory: PoolMemory,
}

impl Rank {
    pub fn new(shape: &Shape, stack: &Stack, id: u32) -> Result<Self> {
        Self::on_device(shape, stack, id, Arc::new(Host), Host)
    }

    /// Its connectors reach the memory of `device` through `for_connectors`.
    pub fn on_device(
        shape: &Shape,
        stack: &Stack,
        id: u32,
        device: Arc<dyn Device>,
        for_connectors: impl Device + 'static,
    ) -> Result<Self> {
        let (spec, arrangement) = (shape.spec()?, Arrangement::new(shape, id)?);
        let (memory, registered) =
            PoolMemory::allocate(arrangement.describe(shape, &spec)?, device, for_connectors)?;
        let worker = Worker::new(stack, &spec, RankId::new(id), registered)?;
        Ok(Self { worker, id, shape: shape.clone(), arrangement, memory, queued: None })
    }

    pub fn execute(&mut self, batch: Batch) -> Findings {
        let mut findings = self.enqueue(batch, || ());
        findings.add(self.run_queued());
        findings
    }

    /// Begins a batch and leaves its forward pass for later, as with asynchronous scheduling.
    /// `overlap` runs when this batch has begun and the last one's pass has yet to write.
    pub fn enqueue(&mut self, batch: Batch, overlap: impl FnOnce()) -> Findings {
        let Some((work, earlier)) = self.queued.take() else {
            let findings = self.check_and_poison(&batch.first, &batch.poison);
            self.queued = Some((batch.work, self.worker.begin_step(batch.step)));
            return findings;
        };
        self.queued = Some((batch.work, self.worker.begin_step(batch.step)));
        overlap();
        let mut findings = self.perform(&work);
        findings.add(self.check_and_poison(&batch.first, &batch.poison));
        self.end_step(earlier);
        findings
    }

    pub fn has_queued(&self) -> bool {
        self.queued.is_some()
    }

    pub fn run_queued(&mut self) -> Findings {
        let Some((work, fence)) = self.queued.take() else { return Findings::default() };
        let findings = self.perform(&work);
        self.end_step(fence);
        findings
    }

    /// On a device it goes through the driver's thread, as a GPU engine's does. It then waits for
    /// that thread, so that a seed still decides the order of events.
    fn end_step(&mut self, fence: Fence) {
        if self.memory.is_on_host() {
            return self.worker.end_step(fence);
        }
        self.worker.end_step_after(fence, || Ok(()));
        let (empty, (reached, is_reached)) =
            (self.worker.begin_step(Step::default()), mpsc::channel::<()>());
        self.worker.end_step_after(empty, move || {
            drop(reached);
            Ok(())
        });
        let _ = is_reached.recv();
    }

    /// Ends its connectors, and poisons its memory.
    pub fn die(self) -> Remains {
        let Self { worker, mut memory, arrangement, .. } = self;
        drop(worker);
        memory.bytes_mut(0, arrangement.bytes as usize).fill(POISON);
        let _ = memory.flush();
        Remains { _memory: memory }
    }

    fn check_and_poison(&mut self, checks: &[Work], blocks: &[u32]) -> Findings {
        let mut findings = self.perform(checks);
        for stripe in &self.arrangement.stripes {
            for block in blocks {
                self.memory
                    .bytes_mut(stripe.offset + u64::from(*block) * stripe.len, stripe.len as usize)
                    .fill(POISON);
            }
        }
        findings.add(Findings::of_device(self.memory.flush()));
        findings
    }

    fn perform(&mut self, work: &[Work]) -> Findings {
        let mut findings = Findings::default();
        for work in work {
            let read = match work {
                Work::Compute(_) => &[],
                Work::VerifyLoaded(span) | Work::VerifyKept(span) => &span.blocks[..],
                Work::VerifyZero { block, .. } | Work::VerifyFree { block, .. } => {
                    std::slice::from_ref(block)
                }
            };
            findings.add(self.fetch(read));
            match work {
                Work::Compute(span) => self.compute(span),
                Work::VerifyLoaded(span) => findings.add(self.verify(span, "a loaded")),
                Work::VerifyKept(span) => {
                    findings.add(Findings { bytes_verified: 0, ..self.verify(span, "a kept") })
                }
                Work::VerifyZero { group, block, slots } => {
                    findings.add(self.verify_zero(*group, *block, slots.clone()))
                }
                Work::VerifyFree { block, fill } => findings.add(self.verify_free(*block, *fill)),
            }
        }
        findings.add(Findings::of_device(self.memory.flush()));
        findings
    }

    fn fetch(&mut self, blocks: &[u32]) -> Findings {
        let ranges = self.arrangement.stripes.iter().flat_map(|stripe| {
            let starts = blocks.iter().map(|block| stripe.offset + u64::from(*block) * stripe.len);
            starts.map(|start| start..start + stripe.len)
        });
        Findings::of_device(self.memory.fetch(ranges))
    }

    fn compute(&mut self, span: &Span) {
        for_each_value(&self.shape, &self.arrangement, span, |_, row, value| {
            for (index, piece) in (0..).zip(value.chunks(row.piece as usize)) {
                self.memory
                    .bytes_mut(row.start + index * row.step, piece.len())
                    .copy_from_slice(piece);
            }
        });
    }

    fn verify(&self, span: &Span, what: &str) -> Findings {
        let mut findings = Findings::default();
        for_each_value(&self.shape, &self.arrangement, span, |(layer, token), row, value| {
            let wrong = self.count_wrong(row, value);
            findings.bytes_verified += row.len;
            findings.bytes_wrong += wrong;
            if wrong > 0 && findings.first_wrong.is_none() {
                findings.first_wrong = Some(format!(
                    "rank {}: {what} byte is wrong in layer {layer}, head {}, token {token}",
                    self.id, row.head
                ));
            }
        });
        findings
    }

    fn verify_zero(&self, group: usize, block: u32, slots: Range<u32>) -> Findings {
        let (mut bytes_wrong, mut zeros) = (0, Vec::new());
        let opaque = |content: &Content| {
            self.shape.config.opaque_pages && matches!(content, Content::Attention { .. })
        };
        for layer in self
            .arrangement
            .layers
            .iter()
            .filter(|placed| placed.layer.group == group && !opaque(&placed.layer.content))
        {
            for slot in slots.clone() {
                for_each_row(&self.shape, layer, block, slot, |row| {
                    zeros.resize(row.len as usize, 0);
                    bytes_wrong += self.count_wrong(row, &zeros);
                });
            }
        }
        let first_wrong = (bytes_wrong > 0).then(|| {
            format!(
                "rank {}: slots {slots:?} of a loaded block of group {group} are not zero",
                self.id
            )
        });
        Findings { bytes_verified: 0, bytes_wrong, first_wrong }
    }

    fn verify_free(&self, block: u32, fill: u8) -> Findings {
        let stripes = self.arrangement.stripes.iter().map(|stripe| {
            self.memory.bytes(stripe.offset + u64::from(block) * stripe.len, stripe.len as usize)
        });
        // Comparing slices is quick even without optimisation.
        let intact =
            |bytes: &[u8]| bytes.first() == Some(&fill) && bytes[1..] == bytes[..bytes.len() - 1];
        let spoilt = stripes.filter(|bytes| !intact(bytes));
        let bytes_wrong = spoilt.flatten().filter(|byte| **byte != fill).count() as u64;
        let first_wrong = (bytes_wrong > 0)
            .then(|| format!("rank {}: the free block {block} was written to", self.id));
        Findings { bytes_verified: 0, bytes_wrong, first_wrong }
    }

    fn count_wrong(&self, row: Row, expected: &[u8]) -> u64 {
        let mut wrong = 0;
        for (index, piece) in (0..).zip(expected.chunks(row.piece as usize)) {
            let found = self.memory.bytes(row.start + index * row.step, piece.len());
            if found != piece {
                wrong +=
                    found.iter().zip(piece).filter(|(found, expected)| found != expected).count()
                        as u64;
            }
        }
        wrong
    }
}

/// Visits each row of `span` with its layer and token, and the bytes that it must hold: a function
/// of the tokens so far, the layer, the tensor, the model's head and the channel.
fn for_each_value(
    shape: &Shape,
    arrangement: &Arrangement,
    span: &Span,
    mut visit: impl FnMut((usize, u32), Row, &[u8]),
) {
    let mut words: Vec<[u8; 8]> = Vec::new();
    let first_block = span.first_token / shape.logical_block;
    for layer in arrangement.layers.iter().filter(|placed| placed.layer.group == span.group) {
        let index = layer.layer.index;
        for (token, hash) in (span.first_token..).zip(&span.hashes) {
            let block = span.blocks[(token / shape.logical_block - first_block) as usize];
            for_each_row(shape, layer, block, token % shape.logical_block, |row| {
                let seed = mix(hash ^ ((index as u64) << 40 | row.tensor << 20 | row.head));
                words.clear();
                words.extend(
                    (0..row.len.div_ceil(8)).map(|word| mix(seed.wrapping_add(word)).to_le_bytes()),
                );
                visit((index, token), row, &words.as_flattened()[..row.len as usize]);
            });
        }
    }
}
