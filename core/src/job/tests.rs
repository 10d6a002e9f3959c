//! Jobs and the executor, on a device whose every call waits for the test's answer.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use super::*;
use crate::driver::{JobEnd, JobOrder, StopSwitch, host_copy_threads};
use crate::geometry::{Attention, Layer, Placement, RankLayout};
use crate::memory::{
    Device, DeviceBuffer, DeviceKind, Direction, Host, HostBuffer, RankMemory, StridedCopy,
};
use crate::plan::Packing;
use crate::{
    BlockId, CacheIdentity, CacheSpec, Dtype, ErrorKind, Group, GroupId, Payload, Result,
    Retention, SourceId, error,
};

const GROUP: GroupId = GroupId::new(0);
const BLOCK_TOKENS: u32 = 256;
const BLOCK_BYTES: u64 = 1 << 20;
const BLOCKS: u32 = 512;
/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(120);

enum Answer {
    /// Moves the bytes.
    Copy,
    /// Succeeds without moving them.
    Skip,
    Fail,
    Panic,
}

/// A call of the device that is under way.
struct Call {
    direction: Direction,
    bytes: u64,
    answer: Sender<Answer>,
}

impl Call {
    fn answer(self, answer: Answer) {
        self.answer.send(answer).unwrap();
    }
}

#[derive(Debug)]
struct ScriptedDevice {
    kind: DeviceKind,
    calls: Sender<Call>,
}

impl ScriptedDevice {
    /// Returns whether to move the bytes.
    fn ask(&self, direction: Direction, copies: &[StridedCopy]) -> Result<bool> {
        let (answer, answers) = mpsc::channel();
        let bytes = copies.iter().map(|copy| copy.nest.bytes()).sum();
        let _ = self.calls.send(Call { direction, bytes, answer });
        match answers.recv() {
            Ok(Answer::Copy) => Ok(true),
            Ok(Answer::Skip) => Ok(false),
            Ok(Answer::Panic) => panic!("the test has asked for this"),
            Ok(Answer::Fail) | Err(_) => Err(error!(Unavailable, "the device has failed")),
        }
    }
}

// SAFETY: its memory is the host's, and it copies on the caller's thread.
unsafe impl Device for ScriptedDevice {
    fn kind(&self) -> DeviceKind {
        self.kind
    }

    fn allocate(&self, bytes: u64) -> Result<DeviceBuffer> {
        Host.allocate(bytes)
    }

    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: our caller's promise is the one that it needs.
        if self.ask(direction, copies)? { unsafe { Host.copy(direction, copies) } } else { Ok(()) }
    }

    unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: our caller's promise is the one that it needs.
        if self.ask(Direction::ToCache, copies)? { unsafe { Host.zero(copies) } } else { Ok(()) }
    }
}

struct Rank {
    memory: RankMemory,
    pool: Arc<HostBuffer>,
    packing: Packing,
    calls: Receiver<Call>,
}

/// The driver's side of a job.
struct Watcher {
    stop: StopSwitch,
    ends: Receiver<JobEnd>,
}

impl Watcher {
    fn end(&self) -> JobEnd {
        self.ends.recv_timeout(PATIENCE).unwrap()
    }

    fn error_kind(&self) -> Option<ErrorKind> {
        self.end().error.map(|error| error.kind())
    }

    fn has_ended(&self) -> bool {
        self.ends.try_recv().is_ok()
    }
}

fn tokens(blocks: Range<u32>) -> Range<u32> {
    blocks.start * BLOCK_TOKENS..blocks.end * BLOCK_TOKENS
}

/// Its pages are real only once they are touched.
fn buffer(blocks: u32) -> Box<HostBuffer> {
    Box::new(HostBuffer::new(u64::from(blocks) * BLOCK_BYTES).unwrap())
}

fn wait<B>(copy: PendingCopy<B>) -> Result<B> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, copy).await }).unwrap()
}

impl Rank {
    fn new(kind: DeviceKind) -> Self {
        let group = Group::new(Retention::Full, BLOCK_TOKENS, BLOCKS);
        let cache = CacheSpec::new(CacheIdentity::new("tiny", Dtype::Bf16), [group]).unwrap();
        let pool = Arc::<HostBuffer>::from(buffer(BLOCKS));
        let mut layout = RankLayout::builder(&cache);
        let place = Placement::new(layout.region(pool.size()));
        let parts = Attention::new(8, 128, Dtype::Bf16).parts(&group, place).unwrap();
        layout.layer(Layer::new("layers.0", GROUP, parts));
        let layout = layout.build().unwrap();
        let packing = Packing::new(&layout, GROUP, BLOCK_TOKENS).unwrap();
        let (sender, calls) = mpsc::channel();
        let device = ScriptedDevice { kind, calls: sender };
        // SAFETY: `pool` is the one region, and the tests read it only when no job runs.
        let memory = unsafe { RankMemory::new(layout, device, &[pool.as_ptr()], pool.clone()) };
        Self { memory: memory.unwrap(), pool, packing, calls }
    }

    /// An order for `blocks`, whose ids are their positions in the block table.
    fn order(&self, blocks: Range<u32>) -> (JobOrder, Watcher) {
        let group = self.memory.layout().group(GROUP).unwrap();
        let ids = blocks.clone().map(BlockId::new).collect();
        let (report, ends) = mpsc::channel();
        let order = JobOrder {
            source: SourceId::new(0),
            pieces: vec![Piece::new(GROUP, group, tokens(blocks), ids).unwrap()],
            payload: Payload::default(),
            memory: self.memory.clone(),
            stop: StopSwitch::default(),
            span: tracing::Span::none(),
            report: Box::new(move |end| report.send(end).unwrap()),
        };
        let stop = order.stop.clone();
        (order, Watcher { stop, ends })
    }

    fn load(&self, blocks: Range<u32>) -> (LoadJob, Watcher) {
        let (order, watcher) = self.order(blocks);
        (LoadJob::new(order).unwrap(), watcher)
    }

    fn save(&self, blocks: Range<u32>) -> (SaveJob, Watcher) {
        let (order, watcher) = self.order(blocks);
        (SaveJob::new(order, false).unwrap(), watcher)
    }

    fn write(&self, job: &LoadJob, blocks: Range<u32>) -> PendingCopy<Box<HostBuffer>> {
        let (buffer, tokens) = (buffer(blocks.len() as u32), tokens(blocks));
        job.submit_write(&self.packing, tokens.clone(), buffer, tokens).unwrap()
    }

    fn read(&self, job: &SaveJob, blocks: Range<u32>) -> PendingCopy<Box<HostBuffer>> {
        job.submit_read(&self.packing, tokens(blocks.clone()), buffer(blocks.len() as u32)).unwrap()
    }

    fn next_call(&self) -> Call {
        self.calls.recv_timeout(PATIENCE).unwrap()
    }

    fn next_calls(&self, count: usize) -> Vec<Call> {
        (0..count).map(|_| self.next_call()).collect()
    }

    /// Answers calls until they have asked for `blocks`.
    fn copy_blocks(&self, blocks: u64) {
        let mut left = blocks * BLOCK_BYTES;
        while left > 0 {
            let call = self.next_call();
            left -= call.bytes;
            call.answer(Answer::Copy);
        }
    }

    /// Keeps both of an accelerator's load threads in a call, until the calls are answered.
    fn occupy_load_threads(&self) -> (Vec<Call>, Watcher) {
        let (job, watcher) = self.load(256..512);
        self.write(&job, 256..512);
        job.finish(Ok(()));
        (self.next_calls(2), watcher)
    }
}

fn skip_all(calls: Vec<Call>) {
    for call in calls {
        call.answer(Answer::Skip);
    }
}

#[test]
fn a_load_on_an_accelerator_ends_while_earlier_saves_are_stuck() {
    let rank = Rank::new(DeviceKind::Other);
    let ((save, saved), (load, loaded)) = (rank.save(0..384), rank.load(400..401));
    let copy = rank.read(&save, 0..384);
    let stuck = rank.next_calls(2);

    rank.write(&load, 400..401);
    load.finish(Ok(()));
    let call = rank.next_call();
    assert_eq!((call.direction, call.bytes), (Direction::ToCache, BLOCK_BYTES));
    call.answer(Answer::Skip);
    assert_eq!(loaded.error_kind(), None);

    skip_all(stuck);
    rank.next_call().answer(Answer::Skip);
    wait(copy).unwrap();
    save.finish(Ok(()));
    assert_eq!(saved.end().bytes, 384 * BLOCK_BYTES);
}

#[test]
fn a_read_for_a_peer_goes_ahead_of_queued_saves() {
    let rank = Rank::new(DeviceKind::Other);
    let ((save, saved), (lease, leased)) = (rank.save(0..384), rank.save(400..401));
    let saving = rank.read(&save, 0..384);
    let mut running = rank.next_calls(2);

    let run = (crate::RegionId::new(0), 400 * BLOCK_BYTES, BLOCK_BYTES);
    let serving = lease.submit_read_runs([run], buffer(1)).unwrap();
    running.remove(0).answer(Answer::Skip);
    let call = rank.next_call();
    assert_eq!(call.bytes, BLOCK_BYTES);
    call.answer(Answer::Skip);
    wait(serving).unwrap();
    lease.finish(Ok(()));
    assert_eq!(leased.end().bytes, BLOCK_BYTES);

    skip_all(running);
    rank.next_call().answer(Answer::Skip);
    wait(saving).unwrap();
    save.finish(Ok(()));
    assert_eq!(saved.end().bytes, 384 * BLOCK_BYTES);
}

#[test]
fn a_running_save_in_host_memory_yields_to_a_load_but_does_not_starve() {
    let rank = Rank::new(DeviceKind::Host);
    let threads = host_copy_threads();
    let ((save, _saved), (load, loaded)) = (rank.save(0..256), rank.load(256..456));
    let copy = rank.read(&save, 0..256);
    let running = rank.next_calls(threads);
    assert!(running.iter().all(|call| call.bytes == 8 * BLOCK_BYTES));

    rank.write(&load, 256..456);
    load.finish(Ok(()));
    skip_all(running);
    // The load's 200 calls earn the save one call, after the first 128. The last is held back,
    // so that the load is still running when the save's call comes.
    let (mut loads, mut loads_before_save, mut last) = (0, Vec::new(), None);
    while loads < 200 || loads_before_save.is_empty() {
        let call = rank.next_call();
        match call.direction {
            Direction::ToCache => loads += 1,
            Direction::FromCache => loads_before_save.push(loads),
        }
        if loads == 200 && call.direction == Direction::ToCache {
            last = Some(call);
        } else {
            call.answer(Answer::Skip);
        }
    }
    assert!(matches!(loads_before_save[..], [n] if n >= 128 - threads), "{loads_before_save:?}");
    last.unwrap().answer(Answer::Skip);
    assert_eq!(loaded.error_kind(), None);

    for _ in threads + 1..32 {
        rank.next_call().answer(Answer::Skip);
    }
    wait(copy).unwrap();
    save.finish(Ok(()));
}

#[test]
fn the_queued_chunks_of_a_job_share_a_call_and_two_jobs_do_not() {
    let rank = Rank::new(DeviceKind::Other);
    let (mut busy, busy_job) = rank.occupy_load_threads();
    let watchers = [0..5, 5..8].map(|blocks| {
        let (job, watcher) = rank.load(blocks.clone());
        for block in blocks {
            rank.write(&job, block..block + 1);
        }
        job.finish(Ok(()));
        watcher
    });

    busy.pop().unwrap().answer(Answer::Skip);
    for (blocks, answer) in [(5, Answer::Fail), (3, Answer::Skip)] {
        let call = rank.next_call();
        assert_eq!(call.bytes, blocks * BLOCK_BYTES);
        call.answer(answer);
    }
    assert_eq!(watchers.map(|job| job.error_kind()), [Some(ErrorKind::Unavailable), None]);
    skip_all(busy);
    assert_eq!(busy_job.error_kind(), None);
}

#[test]
fn writes_to_one_block_do_not_run_at_once() {
    let rank = Rank::new(DeviceKind::Other);
    let (job, watcher) = rank.load(0..3);
    let first = rank.write(&job, 0..2);
    let call = rank.next_call();
    let second = rank.write(&job, 1..3);

    // A blocking call of another job goes ahead on its own thread, and is the next to be seen.
    let (mut other, other_watcher) = rank.load(9..10);
    let (packing, bytes) = (&rank.packing, vec![0; BLOCK_BYTES as usize]);
    thread::scope(|scope| {
        let blocked = scope.spawn(|| other.write(packing, tokens(9..10), &bytes, tokens(9..10)));
        let call = rank.next_call();
        assert_eq!(call.bytes, BLOCK_BYTES);
        call.answer(Answer::Skip);
        blocked.join().unwrap().unwrap();
    });
    other.finish(Ok(()));
    assert_eq!(other_watcher.error_kind(), None);
    assert!(rank.calls.try_recv().is_err());

    call.answer(Answer::Skip);
    rank.next_call().answer(Answer::Skip);
    wait(first).and(wait(second)).unwrap();
    job.finish(Ok(()));
    assert_eq!(watcher.end().bytes, 3 * BLOCK_BYTES);
}

#[test]
fn a_dropped_job_keeps_its_blocks_and_buffer_until_its_copy_has_stopped() {
    let rank = Rank::new(DeviceKind::Other);
    let (job, watcher) = rank.load(0..1);
    let bytes = Arc::new(vec![7; BLOCK_BYTES as usize]);
    let copy = job.submit_write(&rank.packing, tokens(0..1), bytes.clone(), tokens(0..1)).unwrap();
    let call = rank.next_call();
    drop((copy, job));
    assert!(!watcher.has_ended());
    assert_eq!(Arc::strong_count(&bytes), 2);

    call.answer(Answer::Copy);
    let end = watcher.end();
    assert_eq!((end.error.unwrap().kind(), end.quarantined), (ErrorKind::Misuse, false));
    assert_eq!(Arc::strong_count(&bytes), 1);
    assert!((*rank.pool).as_ref().starts_with(&bytes));
}

#[test]
fn a_stop_cancels_queued_copies_but_not_zeroing() {
    let rank = Rank::new(DeviceKind::Other);
    let (busy, busy_job) = rank.occupy_load_threads();
    let (job, watcher) = rank.load(0..8);
    let copy = rank.write(&job, 0..8);
    job.finish(Ok(()));
    let (order, zeroing) = rank.order(8..10);
    LoadJob::zero(order);
    watcher.stop.stop();
    zeroing.stop.stop();

    skip_all(busy);
    assert_eq!(wait(copy).unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!(watcher.error_kind(), Some(ErrorKind::Stopped));
    rank.copy_blocks(2);
    assert_eq!([zeroing.error_kind(), busy_job.error_kind()], [None, None]);
    assert!(rank.calls.try_recv().is_err());
}

#[test]
fn dropping_a_saves_copy_cancels_what_has_not_started() {
    let rank = Rank::new(DeviceKind::Other);
    let (job, watcher) = rank.save(0..512);
    let copy = rank.read(&job, 0..512);
    let running = rank.next_calls(2);
    drop(copy);
    job.finish(Ok(()));
    assert!(!watcher.has_ended());

    skip_all(running);
    let end = watcher.end();
    assert_eq!((end.error, end.bytes), (None, 0));
    assert!(rank.calls.try_recv().is_err());
}

#[test]
fn a_panic_in_the_device_fails_one_job_and_no_later_one() {
    let rank = Rank::new(DeviceKind::Other);
    // More panics than the executor has threads.
    for _ in 0..3 {
        let (job, watcher) = rank.load(0..1);
        rank.write(&job, 0..1);
        job.finish(Ok(()));
        rank.next_call().answer(Answer::Panic);
        assert_eq!(watcher.error_kind(), Some(ErrorKind::Panicked));
    }
    let (job, watcher) = rank.load(0..1);
    rank.write(&job, 0..1);
    job.finish(Ok(()));
    rank.copy_blocks(1);
    assert_eq!(watcher.error_kind(), None);
}

#[test]
fn a_panic_in_the_engines_waker_stops_no_thread() {
    let rank = Rank::new(DeviceKind::Other);
    for _ in 0..3 {
        let (order, _) = rank.order(0..1);
        let report = Box::new(|_| panic!("the test has asked for this"));
        LoadJob::zero(JobOrder { report, ..order });
        rank.copy_blocks(1);
    }
}

#[test]
fn bytes_survive_a_save_and_a_load_that_are_spread_over_threads() {
    let rank = Rank::new(DeviceKind::Host);
    let pattern = Vec::from_iter(0..251u8).repeat(20 * BLOCK_BYTES as usize / 251 + 1);
    let pattern = &pattern[..20 * BLOCK_BYTES as usize];
    let ((mut load, loaded), packing) = (rank.load(0..20), &rank.packing);
    thread::scope(|scope| {
        let blocked = scope.spawn(|| load.write(packing, tokens(0..20), pattern, tokens(0..20)));
        rank.copy_blocks(20);
        blocked.join().unwrap().unwrap();
    });
    load.finish(Ok(()));
    assert_eq!(loaded.end().bytes, 20 * BLOCK_BYTES);

    let (save, saved) = rank.save(0..20);
    let copy = rank.read(&save, 0..20);
    rank.copy_blocks(20);
    assert!(wait(copy).unwrap().bytes_mut() == pattern);
    save.finish(Ok(()));
    assert!(saved.has_ended());
}
