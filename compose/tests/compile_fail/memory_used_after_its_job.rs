use kvrelay::Result;
use kvrelay::job::{InFlight, LoadJob};
use kvrelay::plan::Packing;

fn copy_late(mut job: LoadJob, packing: &Packing) -> Result<()> {
    job.finish(Ok(()));
    job.write(packing, 0..4, &[], 0..4)
}

fn keep_addresses(transfer: InFlight) -> u64 {
    let runs = transfer.runs();
    unsafe { transfer.stopped(Ok(())) };
    runs[0].local
}

fn main() {}
