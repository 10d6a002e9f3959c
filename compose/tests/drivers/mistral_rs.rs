//! The caches of mistral.rs, described with the builders and handed off over TCP.
//!
//! The shapes are those of its `paged_attention/cache_engine.rs` and `kv_cache/hybrid_cache.rs` at
//! commit 9e92262. The tests index tensors by those shapes alone, so a wrong stride in a builder
//! shows as a wrong value.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;

use kvrelay::geometry::*;
use kvrelay::memory::{Host, HostBuffer, RankMemory};
use kvrelay::*;
use kvrelay_handoff as _;
use pretty_assertions::assert_eq;

const BLOCKS: usize = 6;
const PROMPT: usize = 21;
/// What a handoff moves: the decoder computes the last token itself.
const MOVED: usize = PROMPT - 1;
/// Block 0 is mistral.rs's null block.
const TABLE: [usize; 3] = [4, 1, 5];
const SLOT: usize = TABLE[0];
const HEADS: usize = 2;
const DIM: usize = 16;

/// A dense tensor of 16-bit elements.
#[derive(Clone)]
struct Tensor {
    shape: Vec<usize>,
    buffer: Arc<HostBuffer>,
}

/// A tensor and an index into it.
struct Cell(Tensor, Vec<usize>);

impl Tensor {
    fn at(&self, index: &[usize]) -> Cell {
        Cell(self.clone(), index.to_vec())
    }
}

impl Cell {
    fn pointer(&self) -> *mut u16 {
        let Self(tensor, index) = self;
        assert_eq!(index.len(), tensor.shape.len());
        let flat = index.iter().zip(&tensor.shape).fold(0, |flat, (at, extent)| {
            assert!(at < extent);
            flat * extent + at
        });
        tensor.buffer.as_ptr().cast::<u16>().wrapping_add(flat)
    }
}

/// An engine's cache of one layer.
struct Cache {
    group: Group,
    spec: CacheSpec,
    layout: RankLayoutBuilder,
    tensors: Vec<Tensor>,
    parts: Vec<Part>,
    /// Where the values that should move lie, in an order that both engines share.
    cells: Vec<Cell>,
}

impl Cache {
    fn new(retention: Retention, block_size: usize) -> Self {
        let group = Group::new(retention, block_size as u32, BLOCKS as u32);
        let spec = CacheSpec::new(CacheIdentity::new("model", Dtype::Bf16), [group]).unwrap();
        let layout = RankLayout::builder(&spec);
        Self { group, spec, layout, tensors: Vec::new(), parts: Vec::new(), cells: Vec::new() }
    }

    fn tensor(&mut self, shape: &[usize]) -> (Tensor, Placement) {
        let buffer = HostBuffer::new(2 * shape.iter().product::<usize>() as u64).unwrap();
        let place = Placement::new(self.layout.region(buffer.size()));
        let tensor = Tensor { shape: shape.to_vec(), buffer: Arc::new(buffer) };
        self.tensors.push(tensor.clone());
        (tensor, place)
    }

    /// Lists `cell(block, token in the block, head, channel)` for every token that moves.
    fn list(
        &mut self,
        heads: usize,
        dim: usize,
        cell: impl Fn(usize, usize, usize, usize) -> Cell,
    ) {
        let size = self.group.block_size() as usize;
        for token in 0..MOVED {
            for (head, channel) in pairs(heads, dim) {
                self.cells.push(cell(TABLE[token / size], token % size, head, channel));
            }
        }
    }

    fn start(&self) -> Relay<FixedTable> {
        let mut layout = self.layout.clone();
        layout.layer(Layer::new("layers.0", GroupId::new(0), self.parts.clone()));
        let bases: Vec<_> = self.tensors.iter().map(|tensor| tensor.buffer.as_ptr()).collect();
        // SAFETY: the tensors are the regions, in order. The test writes them before its one
        // request and reads them after that request's load.
        let memory =
            unsafe { RankMemory::new(layout.build().unwrap(), Host, &bases, self.tensors.clone()) };
        let stack = Stack::from_json(r#"{"kv_connector": "TcpConnector"}"#, &self.spec).unwrap();
        let mut relay =
            Relay::new(&stack, &self.spec, memory.unwrap(), FixedTable(self.group)).unwrap();
        let engine = thread::current();
        relay.set_waker(move || engine.unpark());
        relay
    }
}

fn pairs(outer: usize, inner: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..outer * inner).map(move |index| (index / inner, index % inner))
}

/// Enough for one request.
struct FixedTable(Group);

impl BlockManager for FixedTable {
    fn allocate(&mut self, _: RequestId, _: &[u32], _: &Hit) -> bool {
        true
    }

    fn block(&self, _: RequestId, _: GroupId, place: u32) -> Option<BlockId> {
        let block = if self.0.is_recurrent() { SLOT } else { TABLE[place as usize] };
        Some(BlockId::new(block as u32))
    }

    fn free(&mut self, _: RequestId) {}
    fn pin(&mut self, _: Pin) {}
    fn unpin(&mut self, _: Pin) {}
}

/// Numbers the cells of `from`, hands the prompt off, and expects the same numbers in `to`.
#[track_caller]
fn hand_off(from: Cache, to: Cache) {
    let numbers: Vec<_> = (1..=u16::try_from(from.cells.len()).unwrap()).collect();
    for (cell, number) in from.cells.iter().zip(&numbers) {
        // SAFETY: the cell is in bounds, and nothing else has the tensor yet.
        unsafe { cell.pointer().write(*number) };
    }
    let (mut prefiller, mut decoder) = (from.start(), to.start());
    let prompt = Prompt::new([7; PROMPT]);

    let request =
        prefiller.add_request("p", prompt.clone(), TransferParams::for_prefill()).unwrap();
    assert_eq!(prefiller.admit(&request).unwrap(), Admission::Ready(0));
    let stop = request.stop_at();
    prefiller.computed(&request, stop, &[]).unwrap();
    let state = Snapshot::new(GroupId::new(0), BlockId::new(SLOT as u32), stop);
    let states = Vec::from_iter(from.group.is_recurrent().then_some(state));
    let finished = prefiller.finish(request, FinishReason::Completed, &states).unwrap();

    let request = decoder.add_request("d", prompt, finished.kv_transfer_params.unwrap()).unwrap();
    while decoder.admit(&request).unwrap() == Admission::Pending {
        prefiller.poll();
        decoder.poll();
        thread::park_timeout(prefiller.max_sleep().min(decoder.max_sleep()));
    }
    assert_eq!(decoder.admit(&request).unwrap(), Admission::Ready(MOVED as u32));
    // SAFETY: the cells are in bounds, and their load has ended.
    let arrived: Vec<_> = to.cells.iter().map(|cell| unsafe { cell.pointer().read() }).collect();
    assert_eq!(arrived, numbers);
}

fn attention(dim: usize, order: PageOrder) -> Attention {
    Attention::new(HEADS as u32, dim as u32, Dtype::Bf16).order(order)
}

/// `KvCacheLayout::Standard`. V's heads may have a size of their own.
fn standard(block: usize, v_dim: usize) -> Cache {
    const X: usize = 16 / size_of::<u16>();
    let mut cache = Cache::new(Retention::Full, block);
    let (k, k_place) = cache.tensor(&[BLOCKS, HEADS, DIM / X, block, X]);
    let (v, v_place) = cache.tensor(&[BLOCKS, HEADS, v_dim, block]);
    cache.parts = vec![
        attention(DIM, PageOrder::KInterleaved).key_part(&cache.group, k_place).unwrap(),
        attention(v_dim, PageOrder::KInterleaved).value_part(&cache.group, v_place),
    ];
    cache.list(HEADS, DIM, |block, token, head, at| k.at(&[block, head, at / X, token, at % X]));
    cache.list(HEADS, v_dim, |block, token, head, at| v.at(&[block, head, at, token]));
    cache
}

/// K and V apart. In `HeadMajor` it is `KvCacheLayout::FlashInferHnd`.
fn separate(block: usize, order: PageOrder) -> Cache {
    let mut cache = Cache::new(Retention::Full, block);
    for is_key in [true, false] {
        let arrange = |[block, token, head, at]: [usize; 4]| match order {
            PageOrder::TokenMajor => [block, token, head, at],
            PageOrder::KTransposed if is_key => [block, head, at, token],
            _ => [block, head, token, at],
        };
        let (tensor, place) = cache.tensor(&arrange([BLOCKS, block, HEADS, DIM]));
        let layer = attention(DIM, order);
        cache.parts.push(if is_key {
            layer.key_part(&cache.group, place).unwrap()
        } else {
            layer.value_part(&cache.group, place)
        });
        cache.list(HEADS, DIM, |block, token, head, at| {
            tensor.at(&arrange([block, token, head, at]))
        });
    }
    cache
}

/// K and V in one page, as in vLLM.
fn joint(block: usize) -> Cache {
    let mut cache = Cache::new(Retention::Full, block);
    let (pages, place) = cache.tensor(&[BLOCKS, HEADS, block, 2, DIM]);
    cache.parts = attention(DIM, PageOrder::HeadMajor).parts(&cache.group, place).unwrap();
    for half in 0..2 {
        cache.list(HEADS, DIM, |block, token, head, at| pages.at(&[block, head, token, half, at]));
    }
    cache
}

/// `KvCacheLayout::Mla`: the compressed KV in one tensor, and the rotary key in another.
fn mla(block: usize) -> Cache {
    let mut cache = Cache::new(Retention::Full, block);
    for (name, dim) in [("ckv", 32), ("kpe", 4)] {
        let (tensor, place) = cache.tensor(&[BLOCKS, block, dim]);
        let latent = Latent::new(2 * dim as u32).named(name);
        cache.parts.extend(latent.parts(&cache.group, place).unwrap());
        cache.list(1, dim, |block, token, _, at| tensor.at(&[block, token, at]));
    }
    cache
}

const KERNEL: usize = 4;
const KEY: usize = 6;
const VALUE: usize = 5;
/// Two projections of one key head, and one of the value heads.
const CHANNELS: usize = 2 * KEY + HEADS * VALUE;

fn recurrent_layers() -> [Recurrent; 2] {
    let [heads, key, value, kernel] = [HEADS, KEY, VALUE, KERNEL].map(|size| size as u32);
    [
        Recurrent::gated_delta_net(1, heads, key, value, kernel),
        Recurrent::mamba2(heads, value, key, 1, kernel),
    ]
    .map(|layer| layer.dtypes(Dtype::Bf16, Dtype::Bf16))
}

/// `RecurrentStatePool`. Its convolution keeps a column for each tap, and shifts the first out unread.
fn state_pool(layer: &Recurrent, key_major: bool) -> Cache {
    let mut cache = Cache::new(Retention::Recurrent, 32);
    let arrange = |value, key| if key_major { [key, value] } else { [value, key] };
    let (conv, conv_place) = cache.tensor(&[BLOCKS, CHANNELS, KERNEL]);
    let (state, state_place) = cache.tensor(&[[BLOCKS, HEADS], arrange(VALUE, KEY)].concat());
    let layer = layer.clone().order(ConvOrder::ChannelMajor).stale_conv_rows(1);
    let layer = if key_major { layer.key_major() } else { layer };
    cache.parts = layer.separate_parts(conv_place, state_place);
    cache.cells.extend(pairs(KERNEL - 1, CHANNELS).map(|(row, at)| conv.at(&[SLOT, at, row + 1])));
    for head in 0..HEADS {
        let cell = |(value, key)| state.at(&[[SLOT, head], arrange(value, key)].concat());
        cache.cells.extend(pairs(VALUE, KEY).map(cell));
    }
    cache
}

/// As in vLLM: one page with the rows of the convolution, then `[head][value][key]`.
fn state_page(layer: &Recurrent) -> Cache {
    const ELEMENTS: usize = (KERNEL - 1) * CHANNELS + HEADS * VALUE * KEY;
    let mut cache = Cache::new(Retention::Recurrent, 16);
    let (pages, place) = cache.tensor(&[BLOCKS, ELEMENTS]);
    cache.parts = layer.parts(place);
    cache.cells.extend((0..ELEMENTS).map(|at| pages.at(&[SLOT, at])));
    cache
}

#[test]
fn both_attention_layouts_pair_with_each_other_and_with_joint_pages() {
    hand_off(standard(32, DIM), joint(16));
    hand_off(joint(16), standard(8, DIM));
    hand_off(separate(8, PageOrder::HeadMajor), joint(16));
    hand_off(standard(16, DIM), separate(32, PageOrder::HeadMajor));
}

#[test]
fn k_and_v_lie_apart_in_the_other_orders_too() {
    hand_off(separate(8, PageOrder::TokenMajor), joint(16));
    hand_off(joint(16), separate(8, PageOrder::KTransposed));
}

#[test]
fn values_may_be_narrower_than_keys() {
    hand_off(standard(32, 12), standard(8, 12));
}

#[test]
fn a_latent_in_two_tensors_pairs_across_block_sizes() {
    hand_off(mla(8), mla(32));
}

#[test]
fn recurrent_pools_in_either_order_pair_with_one_page() {
    let [gdn, mamba] = recurrent_layers();
    hand_off(state_pool(&gdn, true), state_page(&gdn));
    hand_off(state_page(&gdn), state_pool(&gdn, true));
    hand_off(state_pool(&gdn, false), state_pool(&gdn, true));
    hand_off(state_pool(&mamba, false), state_page(&mamba));
}
