//! One rank: writes the stand-in for KV, poisons freed blocks, and checks what was loaded.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use kvrelay::memory::{Device, Host};
use kvrelay::{Fence, Hello, RankId, Result, Stack, Step, Worker};
use serde::{Deserialize, Serialize};

use super::draft_states::DraftStates;
use super::indexing::for_each_row;
use super::memory::PoolMemory;
use super::pool_layout::{PlacedLayer, PoolLayout};
use super::shape::CacheShape;
use super::values::{Span, for_each_value};

/// Freed blocks are filled with this byte, so that a late read of one is seen.
pub(super) const POISON: u8 = 0xA5;

/// One thing that a rank does in a batch: write KV, or check bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Work {
    Compute(Span),
    ComputeDraftStates(DraftStates),
    /// Waits until the batch has taken this long.
    TakeAtLeast(Duration),
    VerifyLoaded(Span),
    /// Checks KV that the engine had already, which a stray write could have damaged.
    VerifyKept(Span),
    /// Checks that every byte of a free block is still `fill`.
    VerifyFree {
        block: u32,
        fill: u8,
    },
    /// Checks that the driver has zeroed the token slots of a loaded block that the load did not
    /// fill.
    VerifyZero {
        group: usize,
        block: u32,
        slots: Range<u32>,
    },
}

/// One step of the engine. Every rank gets the same batch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// Checks that run first, because their blocks may be poisoned next.
    pub(super) first: Vec<Work>,
    pub(super) poison: Vec<u32>,
    /// The scheduler driver's message to the worker drivers.
    pub step: Step,
    pub(super) work: Vec<Work>,
}

/// The result of comparing bytes of the cache with what they must be.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Verification {
    /// Loaded bytes that were compared.
    pub bytes_verified: u64,
    /// Bytes that differed, loaded or not.
    pub bytes_wrong: u64,
    /// Where the first wrong byte was.
    pub first_wrong: Option<String>,
}

impl Verification {
    /// Counts a failure of the device as a wrong byte, so that it fails the test.
    fn of_device(result: Result<()>) -> Self {
        let first_wrong = result.err().map(|error| format!("the device has failed: {error}"));
        Self { bytes_verified: 0, bytes_wrong: first_wrong.is_some().into(), first_wrong }
    }

    /// Adds a later result to this one.
    pub fn add(&mut self, other: Self) {
        self.bytes_verified += other.bytes_verified;
        self.bytes_wrong += other.bytes_wrong;
        self.first_wrong = self.first_wrong.take().or(other.first_wrong);
    }
}

/// One worker of the engine, with its share of the cache.
pub struct Rank {
    /// kvrelay's driver. The caller takes its reports to the scheduler.
    pub worker: Worker,
    id: u32,
    shape: CacheShape,
    pool_layout: PoolLayout,
    memory: PoolMemory,
    /// The forward pass that the device has yet to run.
    queued: Option<(Vec<Work>, Fence)>,
}

/// Keeps a dead rank's memory mapped, because a peer may still be reading it.
pub struct DeadMemory {
    _memory: PoolMemory,
}

impl DeadMemory {
    fn poisoned(mut memory: PoolMemory, bytes: u64) -> Self {
        memory.bytes_mut(0, bytes as usize).fill(POISON);
        let _ = memory.flush();
        Self { _memory: memory }
    }
}

impl Rank {
    /// Starts rank `id` with its pool in host memory.
    pub fn new(shape: &CacheShape, stack: &Stack, id: u32) -> Result<Self> {
        Self::on_device(shape, stack, id, Arc::new(Host), Host)
    }

    /// Starts rank `id` with its pool on `device`. Connectors reach the pool through
    /// `for_connectors`, which may be a wrapper of `device` that injects faults.
    pub fn on_device(
        shape: &CacheShape,
        stack: &Stack,
        id: u32,
        device: Arc<dyn Device>,
        for_connectors: impl Device + 'static,
    ) -> Result<Self> {
        let (spec, pool_layout) = (shape.spec()?, PoolLayout::new(shape, id)?);
        let (memory, registered) =
            PoolMemory::allocate(pool_layout.describe(shape, &spec)?, device, for_connectors)?;
        let worker = Worker::new(stack, &spec, RankId::new(id), registered)?;
        Ok(Self { worker, id, shape: shape.clone(), pool_layout, memory, queued: None })
    }

    /// Runs a batch to its end.
    pub fn execute(&mut self, batch: Batch) -> Verification {
        let mut verification = self.enqueue(batch, || ());
        verification.add(self.run_queued());
        verification
    }

    /// Begins a batch and leaves its forward pass for later, as asynchronous scheduling does. If
    /// the previous batch's pass is still queued, `overlap` runs after this batch has begun and
    /// before that pass writes.
    pub fn enqueue(&mut self, batch: Batch, overlap: impl FnOnce()) -> Verification {
        let Some((work, earlier)) = self.queued.take() else {
            let verification = self.check_and_poison(&batch.first, &batch.poison);
            self.queued = Some((batch.work, self.worker.begin_step(batch.step)));
            return verification;
        };
        self.queued = Some((batch.work, self.worker.begin_step(batch.step)));
        overlap();
        let mut verification = self.perform(&work);
        verification.add(self.check_and_poison(&batch.first, &batch.poison));
        self.end_step(earlier);
        verification
    }

    /// Whether a forward pass has yet to run.
    pub fn has_queued(&self) -> bool {
        self.queued.is_some()
    }

    /// Runs the queued forward pass, if there is one, and ends its step.
    pub fn run_queued(&mut self) -> Verification {
        let Some((work, fence)) = self.queued.take() else { return Verification::default() };
        let verification = self.perform(&work);
        self.end_step(fence);
        verification
    }

    /// On a device, the fence goes through the driver's thread, as a GPU engine's does. This then
    /// waits for that thread, so that the seed still decides the order of events.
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

    /// Drops the rank's connectors, and poisons its memory.
    pub fn die(self) -> DeadMemory {
        drop(self.worker);
        DeadMemory::poisoned(self.memory, self.pool_layout.bytes)
    }

    /// Moves the pool with its contents to new memory, and poisons the old. No job may be running.
    pub fn move_pool(
        &mut self,
        device: Arc<dyn Device>,
        for_connectors: impl Device + 'static,
    ) -> Result<(Hello, DeadMemory)> {
        let (layout, bytes) =
            (self.pool_layout.describe(&self.shape, &self.shape.spec()?)?, self.pool_layout.bytes);
        let (mut memory, registered) = PoolMemory::allocate(layout, device, for_connectors)?;
        self.memory.fetch(std::iter::once(0..bytes))?;
        memory.bytes_mut(0, bytes as usize).copy_from_slice(self.memory.bytes(0, bytes as usize));
        memory.flush()?;
        let old = DeadMemory::poisoned(std::mem::replace(&mut self.memory, memory), bytes);
        Ok((self.worker.attach(registered)?, old))
    }

    fn check_and_poison(&mut self, checks: &[Work], blocks: &[u32]) -> Verification {
        let mut verification = self.perform(checks);
        for stripe in &self.pool_layout.stripes {
            for block in blocks {
                self.memory
                    .bytes_mut(stripe.offset + u64::from(*block) * stripe.len, stripe.len as usize)
                    .fill(POISON);
            }
        }
        verification.add(Verification::of_device(self.memory.flush()));
        verification
    }

    fn perform(&mut self, work: &[Work]) -> Verification {
        let (started, mut verification) = (Instant::now(), Verification::default());
        for work in work {
            let read = match work {
                Work::Compute(_) | Work::ComputeDraftStates(_) | Work::TakeAtLeast(_) => &[],
                Work::VerifyLoaded(span) | Work::VerifyKept(span) => &span.blocks[..],
                Work::VerifyZero { block, .. } | Work::VerifyFree { block, .. } => {
                    std::slice::from_ref(block)
                }
            };
            verification.add(self.fetch(read));
            match work {
                Work::Compute(span) => self.compute(span),
                Work::ComputeDraftStates(states) => {
                    states.compute(&self.shape, &self.pool_layout, &mut self.memory)
                }
                Work::TakeAtLeast(time) => {
                    std::thread::sleep(time.saturating_sub(started.elapsed()))
                }
                Work::VerifyLoaded(span) => verification.add(self.verify(span, "a loaded")),
                Work::VerifyKept(span) => verification
                    .add(Verification { bytes_verified: 0, ..self.verify(span, "a kept") }),
                Work::VerifyZero { group, block, slots } => {
                    verification.add(self.verify_zero(*group, *block, slots.clone()))
                }
                Work::VerifyFree { block, fill } => {
                    verification.add(self.verify_free(*block, *fill))
                }
            }
        }
        verification.add(Verification::of_device(self.memory.flush()));
        verification
    }

    fn fetch(&mut self, blocks: &[u32]) -> Verification {
        let ranges = self.pool_layout.stripes.iter().flat_map(|stripe| {
            let starts = blocks.iter().map(|block| stripe.offset + u64::from(*block) * stripe.len);
            starts.map(|start| start..start + stripe.len)
        });
        Verification::of_device(self.memory.fetch(ranges))
    }

    fn compute(&mut self, span: &Span) {
        for_each_value(&self.shape, &self.pool_layout, span, |_, row, value| {
            row.write(&mut self.memory, value);
        });
    }

    fn verify(&self, span: &Span, what: &str) -> Verification {
        let (mut verification, mut first, mut start, mut end) =
            (Verification::default(), None, u32::MAX, 0);
        for_each_value(&self.shape, &self.pool_layout, span, |(layer, token), row, value| {
            let wrong = row.count_wrong(&self.memory, value);
            verification.bytes_verified += row.len;
            verification.bytes_wrong += wrong;
            if wrong > 0 {
                first.get_or_insert((layer, row.head, token));
                (start, end) = (start.min(token), end.max(token + 1));
            }
        });
        verification.first_wrong = first.map(|(layer, head, token)| {
            format!(
                "rank {}: {what} byte is wrong in layer {layer}, head {head}, token {token} (group {}, tokens {start}..{end})",
                self.id, span.group
            )
        });
        verification
    }

    fn verify_zero(&self, group: usize, block: u32, slots: Range<u32>) -> Verification {
        let (mut bytes_wrong, mut zeros) = (0, Vec::new());
        let is_zeroed = |placed: &&PlacedLayer| {
            placed.layer.group == group && !self.shape.layers[placed.layer.index].is_opaque
        };
        for layer in self.pool_layout.layers.iter().filter(is_zeroed) {
            for slot in slots.clone() {
                for_each_row(&self.shape, layer, block, slot, |row| {
                    zeros.resize(row.len as usize, 0);
                    bytes_wrong += row.count_wrong(&self.memory, &zeros);
                });
            }
        }
        let first_wrong = (bytes_wrong > 0).then(|| {
            format!(
                "rank {}: slots {slots:?} of a loaded block of group {group} are not zero",
                self.id
            )
        });
        Verification { bytes_verified: 0, bytes_wrong, first_wrong }
    }

    fn verify_free(&self, block: u32, fill: u8) -> Verification {
        let stripes = self.pool_layout.stripes.iter().map(|stripe| {
            self.memory.bytes(stripe.offset + u64::from(block) * stripe.len, stripe.len as usize)
        });
        // Comparing slices is quick even without optimisation.
        let intact =
            |bytes: &[u8]| bytes.first() == Some(&fill) && bytes[1..] == bytes[..bytes.len() - 1];
        let damaged = stripes.filter(|bytes| !intact(bytes));
        let bytes_wrong = damaged.flatten().filter(|byte| **byte != fill).count() as u64;
        let first_wrong = (bytes_wrong > 0)
            .then(|| format!("rank {}: the free block {block} was written to", self.id));
        Verification { bytes_verified: 0, bytes_wrong, first_wrong }
    }
}
