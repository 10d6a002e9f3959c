//! One request's KV of Llama-3.1-8B, scattered over a pool. The indexing is written by hand, so
//! that checking a load does not rely on the planner.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kvrelay::geometry::{Attention, Layer, PageOrder, Placement, RankLayout};
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::{BlockId, CacheIdentity, CacheSpec, Dtype, Group, GroupId, Retention};
use kvrelay_core::driver::host_copy_threads;

use crate::Outcome;

pub(crate) const TOKENS: usize = 8000;
const LAYERS: usize = 32;
const HEADS: usize = 8;
const HEAD_DIM: usize = 128;
/// One head's K and V for one token.
pub(crate) const CELL_BYTES: usize = 2 * HEAD_DIM * 2;
pub(crate) const TOKEN_BYTES: usize = LAYERS * HEADS * CELL_BYTES;
/// How many values are checked after each load.
const PROBES: usize = 20_000;
const PAGES_PER_BATCH: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) tp: usize,
    pub(crate) block: usize,
    pub(crate) order: PageOrder,
}

impl Shape {
    pub(crate) const PLAIN: Self = Self { tp: 1, block: 16, order: PageOrder::HeadMajor };

    fn blocks(self) -> usize {
        TOKENS.div_ceil(self.block)
    }

    fn heads(self) -> usize {
        HEADS / self.tp
    }

    pub(crate) fn page_bytes(self) -> usize {
        self.heads() * self.block * CELL_BYTES
    }

    fn group(self) -> Group {
        // With room for the budget of saves, which is half of the pool.
        Group::new(Retention::Full, self.block as u32, 2 * self.blocks() as u32)
    }
}

/// One 16-bit value of the KV. Channels past `HEAD_DIM` are V's.
#[derive(Clone, Copy)]
struct Element {
    layer: usize,
    token: usize,
    head: usize,
    channel: usize,
}

impl Element {
    fn value(self) -> u16 {
        let Self { layer, token, head, channel } = self;
        ((((layer * HEADS + head) * 8009 + token) * 263 + channel) % 65521 + 1) as u16
    }

    fn probes(tokens: usize) -> impl Iterator<Item = Self> {
        let mut draw = fastrand::Rng::with_seed(1);
        (0..PROBES).map(move |_| Self {
            layer: draw.usize(..LAYERS),
            token: draw.usize(..tokens),
            head: draw.usize(..HEADS),
            channel: draw.usize(..2 * HEAD_DIM),
        })
    }
}

/// The memory of all of an engine's ranks. Its methods are for when no job runs.
pub(crate) struct Pool {
    pub(crate) shape: Shape,
    pub(crate) cache: CacheSpec,
    pub(crate) table: Vec<BlockId>,
    pub(crate) ranks: Vec<Arc<HostBuffer>>,
}

impl Pool {
    pub(crate) fn filled(shape: Shape, seed: u64) -> Outcome<Self> {
        let group = shape.group();
        let cache = CacheSpec::new(CacheIdentity::new("Llama-3.1-8B", Dtype::Bf16), [group])?;
        let mut table = Vec::from_iter((0..group.num_blocks()).map(BlockId::new));
        fastrand::Rng::with_seed(seed).shuffle(&mut table);
        table.truncate(shape.blocks());
        let bytes = (LAYERS * group.num_blocks() as usize * shape.page_bytes()) as u64;
        let ranks = (0..shape.tp).map(|_| HostBuffer::new(bytes).map(Arc::new));
        let pool = Self { shape, cache, table, ranks: ranks.collect::<Result<_, _>>()? };
        for (layer, token) in (0..LAYERS).flat_map(|layer| (0..TOKENS).map(move |it| (layer, it))) {
            for head in 0..HEADS {
                for channel in 0..2 * HEAD_DIM {
                    let element = Element { layer, token, head, channel };
                    pool.write(element, element.value());
                }
            }
        }
        Ok(pool)
    }

    pub(crate) fn memory(&self, rank: usize) -> Outcome<RankMemory> {
        let (shape, buffer) = (self.shape, self.ranks[rank].clone());
        let attention = Attention::new(HEADS as u32, HEAD_DIM as u32, Dtype::Bf16)
            .order(shape.order)
            .tensor_parallel(rank as u32, shape.tp as u32)?;
        let mut layout = RankLayout::builder(&self.cache);
        let region = layout.region(buffer.size());
        for layer in 0..LAYERS as u64 {
            let place = Placement::new(region).offset(layer * buffer.size() / LAYERS as u64);
            let parts = attention.parts(&shape.group(), place)?;
            layout.layer(Layer::new(format!("layers.{layer}"), GroupId::new(0), parts));
        }
        // SAFETY: the buffer is the one region, and the rows touch it only while no job runs.
        Ok(unsafe { RankMemory::new(layout.build()?, Host, &[buffer.as_ptr()], buffer) }?)
    }

    /// The address of each page of the first `tokens`, layer by layer.
    pub(crate) fn pages(&self, rank: usize, tokens: usize) -> Vec<usize> {
        let tokens = (0..tokens).step_by(self.shape.block);
        let pages = (0..LAYERS).flat_map(|layer| tokens.clone().map(move |token| (layer, token)));
        pages.map(|(layer, token)| self.page(rank, layer, token)).collect()
    }

    /// The block table of a second request, in all the blocks that `table` leaves free. They are
    /// written first, because reading a page that has never been touched costs almost nothing.
    pub(crate) fn second_table(&self) -> Vec<BlockId> {
        let blocks = (0..self.shape.group().num_blocks()).map(BlockId::new);
        let mut table = Vec::from_iter(blocks.filter(|block| !self.table.contains(block)));
        fastrand::Rng::with_seed(0).shuffle(&mut table);
        for (rank, layer) in
            (0..self.shape.tp).flat_map(|rank| (0..LAYERS).map(move |it| (rank, it)))
        {
            for block in &table {
                let page = self.page_of_block(rank, layer, *block) as *mut u8;
                // SAFETY: the page is in the pool, and no job runs.
                unsafe { page.write_bytes(1, self.shape.page_bytes()) };
            }
        }
        table
    }

    /// Zeroes the values that [`check`](Self::check) looks at.
    pub(crate) fn spoil(&self, tokens: usize) {
        Element::probes(tokens).for_each(|element| self.write(element, 0));
    }

    pub(crate) fn check(&self, tokens: usize) -> Outcome<()> {
        // SAFETY: the address is in the pool and aligned, and no job runs.
        let is_wrong = |element: &Element| unsafe { *self.address(*element) } != element.value();
        match Element::probes(tokens).filter(is_wrong).count() {
            0 => Ok(()),
            wrong => Err(format!("{wrong} of {PROBES} values are wrong").into()),
        }
    }

    fn write(&self, element: Element, value: u16) {
        // SAFETY: the address is in the pool and aligned, and no job runs.
        unsafe { *self.address(element) = value };
    }

    fn page(&self, rank: usize, layer: usize, token: usize) -> usize {
        self.page_of_block(rank, layer, self.table[token / self.shape.block])
    }

    fn page_of_block(&self, rank: usize, layer: usize, block: BlockId) -> usize {
        let page = layer * 2 * self.shape.blocks() + block.index();
        self.ranks[rank].as_ptr() as usize + page * self.shape.page_bytes()
    }

    fn address(&self, Element { layer, token, head, channel }: Element) -> *mut u16 {
        let (block, heads, cell) = (self.shape.block, self.shape.heads(), 2 * HEAD_DIM);
        let (page, row, head) =
            (self.page(head / heads, layer, token), token % block, head % heads);
        let index = match self.shape.order {
            PageOrder::TokenMajor => (row * heads + head) * cell + channel,
            PageOrder::KTransposed if channel < HEAD_DIM => (head * cell + channel) * block + row,
            PageOrder::KTransposed => {
                (head * cell + HEAD_DIM) * block + row * HEAD_DIM + channel - HEAD_DIM
            }
            _ => (head * block + row) * cell + channel,
        };
        (page + 2 * index) as *mut u16
    }
}

/// Copies `bytes` from each address to its partner, on as many threads as the copy executor has.
///
/// # Safety
/// Each is valid for that many bytes, and nothing else uses them.
pub(crate) unsafe fn time_memcpy(from: &[usize], to: &[usize], bytes: usize) -> Duration {
    // The threads share out the work as they go, as the executor's do.
    let batches = Mutex::new(from.chunks(PAGES_PER_BATCH).zip(to.chunks(PAGES_PER_BATCH)));
    let next_batch = || batches.lock().ok()?.next();
    let work = || {
        while let Some((from, to)) = next_batch() {
            for (from, to) in from.iter().zip(to) {
                // SAFETY: our caller has promised it.
                unsafe { std::ptr::copy_nonoverlapping(*from as *const u8, *to as *mut u8, bytes) };
            }
        }
    };
    let started = Instant::now();
    std::thread::scope(|scope| {
        for _ in 1..host_copy_threads() {
            scope.spawn(work);
        }
        work();
    });
    started.elapsed()
}

/// Memory like a pool's, with its pages already made, and the addresses of `count` runs in it.
pub(crate) fn dense(count: usize, bytes: usize) -> Outcome<(HostBuffer, Vec<usize>)> {
    let mut buffer = HostBuffer::new((count * bytes) as u64)?;
    buffer.bytes_mut().fill(1);
    let runs = (0..count).map(|run| buffer.as_ptr() as usize + run * bytes).collect();
    Ok((buffer, runs))
}
