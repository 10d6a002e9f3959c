use kvrelay::Result;
use kvrelay::geometry::CacheLayout;
use kvrelay::job::{InFlight, LoadJob};

fn pull(job: &mut LoadJob, peer: &CacheLayout) -> Result<InFlight> {
    job.start_transfer(peer, 0..4, &[])
}

fn main() {}
