#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::{
    BufferPool, CopyBuffer, Device, DeviceBuffer, DeviceKind, Direction, Executor, HostBuffer,
    Pinning, PooledBuffer, StridedCopy,
};
use crate::geometry::RankLayout;
use crate::plan::{Blocks, Moves};
use crate::{GroupId, RegionId, Result, ensure};

/// Other calls to CUDA can wait while a piece is being pinned, and a copy that spans two pieces is slow.
const PINNED_PIECE_BYTES: u64 = 256 << 20;

/// One rank's cache memory, as the engine registers it.
#[derive(Clone, Debug)]
pub struct RankMemory(Arc<Registered>);

#[derive(Debug)]
struct Registered {
    layout: RankLayout,
    device: Arc<dyn Device>,
    executor: Executor,
    bases: Vec<usize>,
    /// For each group, its copy onto itself, which lists the bytes that belong to the group.
    footprints: Vec<Moves>,
    _owner: Box<dyn Any + Send + Sync>,
}

/// The source or the destination of a copy.
#[derive(Clone, Copy)]
pub(crate) enum End<'a> {
    Cache(Blocks<'a>),
    Buffer { blocks: Blocks<'a>, address: usize, len: usize },
    Pooled { blocks: Blocks<'a>, buffer: &'a PooledBuffer },
}

impl<'a> End<'a> {
    pub(crate) fn source(buffer: &[u8], blocks: Blocks<'a>) -> Self {
        Self::Buffer { blocks, address: buffer.as_ptr() as usize, len: buffer.len() }
    }

    pub(crate) fn target(buffer: &mut [u8], blocks: Blocks<'a>) -> Self {
        Self::Buffer { blocks, address: buffer.as_mut_ptr() as usize, len: buffer.len() }
    }
}

impl RankMemory {
    /// Registers the regions of `layout`, which start at `bases` on `device`. `owner` is dropped
    /// when nothing can touch them any more, and is leaked if a transfer may never stop.
    ///
    /// # Safety
    /// - Each base is an allocation of its region's size, valid for as long as `owner` lives.
    /// - The engine does not reuse a pinned block until it is told of the unpin.
    /// - It neither reads nor writes the tokens that a load fills until that load's verdict.
    /// - It does not write to what it has declared final, and ends a step only when the device
    ///   has finished that step's work, the drafter's included.
    /// - Work on the pools outside a step, such as clearing them or a warm-up, has finished
    ///   before the next step begins.
    pub unsafe fn new(
        layout: RankLayout,
        device: impl Device + 'static,
        bases: &[*mut u8],
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let sizes = layout.regions();
        ensure!(
            bases.len() == sizes.len(),
            Config,
            "{} addresses are given for {} regions",
            bases.len(),
            sizes.len()
        );
        let bases: Vec<_> = bases.iter().map(|base| *base as usize).collect();
        let mut spans: Vec<_> = bases
            .iter()
            .zip(sizes)
            .map(|(base, size)| (*base as u128, *base as u128 + u128::from(*size)))
            .collect();
        spans.sort_unstable();
        ensure!(
            spans.iter().all(|(start, end)| *start > 0 && *end <= usize::MAX as u128),
            Config,
            "a region's address is null, or its end overflows"
        );
        ensure!(
            spans.windows(2).all(|pair| pair[0].1 <= pair[1].0),
            Config,
            "two regions overlap; describe one allocation as one region"
        );
        for (region, (base, size)) in bases.iter().zip(sizes).enumerate() {
            device
                .check_region(*base, *size)
                .map_err(|error| error.context(format_args!("region {region}")))?;
        }

        let groups = (0..layout.groups().len() as u32).map(GroupId::new);
        let footprints =
            groups.map(|group| Moves::identity(&layout, group)).collect::<Result<_>>()?;
        let device: Arc<dyn Device> = Arc::new(device);
        Ok(Self(Arc::new(Registered {
            layout,
            executor: Executor::new(&device),
            device,
            bases,
            footprints,
            _owner: Box::new(owner),
        })))
    }

    /// Where each layer's KV lies in the memory.
    pub fn layout(&self) -> &RankLayout {
        &self.0.layout
    }

    /// The view of this memory that connectors get.
    pub fn pools(&self) -> Pools {
        Pools(self.clone())
    }

    pub(crate) fn executor(&self) -> &Executor {
        &self.0.executor
    }

    pub(crate) fn device(&self) -> &dyn Device {
        &*self.0.device
    }

    pub(crate) fn footprint(&self, group: GroupId) -> &Moves {
        &self.0.footprints[group.index()]
    }

    /// The address of `len` bytes at `offset`, if they lie in the region.
    pub(crate) fn address(&self, region: RegionId, offset: u64, len: u64) -> Result<usize> {
        let size = self.layout().regions().get(region.index()).copied().unwrap_or(0);
        ensure!(
            len > 0 && offset.checked_add(len).is_some_and(|end| end <= size),
            Misuse,
            "{len} bytes at {offset} leave region {region}, which has {size}"
        );
        Ok(self.0.bases[region.index()] + offset as usize)
    }

    /// Binds `moves` to addresses. The plan is checked already; the bounds are checked again here
    /// so that memory safety does not rest on the planner.
    pub(crate) fn copies(
        &self,
        moves: &Moves,
        tokens: &Range<u32>,
        src: End<'_>,
        dst: End<'_>,
    ) -> Result<Vec<StridedCopy>> {
        let blocks = |end| match end {
            End::Cache(blocks) | End::Buffer { blocks, .. } | End::Pooled { blocks, .. } => blocks,
        };
        let address = |end, region, offset: u64, span: u64| {
            let (address, len) = match end {
                End::Cache(_) => return self.address(region, offset, span),
                End::Buffer { address, len, .. } => (address, len),
                // The offsets are turned into addresses below.
                End::Pooled { buffer, .. } => (0, buffer.len()),
            };
            let needed = offset + span;
            ensure!(
                needed <= len as u64,
                Misuse,
                "the buffer has {len} bytes, and the copy needs {needed}"
            );
            Ok(address + offset as usize)
        };
        let mut copies = Vec::new();
        let mut outcome = Ok(());
        moves.bind(tokens, blocks(src), blocks(dst), |copy| {
            let (src_span, dst_span) = copy.nest.spans();
            let region =
                if matches!(dst, End::Cache(_)) { copy.dst_region } else { copy.src_region };
            match (
                address(src, copy.src_region, copy.src, src_span),
                address(dst, copy.dst_region, copy.dst, dst_span),
            ) {
                (Ok(src), Ok(dst)) => {
                    copies.push(StridedCopy { region, src, dst, nest: copy.nest.clone() })
                }
                (Err(error), _) | (_, Err(error)) => outcome = Err(error),
            }
        });
        outcome.map(|()| match (src, dst) {
            (End::Pooled { buffer, .. }, _) => buffer.locate(Direction::ToCache, copies),
            (_, End::Pooled { buffer, .. }) => buffer.locate(Direction::FromCache, copies),
            _ => copies,
        })
    }
}

/// A rank's whole pools, for a connector that registers them with a network or a driver.
///
/// It keeps the memory alive. It gives no right to touch it: only a job does.
#[derive(Clone, Debug)]
pub struct Pools(RankMemory);

impl Pools {
    /// Where each layer's KV lies in the pools.
    pub fn layout(&self) -> &RankLayout {
        self.0.layout()
    }

    /// What kind of memory the pools are in.
    pub fn device(&self) -> DeviceKind {
        self.0.device().kind()
    }

    /// Host memory with any contents for a job to copy to or from, pinned if the device offers that.
    pub fn copy_buffer(&self, bytes: u64) -> Result<CopyBuffer> {
        let pinned = self.pinned_buffer(bytes);
        pinned.map_or_else(|| CopyBuffer::pageable(bytes), |buffer| Ok(CopyBuffer::pinned(buffer)))
    }

    /// Pinned host memory with any contents, or `None` if the device has none or no more.
    pub fn pinned_buffer(&self, bytes: u64) -> Option<HostBuffer> {
        // A rank may have none of an entry's tokens, and a device cannot pin 0 bytes.
        if bytes == 0 { None } else { self.0.device().pinned_buffer(bytes) }
    }

    /// Like [`copy_buffer`](Self::copy_buffer), for a long-lived buffer that a network writes to
    /// by its address.
    pub fn staging_buffer(&self, bytes: u64) -> Result<HostBuffer> {
        self.pinned_buffer(bytes).map_or_else(|| HostBuffer::new(bytes), Ok)
    }

    /// An empty pool for the buffers of a host tier.
    pub fn buffer_pool(&self) -> BufferPool {
        BufferPool::new(self.0.0.device.clone())
    }

    /// Starts to pin (page-lock) `bytes` of host memory at `address`, which the connector has mapped
    /// itself. A GPU then copies it without a bounce buffer. Jobs may use the memory meanwhile, and also
    /// if the device cannot pin it.
    ///
    /// # Safety
    /// The memory stays mapped while the returned value lives, and no job is copying it when that value
    /// is dropped.
    pub unsafe fn pin(&self, address: usize, bytes: u64) -> Pinning {
        let device = self.0.0.device.clone();
        Pinning::start((0..bytes).step_by(PINNED_PIECE_BYTES as usize).map_while(move |start| {
            // SAFETY: the piece lies in our caller's memory, and is unpinned with the returned value.
            unsafe { device.pin(address + start as usize, PINNED_PIECE_BYTES.min(bytes - start)) }
        }))
    }

    /// Whether a load can reshape from a [`device_buffer`](Self::device_buffer) into the cache.
    pub fn can_stage_on_device(&self) -> bool {
        self.0.device().can_copy_within()
    }

    /// New memory on the pools' device, with any contents. A transport can use it to test a path
    /// without touching the cache, or to stage a read.
    pub fn device_buffer(&self, bytes: u64) -> Result<DeviceBuffer> {
        self.0.device().allocate(bytes)
    }

    /// Lets a library use the pools' device on this thread, until the returned value is dropped.
    pub fn enter_device(&self) -> Result<Box<dyn Any>> {
        self.0.device().enter()
    }

    /// The address and size of each region, in order.
    pub fn regions(&self) -> impl Iterator<Item = (usize, u64)> {
        self.0.0.bases.iter().copied().zip(self.layout().regions().iter().copied())
    }
}
