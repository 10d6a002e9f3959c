use kvrelay::job::{LoadJob, SaveJob};

fn load(job: LoadJob) {
    job.finish(Ok(()));
    job.finish(Ok(()));
}

fn save(job: SaveJob) {
    job.finish(Ok(()));
    job.finish(Ok(()));
}

fn main() {}
