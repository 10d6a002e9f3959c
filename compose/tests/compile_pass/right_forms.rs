#![allow(dead_code)]

use kvrelay::connector::{SingleGroup, SingleGroupConnector};
use kvrelay::geometry::{CacheLayout, RankLayout};
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::plan::{Fabric, Packing, PeerPlan, RemoteBlocks};
use kvrelay::*;

fn stack(dense_only: impl SingleGroupConnector + 'static, cache: &CacheSpec) -> Result<Stack> {
    let adapted = SingleGroup::new(dense_only, cache.single_group()?);
    Ok(Stack::new(MultiConnector::default().with(adapted)))
}

fn copy(save: SaveJob, mut load: LoadJob, packing: &Packing, buffer: &mut [u8]) {
    let read = save.read(packing, 0..4, buffer);
    save.finish(read);
    let written = load.write(packing, 0..4, buffer, 0..4);
    load.finish(written);
}

fn finish(scheduler: &mut Scheduler, request: Request, group: &Group, block: KernelBlockId) {
    let state = Snapshot::new(GroupId::new(0), group.logical_block(block), 16);
    let _ = scheduler.request_finished(request, FinishReason::Completed, &(), &[state]);
}

fn pull(job: &mut LoadJob, peer: &CacheLayout, ours: &RankLayout, at: RemoteBlockId) -> Result<()> {
    let plan = PeerPlan::for_rank(peer, ours, 0, Fabric::Descriptors)?;
    let remote = RemoteBlocks::new(GroupId::new(0), 0..4, vec![at]);
    let transfer = job.start_transfer(&plan.routes()[0], 0..4, &[remote])?;
    unsafe { transfer.stopped(Err(error!(Unavailable, "no device was started"))) };
    Ok(())
}
