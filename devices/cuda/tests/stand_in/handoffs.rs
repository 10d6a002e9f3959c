//! A handoff from TP2 on GPU 0 to TP1 on GPU 1, which interleaves the heads of each token.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use async_trait::async_trait;
use kvrelay::memory::{DeviceBuffer, HostBuffer};
use kvrelay::plan::Fabric;
use kvrelay::registry::Role;
use kvrelay::{LoadResult, Result, Stack, TransferParams, ensure, error};
use kvrelay_cuda::Cuda;
use kvrelay_handoff::{
    Channel, HandoffConfig, HandoffConnector, Read, RemoteRank, StoppedRead, Transport,
    TransportContext,
};

use crate::engine::{Engine, Shape, TOKEN_BYTES};
use crate::{Driver, FAR};

const TOKENS: usize = 1024;
const BYTES: u64 = (2 * TOKENS * TOKEN_BYTES) as u64;

#[derive(Default)]
struct Wire {
    refuses_gpu_buffers: bool,
    is_down: AtomicBool,
    bytes_into_the_host: AtomicU64,
}

/// Reads as CUDA IPC does, behind the driver's back. NIXL does not run on the stand-in.
struct OneSided {
    base: usize,
    wire: Arc<Wire>,
}

#[async_trait]
impl Transport for OneSided {
    fn fabric(&self) -> Fabric {
        Fabric::CudaIpc
    }

    fn description(&self) -> Vec<u8> {
        self.base.to_le_bytes().to_vec()
    }

    fn register_buffer(&self, _: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        Ok(Box::new(()))
    }

    fn register_device_buffer(&self, _: &DeviceBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        ensure!(!self.wire.refuses_gpu_buffers, Unavailable, "the test has asked for this");
        Ok(Box::new(()))
    }

    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>> {
        let base = usize::from_le_bytes(peer.description().try_into().unwrap());
        Ok(Box::new(Self { base, wire: self.wire.clone() }))
    }
}

#[async_trait]
impl Channel for OneSided {
    async fn read(&self, read: Read) -> StoppedRead {
        if self.wire.is_down.load(SeqCst) {
            // SAFETY: nothing was started.
            return unsafe {
                read.stopped(Err(error!(Unavailable, "the test has asked for this")))
            };
        }
        for run in read.runs() {
            let (source, target) = (self.base + run.offset as usize, run.local as usize);
            self.wire.bytes_into_the_host.fetch_add(if target < FAR { run.len } else { 0 }, SeqCst);
            // SAFETY: the run lies in the pool of a prefiller that outlives the load, and `read` gives the
            // right to write its target.
            unsafe {
                ((source % FAR) as *const u8).copy_to((target % FAR) as *mut u8, run.len as usize)
            };
        }
        // SAFETY: the copies above have ended.
        unsafe { read.stopped(Ok(())) }
    }
}

fn start(cuda: &Cuda, tp: usize, wire: &Arc<Wire>) -> Engine {
    let wire = wire.clone();
    let open = move |context: &TransportContext<'_>| {
        let (base, _) = context.pools.regions().next().unwrap();
        Ok(Box::new(OneSided { base, wire: wire.clone() }) as Box<dyn Transport>)
    };
    let connector =
        HandoffConnector::new("OneSided", HandoffConfig::default(), Role::Both, open).unwrap();
    Engine::start(cuda, Shape { heads: 2, tp, most_tokens: TOKENS + 1 }, |_| Stack::new(connector))
}

fn pair(driver: &Driver, wire: &Arc<Wire>, decoders_paths: fn(Cuda) -> Cuda) -> [Engine; 2] {
    let second = decoders_paths(Cuda::new(1).unwrap());
    let engines = [start(&Cuda::new(0).unwrap(), 2, wire), start(&second, 1, wire)];
    driver.clear();
    engines
}

fn hand_off([prefiller, decoder]: &mut [Engine; 2], text: u32) -> bool {
    let params = prefiller.compute(text, TOKENS + 1, TransferParams::for_prefill()).unwrap();
    let result = decoder.load(text, TOKENS + 1, params);
    decoder.settle();
    prefiller.settle();
    matches!(result, LoadResult::Complete(loaded) if loaded as usize == TOKENS)
}

#[test]
fn a_resharded_handoff_moves_no_byte_through_the_host_and_keeps_its_buffers_after_failures() {
    let (driver, wire) = (Driver::of_version(13000), Arc::<Wire>::default());
    let mut engines = pair(&driver, &wire, |cuda| cuda);
    // Had each failure lost its buffers, none would be left for the last handoff.
    wire.is_down.store(true, SeqCst);
    assert!(!(1..40).any(|text| hand_off(&mut engines, text)));
    wire.is_down.store(false, SeqCst);
    assert!(hand_off(&mut engines, 40));

    assert_eq!(wire.bytes_into_the_host.load(SeqCst), 0);
    assert_eq!([c"host_pieces", c"pins"].map(|name| driver.get(name)), [0; 2]);
    assert!(driver.get(c"launches") > 0 && driver.get(c"allocations") <= 32);
    assert_eq!(engines[1].counted("bytes_by_cuda_ipc"), BYTES);
}

#[test]
fn without_the_kernel_or_a_registered_buffer_the_host_stages_the_handoff() {
    let plain: fn(Cuda) -> Cuda = Cuda::without_kernel;
    for (refuses_gpu_buffers, paths) in [(false, plain), (true, |cuda| cuda)] {
        let driver = Driver::of_version(13000);
        let wire = Arc::new(Wire { refuses_gpu_buffers, ..Wire::default() });
        assert!(hand_off(&mut pair(&driver, &wire, paths), 1));
        assert_eq!(wire.bytes_into_the_host.load(SeqCst), BYTES);
        assert!(driver.get(c"host_pieces") > 0);
    }
}
