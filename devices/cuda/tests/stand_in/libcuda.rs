//! A STAND-IN for CUDA's driver, written from `cuda.h`. It is not NVIDIA's, and shows only that
//! our calls agree with our reading of the documentation.
//!
//! It is as unkind as that allows: the host cannot address its memory, queued work runs only when
//! someone waits for it, a batch runs backwards, and a copy must lie in one allocation at each end.
//! A launch runs the kernel's own source, through `kernel_on_host.cc`.

#![allow(non_snake_case)]

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

const INVALID_VALUE: u32 = 1;
const OUT_OF_MEMORY: u32 = 2;
const NO_DEVICE: u32 = 100;
const INVALID_CONTEXT: u32 = 201;
const INVALID_PTX: u32 = 218;
const INVALID_HANDLE: u32 = 400;
const CAPTURE_UNSUPPORTED: u32 = 900;

/// That of GPU 0. The next number is that of GPU 1.
const CONTEXT: usize = 0xC0;
const MODULE: usize = 0xD0;
const FUNCTION: usize = 0xF0;
const RELAXED: u32 = 2;
const MAX_PITCH: usize = 1 << 16;
/// Added to the host's address of the GPU's memory.
const FAR: usize = 1 << 54;

type Outcome = Result<(), u32>;

unsafe extern "C" {
    fn kernel_parameter_bytes() -> usize;
    fn run_kernel(parameter: *const u64, blocks: u32, threads: u32, allocations: *const [usize; 3], count: usize);
}

enum Work {
    Launch { parameter: Vec<u64>, blocks: u32, threads: u32 },
    Copy { dst: usize, src: usize, bytes: usize },
    Follow(Point),
}

/// A stream, and how much work it had been given.
type Point = (usize, usize);

#[derive(Default)]
struct Stream {
    done: usize,
    queue: VecDeque<Work>,
}

struct State {
    /// Sizes by address.
    gpu: BTreeMap<usize, usize>,
    pinned: BTreeMap<usize, usize>,
    /// The GPU of each allocation in `gpu`.
    owners: BTreeMap<usize, usize>,
    streams: BTreeMap<usize, Stream>,
    events: BTreeMap<usize, Option<Point>>,
    last_handle: usize,
    /// What tests set, and what is counted for them.
    numbers: BTreeMap<String, usize>,
}

static STATE: Mutex<State> = Mutex::new(State {
    gpu: BTreeMap::new(),
    pinned: BTreeMap::new(),
    owners: BTreeMap::new(),
    streams: BTreeMap::new(),
    events: BTreeMap::new(),
    last_handle: 100,
    numbers: BTreeMap::new(),
});

static FAULT: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("STAND_IN_FAULT").ok());

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// The GPU of the context that was pushed last.
    static GPU: Cell<usize> = const { Cell::new(0) };
    static MODE: Cell<u32> = const { Cell::new(0) };
}

fn require(condition: bool, code: u32) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

fn within(allocations: &BTreeMap<usize, usize>, address: usize, bytes: usize) -> bool {
    let found = allocations.range(..=address).next_back();
    found.is_some_and(|(start, size)| bytes > 0 && address + bytes <= start + size)
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, 16).unwrap()
}

impl State {
    fn number(&mut self, name: &str) -> &mut usize {
        self.numbers.entry(name.to_owned()).or_default()
    }

    fn handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    fn stream(&mut self, handle: usize) -> Result<&mut Stream, u32> {
        self.streams.entry(0).or_default();
        self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    fn end_of(&mut self, handle: usize) -> Result<Point, u32> {
        self.stream(handle).map(|stream| (handle, stream.done + stream.queue.len()))
    }

    /// What is forbidden by default while any thread captures a graph.
    fn may_wait_or_allocate(&mut self) -> Outcome {
        require(*self.number("capturing") == 0 || MODE.get() == RELAXED, CAPTURE_UNSUPPORTED)
    }

    fn run_until(&mut self, (handle, count): Point) {
        while let Some(stream) = self.streams.get_mut(&handle).filter(|stream| stream.done < count)
        {
            stream.done += 1;
            match stream.queue.pop_front().unwrap() {
                Work::Follow(point) => self.run_until(point),
                Work::Launch { parameter, blocks, threads } => {
                    let all = self.gpu.iter().chain(&self.pinned);
                    let all = Vec::from_iter(all.map(|(start, size)| [*start, start + size, start % FAR]));
                    unsafe { run_kernel(parameter.as_ptr(), blocks, threads, all.as_ptr(), all.len()) };
                    std::thread::sleep(Duration::from_millis(*self.number("launch_ms") as u64));
                }
                Work::Copy { dst, src, bytes } => unsafe {
                    ((src % FAR) as *const u8).copy_to((dst % FAR) as *mut u8, bytes)
                },
            }
        }
    }

    /// A test in this process sets a fault's number, and one that runs the command sets `STAND_IN_FAULT`.
    fn has_fault(&self, name: &str) -> bool {
        self.numbers.get(name) > Some(&0) || FAULT.as_deref() == Some(name)
    }

    /// Counts a call that copies, and fails it if a test has asked for that.
    fn begin(&mut self, kind: &str) -> Outcome {
        *self.number(kind) += 1;
        let left = *self.number("failing_call");
        *self.number("failing_call") = left.saturating_sub(1);
        require(left != 1, OUT_OF_MEMORY)
    }

    fn copy(
        &mut self,
        to_gpu: bool,
        dst: usize,
        src: usize,
        bytes: usize,
        stream: usize,
    ) -> Outcome {
        let (gpu, host) = if to_gpu { (dst, src) } else { (src, dst) };
        require(within(&self.gpu, gpu, bytes) && within(&self.pinned, host, bytes), INVALID_VALUE)?;
        *self.number("host_pieces") += 1;
        let bytes = bytes - usize::from(self.has_fault("copy_loses_a_byte"));
        self.stream(stream)?.queue.push_back(Work::Copy { dst, src, bytes });
        Ok(())
    }

    unsafe fn batch(
        &mut self,
        lists: [*const usize; 3],
        count: usize,
        attributes: (*const [u32; 6], *const usize, usize),
        stream: usize,
    ) -> Outcome {
        let [dsts, srcs, sizes] =
            lists.map(|list| unsafe { std::slice::from_raw_parts(list, count) });
        let ([order, .., flags], first) = unsafe { (*attributes.0, *attributes.1) };
        let sound = (1..=3).contains(&order) && flags <= 1 && first == 0 && attributes.2 == 1;
        require(sound && count > 0 && stream > 1, INVALID_VALUE)?;
        let lost = self.has_fault("batch_loses_a_run").into();
        (lost..count)
            .rev()
            .try_for_each(|at| self.copy(dsts[at] >= FAR, dsts[at], srcs[at], sizes[at], stream))
    }
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct End {
    x: usize,
    y: usize,
    kind: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
pub struct Rows {
    src: End,
    dst: End,
    width: usize,
    height: usize,
}

/// Each function gets the state, and some need a current context.
macro_rules! functions {
    ($state:ident, $needs_context:literal; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let $state = &mut *STATE.lock().unwrap();
            *$state.number("calls") += usize::from(stringify!($name).starts_with("cu"));
            #[allow(unused_mut)]
            let mut call = || {
                require(!$needs_context || DEPTH.get() > 0, INVALID_CONTEXT)?;
                unsafe { $body };
                Ok(())
            };
            call().err().unwrap_or(0)
        }
    )*};
}

functions! { state, false;
    fn stand_in_set(name: *const c_char, value: usize) {
        *state.number(CStr::from_ptr(name).to_str().unwrap()) = value
    }
    fn stand_in_clear() { state.numbers.retain(|name, _| ["version", "retains", "modules"].contains(&name.as_str())) }
    fn stand_in_get(name: *const c_char, value: *mut usize) {
        *value = match CStr::from_ptr(name).to_str().unwrap() {
            "queued" => state.streams.values().map(|stream| stream.queue.len()).sum(),
            "pinned" => state.pinned.values().sum(),
            "thread_changed" => DEPTH.get() + MODE.get() as usize,
            "handles" => {
                let streams = state.streams.range(1..).count();
                state.gpu.len() + state.pinned.len() + streams + state.events.len() + *state.number("retains") + *state.number("modules")
            }
            name => *state.number(name),
        }
    }
    fn cuInit(flags: u32) {
        let hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| list == "-1");
        require(!hidden, NO_DEVICE)?
    }
    fn cuGetErrorName(code: u32, name: *mut *const c_char) {
        *name = std::ptr::null();
        *name = match code {
            OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY".as_ptr(),
            NO_DEVICE => c"CUDA_ERROR_NO_DEVICE".as_ptr(),
            _ => return Err(INVALID_VALUE),
        }
    }
    fn cuDriverGetVersion(version: *mut i32) {
        *version = *state.numbers.get("version").unwrap_or(&13000) as i32
    }
    fn cuDeviceGetCount(count: *mut i32) { *count = 2 }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) { *device = ordinal }
    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        let text = b"a stand-in that is no GPU\0";
        text.as_ptr().copy_to(name, text.len())
    }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32) {
        *value = match attribute {
            11 => MAX_PITCH as i32,
            91 => 1,
            134 => 0,
            _ => return Err(INVALID_VALUE),
        }
    }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) {
        *state.number("retains") += 1;
        *context = CONTEXT + device as usize
    }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) { *state.number("retains") -= 1 }
    fn cuCtxPushCurrent_v2(context: usize) {
        require((CONTEXT..CONTEXT + 2).contains(&context) && *state.number("retains") > 0, INVALID_CONTEXT)?;
        GPU.set(context - CONTEXT);
        DEPTH.set(DEPTH.get() + 1)
    }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) { *mode = MODE.replace(*mode) }
}

functions! { state, true;
    fn cuCtxPopCurrent_v2(context: *mut usize) {
        DEPTH.set(DEPTH.get() - 1);
        *context = CONTEXT
    }
    fn cuPointerGetAttributes(count: u32, asked: *const u32, answers: *const *mut u32, address: usize) {
        let (gpu, pinned) = (within(&state.gpu, address, 1), within(&state.pinned, address, 1));
        for at in 0..count as usize {
            **answers.add(at) = match *asked.add(at) {
                2 if gpu => 2,
                2 => pinned.into(),
                9 => state.owners.range(..=address).next_back().map_or(0, |(_, gpu)| *gpu as u32),
                _ => return Err(INVALID_VALUE),
            }
        }
    }
    fn cuMemAlloc_v2(address: *mut usize, bytes: usize) {
        state.may_wait_or_allocate()?;
        require(bytes > 0, INVALID_VALUE)?;
        require(bytes < 1 << 36, OUT_OF_MEMORY)?;
        *address = alloc_zeroed(layout(bytes)) as usize + FAR;
        state.gpu.insert(*address, bytes);
        state.owners.insert(*address, GPU.get());
        *state.number("allocations") += 1;
    }
    fn cuMemFree_v2(address: usize) {
        state.owners.remove(&address);
        dealloc((address - FAR) as *mut u8, layout(state.gpu.remove(&address).ok_or(INVALID_VALUE)?))
    }
    fn cuMemHostAlloc(address: *mut usize, bytes: usize, flags: u32) {
        state.may_wait_or_allocate()?;
        require(bytes < 1 << 30, OUT_OF_MEMORY)?;
        *address = alloc_zeroed(layout(bytes)) as usize;
        state.pinned.insert(*address, bytes);
        *state.number("pins") += 1;
    }
    fn cuMemHostRegister_v2(address: usize, bytes: usize, flags: u32) {
        state.may_wait_or_allocate()?;
        require(!state.has_fault("cannot_register"), OUT_OF_MEMORY)?;
        require(bytes > 0 && flags <= 3 && !within(&state.pinned, address, 1), INVALID_VALUE)?;
        state.pinned.insert(address, bytes);
        *state.number("pins") += 1;
    }
    fn cuMemHostUnregister(address: usize) { state.pinned.remove(&address).ok_or(INVALID_VALUE)? }
    fn cuMemFreeHost(address: usize) {
        dealloc(address as *mut u8, layout(state.pinned.remove(&address).ok_or(INVALID_VALUE)?))
    }
    // One that would wait for the default stream is refused.
    fn cuStreamCreate(stream: *mut usize, flags: u32) {
        require(flags == 1, INVALID_VALUE)?;
        *stream = state.handle();
        state.streams.insert(*stream, Stream::default());
    }
    fn cuStreamDestroy_v2(stream: usize) { state.streams.remove(&stream).ok_or(INVALID_HANDLE)? }
    fn cuStreamSynchronize(stream: usize) {
        *state.number("waits") += 1;
        state.may_wait_or_allocate()?;
        let end = state.end_of(stream)?;
        state.run_until(end)
    }
    fn cuStreamIsCapturing(stream: usize, status: *mut u32) {
        state.stream(stream)?;
        *status = (stream > 0 && *state.number("capturing") == stream).into()
    }
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        let point = *state.events.get(&event).ok_or(INVALID_HANDLE)?;
        state.stream(stream)?.queue.extend(point.map(Work::Follow))
    }
    fn cuEventCreate(event: *mut usize, flags: u32) {
        *event = state.handle();
        state.events.insert(*event, None);
    }
    fn cuEventDestroy_v2(event: usize) { state.events.remove(&event).ok_or(INVALID_HANDLE)? }
    fn cuEventRecord(event: usize, stream: usize) {
        let end = state.end_of(stream)?;
        *state.events.get_mut(&event).ok_or(INVALID_HANDLE)? = Some(end)
    }
    fn cuEventSynchronize(event: usize) {
        *state.number("waits") += 1;
        state.may_wait_or_allocate()?;
        let point = *state.events.get(&event).ok_or(INVALID_HANDLE)?;
        point.into_iter().for_each(|point| state.run_until(point))
    }
    fn cuModuleLoadData(module: *mut usize, image: *const c_char) {
        state.may_wait_or_allocate()?;
        let is_ours = CStr::from_ptr(image).to_str().is_ok_and(|ptx| ptx.contains(".entry kvrelay_copy("));
        require(is_ours && !state.has_fault("kernel_does_not_load"), INVALID_PTX)?;
        *state.number("modules") += 1;
        *module = MODULE
    }
    fn cuModuleUnload(module: usize) { *state.number("modules") -= 1 }
    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        require(module == MODULE && CStr::from_ptr(name) == c"kvrelay_copy", INVALID_VALUE)?;
        *function = FUNCTION
    }
    fn cuLaunchKernel(function: usize, blocks: u32, grid_y: u32, grid_z: u32, threads: u32, block_y: u32,
        block_z: u32, shared: u32, stream: usize, parameters: *const *const u64, extra: usize) {
        state.begin("launches")?;
        let is_flat = [grid_y, grid_z, block_y, block_z] == [1; 4] && (shared, extra) == (0, 0);
        let fits = blocks > 0 && (1..=1024).contains(&threads) && kernel_parameter_bytes() <= 4096;
        require(function == FUNCTION && is_flat && fits, INVALID_VALUE)?;
        let mut parameter = std::slice::from_raw_parts(*parameters, kernel_parameter_bytes() / 8).to_vec();
        let tiles = std::slice::from_raw_parts(parameter[0] as *const [usize; 4], parameter[1] as usize);
        *state.number("host_pieces") += tiles.iter().filter(|[src, dst, ..]| *src.min(dst) < FAR).count();
        parameter[1] -= u64::from(state.has_fault("kernel_loses_a_tile"));
        state.stream(stream)?.queue.push_back(Work::Launch { parameter, blocks, threads })
    }
    fn cuMemcpyHtoDAsync_v2(dst: usize, src: usize, bytes: usize, stream: usize) {
        state.begin("runs")?;
        state.copy(true, dst, src, bytes, stream)?
    }
    fn cuMemcpyDtoHAsync_v2(dst: usize, src: usize, bytes: usize, stream: usize) {
        state.begin("runs")?;
        state.copy(false, dst, src, bytes, stream)?
    }
    fn cuMemcpy2DAsync_v2(rows: *const Rows, stream: usize) {
        state.begin("rows")?;
        let Rows { src, dst, width, height } = &*rows;
        let pitched = [src, dst].iter().all(|end| (width + end.x..=MAX_PITCH).contains(&end.pitch));
        require(pitched && matches!((src.kind, dst.kind), (1, 2) | (2, 1)), INVALID_VALUE)?;
        for row in 0..*height {
            let at = |end: &End| [end.host, end.device][end.kind as usize - 1] + (end.y + row) * end.pitch + end.x;
            state.copy(dst.kind == 2, at(dst), at(src), *width, stream)?
        }
    }
    fn cuMemcpyBatchAsync(dsts: *const usize, srcs: *const usize, sizes: *const usize, count: usize,
        attributes: *const [u32; 6], firsts: *const usize, sets: usize, failed: *mut usize, stream: usize) {
        state.begin("batches_12")?;
        *failed = usize::MAX;
        state.batch([dsts, srcs, sizes], count, (attributes, firsts, sets), stream)?
    }
    fn cuMemcpyBatchAsync_v2(dsts: *const usize, srcs: *const usize, sizes: *const usize, count: usize,
        attributes: *const [u32; 6], firsts: *const usize, sets: usize, stream: usize) {
        state.begin("batches_13")?;
        state.batch([dsts, srcs, sizes], count, (attributes, firsts, sets), stream)?
    }
}
