use kvrelay::Result;
use kvrelay::job::{LoadJob, SaveJob};
use kvrelay::plan::Packing;

fn overwrite(mut job: SaveJob, packing: &Packing) -> Result<()> {
    LoadJob::write(&mut job, packing, 0..4, &[], 0..4)
}

fn overwrite_by_method(mut job: SaveJob, packing: &Packing) -> Result<()> {
    job.write(packing, 0..4, &[], 0..4)
}

fn main() {}
